"""The sizes at which training will show each class's objects."""

from dataclasses import asdict, dataclass

import numpy as np
from mmengine import Config

from retina_plugin.config.extra_views import Places, places_of, window_of
from retina_plugin.config.input import input_of
from retina_plugin.data.labels.findings import Findings
from retina_plugin.data.labels.records import Split
from retina_plugin.data.samples.measures import Objects, objects_in
from retina_plugin.data.samples.windows import SMALLEST
from retina_plugin.messages import counted


@dataclass(frozen=True)
class ClassSizes:
    """One class's training objects. Each is in one of the four counts.

    Attributes:
        shortest, median, longest: Their longer sides in the views that show them, in pixels.
    """

    main_view: int
    extra_views: int
    too_small: int
    too_large: int
    shortest: float
    median: float
    longest: float


class SizeStudy:
    """Where a config, once it is fitted to the data, shows each object of a split."""

    def __init__(self, cfg: Config, split: Split, classes: list[str]) -> None:
        self.input = input_of(cfg)
        self.window = window_of(cfg, self.input)
        self._split = split
        self._objects: Objects = objects_in([split], self.input)
        self._places: Places = places_of(cfg, self._objects)
        self._lengths = self._objects.input_sizes.max(axis=1) * self._places.zooms
        labels = self._objects.classes
        self._members = {
            classes[label]: np.flatnonzero(labels == label) for label in np.unique(labels)
        }
        self.by_class = {name: self._sizes(members) for name, members in self._members.items()}

    def as_dict(self) -> dict:
        return {
            'window': self.window,
            'views': [asdict(view) for view in self.input.views],
            'by_class': {name: asdict(sizes) for name, sizes in self.by_class.items()},
        }

    def note(self, split_name: str, findings: Findings) -> None:
        """Name the objects that are too large, and the classes that resizing shrinks too far."""
        rows = self._objects.rows[self._places.too_large]
        examples = map(self._split.describe_box, rows)
        findings.add_many('oversized_box', split_name, len(rows), examples)
        shrunken = self._places.too_small & self._objects.is_shrunken
        for name, members in self._members.items():
            count = int(shrunken[members].sum())
            if count:
                findings.add(
                    'shrunken_box',
                    None,
                    f'{name!r} has {counted(count, "box")}, of {len(members):,}, that resizing '
                    f'leaves under {SMALLEST} px. --tile keeps the resolution.',
                )

    def _sizes(self, members: np.ndarray) -> ClassSizes:
        zooms = self._places.zooms[members]
        too_large = self._places.too_large[members]
        too_small = self._places.too_small[members] & ~too_large
        is_shown = ~too_small & ~too_large
        lengths = self._lengths[members]
        return ClassSizes(
            main_view=int((is_shown & (zooms == 1)).sum()),
            extra_views=int((is_shown & (zooms != 1)).sum()),
            too_small=int(too_small.sum()),
            too_large=int(too_large.sum()),
            shortest=round(float(lengths.min()), 1),
            median=round(float(np.median(lengths)), 1),
            longest=round(float(lengths.max()), 1),
        )
