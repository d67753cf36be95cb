"""Settling the precision and the batch, where a config's `left_to_card` leaves them open."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mmengine import Config, dist
from torch import nn

from retina_plugin.config import flags
from retina_plugin.config.longest_side import longest_side
from retina_plugin.config.lookup import type_name
from retina_plugin.engine.fitting.card import Card
from retina_plugin.engine.fitting.trial import Sample, Trial, TrialFailed, worst_case
from retina_plugin.engine.optim import precision_of
from retina_plugin.errors import UserError
from retina_plugin.messages import counted

PRECISION = 'precision'
BATCH = 'train_dataloader.batch_size'


@dataclass(frozen=True)
class AutoBatch:
    """A config's `auto_batch`.

    Attributes:
        memory: The share of the card that a step may take. The rest is for fragmentation.
        steps: The batch grows only as far as leaves the run this many steps.
    """

    memory: float = 0.85
    steps: int = 1000

    @classmethod
    def of(cls, cfg: Config) -> 'AutoBatch':
        rule = cls(**cfg.auto_batch) if isinstance(cfg.auto_batch, Mapping) else cls()
        are_numbers = all(isinstance(value, int | float) for value in (rule.memory, rule.steps))
        if not (are_numbers and 0 < rule.memory <= 1 and rule.steps >= 1):
            raise UserError('auto_batch takes a memory above 0 and up to 1, and steps from 1 up.')
        return rule


@dataclass(frozen=True)
class Choice:
    """Each rank's batch, the name of the dtype to train in, and sentences on why."""

    batch_size: int
    precision: str
    notes: list[str] = field(default_factory=list)


def choose_for_card(
    cfg: Config, model: nn.Module, card: Card, samples: Sequence[Sample], images: int
) -> Choice:
    """What suits every rank's card. All ranks must call it.

    Args:
        model: With its starting weights. A copy of it is tried.
        samples: One batch of the training data, on which float16 is compared with float32. The
            batch is tried with one of them, enlarged.
        images: How many an epoch has.
    """
    left = cfg.get('left_to_card', ())
    trial = Trial(model, card)
    batch_size = cfg.train_dataloader.get('batch_size', 1)
    precision = precision_of(cfg.optim_wrapper, card.device)
    notes = []
    if PRECISION in left:
        precision, note = _choose_precision(cfg, trial, samples)
        notes.append(note)
    if BATCH in left:
        batch_size, note = _choose_batch(cfg, trial, samples, precision, images)
        notes.append(note)
    del trial
    card.tidy()
    return Choice(batch_size, precision, notes)


def choice_to_resume(cfg: Config, saved: Mapping[str, Any], card: Card | None) -> Choice:
    """The batch and precision that a run had, given the settings in its checkpoint."""
    left = cfg.get('left_to_card', ())
    batch_size = cfg.train_dataloader.get('batch_size', 1)
    if BATCH in left:
        batch_size = (saved.get('train_dataloader') or {}).get('batch_size') or batch_size
    precision = precision_of(cfg.optim_wrapper, card.device if card else 'cpu')
    if PRECISION in left and card:
        wrapper = saved.get('optim_wrapper') or {}
        had_16_bits = 'Amp' in type_name(wrapper) and wrapper.get('dtype') != 'float32'
        precision = _usual_precision(cfg, card) if had_16_bits else 'float32'
    is_news = card or batch_size != cfg.train_dataloader.get('batch_size', 1)
    notes = [f'The run carries on with {counted(batch_size, "image")} a step, in {precision}.']
    return Choice(batch_size, precision, notes if is_news else [])


def apply_choice(cfg: Config, choice: Choice) -> None:
    """Write it into the config, so that checkpoints and the saved config have it."""
    cfg.train_dataloader.batch_size = choice.batch_size
    if PRECISION not in cfg.get('left_to_card', ()):
        return
    if choice.precision == 'float32':
        if precision_of(cfg.optim_wrapper) != 'float32':
            flags.apply_no_amp(cfg)
    elif cfg.optim_wrapper.get('dtype') != 'auto':
        flags.apply_amp(cfg)
        cfg.optim_wrapper.dtype = choice.precision


def _usual_precision(cfg: Config, card: Card) -> str:
    if cfg.optim_wrapper.get('dtype') == 'auto':
        return card.fastest_precision
    return 'float16' if card.has_tensor_cores else 'float32'


def _choose_precision(cfg: Config, trial: Trial, samples: Sequence[Sample]) -> tuple[str, str]:
    card = trial.card
    precision = _usual_precision(cfg, card)
    objection = None
    if not card.has_tensor_cores:
        objection = f'{card.name} has no tensor cores'
    elif precision == 'float16':
        objection = _objection_to_float16(trial, samples)
    ranks = _from_all_ranks((precision, objection), card)
    for _, objection_there in ranks:
        if objection_there:
            return 'float32', f'Training in float32, as {objection_there}.'
    if any(precision_there != precision for precision_there, _ in ranks):
        return 'float32', "Training in float32, as the ranks' cards suit different types."
    return precision, f'Training in {precision}. --no-amp trains in float32.'


def _objection_to_float16(trial: Trial, samples: Sequence[Sample]) -> str | None:
    try:
        problem = trial.float16_problem(samples)
    except TrialFailed as failure:
        return str(failure)
    return problem and f'float16 differs from it on a first batch: {problem}'


def _from_all_ranks(finding: Any, card: Card) -> list[Any]:
    card.tidy()  # NCCL needs memory of its own, and torch's cache may hold all that there is.
    return dist.all_gather_object(finding)


def _choose_batch(
    cfg: Config, trial: Trial, samples: Sequence[Sample], precision: str, images: int
) -> tuple[int, str]:
    written = cfg.train_dataloader.batch_size
    side = longest_side(cfg)
    if side is None:
        return _as_written(written, 'the training pipeline does not show how large an image can be')

    rule = AutoBatch.of(cfg)
    batches_a_step = dist.get_world_size() * cfg.optim_wrapper.get('accumulative_counts', 1)
    total = cfg.auto_scale_lr.base_batch_size
    most = max(1, total // batches_a_step)
    why = f'the recipe is for {total} in all'
    if 'max_epochs' in cfg.train_cfg:
        seen = images * cfg.train_cfg.max_epochs
        for_enough_steps = max(written, int(seen / rule.steps / batches_a_step))
        if for_enough_steps < most:
            most = for_enough_steps
            why = f'more would leave this run under {rule.steps:,} steps'

    found: int | str  # The batch that fits here, or why that is not known.
    try:
        found = trial.largest_batch(worst_case(samples, side), precision, most, rule.memory)
    except TrialFailed as failure:
        found = str(failure)
    ranks = _from_all_ranks(found, trial.card)
    for found_there in ranks:
        if isinstance(found_there, str):
            return _as_written(written, found_there)
    fitting = min(ranks)
    if fitting < most:
        why = f'no more of {side} x {side} px fit on the card'
    chosen = counted(fitting, 'image')
    return fitting, f'Each process takes {chosen} a step, as {why}. --batch-size sets another.'


def _as_written(written: int, why: str) -> tuple[int, str]:
    return written, f'The batch stays at {written}, as {why}. --batch-size sets another.'
