"""How a job went."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from retina_plugin.toolkit.predict.detections import NO_TRACK
from retina_plugin.toolkit.predict.prediction import Prediction

_LISTED_CLASSES = 20


@dataclass
class Summary:
    """How a job went, with what was done before any stop. It prints as the command's report.

    Attributes:
        images, frames: How many were looked at.
        skipped, broken: How many files could not be read at all, and videos only in part.
        capped: The images and videos that may have lost confident detections.
        thresholds: The lowest score that was kept, by class.
        outputs: What was written, by what it is.
        repeats: Detections that the map layer joined to another image's, and `detections` lacks.
        objects: When tracking, the distinct objects by class.
        glimpses: When tracking, the detections that are part of no object.
        dropped: How many of a camera's frames were not looked at.
        ms_per_image: Milliseconds for an image or a frame in this run, from reading it to saving
            its pictures. None if a resumed job had none left.
    """

    images: int = 0
    skipped: int = 0
    detections: Counter[str] = field(default_factory=Counter)
    capped: list[str] = field(default_factory=list)
    frames: int = 0
    broken: int = 0
    thresholds: dict[str, float] = field(default_factory=dict)
    outputs: dict[str, Path] = field(default_factory=dict)
    repeats: int = 0
    objects: Counter[str] | None = None
    glimpses: int = 0
    dropped: int = 0
    ms_per_image: float | None = field(default=None, compare=False)

    def count(self, prediction: Prediction) -> None:
        found = prediction.found
        if prediction.frame is None:
            self.images += 1
        else:
            self.frames += 1
            if prediction.source.is_camera:
                self.dropped = prediction.frame.number + 1 - self.frames
        self.detections.update(found.names)
        if found.track_ids is not None:
            self.glimpses += int((found.track_ids == NO_TRACK).sum())
        if found.capped and self.capped[-1:] != [prediction.source.name]:
            self.capped.append(prediction.source.name)

    def discount(self, names: Sequence[str]) -> None:
        """Take out detections of these classes, as each shows an object that is counted already."""
        self.detections -= Counter(names)
        self.repeats += len(names)

    def __repr__(self) -> str:
        seen = dict(Images=self.images, Frames=self.frames)
        title = ''.join(f'{what}: {count:,}. ' for what, count in seen.items() if count)
        lines = [f'{title}Detections: {self.detections.total():,}.']
        for name, count in self.detections.most_common(_LISTED_CLASSES):
            lines.append(f'{count:9,}  {name} (score {self.thresholds.get(name, 0):.2f} or more)')
        if self.objects is not None:
            lines.append(f'Distinct objects: {self.objects.total():,}.')
            lines += [f'{count:9,}  {name}' for name, count in self.objects.most_common()]
        lines += self._remarks()
        lines += [f'{what}: {path}' for what, path in self.outputs.items()]
        return '\n'.join(lines)

    def _remarks(self) -> list[str]:
        remarks = []
        if self.glimpses:
            remarks.append(
                'Boxes that lasted one frame or lay on a tracked object, and are not counted: '
                f'{self.glimpses:,}.'
            )
        if self.repeats:
            remarks.append(
                'An object in several images is counted once, here and in the map layer. The '
                f"other files list each image's own boxes, which are {self.repeats:,} more."
            )
        if not self.detections:
            remarks.append(
                'Nothing scored above its threshold. `--threshold all` shows weaker detections.'
            )
        if self.dropped:
            remarks.append(f"The camera's frames that were dropped: {self.dropped:,}.")
        if self.ms_per_image is not None:
            unit = 'an image' if self.images else 'a frame'
            remarks.append(f'Speed: {self.ms_per_image:,.1f} ms {unit}, with reading and saving.')
        return remarks
