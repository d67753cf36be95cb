"""Bringing an image to the size that the model was tested at."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mmcv
import numpy as np

from retina_plugin.errors import UserError

MAX_SIDE = 16384
_INTERPOLATIONS = ('nearest', 'bilinear', 'bicubic', 'area', 'lanczos')
_LEAVE_PIXELS_ALONE = ('LoadImageFromFile', 'LoadAnnotations', 'PackDetInputs')
# Options of a stock pipeline that change the pixels, each with the one value that is followed.
_FIXED = {'color_type': 'color', 'to_float32': False, 'backend': 'cv2', 'scale_factor': None}


@dataclass(frozen=True)
class ResizeRule:
    """MMDetection's `Resize`.

    Attributes:
        scale: With `keep_ratio`, the limits on the longer and the shorter side, in either order.
            Without it, the width and the height.
    """

    scale: tuple[int, int]
    keep_ratio: bool
    interpolation: str = 'bilinear'

    def __post_init__(self) -> None:
        sides_fit = all(isinstance(side, int) and 0 < side <= MAX_SIDE for side in self.scale)
        if len(self.scale) != 2 or not sides_fit:
            raise UserError(
                f'Resize needs a scale of two sides up to {MAX_SIDE}, not {self.scale}.'
            )
        if self.interpolation not in _INTERPOLATIONS:
            raise UserError(f'Resize has no interpolation {self.interpolation!r}.')

    def size(self, width: int, height: int) -> tuple[int, int]:
        """The width and height that the network is given."""
        if not self.keep_ratio:
            return self.scale
        width, height = mmcv.rescale_size((width, height), self.scale)
        return max(width, 1), max(height, 1)


def resize(image: np.ndarray, rule: ResizeRule | None) -> np.ndarray:
    """Resize an (H, W, 3) image. With no rule it keeps its size."""
    if rule is None:
        return image
    size = rule.size(image.shape[1], image.shape[0])
    return mmcv.imresize(image, size, interpolation=rule.interpolation, backend='cv2')


def rule_of_pipeline(pipeline: Sequence[Mapping[str, Any]]) -> ResizeRule | None:
    """Read the rule from a test pipeline, without building any step of it.

    Raises:
        UserError: The pipeline does more to an image than resize it once.
    """
    rule = None
    for step in pipeline:
        kind = str(step['type']).rpartition('.')[2]
        if kind == 'LoadAnnotations':
            continue
        changed = [key for key, value in _FIXED.items() if step.get(key, value) != value]
        if changed or not (kind in _LEAVE_PIXELS_ALONE or (kind == 'Resize' and rule is None)):
            what = f'{kind} with {changed[0]}={step[changed[0]]!r}' if changed else kind
            raise UserError(
                f'The test pipeline has {what}, but predict and export follow only one Resize to a '
                "scale. Take it out of the config, or use MMDetection's DetInferencer."
            )
        if kind == 'Resize':
            scale = step['scale']
            rule = ResizeRule(
                scale=(scale, scale) if isinstance(scale, int) else tuple(scale),
                keep_ratio=bool(step.get('keep_ratio', False)),
                interpolation=step.get('interpolation', 'bilinear'),
            )
    return rule
