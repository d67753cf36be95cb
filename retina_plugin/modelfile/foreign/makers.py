"""Which library built a torchvision RetinaNet, and so the settings that its weights don't show.

torchvision takes the epsilon out of the batch norms of a model that it builds from `COCO_V1`, and
of no other. DeepForest 1 always builds from those, and DeepForest 2 only if it is given no model.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from retina_plugin.compat.hub_weights import settings_beside
from retina_plugin.errors import UserError
from retina_plugin.modelfile.foreign import public

_WITH_EPSILON = ('torchvision-imagenet', 'deepforest-2')


@dataclass(frozen=True)
class Forest:
    """How DeepForest predicts, under its own names and with its defaults."""

    nms_thresh: float = 0.05
    score_thresh: float = 0.1
    patch_size: int = 400

    def __post_init__(self) -> None:
        for name in ('nms_thresh', 'score_thresh'):
            if not (isinstance(value := getattr(self, name), int | float) and 0 <= value <= 1):
                raise UserError(f"DeepForest's {name} must be from 0 to 1, not {value!r}.")

    def __str__(self) -> str:
        return (
            f'as DeepForest runs it: tiles of {self.patch_size} px, NMS at {self.nms_thresh:g} and '
            f'scores from {self.score_thresh:g}'
        )


@dataclass(frozen=True)
class Maker:
    """What is known of a file's origin. `has_epsilon` is None if nothing shows it."""

    has_epsilon: bool | None
    forest: Forest | None = None
    classes: list[str] = field(default_factory=list)


def maker_of(checkpoint: Mapping[str, Any], place: str, made_with: str | None) -> Maker:
    """Go by `made_with`, else by what is in or beside the file, else by its published name."""
    shown, settings = _deepforest_settings(checkpoint, place)
    if public.is_file_of(place, 'deepforest'):
        shown = shown or 'deepforest-1'
    elif public.is_file_of(place, 'torchvision-v1'):
        shown = shown or 'torchvision-coco'
    if not (name := made_with or shown):
        return Maker(None, classes=_class_names(settings))
    # Before DeepForest 2, the score was under `retinanet`.
    settings |= settings.get('retinanet') or {}
    given = {f.name: settings[f.name] for f in fields(Forest) if settings.get(f.name) is not None}
    forest = Forest(**given) if name.startswith('deepforest') else None
    return Maker(name in _WITH_EPSILON, forest, _class_names(settings))


def _deepforest_settings(
    checkpoint: Mapping[str, Any], place: str
) -> tuple[str | None, dict[str, Any]]:
    """The maker that a Lightning checkpoint or the Hub's `config.json` shows, and its settings."""
    labels = {'label_dict': checkpoint['label_dict']} if checkpoint.get('label_dict') else {}
    saved = checkpoint.get('hyper_parameters') or settings_beside(place)
    config = saved.get('config')
    if isinstance(config, Mapping) and 'nms_thresh' in config:  # A checkpoint of DeepForest 2.
        from_coco = (config.get('model') or {}).get('name') is None
        return 'deepforest-1' if from_coco else 'deepforest-2', {**config, **labels}
    if 'label_dict' not in saved:
        return None, labels
    # DeepForest 1 saves its whole Lightning module, and 2 gives the Hub the network alone.
    is_network = any(str(key).startswith('backbone.') for key in checkpoint)
    settings = {**saved, **(saved.get('config_args') or {}), **labels}
    return 'deepforest-2' if is_network else 'deepforest-1', settings


def _class_names(settings: Mapping[str, Any]) -> list[str]:
    labels = settings.get('label_dict')
    names = {at: str(name) for name, at in labels.items()} if isinstance(labels, Mapping) else {}
    return [names[at] for at in range(len(names))] if set(names) == set(range(len(names))) else []
