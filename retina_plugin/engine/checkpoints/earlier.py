"""Moving aside the files of an earlier run, so that none is overwritten or taken for ours."""

from collections.abc import Sequence
from pathlib import Path

import torch
from mmengine.runner import Runner

from retina_plugin.engine.checkpoints import folder as layout

_BEST = ('model.pth', 'metrics.json')


def make_way(runner: Runner, folders: Sequence[layout.CheckpointFolder]) -> None:
    """Before the first step, move what is not this run's past into a subfolder, and say so."""
    work_dir = Path(runner.work_dir)
    places = list(dict.fromkeys(folder.folder for folder in folders))
    for place in (*places, work_dir):
        layout.remove_partial_files(place)
    in_the_way = _in_the_way(runner, folders)
    if getattr(runner, 'validation_changed', False):  # They were the best on other data.
        in_the_way += _matching(runner, places, 'best_*.pth')

    for place in places[1:]:  # Each hook's files stay on its own disk.
        if moved := layout.set_aside([path for path in in_the_way if path.parent == place], place):
            runner.logger.warning(f'Moved files of an earlier run to {moved}.')
    moved = layout.set_aside(in_the_way, places[0])
    earlier = sorted(path.parent for path in places[0].glob('earlier_*/*.pth'))
    if moved:
        hint = '' if runner.iter else f' To carry on with it: --resume --work-dir {moved}'
        runner.logger.warning(f'Moved files of an earlier run to {moved}.{hint}')
    elif runner.cfg.get('resume') and earlier:
        runner.logger.warning(
            f'This folder also holds an earlier run. To carry on with that one: --resume '
            f'--work-dir {earlier[-1]}'
        )


def _is_input(runner: Runner, path: Path) -> bool:
    given = runner.cfg.get('load_from')
    return bool(given) and path.resolve() == Path(given).expanduser().resolve()


def is_own(runner: Runner, path: Path) -> bool:
    """Whether this run wrote a checkpoint, before or since it was resumed, and wasn't given it."""
    saved = layout.peek(path)
    same_run = saved and 'format_version' in saved and saved['meta'].get('seed') == runner.seed
    return bool(same_run) and not _is_input(runner, path)


def _has_own_model(runner: Runner) -> bool:
    """Whether the run that is being resumed wrote `model.pth`. Release 0.1 noted no seed in it."""
    try:
        saved = torch.load(Path(runner.work_dir, _BEST[0]), 'cpu', weights_only=True, mmap=True)
        return 'step' in saved['metrics'] and saved['meta'].get('seed', runner.seed) == runner.seed
    except Exception:
        return False


def _in_the_way(runner: Runner, folders: Sequence[layout.CheckpointFolder]) -> list[Path]:
    work_dir = Path(runner.work_dir)
    source = getattr(runner, 'resumed_from', None)
    saved = [path for folder in folders for path in folder.saved()]
    if source and Path(source).resolve() in map(Path.resolve, saved):
        later = [path for folder in folders for path in _later(folder, Path(source))]
        return later if _has_own_model(runner) else [*later, *(work_dir / name for name in _BEST)]
    if runner.iter and not source:  # A stock runner resumed, and doesn't say from which file.
        return []
    places = [folder.folder for folder in folders]
    others = _matching(runner, places, 'epoch_*.pth', 'iter_*.pth', 'best_*.pth')
    return [*saved, *others, *(work_dir / name for name in layout.RESULTS)]


def _later(folder: layout.CheckpointFolder, source: Path) -> list[Path]:
    """The folder's checkpoints that were saved after `source`, which may be another hook's."""
    saved = folder.saved()
    resolved = [path.resolve() for path in saved]
    if source.resolve() in resolved:
        return saved[resolved.index(source.resolve()) + 1 :]
    return [path for path in saved if _step_of(path) > _step_of(source)]


def _step_of(path: Path) -> int:
    checkpoint = layout.peek(path)
    return checkpoint['meta']['iter'] if checkpoint else -1


def _matching(runner: Runner, places: Sequence[Path], *patterns: str) -> list[Path]:
    found = [path for place in places for pattern in patterns for path in place.glob(pattern)]
    return [path for path in found if not _is_input(runner, path)]
