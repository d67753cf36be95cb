"""Trying training steps on a copy of the model, in one process alone."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from mmengine.dataset import pseudo_collate
from torch import Tensor, nn

from retina_plugin.compat.process_state import kept_state
from retina_plugin.compat.training import without_other_ranks
from retina_plugin.engine.fitting.card import Card
from retina_plugin.engine.seeded_batches import seed_host
from retina_plugin.errors import may_be_out_of_memory

Sample = dict[str, Any]  # As `PackDetInputs` gives it.

# The loss scaler starts at 2 ** 16 and backs off, so an overflow there alone is no fault.
_LOSS_SCALES = (2.0**16, 2.0**12, 2.0**8, 2.0**4, 1.0)
_LOSS_TOLERANCE = 0.05
_LEAST_COSINE = 0.9  # Between the two gradients.
_BOXES = 100  # In a crowded image.
_LATER_COPIES = 3  # Of the trained weights: the optimiser's two moments, and DDP's buckets.


class TrialFailed(Exception):
    """A step raised an error. The run may yet train, as the model has none of its hooks here."""


class Trial:
    """It changes neither the model that it is given nor the random number generators."""

    def __init__(self, model: nn.Module, card: Card) -> None:
        self.model: Any = copy.deepcopy(model).to(card.device)
        self.model.train()
        self.card = card
        self._weights = [weight for weight in self.model.parameters() if weight.requires_grad]

    def float16_problem(self, samples: Sequence[Sample]) -> str | None:
        """How float16 departs from float32 on this batch, if it does.

        Raises:
            TrialFailed: A step could not be run, other than for want of memory in float32.
        """
        try:
            true_loss, true_gradient = self._loss_and_gradient(samples, 'float32')
        except TrialFailed as failure:
            if _ran_out(failure):  # Then float32 is no way out.
                return None
            raise
        if not (math.isfinite(true_loss) and true_gradient.isfinite().all()):
            return None  # The first step says what is wrong.
        for scale in _LOSS_SCALES:
            loss, gradient = self._loss_and_gradient(samples, 'float16', scale)
            if not math.isfinite(loss):
                return 'its loss is not finite'
            if gradient.isfinite().all():
                break
        else:
            return 'its gradient is not finite at any loss scale'
        if not math.isclose(loss, true_loss, rel_tol=_LOSS_TOLERANCE):
            return f'its loss is {loss:.4g}, against {true_loss:.4g}'
        cosine = float(torch.cosine_similarity(gradient, true_gradient, dim=0))
        if true_gradient.any() and cosine < _LEAST_COSINE:
            return f'its gradient points another way (cosine {cosine:.2f})'
        return None

    def largest_batch(self, sample: Sample, precision: str, most: int, share: float) -> int:
        """How many copies of the sample, from 1 to `most`, train in that share of the card.

        Raises:
            TrialFailed: A step could not be run, other than for want of memory.
        """
        fits = partial(self._fits, sample=sample, precision=precision, share=share)
        if most == 1 or fits(most):
            return most
        known_to_fit = 1
        known_too_large = most
        while known_too_large - known_to_fit > 1:
            middle = (known_to_fit + known_too_large) // 2
            if fits(middle):
                known_to_fit = middle
            else:
                known_too_large = middle
        return known_to_fit

    def _fits(self, batch_size: int, sample: Sample, precision: str, share: float) -> bool:
        samples = [copy.deepcopy(sample) for _ in range(batch_size)]
        self.model.zero_grad()
        self.card.tidy()
        room = share * self.card.usable_memory()
        try:
            # Measured, as some drivers spill into the host's memory and never run out.
            peak = self.card.peak_memory(partial(self._step, samples, precision))
        except TrialFailed as failure:
            if _ran_out(failure):
                return False
            raise
        later = _LATER_COPIES * sum(weight.nbytes for weight in self._weights)
        return peak + later <= room

    def _loss_and_gradient(
        self, samples: Sequence[Sample], precision: str, scale: float = 1.0
    ) -> tuple[float, Tensor]:
        self.model.zero_grad()
        loss = self._step(copy.deepcopy(samples), precision, scale)
        parts = [
            torch.zeros_like(weight) if weight.grad is None else weight.grad
            for weight in self._weights
        ]
        return loss, torch.cat([part.flatten() for part in parts]) / scale

    def _step(self, samples: Sequence[Sample], precision: str, scale: float = 1.0) -> float:
        # A rank that ran out of memory would leave the others waiting in the loss's all-reduce.
        with kept_state(), without_other_ranks(), _as_trial_failure():
            # Its search for algorithms takes what memory is free, which would count as the peak.
            torch.backends.cudnn.benchmark = False
            seed_host(0)  # Dropout and sampling must draw the same in both precisions.
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed(0)
            casts = precision != 'float32'
            dtype = getattr(torch, precision) if casts else None
            with torch.autocast(self.card.device, dtype, enabled=casts):
                batch = self.model.data_preprocessor(pseudo_collate(samples), training=True)
                loss, _ = self.model.parse_losses(self.model(**batch, mode='loss'))
            (loss * scale).backward()
            return float(loss.detach())


@contextmanager
def _as_trial_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        first_line = str(error).partition('\n')[0]
        raise TrialFailed(f'a trial step raised {type(error).__name__}: {first_line}') from error


def _ran_out(failure: TrialFailed) -> bool:
    return may_be_out_of_memory(failure.__cause__ or failure)


def worst_case(samples: Sequence[Sample], side: int) -> Sample:
    """A real sample, with whatever fields the model needs, made as large and crowded as any."""
    sample = copy.deepcopy(max(samples, key=lambda one: len(one['data_samples'].gt_instances)))
    channels = len(sample['inputs'])
    sample['inputs'] = sample['inputs'].new_full((channels, side, side), 127)
    labels = sample['data_samples']
    labels.set_metainfo(dict(img_shape=(side, side)))
    if count := len(labels.gt_instances):
        labels.gt_instances = labels.gt_instances[torch.arange(max(count, _BOXES)) % count]
    return sample
