"""What a run measures in its data before it settles its input, its window and its length."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from retina_plugin.data.images.depth import survey
from retina_plugin.data.labels.loading import DataSet
from retina_plugin.data.labels.records import Kind, Split
from retina_plugin.data.samples.dataset import RetinaDataset
from retina_plugin.data.samples.windows import images_to_split
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.input import Scaling
from retina_plugin.runtime.images.resizing import ResizeRule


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


def object_sizes(split: Split, rule: ResizeRule) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The objects' (N, 2) widths and heights, what `rule` multiplies each by, and their mask."""
    boxes, objects = split.boxes, split.boxes.kind == Kind.OBJECT
    sizes, owner = np.unique(split.images.size, axis=0, return_inverse=True)
    factors = np.array([min(rule.factors(*size)) for size in sizes.tolist()])[owner.ravel()]
    xyxy = boxes.xyxy[objects]
    return xyxy[:, 2:] - xyxy[:, :2], factors[boxes.image[objects]], objects
