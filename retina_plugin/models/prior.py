"""The prior: a fresh head says "object" with probability pi, so background can't swamp step 1.

The last class conv starts with small weights and the bias -log((1 - pi) / pi), whose sigmoid is pi.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.registry import WEIGHT_INITIALIZERS
from torch import Tensor, nn

from retina_plugin.errors import UserError
from retina_plugin.models.targets.protocol import Head

DEFAULT_PRIOR = 0.01
FROM_DATA = 'data'  # A `prior_prob` that `CountedPriorHook` replaces with a number.
FROM_PRIOR = 'prior'  # A `score_thr` that is replaced with the result of `score_floor`.
Prior = float | Sequence[float] | str | None


def prior_bias(prior_prob: Prior, classes: int) -> Tensor:
    """The (classes,) bias. With no prior it is 0, for a score of 0.5."""
    if prior_prob is None:
        return torch.zeros(classes)
    priors = _by_class(prior_prob, classes)
    return torch.tensor([-math.log((1 - pi) / pi) for pi in priors])


@WEIGHT_INITIALIZERS.register_module(name='PriorBias')
class PriorBiasInit:
    """Writes a head's `prior_bias()` to its last class conv, for each shape of anchor.

    As part of `init_cfg` it runs before any `Pretrained` entry, so loaded weights win.

    A softmax head gets the same class biases as in stock, and a bias of 0 for background. Each of
    its C classes then starts at pi / (1 - pi + C * pi), which is below pi: 0.0056 for 80 classes
    and pi = 0.01. Stock gives background the classes' bias too, and so starts at 1 / (C + 1).
    """

    def __call__(self, head: Head) -> None:
        bias = head.prior_bias()
        background_channels = head.cls_out_channels - len(bias)  # A softmax head has one.
        bias = nn.functional.pad(bias, (0, background_channels))
        assert head.retina_cls.bias is not None
        with torch.no_grad():
            head.retina_cls.bias.copy_(bias.repeat(head.num_base_priors))


def score_floor(prior_prob: Prior, classes: int) -> float:
    """The sum of the classes' priors, which is the expected share of object anchors.

    The Sampling-Free paper (Chen et al., 2019) uses this sum as the score threshold. It is
    what a fresh sigmoid head's scores add up to. A softmax head's add up to less.
    """
    priors = prior_bias(prior_prob, classes).sigmoid()
    floor = float(priors.sum())
    if floor >= 1:
        raise UserError(
            f"score_thr='prior' comes to {floor:.3g}, so nothing would be found. Use it with "
            "prior_prob='data'."
        )
    return floor


def stored_prior(checkpoint: Mapping[str, Any]) -> Prior:
    """The `prior_prob` in a checkpoint's own config, if it has one."""
    try:
        return checkpoint['config']['model']['bbox_head']['prior_prob']
    except (KeyError, TypeError):
        return None


def settle_prior(model_cfg: Any, counted: Prior) -> None:
    """In a detector's config, replace `prior_prob='data'` and `score_thr='prior'` with numbers.

    Args:
        counted: The prior that was counted on the training data, if it is known.
    """
    head_cfg = model_cfg.get('bbox_head')
    test_cfg = model_cfg.get('test_cfg') or {}
    if not isinstance(head_cfg, dict):
        return
    if counted and head_cfg.get('prior_prob') == FROM_DATA:
        head_cfg['prior_prob'] = counted
    if test_cfg.get('score_thr') == FROM_PRIOR:
        prior_prob = head_cfg.get('prior_prob', DEFAULT_PRIOR)
        test_cfg['score_thr'] = score_floor(prior_prob, head_cfg['num_classes'])


def _by_class(prior_prob: Prior, classes: int) -> list[float]:
    """Each class's pi. Raises a UserError if `prior_prob` does not give them."""
    if prior_prob == FROM_DATA:
        raise UserError(
            "prior_prob='data' has not been counted here. `retina train` counts it, and stores the "
            "number in its checkpoints. Another runner needs dict(type='CountedPriorHook') in "
            'custom_hooks. Or give the number that the training log shows.'
        )
    priors: Any = list(prior_prob) if isinstance(prior_prob, Sequence) else [prior_prob] * classes
    if not all(isinstance(pi, int | float) and 0 < pi < 1 for pi in priors):
        raise UserError(f'prior_prob must lie strictly between 0 and 1, not {prior_prob!r}.')
    if len(priors) != classes:
        raise UserError(f'prior_prob has {len(priors)} values, but there are {classes} classes.')
    return priors
