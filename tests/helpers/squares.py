"""A tiny detector with the main config's head, trained in seconds on drawn squares."""

from typing import NamedTuple

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import Config
from mmengine.structures import InstanceData
from torch import nn
from torchvision.ops import box_iou

from retina_plugin.config.catalog import load_config

SIDE = 48
CLASSES = 2


def drawn_batch(images, score=None):
    """Noise with one square in each image. A square's class is the channel that it fills."""
    pixels = 0.2 * torch.randn(images, 3, SIDE, SIDE)
    samples = []
    for image in pixels:
        label = int(torch.randint(CLASSES, ()))
        side = int(torch.randint(14, 19, ()))
        x, y = torch.randint(SIDE - side, (2,)).tolist()
        image[label, y : y + side, x : x + side] += 1
        sample = DetDataSample(metainfo=dict(img_shape=(SIDE, SIDE), pad_shape=(SIDE, SIDE)))
        sample.gt_instances = InstanceData(
            bboxes=torch.tensor([[x, y, x + side, y + side]]).float(), labels=torch.tensor([label])
        )
        if score is not None:
            sample.gt_instances.scores = torch.tensor([score])
        samples.append(sample)
    return pixels, samples


class Result(NamedTuple):
    first_loss: float  # The class loss before any training.
    found: float  # The share of new images whose best detection is their square.
    score: float  # Those detections' mean score.
    iou: float  # Their mean IoU with the square.
    background: float  # The median score of all anchors.


def train(score=None, steps=200, **head_settings):
    torch.manual_seed(0)
    model = Config(load_config('retinanet_r50_fpn_focal').model.to_dict())
    model.bbox_head.anchor_generator.update(
        strides=[4], octave_base_scale=4, scales_per_octave=1, ratios=[1.0]
    )
    model.bbox_head.update(num_classes=CLASSES, in_channels=16, feat_channels=16, stacked_convs=1)
    model.bbox_head.update(train_cfg=model.train_cfg, test_cfg=model.test_cfg, **head_settings)
    head = MODELS.build(model.bbox_head)
    head.init_weights()
    backbone = nn.Sequential(
        nn.Conv2d(3, 16, 5, 4, 2), nn.ReLU(), nn.Conv2d(16, 16, 3, 1, 1), nn.BatchNorm2d(16)
    )

    optimizer = torch.optim.Adam([*backbone.parameters(), *head.parameters()], lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    class_losses = []
    for _ in range(steps):
        pixels, samples = drawn_batch(8, score)
        losses = head.loss([backbone(pixels)], samples)
        class_losses.append(sum(losses['loss_cls']).item())
        optimizer.zero_grad()
        (sum(losses['loss_cls']) + sum(losses['loss_bbox'])).backward()
        optimizer.step()
        schedule.step()
    return Result(class_losses[0], *_scored(backbone.eval(), head.eval()))


@torch.no_grad()
def _scored(backbone, head):
    pixels, samples = drawn_batch(50)
    features = [backbone(pixels)]
    hits = []
    for sample, detections in zip(samples, head.predict(features, samples)):
        best = detections[:1]
        truth = sample.gt_instances
        if len(best) and best.labels == truth.labels:
            iou = box_iou(best.bboxes, truth.bboxes).item()
            if iou >= 0.5:
                hits.append((best.scores.item(), iou))
    score, iou = torch.tensor(hits or [(0.0, 0.0)]).mean(dim=0).tolist()
    background = head.class_logits(features)[0].sigmoid().median().item()
    return len(hits) / len(samples), score, iou, background
