"""What a detector found in one image."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from retina_plugin.errors import UserError
from retina_plugin.fonts import shortened
from retina_plugin.messages import counted
from retina_plugin.optional import require
from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.images.raster import Raster
from retina_plugin.toolkit.predict.painter import Painter, backdrop
from retina_plugin.toolkit.predict.pixels import ImageLike, open_image

if TYPE_CHECKING:
    import supervision

NO_TRACK = -1  # As in supervision and trackers.
UNSURE = 0.5  # A box is unsure from this share of its class's threshold up to the threshold.
_CORNERS = ('x1', 'y1', 'x2', 'y2')
_PRINTED = 10  # Rows.


@dataclass(frozen=True, eq=False, repr=False)
class Detections(Boxes):
    """Boxes in an image, best first.

    Attributes:
        boxes: (N, 4) float32 x1, y1, x2, y2 in pixels.
        scores: (N,) float32, from 0 to 1.
        labels: (N,) int64 places in `classes`.
        classes: Every class that the model knows.
        capped: A limit on the number of detections may have cut off confident ones.
        unsure: Other objects, which scored under their class's threshold but over half of it.
        source: The image as it was given, for `plot`, and `reader` turns it into pixels.
        track_ids: When tracking, (N,) int64 numbers of the objects, from 1. A box that came and
            went within a frame, or that is a weak second box on an object, has -1.
    """

    classes: Sequence[str] = ()
    unsure: 'Detections | None' = None
    source: ImageLike | None = None
    reader: Callable[[ImageLike], Raster] = field(default_factory=lambda: open_image)
    track_ids: np.ndarray | None = None

    @property
    def names(self) -> list[str]:
        """Each box's class."""
        return [self.classes[label] if self.classes else str(label) for label in self.labels]

    @property
    def counts(self) -> dict[str, int]:
        """How many boxes each of the model's classes has, those with none too."""
        return dict.fromkeys(self.classes, 0) | Counter(self.names)

    def select(self, rows: np.ndarray | slice) -> 'Detections':
        ids = None if self.track_ids is None else self.track_ids[rows]
        return replace(super().select(rows), track_ids=ids)

    def track_cells(self) -> list[dict[str, int | None]]:
        """What each box's record gains from tracking."""
        if self.track_ids is None:
            return [{}] * len(self)
        return [dict(track_id=None if key == NO_TRACK else key) for key in self.track_ids.tolist()]

    def to_records(self) -> list[dict[str, Any]]:
        """A dict of plain values for each box, as `json.dumps` and `pandas.DataFrame` take."""
        columns = self.names, self.labels.tolist(), self.scores.tolist(), self.boxes.tolist()
        return [
            dict(category_name=name, category_id=label, score=round(score, 6))
            | {key: round(value, 2) for key, value in zip(_CORNERS, box)}
            | track
            for name, label, score, box, track in zip(*columns, self.track_cells())
        ]

    def to_supervision(self) -> 'supervision.Detections':
        """A copy for supervision's zones, line counters and annotators.

        When tracking, boxes with no id are left out, as supervision would take them for one object.

        Raises:
            UserError: supervision is not installed.
        """
        supervision = require('supervision', 'to_supervision()')
        ids = self.track_ids
        found = self.select(np.full(len(self), True) if ids is None else ids != NO_TRACK)
        return supervision.Detections(
            xyxy=found.boxes,
            confidence=found.scores,
            class_id=found.labels,
            tracker_id=found.track_ids,
            data=dict(class_name=np.array(found.names, str)),
        )

    def plot(
        self, image: ImageLike | None = None, *, hide_labels: bool = False, font: str | None = None
    ) -> Image.Image:
        """The image with the boxes drawn, in `retina predict`'s style. A file is read again.

        Args:
            image: Needed for an array or a PIL image that went through `Detector.stream`.
            font: A .ttf or .otf file for the labels.

        Raises:
            UserError: The image is needed, or can't be read.
        """
        image = self.source if image is None else image
        if image is None:
            raise UserError(
                "A stream's results keep no pixels, so that they stay small. Call plot(image)."
            )
        pixels = self.reader(image)
        painter = Painter(self.classes, font, hide_labels)
        return painter.draw(backdrop(pixels), self, pixels.size, ids=self.track_ids)

    def __repr__(self) -> str:
        title = counted(len(self), 'detection')
        title += f' in {self.source}' if isinstance(self.source, str) else ''
        if not len(self):
            return title
        names = [shortened(name) for name in self.names]
        width = max(map(len, ['class', *names[:_PRINTED]]))
        counts = ', '.join(f'{count:,} {name}' for name, count in Counter(names).most_common())
        lines = [
            f'{title}: {counts}',
            f'{"class":{width}}  score' + ''.join(f'{key:>7}' for key in _CORNERS),
        ]
        for name, score, box in zip(names[:_PRINTED], self.scores, self.boxes):
            lines.append(f'{name:{width}}  {score:5.2f}' + ''.join(f'{x:7.0f}' for x in box))
        if len(self) > _PRINTED:
            lines.append(f'and {len(self) - _PRINTED:,} more')
        return '\n'.join(lines)
