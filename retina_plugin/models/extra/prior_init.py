"""Keeping the prior when a config has its own `init_cfg`, or a subclass its own `init_weights`."""

import math
from collections.abc import Iterator
from typing import Any

from mmengine.logging import print_log

from retina_plugin.errors import UserError
from retina_plugin.models.prior import DEFAULT_PRIOR, Prior, PriorBiasInit

# A bias smaller than this is taken to hold no prior. General initialisers leave 0 or a small
# random bias, while even a prior of 0.25 is a bias of -1.1.
_SMALLEST_PRIOR_BIAS = 1.0
_SAME_PRIOR_TOLERANCE = 0.01  # Relative. A config may round its bias, such as -2.94 for 0.05.


def append_prior_step(init_cfg: Any) -> list[dict]:
    """The steps of `init_cfg`, and then one that writes the prior into the class bias."""
    return [*_as_list(init_cfg), {'type': 'PriorBias'}]


def resolve_prior(init_cfg: Any, prior_prob: Prior) -> Prior:
    """The head's prior: the one that `init_cfg` states, or else `prior_prob`.

    MMDetection's configs state the prior as a bias in `init_cfg`. Such a prior wins over a
    `prior_prob` of 0.01, even an explicit one, because configs inherit that from the main config.

    Raises:
        UserError: `init_cfg` states a prior, and `prior_prob` is neither that prior nor 0.01.
    """
    for stated in _stated_priors(_as_list(init_cfg)):
        if prior_prob != DEFAULT_PRIOR and not _is_same_prior(prior_prob, stated):
            raise UserError(
                f'prior_prob is {prior_prob}, but init_cfg gives retina_cls a prior of {stated}. '
                'Remove one of them.'
            )
        prior_prob = stated
    return prior_prob


def init_weights_keeping_prior(head: Any, *args: Any, **kwargs: Any) -> None:
    """Run a subclass's `init_weights`, and write the prior if the class bias is then near 0.

    So a prior that the subclass writes, and trained weights that it loads, are kept.
    """
    type(head).init_weights(head, *args, **kwargs)
    bias = head.retina_cls.bias
    if head.prior_prob is None or bias is None:
        return
    holds_a_prior = bias.abs().max() >= _SMALLEST_PRIOR_BIAS
    if holds_a_prior:
        return
    PriorBiasInit()(head)
    print_log(
        f"{type(head).__name__}.init_weights left no prior in retina_cls's bias, so "
        f'prior_prob={head.prior_prob} is written there. For none, set prior_prob=None.',
        'current',
    )


def _is_same_prior(prior_prob: Prior, stated: float) -> bool:
    if not isinstance(prior_prob, float):
        return False
    return math.isclose(prior_prob, stated, rel_tol=_SAME_PRIOR_TOLERANCE)


def _stated_priors(steps: list[dict]) -> Iterator[float]:
    """The priors that the steps of an `init_cfg` give to the last class conv."""
    for step in steps:
        for override in _as_list(step.get('override')):
            if override.get('name') != 'retina_cls':
                continue
            if override.get('bias_prob'):
                yield override['bias_prob']
            elif 'bias' in override:
                yield 1 / (1 + math.exp(-override['bias']))  # The bias's sigmoid.


def _as_list(value: Any) -> list[dict]:
    """MMEngine takes one dict, several, or None."""
    if isinstance(value, dict):
        return [value]
    return list(value or ())
