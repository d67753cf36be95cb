"""What a run measures in its data before it settles its input, its window and its length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from retina_plugin.data.images.depth import survey
from retina_plugin.data.labels.loading import DataSet
from retina_plugin.data.labels.records import Kind, Split
from retina_plugin.data.samples.dataset import RetinaDataset
from retina_plugin.data.samples.windows import images_to_split
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.input import Input, Scaling

SHRUNK = 2 / 3  # Tiles gain little over a resize that keeps more of an image's side than this.


def read_behind(dataset: Any) -> tuple[DataSet, str] | None:
    """The data and the split behind a RetinaDataset's config, if they can be read."""
    if dataset.get('type') not in ('RetinaDataset', 'mmdet.RetinaDataset', RetinaDataset):
        return None
    keys = {key: value for key, value in dataset.items() if key not in ('type', '_scope_')}
    reader = RetinaDataset(**{**keys, 'pipeline': [], 'lazy_init': True})
    try:
        return reader.read()
    except UserError:  # It is raised again if this data set is used.
        return None


def data_behind(datasets: Sequence[Any]) -> list[tuple[DataSet, str]]:
    """`read_behind` each of these configs that can be read. Stock data sets are not."""
    return list(filter(None, map(read_behind, datasets)))


def splits_of(datasets: Sequence[Any]) -> list[Split]:
    """The splits that those name."""
    return list(filter(None, (data.splits.get(name) for data, name in data_behind(datasets))))


def scaling_of(train: Sequence[Any], val: Sequence[Any], bands: Any) -> Scaling | None:
    """The `survey` of the images behind these datasets' configs."""

    def paths(datasets: Sequence[Any]) -> Iterator[str]:
        return (path for split in splits_of(datasets) for path in split.images.path)

    return survey(paths(train), bands, paths(val))


def parted_by_area(dataset: Any) -> dict[str, Any]:
    """`TiledDataset`'s keys. An image with every object has one part trained on, and one not."""
    if found := read_behind(dataset):
        data, name = found
        if name in ('train', 'val') and (paths := images_to_split(data)):
            whole = dict(dataset, split=data.given_name('train'))
            return dict(dataset=whole, part=name, images=paths)
    return dict(dataset=dataset)


@dataclass(frozen=True)
class Objects:
    """The objects that are trained on, and how the main view shows them.

    Attributes:
        sizes: (N, 2) widths and heights in their files.
        factors: (N,) what the main view multiplies those by.
        extents: (N,) the longer sides of their images.
        classes: (N,) the labels. Those of each further split are counted on from the last one's.
        rows: (N,) in their split's table of boxes.
    """

    sizes: np.ndarray
    factors: np.ndarray
    extents: np.ndarray
    classes: np.ndarray
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def input_sizes(self) -> np.ndarray:
        """(N, 2) widths and heights in the main view."""
        return self.sizes * self.factors[:, None]

    @property
    def is_shrunken(self) -> np.ndarray:
        """(N,) bool: whether its image has far more pixels than the main view shows."""
        return self.factors <= SHRUNK

    def unless_stray(self, marked: np.ndarray, least_share: float = 0) -> np.ndarray:
        """An (N,) mask, less the classes in which it marks too few objects to tell from mistakes.

        Two are enough if they are `least_share` of their class, and one if it is half of it.
        """
        counts = np.bincount(self.classes, weights=marked)
        shares = counts / np.bincount(self.classes).clip(min=1)
        is_enough = ((counts >= 2) & (shares >= least_share)) | (shares >= 0.5)
        return marked & is_enough[self.classes]


def objects_in(splits: Sequence[Split], reading: Input) -> Objects:
    """The objects of these splits, for a model with this input."""
    parts = [(np.empty((0, 2)), np.empty(0), np.empty(0), np.empty(0, int), np.empty(0, int))]
    first_class = 0
    for split in splits:
        rows = np.flatnonzero(split.boxes.kind == Kind.OBJECT)
        if not len(rows):
            continue
        shapes, shape_of_image = np.unique(split.images.size, axis=0, return_inverse=True)
        shape_of_box = shape_of_image.ravel()[split.boxes.image[rows]]
        factors = np.array([reading.main_factor(*shape) for shape in shapes.tolist()])
        xyxy = split.boxes.xyxy[rows]
        sizes = xyxy[:, 2:] - xyxy[:, :2]
        extents = shapes.max(axis=1)[shape_of_box]
        classes = split.boxes.label[rows] + first_class
        parts.append((sizes, factors[shape_of_box], extents, classes, rows))
        first_class = classes.max() + 1
    return Objects(*map(np.concatenate, zip(*parts)))
