"""`model.pth`: weights, class names and config in one file that runs no code when opened."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from mmdet.registry import MODELS
from mmengine import Config, ConfigDict, DefaultScope
from mmengine.model import revert_sync_batchnorm
from torch import Tensor, nn

from retina_plugin.compat import ssd_head
from retina_plugin.compat.registry_imports import no_registry_imports
from retina_plugin.config.catalog import load_config
from retina_plugin.config.input import input_of, settle_for_testing
from retina_plugin.config.lookup import (
    class_counts,
    datasets_of,
    dicts_in,
    set_class_count,
    type_name,
)
from retina_plugin.config.names import with_registered_names
from retina_plugin.config.resizing import apply_image_size, pipeline_for_testing
from retina_plugin.config.zoo import student_of
from retina_plugin.errors import UserError
from retina_plugin.files import StrPath, atomic_write
from retina_plugin.modelfile import stored_config
from retina_plugin.modelfile.migration import open_checkpoint
from retina_plugin.modelfile.weights import classes_in, fit_weights, weights_in
from retina_plugin.models.prior import settle_prior, stored_prior
from retina_plugin.runtime.formats import FORMAT_VERSION
from retina_plugin.runtime.images.input import Input


@dataclass
class ModelFile:
    """A trained detector."""

    state_dict: dict[str, Tensor]
    classes: list[str]
    config: dict[str, Any]  # Plain data, with at least 'model' and 'test_pipeline'.
    thresholds: dict[str, float] = field(default_factory=dict)  # Best-F1 score of each class.
    metrics: dict[str, float] = field(default_factory=dict)  # These weights' validation scores.
    seed: int | None = None  # Of the run that trained it.
    # The pictures that it trained and was validated on, as `Seen.as_text`. Older files have None.
    seen: str | None = field(default='', repr=False)
    validated_on: str | None = None  # A digest of the data that `metrics` are true of.

    @property
    def input(self) -> Input:
        """What predicting does to an image. Raises UserError if the test pipeline does more."""
        return input_of(self.config, strict=True)

    def build(self) -> nn.Module:
        """The detector on the CPU, in eval mode. Nothing is downloaded.

        Raises:
            UserError: The config can't be built, or the weights don't fit it.
        """
        ssd_head.install()
        try:
            with DefaultScope.overwrite_default_scope('mmdet'), no_registry_imports():
                model = MODELS.build(ConfigDict(stored_config.plain(self.config['model'])))
        except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f'Could not build the model from its config: {error}') from error
        model = revert_sync_batchnorm(model)
        transfer = fit_weights(model, self.state_dict, self.classes, self.classes)
        transfer.require_whole('The checkpoint')
        model.load_state_dict(transfer.state, strict=False)
        model.dataset_meta = dict(classes=tuple(self.classes))
        return model.eval()


def portable_config(cfg: Config) -> dict[str, Any]:
    """The part of a config that inference needs, as plain data."""
    config = dict(model=student_of(cfg.model), test_pipeline=pipeline_for_testing(cfg))
    config = with_registered_names(config)
    settled = input_of(cfg).given()
    return stored_config.plain(dict(config, model_input=settled) if settled else config)


def seen_in(checkpoint: Mapping[str, Any]) -> str | None:
    """A file's `ModelFile.seen`. Another library's is not known to have seen anything."""
    return checkpoint.get('seen', '')


def save_model(path: StrPath, model: ModelFile) -> None:
    """Write the file, whole or not at all. MMDetection can load it as a checkpoint."""
    run = dict(seed=model.seed, validated_on=model.validated_on)
    run = {key: value for key, value in run.items() if value is not None}
    content = dict(
        format_version=FORMAT_VERSION,
        state_dict={name: value.detach().cpu() for name, value in model.state_dict.items()},
        meta=dict(dataset_meta=dict(classes=tuple(model.classes)), **run),
        seen=model.seen,
        config=stored_config.plain(model.config),
        thresholds=stored_config.plain(model.thresholds),
        metrics=stored_config.plain(model.metrics),
    )
    with atomic_write(path) as file:
        torch.save(content, file)


def load_model(path: StrPath, config: StrPath | Config | None = None) -> ModelFile:
    """Read a `model.pth`, or a checkpoint that `retina train` saved along the way.

    With a `config`, any MMDetection checkpoint will do, and the file's own config is not used.
    Class names then come from the checkpoint, else from the config, else they are numbers.

    Raises:
        UserError: It is damaged, unsafe or of a newer format, or there is no config.
    """
    cfg = load_config(config) if isinstance(config, str | os.PathLike) else config
    return model_in(open_checkpoint(path), os.fspath(path), cfg)


def model_in(content: Mapping[str, Any], source: str, cfg: Config | None = None) -> ModelFile:
    """`load_model`, for what `open_checkpoint` gave."""
    classes = classes_in(content)
    if cfg is not None:
        config = _as_trained(cfg, trained_input(content))
        classes = classes or _classes_of(cfg)
        set_class_count(config['model'], len(classes))
        settle_prior(config['model'], stored_prior(content))
    elif 'format_version' in content:
        config = stored_config.plain(content.get('config'))
        if not (isinstance(config, dict) and {'model', 'test_pipeline'} <= set(config) and classes):
            raise UserError(f'{source} is damaged: its config or class names are missing.')
        stored_config.check(config, source)
    else:
        raise UserError(
            f'{source} was not written by `retina train`, so it has no config that is safe to '
            'read. Convert it with `retina import`, or give its config with --config.'
        )
    return ModelFile(
        state_dict=weights_in(content, source),
        classes=classes,
        config=config,
        thresholds=thresholds_in(content, config['model']),
        metrics=dict(content.get('metrics') or {}),
        seen=seen_in(content),
    )


def thresholds_in(checkpoint: Mapping[str, Any], model: Mapping[str, Any]) -> dict[str, float]:
    """A file's thresholds, with a warning if this config of its model gives other scores."""

    def scoring(model: Any) -> str:
        parts = list(dicts_in(model))
        views = (
            {key: np.ravel(part[key]).tolist() for key in part if key.endswith('zooms')}
            for part in parts
            if type_name(part) == 'MultiViewRetinaNet'
        )
        voting = any(part.get('voting') for part in parts)
        return f'voting={voting}' + ''.join(f' and several views {zooms}' for zooms in views)

    thresholds = dict(checkpoint.get('thresholds') or {})
    chosen = scoring(checkpoint.get('config'))
    if thresholds and scoring(model) != chosen:
        warnings.warn(
            f"This model's thresholds were chosen with {chosen}, so they do not suit the "
            'scores of this config. Leave it out, or train with it for one more epoch, with '
            '--load-from, to choose them again.',
            stacklevel=1,
        )
    return thresholds


def trained_input(checkpoint: Mapping[str, Any]) -> Input:
    """What a model.pth or a training checkpoint was trained on. Other checkpoints say nothing."""
    config = checkpoint.get('config') if 'format_version' in checkpoint else None
    return input_of(config) if isinstance(config, dict) else Input()


def _as_trained(cfg: Config, trained: Input) -> dict[str, Any]:
    own = Config(portable_config(cfg))
    if trained.size:
        apply_image_size(own, trained.size)
    settle_for_testing(own, trained, Input())
    return portable_config(own)


def _classes_of(cfg: Config) -> list[str]:
    count = max(class_counts(cfg.model), default=0)
    metainfo = next((dataset.get('metainfo') for dataset in datasets_of(cfg, 'test')), None)
    names = list((metainfo or {}).get('classes') or ())
    return names if len(names) == count else [str(label) for label in range(count)]
