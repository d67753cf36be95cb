"""Which tables a job has, and writing them all in one pass over its journal."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from retina_plugin.toolkit.predict import file_names, writers
from retina_plugin.toolkit.predict.detector import Detector
from retina_plugin.toolkit.predict.inputs import Input
from retina_plugin.toolkit.predict.journal import Journal
from retina_plugin.toolkit.predict.prediction import Writer
from retina_plugin.toolkit.predict.summary import Summary
from retina_plugin.toolkit.predict.wanted import Wanted
from retina_plugin.toolkit.video.tracking.table import tracks_writer


class Tables:
    """A job's files of boxes and counts.

    Attributes:
        names: Each one's file name, by what the summary calls it.

    Raises:
        UserError: A map layer is wanted, and the images have no place on the Earth.
    """

    def __init__(self, wanted: Wanted, detector: Detector, sources: Sequence[Input]) -> None:
        self._wanted = wanted
        self._detector = detector
        self._has_frames = any(source.has_frames for source in sources)
        has_stills = not all(source.has_frames for source in sources)
        offered = [
            ('Boxes', file_names.JSON_FILE, True),
            ('Table', file_names.CSV_FILE, wanted.csv),
            ('Counts', file_names.COUNTS_FILE, wanted.counts),
            ('Objects', file_names.TRACKS_FILE, wanted.track),
            ('Map layer', file_names.GEOJSON_FILE, wanted.geojson),
            ('Data set, for --data', file_names.COCO_FILE, wanted.coco),
            ('Images to label next', file_names.RANKING_FILE, has_stills),
        ]
        self.names = {title: name for title, name, is_wanted in offered if is_wanted}
        self._places: Mapping = {}
        if wanted.geojson:
            from retina_plugin.toolkit.maps.geojson import locate  # It loads GDAL and GEOS.

            self._places = locate(sources)

    def write(self, journal: Journal, folder: Path) -> Summary:
        """Write each in `folder`, and count what the journal holds."""
        summary = Summary(thresholds=self._detector.thresholds)
        shots = (self._wanted.csv or self._wanted.counts) and journal.has_shots()
        with ExitStack() as stack:
            opening = (self._writer(folder / name, shots, summary) for name in self.names.values())
            writes = [summary.count, *map(stack.enter_context, opening)]
            for prediction in journal:
                for write in writes:
                    write(prediction)
        return summary

    def _writer(self, path: Path, shots: bool, summary: Summary) -> AbstractContextManager[Writer]:
        classes = self._detector.classes
        sure = list(self._detector.sure.values())
        match path.name:
            case file_names.CSV_FILE:
                return writers.csv_writer(path, self._has_frames, self._wanted.track, shots)
            case file_names.COUNTS_FILE:
                return writers.counts_writer(path, classes, self._has_frames, shots)
            case file_names.TRACKS_FILE:
                summary.objects = Counter()
                return tracks_writer(path, summary.objects)
            case file_names.GEOJSON_FILE:
                from retina_plugin.toolkit.maps.geojson import geojson_writer

                same_object = self._detector.rules.same_object
                return geojson_writer(path, self._places, same_object, summary.discount)
            case file_names.COCO_FILE:
                return writers.coco_writer(path, classes, sure)
            case file_names.RANKING_FILE:
                return writers.ranking_writer(path, sure)
        return writers.json_writer(path)
