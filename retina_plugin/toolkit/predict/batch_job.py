"""Running a detector over a job's inputs, from where its journal ends."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from retina_plugin.messages import warn
from retina_plugin.progress import progress
from retina_plugin.toolkit.predict.detections import Detections
from retina_plugin.toolkit.predict.detector import Detector
from retina_plugin.toolkit.predict.inputs import Input
from retina_plugin.toolkit.predict.journal import Journal
from retina_plugin.toolkit.predict.prediction import Prediction
from retina_plugin.toolkit.predict.reading import Loaded, Reader, Unreadable
from retina_plugin.toolkit.predict.saving import Saver
from retina_plugin.toolkit.predict.tile_journal import TileJournal
from retina_plugin.toolkit.video.frames import BrokenVideo
from retina_plugin.toolkit.video.tracking.tracker import Moment, follow

_Result = tuple[Prediction, Loaded]


def detect_the_rest(
    detector: Detector,
    sources: Sequence[Input],
    journal: Journal,
    tiles: TileJournal,
    reader: Reader,
    saver: Saver,
    track: bool,
) -> None:
    """Save a result for each image and frame that the journal lacks.

    A video that the journal ends in is read again from its start, for its tracks and its drawn
    copy. The frames that were done take their boxes from the journal, and not from the network.
    """
    first, frames_done = _resume_point(journal, sources)
    of_first = (earlier.found for earlier in journal if earlier.source.number == first)
    earlier_boxes = itertools.islice(of_first, frames_done)
    is_live = sources[0].is_camera
    with (
        closing(reader.read(itertools.islice(sources, first, None), is_live)) as read,
        progress('Detecting', total=len(sources), initial=first, hidden=len(sources) == 1) as bar,
    ):
        results = _detected(detector, tiles, _readable(read, saver), earlier_boxes, is_live)
        if track:
            results = _tracked(results)
        for prediction, loaded in results:
            saver.save(prediction, loaded, is_new=frames_done <= 0)
            frames_done -= 1
            bar.update(prediction.source.number - bar.n)
            del loaded  # As in `_readable`.
        bar.update(len(sources) - bar.n)


def _resume_point(journal: Journal, sources: Sequence[Input]) -> tuple[int, int]:
    """The number of the first input to read, and how many of its frames are done."""
    last = None
    count = 0
    for number, predictions in itertools.groupby(journal.input_numbers()):
        last = number
        count = sum(1 for _ in predictions)
    if last is None:
        return 0, 0
    return (last, count) if sources[last].has_frames else (last + 1, 0)


def _readable(read: Iterable[Loaded | Unreadable], saver: Saver) -> Iterator[Loaded]:
    """Any other file is named in a warning, and noted in the journal."""
    for item in read:
        if isinstance(item, Loaded):
            yield item
        else:
            is_partly_read = isinstance(item.error, BrokenVideo)
            warn(str(item.error) if is_partly_read else f'Skipped: {item.error}')
            saver.note_damage(item.source)
        del item  # Or its pixels would be held while the next image is read.


def _detected(
    detector: Detector,
    tiles: TileJournal,
    images: Iterator[Loaded],
    earlier: Iterable[Detections],
    is_live: bool,
) -> Iterator[_Result]:
    """Each image with its boxes: first those of `earlier`, and then the network's."""
    waiting: deque[Loaded] = deque()

    def take_view(loaded: Loaded) -> Any:
        tiles.start(loaded)
        waiting.append(replace(loaded, view=None))
        return loaded.view

    def result(found: Detections, loaded: Loaded) -> _Result:
        return Prediction(loaded.source, loaded.size, found, loaded.frame, loaded.shot), loaded

    yield from map(result, earlier, images)
    bar = partial(progress, 'Tiles')
    for found in detector.results(map(take_view, images), singly=is_live, look=tiles, bar=bar):
        yield result(found, waiting.popleft())


def _tracked(results: Iterable[_Result]) -> Iterator[_Result]:
    """Each file of frames is tracked by itself."""

    def with_moment(result: _Result) -> tuple[Moment, _Result]:
        prediction, loaded = result
        assert loaded.scene and loaded.frame
        return Moment(prediction.found, loaded.scene, loaded.frame.time), result

    for source, of_source in itertools.groupby(results, lambda result: result[0].source):
        if not source.has_frames:
            yield from of_source
            continue
        for found, alive, (prediction, loaded) in follow(map(with_moment, of_source)):
            yield replace(prediction, found=found, alive=alive), loaded
