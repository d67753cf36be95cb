"""A head's anchors and padding masks, kept for the shapes seen most recently."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from mmdet.models.task_modules.prior_generators import anchor_inside_flags
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from retina_plugin.ops.matching import Anchors

T = TypeVar('T')


class Grid(NamedTuple):
    """The anchors of one input shape."""

    sizes: tuple[tuple[int, ...], ...]  # (H, W) of each level.
    counts: list[int]  # Anchors on each level.
    anchors: Anchors  # Level by level, then by row, column and shape.
    on_level: Tensor | None = None  # (levels, N) bool.


class AnchorCache:
    """Keeps at most `size` grids, and as many masks. A grid takes about 45 bytes an anchor."""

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
            on_level = torch.block_diag(*(level.new_ones(len(level)) for level in levels)).bool()
            return Grid(sizes, counts, Anchors(torch.cat(levels)), on_level)

        return self._recall(self._grids, (sizes, device), build)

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
        return self._recall(self._masks, key, build)

    def _on(self, device: torch.device) -> Any:
        """The generator with its base anchors on `device`, so a new shape costs no host sync."""
        if device not in self._generators:
            generator = self._generators[device] = copy.copy(self.generator)
            if hasattr(generator, 'base_anchors'):
                generator.base_anchors = [base.to(device) for base in generator.base_anchors]
        return self._generators[device]

    def _recall(self, store: OrderedDict[Hashable, T], key: Hashable, build: Callable[[], T]) -> T:
        with torch.inference_mode(False):  # Or a later training step could not use it.
            value = store[key] = store.pop(key) if key in store else build()
        while len(store) > self.size:
            store.popitem(last=False)
        return value
