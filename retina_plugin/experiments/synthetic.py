"""Seeded batches for timing, with boxes sized like COCO's."""

import math
from typing import Any

import torch
from mmdet.structures import DetDataSample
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
