"""`retina predict`: from images, videos or a camera to files of boxes."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from retina_plugin.about import VERSION
from retina_plugin.commands.records.predict import Predict
from retina_plugin.data.demo import DEMOS, demo_folder
from retina_plugin.errors import Stopped, UserError
from retina_plugin.messages import warn
from retina_plugin.outputs import recorded
from retina_plugin.runtime.job_folder import UNFINISHED, JobSettings, checksum
from retina_plugin.runtime.results import SOME_SKIPPED
from retina_plugin.toolkit.predict.claim import claimed
from retina_plugin.toolkit.predict.detector import Detector
from retina_plugin.toolkit.predict.file_names import DRAWN, LABELS, TRACKS_FILE
from retina_plugin.toolkit.predict.inputs import Input, find_inputs
from retina_plugin.toolkit.predict.job import Job
from retina_plugin.toolkit.predict.options import Detecting
from retina_plugin.toolkit.predict.summary import Summary

# A resumed job may differ in these. Its model, config and inputs are compared by content.
_NO_SETTINGS = ('checkpoint', 'config', 'inputs', 'out', 'resume', 'device', 'batch_size')


def run(options: Predict) -> Summary:
    out = Path(options.out)
    given = [_demo_or(text) for text in options.inputs]
    sources = find_inputs(given, out / DRAWN, _earlier_outputs(out))
    _check_outputs_fit(options, sources)
    with claimed(out):
        detector = Detector(**options.given(Detecting))
        if options.track:
            detector.require_tracking()
        job = Job(detector, sources, options, out, _settings(options))
        summary = job.run(options.resume, also_read=[options.checkpoint, options.font])
    if summary.capped:
        warn(
            f'The cap of {detector.max_detections} detections may have cut off confident ones '
            f'in {len(summary.capped):,} of the files, such as {summary.capped[0]}. '
            f'{detector.cap_advice}'
        )
    if summary.skipped:
        warn(f'{summary.skipped:,} of {len(sources):,} files could not be read and were skipped.')
    return summary


def main(options: Predict) -> int:
    with _kill_as_ctrl_c():
        summary = options.call()
    print(summary)
    return SOME_SKIPPED if summary.skipped or summary.broken else 0


def _demo_or(given: str) -> str:
    """The name of a demo data set stands for its validation images, unless it is a real path."""
    is_demo = given in DEMOS and not Path(given).exists()
    return str(demo_folder(DEMOS[given]) / 'val') if is_demo else given


def _earlier_outputs(out: Path) -> Iterator[Path]:
    """The files that earlier jobs left in the folder, which are not inputs."""
    for folder in (out, *out.glob(f'{LABELS}*')):
        yield from (folder / name for name in recorded(folder, 'predict'))
    yield from (out / UNFINISHED).rglob('*')


def _check_outputs_fit(options: Predict, sources: Sequence[Input]) -> None:
    """Refuse an output that none of the inputs can give, and warn of those that it leaves out."""
    video = next((source.name for source in sources if source.has_frames), None)
    still = next((source.name for source in sources if not source.has_frames), None)
    if video and (options.geojson or (options.coco and not still)):
        flag = '--geojson' if options.geojson else '--coco'
        raise UserError(
            f'{flag} needs one image in each file, and {video} is a video, an animation '
            'or a TIFF of several pages.'
        )
    if video and options.coco:
        warn(f'The data set from --coco leaves out files with frames, such as {video}.')
    if options.track and not video:
        raise UserError(
            '--track needs a video, an animation or a TIFF of several pages, and these are '
            'still images. If they are frames, use Detector.stream(files, track=True).'
        )
    if options.track and still:
        warn(f'{TRACKS_FILE} and its counts leave out still images, such as {still}.')


def _settings(options: Predict) -> JobSettings:
    """All that the outputs depend on, but for the inputs."""
    names = [name for name in options.options() if name not in _NO_SETTINGS]
    return {
        'The program': '`retina predict`',
        'The model': checksum(options.checkpoint),
        '--config': checksum(options.config),
        **{options.spelt(name): getattr(options, name) for name in names},
        "retina's version": VERSION,
    }


@contextmanager
def _kill_as_ctrl_c() -> Iterator[None]:
    """A plain `kill`, as from Docker or a cluster's scheduler, stops the job as cleanly."""

    def stop(number: int, _: object) -> NoReturn:
        raise Stopped(128 + number)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
