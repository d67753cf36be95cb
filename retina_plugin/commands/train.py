"""`retina train`: from options to a config, and from that to a trained model."""

from dataclasses import replace
from pathlib import Path

from mmengine import Config

from retina_plugin.choices import WINDOWS_CONFIG
from retina_plugin.commands import resuming, unlabelled
from retina_plugin.commands.records.train import Train
from retina_plugin.commands.trained import Trained, outcome_of
from retina_plugin.config import training
from retina_plugin.config.build import find_config
from retina_plugin.engine import data_checks, launch
from retina_plugin.engine.checkpoints.folder import require_free
from retina_plugin.engine.running import running
from retina_plugin.modelfile.file import trained_input
from retina_plugin.modelfile.finetune import input_to_keep, recipe_for


def run(options: Train) -> Trained:
    options, kept = _with_kept_flags(options)
    flags = resuming.flags_to_save(options)

    found, options = _find(options)
    if launch.is_first_rank(options.launcher):
        require_free(Path(found.work_dir))  # Before anything is written there.
    cfg, choices = settle(options, found)

    data_checks.require_data(cfg, ('train', 'val'))
    with running(cfg) as runner:
        runner.flags = flags  # type: ignore[attr-defined]
        for sentence in kept + choices:
            runner.logger.info(sentence)
        runner.train()
        return outcome_of(runner, unlabelled.with_labelled_data(options), Path(cfg.work_dir))


def main(options: Train) -> int:
    options.call()  # The summary is the end of the log.
    return 0


def build_config(options: Train, base: Config | None = None, split: str | None = None) -> Config:
    """The config to train with. See `settle`."""
    return settle(options, base, split)[0]


def settle(
    options: Train, base: Config | None, split: str | None = None
) -> tuple[Config, list[str]]:
    """The config to train with, and sentences on what was chosen.

    Args:
        base: The config to change, in place of the one that the options name.
        split: The split of `options.data` to test on.
    """
    cfg = find_config(options, 'train', base)
    options = unlabelled.with_teachers_labels(options, cfg.work_dir)
    cfg = training.override(cfg, options, split)
    resumed = resuming.checkpoint_to_resume(options, cfg.work_dir)
    resumed_input = trained_input(resumed) if resumed else None
    fine_tuned_input = None if resumed else input_to_keep(cfg.get('load_from'))
    cfg, choices = training.fit_to_data(cfg, options, resumed_input, fine_tuned_input)
    return training.fit_to_device(cfg, options), choices


def _with_kept_flags(options: Train) -> tuple[Train, list[str]]:
    if not options.resume:
        return options, []
    work_dir = options.work_dir or _find(options)[0].work_dir
    checkpoint = resuming.checkpoint_to_resume(options, work_dir)
    if not (checkpoint or options.config or options.work_dir or options.load_from):
        # Such a run of release 0.3 is in the folder that is named after its default config.
        earlier_dir = _find(replace(options, config=WINDOWS_CONFIG))[0].work_dir
        checkpoint = resuming.checkpoint_to_resume(options, earlier_dir)
    return resuming.with_kept_flags(options, checkpoint) if checkpoint else (options, [])


def _find(options: Train) -> tuple[Config, Train]:
    """With no config named, weights to start from bring their own network and input."""
    base = None
    if options.load_from and not options.config:
        base, kept = recipe_for(options.load_from, options.input)
        options = replace(options, tile=kept.tile, bands=kept.bands, image_size=kept.size)
    return find_config(options, 'train', base), options
