"""The config for training on from a file when the user names none."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mmengine import Config

from retina_plugin.choices import LITE_CONFIG, RECIPES, RESNET_PHOTO_CONFIG, WINDOWS_CONFIG
from retina_plugin.config.catalog import load_config
from retina_plugin.config.input import input_of
from retina_plugin.errors import UserError
from retina_plugin.files import StrPath
from retina_plugin.modelfile.file import model_in, trained_input
from retina_plugin.modelfile.foreign import importing, public
from retina_plugin.modelfile.migration import open_checkpoint
from retina_plugin.runtime.images.input import Input

# Published RetinaNets have heads this wide, most with no norm. They get the rate at which our
# full-size configs train, not the one that trains a narrow head from nothing.
_WIDE_HEAD = 256
_GENTLE_RATE = 1e-4
_DEEP = 50
_DEEP_SHARE = 0.1  # Under a narrow head, so deep a ResNet learns at that share of it.
_STAGED_SHARE = 0.05  # For timm's networks with stages, whose early layers get no lower rate.
_BACKBONE_KEYS = ('name', 'trained_blocks', 'reach')  # These tell our recipes' backbones apart.


def recipe_for(source: StrPath, asked: Input) -> tuple[Config, Input]:
    """The recipe for photographs, with the network that `source` holds in place of its own.

    Also gives the input to train with. A model that was trained here keeps its bands, and its tile
    or image size, unless others are `asked` for. DeepForest's keeps its tile, and another library's
    gets the recipe's size.

    Raises:
        UserError: The file can't be read, or doesn't show its network.
    """
    place = public.locate(source)
    checkpoint = open_checkpoint(place)
    is_ours = 'format_version' in checkpoint
    file = model_in(checkpoint, place) if is_ours else importing.convert(checkpoint, place).file
    model = file.config['model']
    cfg = _recipe_of(model)
    cfg.model = model
    cfg.model.get('bbox_head', {}).pop('ignore_background_above', None)  # It suited other data.
    trained = input_of(file.config)
    asked = asked.changed(bands=asked.bands or trained.bands)
    if asked.tile or asked.size:
        return cfg, asked
    side = trained.resize.longer_side if trained.resize and _was_trained_here(checkpoint) else None
    usual = input_of(cfg).resize
    size = None if usual and side == usual.longer_side else side
    return cfg, asked.changed(tile=trained.tile, size=size)


def input_to_keep(source: str | None) -> Input | None:
    """That of a local file that was trained here. Whatever loads it says if it is damaged."""
    with suppress(UserError):
        checkpoint = open_checkpoint(source) if source and os.path.isfile(source) else {}
        if _was_trained_here(checkpoint):
            return trained_input(checkpoint)
    return None


def _was_trained_here(checkpoint: Mapping[str, Any]) -> bool:
    """Whether `retina train` wrote it. An imported file has our format too."""
    ran = 'epoch' in (checkpoint.get('metrics') or ()) or 'optimizer' in checkpoint
    return 'format_version' in checkpoint and ran


def _recipe_of(model: dict[str, Any]) -> Config:
    """The recipes differ in their windows, and in how fast the backbone learns."""
    backbone = model.get('backbone', {})
    is_wide = model.get('bbox_head', {}).get('feat_channels', _WIDE_HEAD) >= _WIDE_HEAD
    if not is_wide and backbone['type'] == 'TimmBackbone':
        return _recipe_of_timm(backbone)
    cfg = load_config(RESNET_PHOTO_CONFIG)
    if is_wide:
        cfg.optim_wrapper.optimizer.lr = _GENTLE_RATE
    elif backbone.get('depth', 0) >= _DEEP:
        cfg.optim_wrapper.paramwise_cfg.custom_keys.backbone = dict(lr_mult=_DEEP_SHARE)
    return cfg


def _recipe_of_timm(backbone: Mapping[str, Any]) -> Config:
    """The shipped recipe that has this backbone. For any other, one that is safe for its kind."""
    for name in (*RECIPES.values(), LITE_CONFIG):
        cfg = load_config(name)
        if all(cfg.model.backbone.get(key) == backbone.get(key) for key in _BACKBONE_KEYS):
            return cfg
    cfg = load_config(RECIPES['default'] if backbone.get('reach') else WINDOWS_CONFIG)
    if not backbone.get('window'):
        cfg.optim_wrapper.paramwise_cfg.custom_keys['backbone.net'].lr_mult = _STAGED_SHARE
        cfg.optim_wrapper.paramwise_cfg.decay_rate = 1
    return cfg
