"""Keeping the prior when a config has its own `init_cfg`, or a subclass its own `init_weights`."""

import math
from collections.abc import Iterator
from typing import Any

from mmengine.logging import print_log

from retina_plugin.errors import UserError
from retina_plugin.models.prior import DEFAULT_PRIOR, Prior, PriorBiasInit

# General initialisers leave a bias of 0, or a small random one. A prior of 0.25 is already -1.1.
_NEUTRAL_BIAS = 1.0


def with_prior(init_cfg: Any, prior_prob: Prior) -> tuple[list[dict], Prior]:
    """`init_cfg` with the prior added, and the prior that holds.

    A stock config states its prior as a bias in `init_cfg`. That is kept.

    Raises:
        UserError: `init_cfg` and `prior_prob` both set a prior, and disagree.
    """
    steps = _as_list(init_cfg)
    for stated in _stated_priors(steps):
        if prior_prob not in (DEFAULT_PRIOR, stated):
            raise UserError(
                f'prior_prob is {prior_prob}, but init_cfg gives retina_cls a prior of {stated}. '
                'Remove one of them.'
            )
        prior_prob = stated
    return [*steps, {'type': 'PriorBias'}], prior_prob


def init_weights_keeping_prior(head: Any, *args: Any, **kwargs: Any) -> None:
    """Run a subclass's `init_weights`, and write the prior if that left a bias that holds none.

    A prior of its own, and trained weights that it loads, are kept.
    """
    type(head).init_weights(head, *args, **kwargs)
    bias = head.retina_cls.bias
    if head.prior_prob is None or bias is None or bias.abs().max() >= _NEUTRAL_BIAS:
        return
    PriorBiasInit()(head)
    print_log(
        f"{type(head).__name__}.init_weights left no prior in retina_cls's bias, so "
        f'prior_prob={head.prior_prob} is written there. For none, set prior_prob=None.',
        'current',
    )


def _stated_priors(steps: list[dict]) -> Iterator[float]:
    for step in steps:
        for override in _as_list(step.get('override')):
            if override.get('name') != 'retina_cls':
                continue
            if override.get('bias_prob'):
                yield override['bias_prob']
            elif 'bias' in override:
                yield 1 / (1 + math.exp(-override['bias']))


def _as_list(value: Any) -> list[dict]:
    """MMEngine takes one dict, several, or None."""
    if isinstance(value, dict):
        return [value]
    return list(value or ())
