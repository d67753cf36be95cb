"""The prior: a fresh head says "object" with probability pi, so background can't swamp step 1."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.registry import WEIGHT_INITIALIZERS
from torch import Tensor, nn

from retina_plugin.errors import UserError
from retina_plugin.models.targets.protocol import Head

DEFAULT_PRIOR = 0.01
COUNTED = 'data'  # A `prior_prob` that `CountedPriorHook` replaces with a number.
FROM_PRIOR = 'prior'  # A `score_thr` that `score_floor` gives.
Prior = float | Sequence[float] | str | None


def prior_bias(prior_prob: Prior, classes: int) -> Tensor:
    """The (classes,) bias -log((1 - pi) / pi). With no prior it is 0, for a score of 0.5."""
    if prior_prob == COUNTED:
        raise UserError(
            "prior_prob='data' has not been counted here. `retina train` counts it, and stores the "
            "number in its checkpoints. Another runner needs dict(type='CountedPriorHook') in "
            'custom_hooks. Or give the number that the training log shows.'
        )
    priors: Any = list(prior_prob) if isinstance(prior_prob, Sequence) else [prior_prob] * classes
    if prior_prob is None:
        return torch.zeros(classes)
    if not all(isinstance(pi, int | float) and 0 < pi < 1 for pi in priors):
        raise UserError(f'prior_prob must lie strictly between 0 and 1, not {prior_prob!r}.')
    if len(priors) != classes:
        raise UserError(f'prior_prob has {len(priors)} values, but there are {classes} classes.')
    return torch.tensor([-math.log((1 - pi) / pi) for pi in priors])


def score_floor(prior_prob: Prior, classes: int) -> float:
    """Sampling-Free's score threshold: the prior times the classes, or the share of objects."""
    floor = float(prior_bias(prior_prob, classes).sigmoid().sum())
    if floor >= 1:
        raise UserError(
            f"score_thr='prior' comes to {floor:.3g}, so nothing would be found. Use it with "
            "prior_prob='data'."
        )
    return floor


def stored_prior(checkpoint: Mapping[str, Any]) -> Prior:
    """The `prior_prob` in a checkpoint's own config, if it has one."""
    part: Any = checkpoint
    for key in ('config', 'model', 'bbox_head', 'prior_prob'):
        part = part.get(key) if isinstance(part, Mapping) else None
    return part


def settle_prior(model: Any, counted: Prior) -> None:
    """In a detector's config, put numbers for `prior_prob='data'` and `score_thr='prior'`."""
    head, test_cfg = model.get('bbox_head'), model.get('test_cfg') or {}
    if not isinstance(head, dict):
        return
    if counted and head.get('prior_prob') == COUNTED:
        head['prior_prob'] = counted
    if test_cfg.get('score_thr') == FROM_PRIOR:
        prior = head.get('prior_prob', DEFAULT_PRIOR)
        test_cfg['score_thr'] = score_floor(prior, head['num_classes'])


@WEIGHT_INITIALIZERS.register_module(name='PriorBias')
class PriorBiasInit:
    """Writes a head's `prior_bias()` to its last class conv.

    As part of `init_cfg` it runs before any `Pretrained` entry, so loaded weights win.
    """

    def __call__(self, head: Head) -> None:
        bias = head.prior_bias()
        # A softmax head has one more channel, for background.
        bias = nn.functional.pad(bias, (0, head.cls_out_channels - len(bias)))
        assert head.retina_cls.bias is not None
        with torch.no_grad():
            head.retina_cls.bias.copy_(bias.repeat(head.num_base_priors))


def with_prior(init_cfg: Any, prior_prob: Prior) -> tuple[list[dict], Prior]:
    """`init_cfg` with the prior added, and the prior that holds.

    A stock config states its prior as a bias in `init_cfg`. That is kept.

    Raises:
        UserError: `init_cfg` and `prior_prob` both set a prior, and disagree.
    """
    steps = _listed(init_cfg)
    for override in (entry for step in steps for entry in _listed(step.get('override'))):
        if override.get('name') != 'retina_cls' or not {'bias', 'bias_prob'} & set(override):
            continue
        stated = override.get('bias_prob') or 1 / (1 + math.exp(-override.get('bias', 0)))
        if prior_prob not in (DEFAULT_PRIOR, stated):
            raise UserError(
                f'prior_prob is {prior_prob}, but init_cfg gives retina_cls a prior of {stated}. '
                'Remove one of them.'
            )
        prior_prob = stated
    return [*steps, {'type': 'PriorBias'}], prior_prob


def _listed(value: Any) -> list[dict]:
    return [value] if isinstance(value, dict) else list(value or ())
