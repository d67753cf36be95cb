"""How a network's candidates become a view's boxes: the model's `test_cfg`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from retina_plugin.errors import UserError
from retina_plugin.runtime.cap import MAX_DETECTIONS, candidates_for

_SOFT_METHODS = ('naive', 'linear', 'gaussian')


@dataclass(frozen=True)
class Decoding:
    """A model's `test_cfg`, checked. mmcv would `eval` an unchecked NMS type.

    Attributes:
        min_score: Candidates must score above this.
        per_level: How many candidates each pyramid level may give.
        min_size: Both sides of a box must be longer than this, in the original image's pixels.
        iou: NMS's threshold, or None for a model that has no NMS, as DETR has none.
        soft: Soft-NMS's method, or None for plain NMS.
        sigma, soft_min_score: Soft-NMS's Gaussian width, and the score at which it drops a box.
    """

    min_score: float = 0.05
    per_level: int = 1000
    min_size: float = 0
    iou: float | None = 0.5
    max_detections: int = 100
    class_agnostic: bool = False
    soft: str | None = None
    sigma: float = 0.5
    soft_min_score: float = 0.001

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            kind: Any = setting.type
            if isinstance(0.0, kind):
                kind = kind | int
            if not isinstance(value, kind):
                raise UserError(f"The model's {setting.name} can't be {value!r}.")
        if self.soft not in (None, *_SOFT_METHODS):
            raise UserError(f'Soft-NMS has no method {self.soft!r}. Use one of {_SOFT_METHODS}.')
        if self.iou is None and (self.soft or self.class_agnostic):
            raise UserError('This model has no NMS. To add one, give its IoU with --nms-iou.')
        if min(self.per_level, self.max_detections) < 1:
            raise UserError('nms_pre and max_per_img (max_detections) must be at least 1.')

    @classmethod
    def from_test_cfg(cls, test_cfg: Mapping[str, Any]) -> 'Decoding':
        """Read MMDetection's keys.

        Raises:
            UserError: They ask for something else than NMS or soft-NMS.
        """
        nms = dict(test_cfg.get('nms') or dict(iou_threshold=None))
        kind = nms.pop('type', 'nms')
        if kind not in ('nms', 'soft_nms'):
            raise UserError(f"test_cfg.nms has type {kind!r}. It must be 'nms' or 'soft_nms'.")
        method = nms.pop('method', 'linear')
        nms.pop('split_thr', None)  # It changes no result.
        decoding = cls(
            min_score=test_cfg.get('score_thr', 0),
            per_level=test_cfg.get('nms_pre', -1),
            min_size=test_cfg.get('min_bbox_size', -1),
            iou=nms.pop('iou_threshold', 0.3),
            max_detections=test_cfg.get('max_per_img', -1),
            class_agnostic=nms.pop('class_agnostic', False),
            soft=method if kind == 'soft_nms' else None,
            sigma=nms.pop('sigma', cls.sigma),
            soft_min_score=nms.pop('min_score', cls.soft_min_score),
        )
        if nms:
            raise UserError(f'predict and export do not follow {sorted(nms)} in test_cfg.nms.')
        return decoding

    def changed(
        self, class_agnostic: bool, max_detections: int | None, iou: float | None = None
    ) -> 'Decoding':
        """This, with a user's options. More detections need more candidates, in proportion."""
        limit = self.max_detections if max_detections is None else max_detections
        if not 0 < limit <= MAX_DETECTIONS:
            raise UserError(
                f'The cap on detections must be from 1 to {MAX_DETECTIONS:,}, not {limit}. For '
                'images with more objects than that, use tiles.'
            )
        if self.iou is None and limit > self.max_detections:
            raise UserError(
                f'This model has no NMS, and gives the {self.max_detections} boxes that its '
                'test_cfg.max_per_img sets. For images with more objects than that, use tiles.'
            )
        return replace(
            self,
            iou=self.iou if iou is None else float(iou),
            class_agnostic=self.class_agnostic or class_agnostic,
            max_detections=limit,
            per_level=candidates_for(limit, self.max_detections, self.per_level),
        )

    @property
    def nms(self) -> dict[str, Any]:
        """As in a `test_cfg`. It is empty for a model that has none."""
        if self.iou is None:
            return {}
        nms = dict(type='nms', iou_threshold=self.iou, class_agnostic=self.class_agnostic)
        soft = dict(method=self.soft, sigma=self.sigma, min_score=self.soft_min_score)
        return {**nms, **soft, 'type': 'soft_nms'} if self.soft else nms
