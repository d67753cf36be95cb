"""What a job knows of one image or frame, once the pixels are gone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from retina_plugin.runtime.results import entries
from retina_plugin.toolkit.predict.detections import UNSURE, Detections
from retina_plugin.toolkit.predict.exif import Shot
from retina_plugin.toolkit.predict.inputs import Input
from retina_plugin.toolkit.video.frames import Frame


@dataclass(frozen=True)
class Prediction:
    """One image's or frame's width and height, and what was found in it.

    Attributes:
        shot: When and where a photo was taken, if it says so and an output needs it.
        alive: When tracking, the ids that later frames of this file may show.
        files: The size in bytes of each picture that was saved for it, by its name in the job.
    """

    source: Input
    size: tuple[int, int]
    found: Detections
    frame: Frame | None = None
    shot: Shot | None = None
    alive: frozenset[int] = frozenset()
    files: Mapping[str, int] = field(default_factory=dict)

    def by_sureness(self, sure: Sequence[float]) -> tuple[Detections, Detections]:
        """The sure boxes and the unsure ones, given the score from which each class is sure."""
        found = self.found
        unsure = found.select(slice(0)) if found.unsure is None else found.unsure
        return found.select(found.reach(np.array(sure))), unsure

    def uncertainty(self, sure: Sequence[float]) -> float:
        """A box adds 1 at the score from which its class is sure, and less with its distance."""
        thresholds = np.array(sure)
        reach_below = thresholds * (1 - UNSURE)
        reach_above = np.minimum(reach_below, 1 - thresholds)
        doubt = 0.0
        for boxes, reach in zip(self.by_sureness(sure), (reach_above, reach_below)):
            distance = np.abs(boxes.scores - thresholds[boxes.labels])
            doubt += (1 - distance / reach[boxes.labels].clip(1e-9)).clip(0).sum()
        return round(float(doubt), 3)

    def counts(self) -> list[int]:
        """How many boxes each class has, in the model's order."""
        return np.bincount(self.found.labels, minlength=len(self.found.classes)).tolist()

    def rows(self) -> Iterator[dict[str, Any]]:
        """The entries of predictions.json."""
        place: dict[str, Any] = dict(file_name=self.source.name)
        if self.frame:
            time = self.frame.time
            place.update(frame=self.frame.number, time=None if time is None else round(time, 3))
        for entry, track in zip(entries(self.found, self.found.classes), self.found.track_cells()):
            yield place | entry | track


Writer = Callable[[Prediction], None]  # Adds one image or frame to an open file.
