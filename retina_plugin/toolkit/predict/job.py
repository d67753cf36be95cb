"""A job from its start to its outputs, which can be stopped at any moment and resumed.

It works in `unfinished/`, where each image gets its pictures and a line in the journal. At the end
the tables are written from the journal, and all of it replaces the earlier outputs.
"""

import itertools
import json
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from retina_plugin.errors import UserError
from retina_plugin.files import atomic_write
from retina_plugin.messages import counted, warn
from retina_plugin.outputs import Outputs
from retina_plugin.runtime.job_folder import JOURNAL_FILE, JobFolder, JobSettings
from retina_plugin.toolkit.predict.batch_job import detect_the_rest
from retina_plugin.toolkit.predict.detector import Detector
from retina_plugin.toolkit.predict.file_names import (
    CROPS,
    DRAWN,
    LABEL_IMAGES,
    LABELS,
    TILES,
)
from retina_plugin.toolkit.predict.inputs import Input
from retina_plugin.toolkit.predict.journal import Journal
from retina_plugin.toolkit.predict.painter import Painter
from retina_plugin.toolkit.predict.pictures import Drawings, folder_names, save_crops
from retina_plugin.toolkit.predict.reading import Needs, Reader
from retina_plugin.toolkit.predict.saving import PixelSaver, Saver
from retina_plugin.toolkit.predict.summary import Summary
from retina_plugin.toolkit.predict.tables import Tables
from retina_plugin.toolkit.predict.tile_journal import TileJournal
from retina_plugin.toolkit.predict.wanted import Wanted

if TYPE_CHECKING:
    from retina_plugin.toolkit.labelling.labels import LabelSet

# Marks a job whose files have begun to move out of its folder. It lists the drawn videos, which
# the journal does not.
_LEAVING = '.leaving'


class Job:
    """Nothing is written until `run`.

    Raises:
        UserError: An output that is wanted can't be made.
    """

    def __init__(
        self,
        detector: Detector,
        sources: Sequence[Input],
        wanted: Wanted,
        out: Path,
        settings: JobSettings,
    ) -> None:
        self._detector = detector
        self._sources = sources
        self._wanted = wanted
        self._out = out
        self._is_live = sources[0].is_camera
        self._folder = JobFolder(out, settings, {source.path: source.name for source in sources})
        self._path = self._folder.path
        self._journal = Journal(self._path / JOURNAL_FILE, sources, detector.classes)
        self._tables = Tables(wanted, detector, sources)
        self._drawings = None
        if not wanted.no_pictures:
            self._drawings = Drawings(self._path / DRAWN, sources, self._painter())
        self._labels: LabelSet | None = None
        if wanted.labels:
            from retina_plugin.toolkit.labelling import labels  # It loads the readers of labels.

            self._labels = labels.LabelSet(
                out / LABELS, self._path, wanted.labels, detector, sources
            )

    def run(self, resume: bool, also_read: Sequence[str | None]) -> Summary:
        """Do the job, or the rest of it. If it stops or fails, what was done is kept.

        Args:
            also_read: Files that must not be replaced, besides the inputs.
        """
        read = [*also_read, *(source.path for source in self._sources)]
        Outputs(self._out, 'predict', self._declared_names(), inputs=read).check()
        is_resumed = self._folder.open(resume)
        ms_per_image = None
        try:
            if not (self._path / _LEAVING).exists():
                ms_per_image = self._detect(is_resumed)
        except BaseException as error:
            self._keep(error)
            raise
        try:
            summary = self._finish(read)
        except BaseException:
            self._folder.say_what_is_kept(self._done())
            raise
        summary.ms_per_image = ms_per_image
        return summary

    def _painter(self) -> Painter:
        painter = Painter(self._detector.classes, self._wanted.font, self._wanted.hide_labels)
        if painter.unwritable:
            warn(
                f'No font here can write {painter.unwritable[:5]}, so the pictures give the '
                'category_id instead. Choose one with --font.'
            )
        return painter

    def _declared_names(self) -> Iterator[str]:
        """The outputs whose names are known before the work."""
        yield from self._tables.names.values()
        if self._drawings:
            yield from (f'{DRAWN}/{name}' for name in self._drawings.names(self._sources))
        if self._wanted.crops:
            yield f'{CROPS}/'

    def _detect(self, is_resumed: bool) -> float | None:
        """Complete the journal, and give the milliseconds that each image took."""
        is_batched = not (self._is_live or self._detector.input.tile)
        self._journal.cut_to_whole_batches(self._detector.viewer.batch_size if is_batched else 1)
        if is_resumed and self._is_live:
            if self._journal.is_empty():
                raise UserError("The camera's job had saved no frame. Leave out --resume.")
            warn("A camera's job can't go on, so --resume only finishes its files.")
            return None
        if is_resumed:
            print(f'Resuming after {self._done()}.', file=sys.stderr)
        reader, saver = self._reader_and_saver()
        tiles = TileJournal(self._path / TILES, self._detector)
        track = self._wanted.track
        start = time.perf_counter()
        try:
            with saver:
                detect_the_rest(
                    self._detector, self._sources, self._journal, tiles, reader, saver, track
                )
        except KeyboardInterrupt:
            if not (self._is_live and saver.saved):  # It is how a camera's job ends.
                raise
        if self._journal.is_empty():
            raise UserError('None of the files could be read, so nothing was written.')
        return 1000 * (time.perf_counter() - start) / saver.saved if saver.saved else None

    def _reader_and_saver(self) -> tuple[Reader, Saver]:
        wanted = self._wanted
        pixel_savers: list[PixelSaver] = []
        if wanted.crops:
            class_folders = folder_names(self._detector.classes)
            pixel_savers.append(partial(save_crops, self._path / CROPS, class_folders))
        if self._labels:
            pixel_savers.append(self._labels.save_image)
        needs = Needs(
            backdrop=not wanted.no_pictures,
            pixels=bool(pixel_savers),
            scene=wanted.track,
            shot=wanted.csv or wanted.counts or wanted.geojson,
        )
        one_at_a_time = needs.pixels and bool(self._detector.input.tile)
        saver = Saver(self._path, self._journal, self._drawings, pixel_savers, one_at_a_time)
        return Reader(self._detector, needs, wanted.frame_step), saver

    def _keep(self, error: BaseException) -> None:
        """After a stop or a failure. A job that was stopped also gets its tables so far."""
        if self._journal.is_empty() and not (self._path / TILES).exists():
            self._folder.remove()
            return
        self._folder.say_what_is_kept(self._done())
        if isinstance(error, KeyboardInterrupt):
            self._tables.write(self._journal, self._path)

    def _done(self) -> str:
        """Such as '1,200 images'."""
        count = sum(1 for _ in self._journal.input_numbers())
        if not count and (self._path / TILES).exists():
            return "some of a large image's tiles"
        has_frames = any(source.has_frames for source in self._sources)
        return counted(count, 'frame' if has_frames else 'image')

    def _finish(self, read: Sequence[str | None]) -> Summary:
        """Write the tables and the labels, and move everything into place."""
        summary = self._tables.write(self._journal, self._path)
        seen = set(self._journal.input_numbers())
        summary.skipped = len(self._sources) - len(seen)
        summary.broken = len(self._journal.damaged() & seen)
        leaving = self._path / _LEAVING
        if not leaving.exists():
            if self._labels:
                self._labels.describe(self._journal)
            with atomic_write(leaving) as file:
                file.write(json.dumps(self._drawn_videos()).encode())
        if self._labels:
            self._labels.move_in()
        saved = self._journal.file_names()
        pictures = (name for name in saved if not name.startswith(f'{LABEL_IMAGES}/'))
        videos = json.loads(leaving.read_bytes())
        names = itertools.chain(pictures, videos, self._tables.names.values())
        outputs = Outputs(self._out, 'predict', inputs=read)
        outputs.move_in(self._path, {name: name for name in names})
        self._folder.remove()
        summary.outputs = {title: self._out / name for title, name in self._output_names().items()}
        return summary

    def _drawn_videos(self) -> list[str]:
        if not self._drawings:
            return []
        videos = [source for source in self._sources if source.is_video]
        names = (f'{DRAWN}/{name}' for name in self._drawings.names(videos))
        return [name for name in names if (self._path / name).exists()]

    def _output_names(self) -> dict[str, str]:
        names = dict(self._tables.names)
        if self._drawings:
            names['Pictures'] = DRAWN
        if self._wanted.crops:
            names['Crops'] = CROPS
        if self._labels:
            names['Labels to correct'] = LABELS
        return names
