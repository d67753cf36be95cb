"""`retina predict`: from files of images and videos to files of boxes."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from retina_plugin.commands.records.predict import Predict
from retina_plugin.data.demo import DEMOS, demo_folder
from retina_plugin.errors import UserError
from retina_plugin.messages import warn
from retina_plugin.outputs import OutputFolder, recorded
from retina_plugin.toolkit.labelling.labels import labels_writer
from retina_plugin.toolkit.maps.geojson import geojson_writer, locate
from retina_plugin.toolkit.predict import pictures, writers
from retina_plugin.toolkit.predict.batch_job import Summary, predictions
from retina_plugin.toolkit.predict.detector import Detector
from retina_plugin.toolkit.predict.file_names import (
    COCO_FILE,
    COUNTS_FILE,
    CROPS,
    CSV_FILE,
    DRAWN,
    GEOJSON_FILE,
    JSON_FILE,
    LABELS,
    RANKING_FILE,
    TRACKS_FILE,
)
from retina_plugin.toolkit.predict.inputs import Input, find_inputs
from retina_plugin.toolkit.predict.options import Detecting
from retina_plugin.toolkit.predict.painter import Painter
from retina_plugin.toolkit.video.tracking.table import tracks_writer

_SOME_SKIPPED = 3  # The exit status when the outputs lack an image or frames that were unreadable.


def run(options: Predict) -> Summary:
    out = Path(options.out)
    written = [at / name for at in (out, out / LABELS) for name in recorded(at, 'predict')]
    sources = find_inputs([_demo_or(each) for each in options.inputs], out / DRAWN, written)
    videos = [each.name for each in sources if each.has_frames]
    if videos and (options.geojson or (options.coco and len(videos) == len(sources))):
        flag = '--geojson' if options.geojson else '--coco'
        raise UserError(
            f'{flag} needs one image in each file, and {videos[0]} is a video, an animation '
            'or a TIFF of several pages.'
        )
    if videos and options.coco:
        warn(f'The data set from --coco leaves out files with frames, such as {videos[0]}.')
    if options.track and not videos:
        raise UserError(
            '--track needs a video, an animation or a TIFF of several pages, and these are '
            'still images. If they are frames, use Detector.stream(files, track=True).'
        )
    if options.track and (stills := [each.name for each in sources if not each.has_frames]):
        warn(f'{TRACKS_FILE} and its counts leave out still images, such as {stills[0]}.')
    detector = Detector(**options.given(Detecting))
    if options.track:
        detector.require_tracking()
    summary = _save(options, detector, sources, out)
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
    print(summary := options.call())
    return _SOME_SKIPPED if summary.skipped or summary.broken else 0


def _save(options: Predict, detector: Detector, sources: Sequence[Input], out: Path) -> Summary:
    """Write the outputs that were asked for, holding a batch of images at a time."""
    classes, sure = detector.classes, list(detector.sure.values())
    videos = [each.has_frames for each in sources]
    summary, opened = Summary(thresholds=detector.thresholds), []

    def add(what: str, name: str, writer: Callable[..., Any], *settings: Any) -> None:
        summary.outputs[what] = out / name
        opened.append(lambda folder: writer(folder / name, *settings))

    add('Boxes', JSON_FILE, writers.json_writer)
    if options.csv:
        add('Table', CSV_FILE, writers.csv_writer, any(videos), options.track)
    if options.counts:
        add('Counts', COUNTS_FILE, writers.counts_writer, classes, any(videos))
    if options.track:
        summary.objects = Counter()
        add('Objects', TRACKS_FILE, tracks_writer, summary.objects)
    if options.geojson:
        same = detector.rules.same_object
        add('Map layer', GEOJSON_FILE, geojson_writer, locate(sources), same, summary.discount)
    if options.coco:
        add('Data set, for --data', COCO_FILE, writers.coco_writer, classes, sure)
    if not all(videos):
        add('Images to label next', RANKING_FILE, writers.ranking_writer, sure)
    names = [path.name for path in summary.outputs.values()]
    if not options.no_pictures:
        drawn = pictures.drawn_names(sources)
        names += [f'{DRAWN}/{name}' for name in drawn.values()]
        add('Pictures', DRAWN, pictures.drawn_writer, drawn, _painter(options, classes))
    read = [options.checkpoint, options.font, *(each.path for each in sources)]
    if options.crops:
        names.append(f'{CROPS}/')
        add('Crops', CROPS, pictures.crop_writer, classes)
    if options.labels:
        summary.outputs['Labels to correct'] = labels = out / LABELS
        opened.append(lambda _: labels_writer(labels, str(options.labels), detector, sources))

    drawing, with_pixels = not options.no_pictures, options.crops or bool(options.labels)
    found = predictions(
        detector, sources, summary, options.frame_step, drawing, with_pixels, options.track
    )
    with OutputFolder(out, 'predict', names, inputs=read) as folder, ExitStack() as stack:
        writes = [stack.enter_context(writer(folder)) for writer in opened]
        for prediction in stack.enter_context(closing(found)):
            for write in (*writes, summary.count):
                write(prediction)
            del prediction  # Or its pixels would be held while the next image is read.
        if not summary.images and not summary.frames:
            raise UserError('None of the files could be read, so nothing was written.')
    return summary


def _painter(options: Predict, classes: Sequence[str]) -> Painter:
    painter = Painter(classes, options.font, options.hide_labels)
    if painter.unwritable:
        warn(
            f'No font here can write {painter.unwritable[:5]}, so the pictures give the '
            'category_id instead. Choose one with --font.'
        )
    return painter


def _demo_or(given: str) -> str:
    """The name of a demo data set stands for its validation images, unless it is a real path."""
    is_demo = given in DEMOS and not Path(given).exists()
    return str(demo_folder(DEMOS[given]) / 'val') if is_demo else given
