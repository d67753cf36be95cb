"""A job's results on disk as they come: a line of JSON for each image or frame.

Every table is written from it, so a job that was resumed ends as one that never stopped.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from retina_plugin.runtime.json_lines import (
    Entry,
    append_line,
    boxes_as_json,
    boxes_of_json,
    whole_lines,
)
from retina_plugin.toolkit.predict.detections import Detections
from retina_plugin.toolkit.predict.exif import Shot
from retina_plugin.toolkit.predict.inputs import Input
from retina_plugin.toolkit.predict.prediction import Prediction
from retina_plugin.toolkit.video.frames import Frame


class Journal:
    """Iterating gives the predictions in the order in which they were added."""

    def __init__(self, path: Path, sources: Sequence[Input], classes: Sequence[str]) -> None:
        self._path = path
        self._sources = sources
        self._classes = classes

    def add(self, prediction: Prediction) -> None:
        """Its `files` must have been written already."""
        found = prediction.found
        entry: Entry = dict(
            input=prediction.source.number,
            file_name=prediction.source.name,
            size=prediction.size,
            found=boxes_as_json(found),
            files=prediction.files,
        )
        if found.unsure is not None:
            entry['unsure'] = boxes_as_json(found.unsure)
        if found.track_ids is not None:
            entry.update(track_ids=found.track_ids.tolist(), alive=sorted(prediction.alive))
        if prediction.frame:
            entry['frame'] = asdict(prediction.frame)
        if prediction.shot:
            entry['shot'] = prediction.shot._asdict()
        append_line(self._path, entry)

    def add_damage(self, source: Input) -> None:
        """Note that some or all of a file could not be read."""
        append_line(self._path, dict(damaged=source.number))

    def __iter__(self) -> Iterator[Prediction]:
        return (self._prediction(entry) for entry in self._entries() if 'input' in entry)

    def is_empty(self) -> bool:
        return next(self.input_numbers(), None) is None

    def damaged(self) -> set[int]:
        """The numbers of the inputs that `add_damage` was given."""
        return {entry['damaged'] for entry in self._entries() if 'damaged' in entry}

    def has_shots(self) -> bool:
        """Whether any photo says when or where it was taken."""
        return any('shot' in entry for entry in self._entries())

    def input_numbers(self) -> Iterator[int]:
        """For each prediction, the number of its input."""
        return (entry['input'] for entry in self._entries() if 'input' in entry)

    def file_names(self) -> Iterator[str]:
        """Those of all the predictions' `files`."""
        return (name for entry in self._entries() for name in entry.get('files', ()))

    def cut_to_whole_batches(self, batch_size: int) -> None:
        """Drop what a stop left incomplete, and all after a picture that did not reach the disk.

        The last digits of a score can depend on the rest of its batch, so batches are kept whole.
        """
        length = 0
        predictions = ((entry, end) for entry, end in whole_lines(self._path) if 'input' in entry)
        for count, (entry, end) in enumerate(predictions, start=1):
            if not all(self._is_saved(name, size) for name, size in entry['files'].items()):
                break
            if count % batch_size == 0:
                length = end
        if self._path.exists():
            os.truncate(self._path, length)

    def _is_saved(self, name: str, size: int) -> bool:
        path = self._path.parent / name
        return path.is_file() and path.stat().st_size == size

    def _entries(self) -> Iterator[Entry]:
        return (entry for entry, _ in whole_lines(self._path))

    def _prediction(self, entry: Entry) -> Prediction:
        found = self._detections(entry['found'])
        if 'unsure' in entry:
            found = replace(found, unsure=self._detections(entry['unsure']))
        if 'track_ids' in entry:
            found = replace(found, track_ids=np.array(entry['track_ids'], np.int64))
        width, height = entry['size']
        return Prediction(
            source=self._sources[entry['input']],
            size=(width, height),
            found=found,
            frame=Frame(**entry['frame']) if 'frame' in entry else None,
            shot=Shot(**entry['shot']) if 'shot' in entry else None,
            alive=frozenset(entry.get('alive', ())),
            files=entry['files'],
        )

    def _detections(self, entry: Entry) -> Detections:
        return Detections(**vars(boxes_of_json(entry)), classes=self._classes)
