"""The sizes in a config's pipelines: reading its resize rule, and `--image-size`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mmengine import Config

from retina_plugin.config.lookup import datasets_of, dicts_in, type_name, unshared
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.resizing import MAX_SIDE, RESIZES, ResizeRule

LOADERS = ('LoadImageFromFile', 'LoadOrientedImage')
_SIZE_KEYS = ('scale', 'scales', 'img_scale', 'size', 'crop_size', 'width', 'height', 'max_size')
_OWN_SIZE_KEYS = dict(RandomAffine='border', BatchSyncRandomResize='random_size_range')
_HOLD_STEPS = ('_dataloader', '_pipeline', '_pipeline_stage2', 'custom_hooks', 'batch_augments')


def apply_image_size(cfg: Config, n: int) -> None:
    """Scale every size in the pipelines alike, so that test images' longer side is `n` pixels.

    Raises:
        UserError: The test pipeline sets no limit on that side.
    """
    rule = rule_of_pipeline(pipeline_for_testing(cfg))
    if not (written := rule and rule.longer_side):
        raise UserError(
            '--image-size needs a test pipeline that limits the longer side: a Resize step with a '
            '`scale`, or ResizeShortestEdge with a `max_size`.'
        )

    def scaled(size: Any) -> Any:
        if isinstance(size, list | tuple):
            return type(size)(map(scaled, size))
        # A float is a share of the image, as in a relative crop.
        if not isinstance(size, int):
            return size
        return max(round(size * n / written), 1) if size > 0 else round(size * n / written)

    for owner in (cfg, (cfg.get('model') or {}).get('data_preprocessor') or {}):
        for name in [name for name in list(owner.keys()) if name.endswith(_HOLD_STEPS)]:
            owner[name] = unshared(owner[name])
            for step in dicts_in(owner[name]):
                if not step.get('crop_type', '').startswith('relative'):
                    keys = (*_SIZE_KEYS, _OWN_SIZE_KEYS.get(type_name(step)))
                    step.update({key: scaled(step[key]) for key in keys if key in step})


def pipeline_for_testing(cfg: Any) -> list[Any]:
    """The steps that a config's test images go through, or else its validation images."""
    pipelines = (dataset.get('pipeline') for dataset in datasets_of(cfg, 'test', 'val'))
    return next(pipelines, None) or cfg.get('test_pipeline') or []


def rule_of_pipeline(pipeline: Sequence[Any], *, strict: bool = False) -> ResizeRule | None:
    """Read the rule from a test pipeline, without building any step of it. None keeps the size.

    Steps that the rule can't follow are passed over, unless it is `strict`.

    Raises:
        UserError: If `strict`, the pipeline does more than resize an image once and then pad it.
    """
    rule, padded = None, False
    for step in pipeline if strict else dicts_in(pipeline):
        kind = type_name(step)
        try:
            if step.get('color_type', 'color') != 'color':
                raise _not_followed(f'{kind} with color_type={step["color_type"]!r}')
            if kind in RESIZES and rule is None:
                rule = _resizing(kind, step)
                padded = rule.pad_size is not None
            elif kind == 'Pad' and not padded:
                rule, padded = _padding(rule or ResizeRule(), step), True
            elif kind not in (*LOADERS, 'LoadAnnotations', 'PackDetInputs'):
                raise _not_followed(kind)
        except UserError:
            if strict:
                raise
    return rule


def _not_followed(what: str) -> UserError:
    return UserError(
        f'The test pipeline has {what}, but predict and export follow only one resizing step and '
        "then one Pad. Take it out of the config, or use MMDetection's DetInferencer."
    )


def _resizing(kind: str, step: Mapping[str, Any]) -> ResizeRule:
    scale, factor = step.get('scale'), step.get('scale_factor')
    if kind == 'TorchvisionResize':
        return ResizeRule(_pair(scale), True, 'torchvision')
    if kind == 'FixShapeResize':
        scale = step['width'], step['height']
    elif kind == 'ResizeShortestEdge':
        scale = min(_pair(scale)), step.get('max_size') or MAX_SIDE
    rule = ResizeRule(
        scale=_pair(scale),
        keep_ratio=bool(step.get('keep_ratio', False)),
        interpolation=step.get('interpolation', 'bilinear'),
        factor=None if scale else _pair(factor),
        method=kind,
        backend=step.get('backend', 'cv2'),
    )
    if kind == 'FixShapeResize' and rule.keep_ratio:
        return _padding(rule, dict(size=scale, pad_val=step.get('pad_val', 0)))
    return rule


def _padding(rule: ResizeRule, step: Mapping[str, Any]) -> ResizeRule:
    value = step.get('pad_val', 0)
    value = value.get('img', 0) if isinstance(value, Mapping) else value
    return replace(
        rule,
        pad_size=_pair(step.get('size')),
        pad_square=bool(step.get('pad_to_square')),
        pad_divisor=step.get('size_divisor') or 1,
        # The pipeline's images are BGR.
        pad_value=tuple(value)[::-1] if isinstance(value, list | tuple) else value,
        pad_mode=step.get('padding_mode', 'constant'),
    )


def _pair(value: Any) -> Any:
    return (value, value) if isinstance(value, int | float) else value and tuple(value)
