"""A head's anchors and padding masks, kept for the shapes seen most recently."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from mmdet.models.task_modules.prior_generators import anchor_inside_flags
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from retina_plugin.models.fast.fallback import falls_back, foreign_code
from retina_plugin.ops.boxes import Anchors
from retina_plugin.ops.fast.canvas import Canvas
from retina_plugin.ops.layout import Levels

Value = TypeVar('Value')
Sizes = tuple[tuple[int, ...], ...]  # (H, W) of each level.
_MASKS_PER_GRID = 16  # A batch's images differ in size, and a mask takes a byte an anchor.


@dataclass(frozen=True, eq=False)
class Grid:
    """The anchors of one input shape."""

    sizes: Sizes
    counts: list[int]  # Anchors on each level.
    anchors: Anchors  # Level by level, then by row, column and anchor shape.
    levels: Levels

    @cached_property
    def canvas(self) -> Canvas:
        """Where each level goes when all are packed into one map."""
        height, width = self.sizes[0]
        anchors_per_cell = self.counts[0] // (height * width)
        with torch.inference_mode(False):  # Training can't use a tensor of inference mode.
            return Canvas(self.sizes, anchors_per_cell, self.anchors.boxes.device)


class AnchorCache:
    """Keeps at most `size` grids, of about 45 bytes an anchor, and their images' masks.

    A generator that is the user's own code is never cached, because its anchors may change from
    step to step.
    """

    def __init__(self, generator: Any, size: int) -> None:
        self.generator = generator
        self.size = size
        self._grids: OrderedDict[Hashable, Grid] = OrderedDict()
        self._masks: OrderedDict[Hashable, Tensor] = OrderedDict()
        self._generators: dict[torch.device, Any] = {}

    def __len__(self) -> int:
        return len(self._grids)

    def grid(self, maps: Sequence[Tensor]) -> Grid:
        """The float32 anchors for these (B, C, H, W) maps."""
        sizes = tuple(tuple(level.shape[-2:]) for level in maps)
        device = maps[0].device
        build = partial(self._build_grid, sizes, device)
        return self._cached(self._grids, (sizes, device), build, capacity=self.size)

    def off_image_mask(self, grid: Grid, meta: dict, rule: str, allowed_border: int) -> Tensor:
        """(N,) bool: the anchors that lie on an image's padding, or too far over its border.

        Args:
            rule: The head's `padding` setting.
            allowed_border: The pixels by which an anchor may stick out. Below 0 means any number.
        """
        anchors = grid.anchors.boxes
        pad_shape = tuple(meta['pad_shape'][:2])
        # The image's own shape is left out of the key if it can be, so more images share a mask.
        needs_img_shape = rule == 'center' or allowed_border >= 0
        img_shape = tuple(meta['img_shape'][:2]) if needs_img_shape else ()

        def build() -> Tensor:
            if rule == 'center':
                height, width = img_shape
                centres = (anchors[:, :2] + anchors[:, 2:]) / 2
                is_valid = (centres[:, 0] < width) & (centres[:, 1] < height)
            else:
                by_level = self.generator.valid_flags(grid.sizes, pad_shape, anchors.device)
                is_valid = torch.cat(by_level)
            if allowed_border >= 0:
                is_valid = anchor_inside_flags(anchors, is_valid, img_shape, allowed_border)
            return ~is_valid

        key = (grid.sizes, anchors.device, img_shape, pad_shape, rule, allowed_border)
        return self._cached(self._masks, key, build, capacity=_MASKS_PER_GRID * self.size)

    def _build_grid(self, sizes: Sizes, device: torch.device) -> Grid:
        priors = self._generator_on(device).grid_priors(sizes, device=device)
        anchors = [get_box_tensor(level) for level in priors]
        counts = [len(level) for level in anchors]
        level_of_anchor = [
            torch.full((count,), level, dtype=torch.int8, device=device)
            for level, count in enumerate(counts)
        ]
        levels = Levels(torch.cat(level_of_anchor), num_levels=len(counts))
        return Grid(sizes, counts, Anchors(torch.cat(anchors)), levels)

    def _generator_on(self, device: torch.device) -> Any:
        """The generator with its base anchors on `device`, so a new shape costs no host sync."""
        if any(foreign_code(self.generator)):
            return self.generator
        if device not in self._generators:
            generator = copy.copy(self.generator)
            if hasattr(generator, 'base_anchors'):
                generator.base_anchors = [base.to(device) for base in generator.base_anchors]
            self._generators[device] = generator
        return self._generators[device]

    def _cached(
        self,
        store: OrderedDict[Hashable, Value],
        key: Hashable,
        build: Callable[[], Value],
        capacity: int,
    ) -> Value:
        if falls_back(self, 'The anchor cache', foreign_code(self.generator)):
            return build()
        if key not in store:
            with torch.inference_mode(False):  # Training can't use a tensor of inference mode.
                store[key] = build()
        store.move_to_end(key)
        value = store[key]
        while len(store) > capacity:
            store.popitem(last=False)
        return value
