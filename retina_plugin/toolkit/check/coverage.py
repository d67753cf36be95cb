"""What a config's own anchors and assigner make of a data set's boxes."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from mmdet.models.task_modules import anchor_inside_flags
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import bbox_overlaps
from mmengine import Config
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData

from retina_plugin.config.extra_views import places_of
from retina_plugin.config.input import input_of
from retina_plugin.config.tiling import random_views
from retina_plugin.data.labels.cleaning import THIN
from retina_plugin.data.labels.records import Kind, Split
from retina_plugin.data.samples.augment import THINNEST
from retina_plugin.data.samples.measures import objects_in
from retina_plugin.errors import UserError
from retina_plugin.ops.extra.aligned import Predictions
from retina_plugin.progress import progress
from retina_plugin.runtime.extra_views import window_side
from retina_plugin.runtime.images.resizing import ResizeRule

_TILES = 100  # Of one image, at most.


class Reach(IntEnum):
    """How a box fares in matching."""

    MATCHED = 0  # It has an anchor at the positive threshold, or any if there is no threshold.
    FALLBACK = 1  # It has only the anchors that it claimed as its best.
    NONE = 2  # It has none, or is too large or too thin for training to show.


@dataclass(frozen=True)
class Coverage:
    """The outcome for the trainable boxes of some images.

    Attributes:
        images: How many images were matched.
        rows: (B,) rows in the split's box table.
        boxes: (B, 4) xyxy at the network's input.
        labels: (B,)
        reach: (B,) `Reach`.
        anchors: How many are 'object', 'ignore' and 'background', over all those images.
    """

    images: int
    rows: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    reach: np.ndarray
    anchors: dict[str, int]

    def share(self, reach: Reach) -> float:
        return float((self.reach == reach).mean())

    def matched_by_label(self) -> dict[int, float]:
        matched = self.reach == Reach.MATCHED
        labels = np.unique(self.labels).tolist()
        return {label: float(matched[self.labels == label].mean()) for label in labels}

    def prior(self, classes: int) -> float:
        """The share of trained class outputs whose target is positive."""
        trained = self.anchors['object'] + self.anchors['background']
        return self.anchors['object'] / max(trained * classes, 1)


class _Crop(NamedTuple):
    """A part of an image with these rows of boxes, and the size that the network is given it at."""

    rows: np.ndarray
    corner: np.ndarray
    size: np.ndarray
    input_size: tuple[int, int]


def _tiles(
    split: Split, rows: np.ndarray, size: np.ndarray, side: np.ndarray, input_size: tuple[int, int]
) -> Iterator[_Crop]:
    """The tiles of an image of this size that hold the centres of these boxes."""
    xyxy = split.boxes.xyxy[rows]
    cells = ((xyxy[:, :2] + xyxy[:, 2:]) / 2).clip(0, size - 1) // side
    for cell in np.unique(cells, axis=0)[:_TILES]:
        corner = np.minimum(cell * side, size - side)
        yield _Crop(rows[(cells == cell).all(axis=1)], corner, side, input_size)


class Matcher:
    """Resizes, pads and assigns as a config does, without its network or the pixels.

    Args:
        cfg: Of a single-stage detector with anchors. The input size is its test pipeline's.
        anchor_changes: Keys that replace those of its anchor generator.

    Attributes:
        threshold: The IoU that makes an anchor an object. None under adaptive or aligned matching.

    Raises:
        UserError: The config has no anchors, or no IoU threshold for objects.
    """

    def __init__(self, cfg: Config, anchor_changes: dict | None = None) -> None:
        try:
            model = cfg.model
            anchors = {**model.bbox_head.anchor_generator, **(anchor_changes or {})}
            rules = model.train_cfg.assigner
            adapts = rules.get('adaptive_topk') or rules.get('aligned_topk')
            self.threshold = None if adapts else float(rules.pos_iou_thr)
        except AttributeError as error:
            raise UserError(
                f'{cfg.filename} is not a config of a single-stage detector with anchors and an '
                f'IoU assigner: {error}.'
            ) from None
        with DefaultScope.overwrite_default_scope('mmdet'):
            self.generator = TASK_UTILS.build(anchors)
            self._assigner = TASK_UTILS.build(model.train_cfg.assigner)
        self._border = model.train_cfg.get('allowed_border', -1)
        self._divisor = (model.get('data_preprocessor') or {}).get('pad_size_divisor', 1)
        self._input = input_of(cfg)
        self._rule = self._input.resize or ResizeRule()
        self._cfg = cfg
        self._thinnest = THINNEST if random_views(cfg) else 0
        self._anchors = lru_cache(8)(self._make_anchors)

    @property
    def input_size(self) -> str:
        """In words."""
        tile = self._input.tile
        return f'tiles of {tile} px' if tile else self._rule.describe()

    def measure(self, split: Split, images: np.ndarray) -> Coverage:
        """Match the images in rows `images`, each box in the view that shows it."""
        zooms, is_unseen = self._places(split)
        states = torch.zeros(3, dtype=torch.int64)
        parts = []
        crops = (self._crops(split, image, zooms) for image in progress('Matching anchors', images))
        for rows, corner, own_size, size in itertools.chain.from_iterable(crops):
            xyxy = split.boxes.xyxy[rows] - np.tile(corner, 2)
            boxes = (xyxy * np.tile(size / own_size, 2)).clip(0, np.tile(size, 2))
            ignored = split.boxes.kind[rows] != Kind.OBJECT
            trained = ~ignored & (xyxy[:, 2:] - xyxy[:, :2] >= THIN).all(1)
            reach, owners = self._assign(boxes[trained], boxes[ignored], size)
            reach[is_unseen[rows[trained]]] = Reach.NONE
            states += torch.bincount(owners.sign() + 1, minlength=3)
            parts.append((rows[trained], boxes[trained], reach))
        ignore, background, objects = states.tolist()
        anchors = {'object': objects, 'ignore': ignore, 'background': background}
        rows, boxes, reach = map(np.concatenate, zip(*parts))
        return Coverage(len(images), rows, boxes, split.boxes.label[rows], reach, anchors)

    def _places(self, split: Split) -> tuple[np.ndarray, np.ndarray]:
        """For each of the split's boxes, its view's zoom and whether training never shows it."""
        objects = objects_in([split], self._input)
        places = places_of(self._cfg, objects)
        too_thin = objects.input_sizes.min(axis=1) * places.zooms < self._thinnest
        zooms = np.ones(len(split.boxes.label))
        zooms[objects.rows] = places.zooms
        is_unseen = np.zeros(len(zooms), bool)
        is_unseen[objects.rows] = places.too_large | too_thin
        return zooms, is_unseen

    def _crops(self, split: Split, image: int, zooms: np.ndarray) -> Iterator[_Crop]:
        """An image whole or some of its tiles, and then those of each extra view."""
        rows = np.arange(split.starts[image], split.starts[image + 1])
        size = split.images.size[image]
        side = np.minimum(size, self._input.tile or size)
        input_size = self._rule.size(*side.tolist())
        in_main_view = rows[zooms[rows] == 1]
        if self._input.tile and len(in_main_view):
            yield from _tiles(split, in_main_view, size, side, input_size)
        else:
            yield _Crop(in_main_view, np.zeros(2), side, input_size)
        for view in self._input.views:
            zoom = view.zoom * self._input.main_factor(*size.tolist())
            side = np.minimum(size, window_side(zoom, view.tile))
            width, height = (side * zoom).round().clip(min=1).astype(int).tolist()
            yield from _tiles(split, rows[zooms[rows] == view.zoom], size, side, (width, height))

    def _assign(
        self, boxes: np.ndarray, ignored: np.ndarray, size: tuple[int, int]
    ) -> tuple[np.ndarray, torch.Tensor]:
        """Each box's `Reach`, and each anchor's 1-based box, or 0, or -1."""
        anchors, counts = self._anchors(*size)
        truth = torch.from_numpy(boxes).float()
        (scores,), (predicted,) = Predictions.fresh(anchors, classes=1)
        owners = self._assigner.assign(
            InstanceData(priors=anchors, scores=scores, bboxes=predicted),
            InstanceData(bboxes=truth, labels=torch.zeros(len(truth), dtype=torch.int64)),
            InstanceData(bboxes=torch.from_numpy(ignored).float()),
            num_level_priors=counts,
        ).gt_inds
        owner = owners[owners > 0] - 1
        overlap = bbox_overlaps(anchors[owners > 0], truth[owner], is_aligned=True)
        reach = np.full(len(boxes), Reach.NONE)
        reach[owner.numpy()] = Reach.FALLBACK
        reach[owner[overlap >= (self.threshold or 0)].numpy()] = Reach.MATCHED
        return reach, owners

    def _make_anchors(self, width: int, height: int) -> tuple[torch.Tensor, list[int]]:
        """The anchors that training uses, and how many of them each level has."""
        padded = [ceil(side / self._divisor) * self._divisor for side in (width, height)]
        grids = [(ceil(padded[1] / y), ceil(padded[0] / x)) for x, y in self.generator.strides]
        levels = []
        for level in self.generator.grid_priors(grids, device='cpu'):
            valid = torch.ones(len(level), dtype=torch.bool)
            levels.append(level[anchor_inside_flags(level, valid, (height, width), self._border)])
        return torch.cat(levels), [len(level) for level in levels]
