"""Saving each result behind the network's back: its pictures, and then its line in the journal."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from retina_plugin.runtime.ahead import worker_count
from retina_plugin.runtime.images.raster import Raster
from retina_plugin.toolkit.predict.inputs import Input
from retina_plugin.toolkit.predict.journal import Journal
from retina_plugin.toolkit.predict.pictures import Drawings
from retina_plugin.toolkit.predict.prediction import Prediction
from retina_plugin.toolkit.predict.reading import Loaded

# Saves files that are made from an image's own pixels, and gives their paths.
PixelSaver = Callable[[Prediction, Raster], list[Path]]


class Saver:
    """Worker threads draw and encode. One more thread keeps the journal and a video in order.

    Leaving the `with` block finishes all that was handed over, also after Ctrl-C.

    Args:
        folder: The job's, in which all the files lie.
        one_at_a_time: Wait for each image, as two might not fit in memory.

    Attributes:
        saved: How many images and frames it has added to the journal.
    """

    def __init__(
        self,
        folder: Path,
        journal: Journal,
        drawings: Drawings | None,
        pixel_savers: Sequence[PixelSaver],
        one_at_a_time: bool,
    ) -> None:
        self._folder = folder
        self._journal = journal
        self._drawings = drawings
        self._pixel_savers = pixel_savers
        self._most_pending = 0 if one_at_a_time else 2 * worker_count()
        self._workers = ThreadPoolExecutor(worker_count())
        self._in_order = ThreadPoolExecutor(1)
        self._pending: deque[Future] = deque()
        self._has_failed = False
        self.saved = 0

    def __enter__(self) -> 'Saver':
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        closing = self._in_order.submit(self._drawings.end_video) if self._drawings else None
        self._in_order.shutdown()
        self._workers.shutdown()
        if not isinstance(error, Exception):
            self._wait(0)
            if closing:
                closing.result()

    def save(self, prediction: Prediction, loaded: Loaded, is_new: bool = True) -> None:
        """A frame that is not new is in the journal already, and is only drawn in its video."""
        saved = self._workers.submit(self._save_pictures, prediction, loaded, is_new)
        self._queue(self._commit, saved, is_new)

    def note_damage(self, source: Input) -> None:
        self._queue(self._journal.add_damage, source)

    def _queue(self, step: Callable[..., None], *args: Any) -> None:
        self._pending.append(self._in_order.submit(self._unless_failed, step, *args))
        self._wait(self._most_pending)

    def _wait(self, most_pending: int) -> None:
        """Raise here what a finished step raised."""
        while self._pending and (len(self._pending) > most_pending or self._pending[0].done()):
            self._pending.popleft().result()

    def _unless_failed(self, step: Callable[..., None], *args: Any) -> None:
        """The journal must have no gap, so nothing is added after a step that failed."""
        if self._has_failed:
            return
        try:
            step(*args)
        except BaseException:
            self._has_failed = True
            raise

    def _save_pictures(
        self, prediction: Prediction, loaded: Loaded, is_new: bool
    ) -> tuple[Prediction, Image.Image | None]:
        """The prediction with its `files`, and its picture if that is for a video."""
        paths = []
        for_video = None
        if self._drawings and loaded.backdrop:
            if prediction.source.is_video:
                for_video = self._drawings.draw(prediction, loaded.backdrop)
            elif is_new:
                paths.append(self._drawings.save_still(prediction, loaded.backdrop))
        if is_new and loaded.pixels is not None:
            for save in self._pixel_savers:
                paths += save(prediction, loaded.pixels)
        files = {path.relative_to(self._folder).as_posix(): path.stat().st_size for path in paths}
        return replace(prediction, files=files), for_video

    def _commit(self, saved: Future, is_new: bool) -> None:
        prediction, for_video = saved.result()
        if self._drawings:
            # A video is closed before the journal goes past it, as it will not be read again.
            self._drawings.end_video(unless_of=prediction.source)
            if for_video:
                self._drawings.add_frame(prediction, for_video)
        if is_new:
            self._journal.add(prediction)
            self.saved += 1
