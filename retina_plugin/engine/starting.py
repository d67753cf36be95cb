"""The weights that a model starts with."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mmdet.registry import MODELS
from mmengine import Config
from mmengine.model import revert_sync_batchnorm
from torch import nn

from retina_plugin.compat.hub_weights import OTHER_WEIGHTS
from retina_plugin.compat.process_state import kept_state
from retina_plugin.compat.safe_load import own_downloads
from retina_plugin.config.lookup import unshared
from retina_plugin.errors import UserError
from retina_plugin.modelfile.weights import classes_in, fit_weights, weights_in
from retina_plugin.models import TimmBackbone
from retina_plugin.models.prior import DEFAULT_PRIOR, settle_prior

Checkpoint = Mapping[str, Any]


def initialise(
    model: Any, init_weights: Callable[[], None], checkpoint: Checkpoint | None, source: str
) -> None:
    """Call `init_weights`, without fetching a backbone that the checkpoint will overwrite.

    Raises:
        UserError: The pretrained weights can't be had.
    """
    backbone: Any = getattr(model, 'backbone', None)
    if checkpoint is not None and hasattr(backbone, 'is_init'):
        shapes = {name: value.shape for name, value in weights_in(checkpoint, source).items()}
        backbone.is_init = all(
            shapes.get(f'backbone.{name}') == value.shape
            for name, value in backbone.named_parameters()
        )
    if isinstance(backbone, TimmBackbone):
        backbone.set_input_normalisation(model.data_preprocessor)
    try:
        with own_downloads(OTHER_WEIGHTS):  # For MMDetection's own tools too.
            init_weights()
    except OSError as error:
        raise UserError(f'Could not load the starting weights: {error}\n{OTHER_WEIGHTS}') from None


def model_for_trials(
    cfg: Config, checkpoint: Checkpoint | None, source: str, classes: Sequence[str]
) -> nn.Module:
    """A second model, on the CPU, that starts as the run's will.

    The run's own is initialised later, as hooks may first change how.
    """
    settings = unshared(cfg.model)
    settle_prior(settings, DEFAULT_PRIOR)
    with kept_state():
        model: Any = revert_sync_batchnorm(MODELS.build(settings))
        initialise(model, model.init_weights, checkpoint, source)
    if checkpoint is not None:
        weights = weights_in(checkpoint, source)
        transfer = fit_weights(model, weights, classes_in(checkpoint), classes)
        model.load_state_dict(transfer.state, strict=False)
    return model
