"""Choosing the precision and the batch for a runner, before its optimiser is built."""

from collections.abc import Mapping
from typing import Any

from retina_plugin.compat.process_state import kept_state
from retina_plugin.engine.checkpoints.settings import saved_settings
from retina_plugin.engine.data_checks import classes_of
from retina_plugin.engine.extension import RunExtension
from retina_plugin.engine.fitting.card import current_card
from retina_plugin.engine.fitting.choice import (
    BATCH,
    PRECISION,
    apply_choice,
    choice_to_resume,
    choose_for_card,
)
from retina_plugin.engine.parts import hooks_of
from retina_plugin.engine.seeded_batches import seed_host
from retina_plugin.engine.starting import model_for_trials

_IMAGES_COMPARED = 2


def choose_for_run(runner: Any, checkpoint: Mapping[str, Any] | None, source: str) -> None:
    """Write the batch and precision into `runner.cfg`, and log them. All ranks must call it.

    Args:
        checkpoint: What the run resumes or starts from, as read from `source`.
    """
    cfg = runner.cfg
    card = current_card()
    if hooks_of(runner, RunExtension):  # They take memory that a trial does not see.
        cfg.left_to_card = [setting for setting in cfg.left_to_card if setting != BATCH]
    if runner.resumed_from and checkpoint:
        choice = choice_to_resume(cfg, saved_settings(checkpoint), card)
    elif card and {BATCH, PRECISION} & set(cfg.left_to_card):
        dataset = runner.train_dataloader.dataset
        model = model_for_trials(cfg, checkpoint, source, classes_of(dataset))
        with kept_state():
            seed_host(0)
            samples = [dataset[index] for index in range(min(_IMAGES_COMPARED, len(dataset)))]
        choice = choose_for_card(cfg, model, card, samples, len(dataset))
    else:
        return
    apply_choice(cfg, choice)
    for note in choice.notes:
        runner.logger.info(note)
