"""Seeded batches for timing, with boxes sized like COCO's."""

import math
from typing import Any

import torch
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.structures import InstanceData
from torch import Tensor


def random_boxes(count: int, size: tuple[int, int], generator: torch.Generator) -> Tensor:
    """(count, 4) xyxy boxes inside a (height, width) image.

    Sides are log-uniform from 2% to 60% of the height (16 to 480 px at 800), and aspect ratios
    run from 1:2 to 2:1.
    """
    side, aspect, across, down = torch.rand(4, count, generator=generator)
    side = size[0] * 0.02 * torch.exp(side * math.log(30))
    stretch = 2 ** (aspect - 0.5)
    width, height = (side * stretch).clamp(max=size[1]), side / stretch
    x, y = across * (size[1] - width), down * (size[0] - height)
    return torch.stack([x, y, x + width, y + height], dim=1)


def level_sizes(size: tuple[int, int]) -> list[tuple[int, int]]:
    """The rows and columns of P3 to P7, for a (height, width) image."""
    return [(-(-size[0] // stride), -(-size[1] // stride)) for stride in (8, 16, 32, 64, 128)]


def head_inputs(size: tuple[int, int], images: int, boxes: int, classes: int, device: str) -> Any:
    """Logits around the prior, box deltas, and what `loss_by_feat` takes after them."""
    draw = torch.Generator(device).manual_seed(0)
    logits, deltas = (
        [
            torch.randn(images, 9 * width, *cells, generator=draw, device=device)
            for cells in level_sizes(size)
        ]
        for width in (classes, 4)
    )
    logits = [level.sub_(4.6).requires_grad_() for level in logits]
    deltas = [level.mul_(0.1).requires_grad_() for level in deltas]
    samples = [s.to(device) for s in synthetic_batch(images, size, boxes, classes)['data_samples']]
    return logits, deltas, [s.gt_instances for s in samples], [s.metainfo for s in samples]


def synthetic_batch(images: int, size: tuple[int, int], boxes: int, classes: int) -> dict[str, Any]:
    """Noise images with `boxes` objects each, as a data loader would give them."""
    generator = torch.Generator().manual_seed(0)
    samples = []
    for index in range(images):
        shapes = dict.fromkeys(('img_shape', 'ori_shape', 'pad_shape'), size)
        sample = DetDataSample(metainfo=dict(img_id=index, scale_factor=(1.0, 1.0), **shapes))
        sample.gt_instances = InstanceData(
            bboxes=random_boxes(boxes, size, generator),
            labels=torch.randint(classes, (boxes,), generator=generator),
        )
        samples.append(sample)
    pixels = torch.randint(256, (images, 3, *size), generator=generator, dtype=torch.uint8)
    return {'inputs': list(pixels), 'data_samples': samples}


def add_masks(batch: dict[str, Any]) -> None:
    """Give each of a `synthetic_batch`'s objects a mask that fills its box."""
    for sample in batch['data_samples']:
        boxes = sample.gt_instances.bboxes.round().long().tolist()
        masks = torch.zeros(len(boxes), *sample.img_shape, dtype=torch.uint8)
        for mask, (x1, y1, x2, y2) in zip(masks, boxes):
            mask[y1:y2, x1:x2] = 1
        sample.gt_instances.masks = BitmapMasks(masks.numpy(), *sample.img_shape)
