"""A head's anchors and padding masks, kept for the shapes seen most recently."""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from mmdet.models.task_modules.prior_generators import anchor_inside_flags
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from retina_plugin.models.fast.fallback import foreign_code, steps_aside
from retina_plugin.ops.fast.canvas import Canvas
from retina_plugin.ops.focal import Levels
from retina_plugin.ops.matching import Anchors

T = TypeVar('T')
Sizes = tuple[tuple[int, ...], ...]  # (H, W) of each level.
_MASKS_A_GRID = 16  # A batch's images differ in size, and a mask takes a byte an anchor.


@dataclass(frozen=True, eq=False)
class Grid:
    """The anchors of one input shape."""

    sizes: Sizes
    counts: list[int]  # Anchors on each level.
    anchors: Anchors  # Level by level, then by row, column and shape.
    levels: Levels

    @cached_property
    def canvas(self) -> Canvas:
        """The levels' places on one map."""
        per_cell = self.counts[0] // math.prod(self.sizes[0])
        with torch.inference_mode(False):
            return Canvas(self.sizes, per_cell, self.anchors.boxes.device)


class AnchorCache:
    """Keeps at most `size` grids, of about 45 bytes an anchor, and their images' masks.

    It keeps nothing of a generator from outside MMDetection and this package, whose anchors may
    change from step to step.
    """

    def __init__(self, generator: Any, size: int) -> None:
        self.generator, self.size = generator, size
        self._grids: OrderedDict[Hashable, Grid] = OrderedDict()
        self._masks: OrderedDict[Hashable, Tensor] = OrderedDict()
        self._generators: dict[torch.device, Any] = {}

    def __len__(self) -> int:
        return len(self._grids)

    def grid(self, maps: Sequence[Tensor]) -> Grid:
        """The float32 anchors for these (B, C, H, W) maps."""
        sizes, device = tuple(tuple(level.shape[-2:]) for level in maps), maps[0].device

        def build() -> Grid:
            levels = self._on(device).grid_priors(sizes, device=device)
            levels = [get_box_tensor(level) for level in levels]
            counts = [len(level) for level in levels]
            of_anchor = torch.cat(
                [torch.full((n,), i, dtype=torch.int8, device=device) for i, n in enumerate(counts)]
            )
            return Grid(sizes, counts, Anchors(torch.cat(levels)), Levels(of_anchor, len(counts)))

        return self._recall(self._grids, self.size, (sizes, device), build)

    def padding(self, grid: Grid, meta: dict, rule: str, allowed_border: int) -> Tensor:
        """(N,) bool: the anchors that lie on an image's padding, or too far over its border."""
        boxes = grid.anchors.boxes
        image = tuple(meta['img_shape'][:2]) if rule == 'center' or allowed_border >= 0 else ()
        padded = tuple(meta['pad_shape'][:2])

        def build() -> Tensor:
            if rule == 'center':
                centre = (boxes[:, :2] + boxes[:, 2:]) / 2
                valid = (centre[:, 0] < image[1]) & (centre[:, 1] < image[0])
            else:
                valid = torch.cat(self.generator.valid_flags(grid.sizes, padded, boxes.device))
            return ~anchor_inside_flags(boxes, valid, image, allowed_border) if image else ~valid

        key = grid.sizes, boxes.device, image, padded, rule, allowed_border
        return self._recall(self._masks, _MASKS_A_GRID * self.size, key, build)

    def _on(self, device: torch.device) -> Any:
        """The generator with its base anchors on `device`, so a new shape costs no host sync."""
        if any(foreign_code(self.generator)):
            return self.generator
        if device not in self._generators:
            generator = self._generators[device] = copy.copy(self.generator)
            if hasattr(generator, 'base_anchors'):
                generator.base_anchors = [base.to(device) for base in generator.base_anchors]
        return self._generators[device]

    def _recall(
        self, store: OrderedDict[Hashable, T], most: int, key: Hashable, build: Callable[[], T]
    ) -> T:
        if steps_aside(self, 'The anchor cache', foreign_code(self.generator)):
            return build()
        if key not in store:
            with torch.inference_mode(False):  # Or a later training step could not use it.
                store[key] = build()
        value = store[key] = store.pop(key)
        while len(store) > most:
            store.popitem(last=False)
        return value
