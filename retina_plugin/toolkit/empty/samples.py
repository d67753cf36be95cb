"""Empty images as samples, through the pipelines of a run's labelled data."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from retina_plugin.data.labels.records import Split
from retina_plugin.data.samples.augment import AIM
from retina_plugin.data.samples.dataset import RetinaDataset
from retina_plugin.data.samples.tiled import LargeImage
from retina_plugin.data.samples.unseen import images_of
from retina_plugin.errors import UserError
from retina_plugin.toolkit.empty.folders import with_boxes


class EmptyDataset(RetinaDataset):
    """Serves `records`, which have no boxes and no files of labels behind them."""

    def load_data_list(self) -> list[int]:
        assert self._settled is not None
        self.records = self._settled
        self._labels = np.empty(0, int)
        self._has_scores = False
        self.unlabelled = [()] * len(self.records)
        return list(range(len(self.records)))


class Pick(NamedTuple):
    """A row of `Views`, and a box in its pixels that a crop of it should hold."""

    view: int
    place: tuple[float, ...] | None = None


class Views:
    """What the network is shown of empty images: each whole, or each of its tiles.

    Args:
        windows: For each image, its xyxy tiles, or only None.
    """

    def __init__(self, dataset: EmptyDataset, windows: list[list[Any]]) -> None:
        self.dataset = dataset
        self._views = [(row, window) for row, some in enumerate(windows) for window in some]
        self._last: tuple[int, LargeImage] | None = None

    def __len__(self) -> int:
        return len(self._views)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), '_last': None}

    def __getitem__(self, pick: Pick) -> Any:
        row, window = self._views[pick.view]
        for _ in range(self.dataset.max_refetch + 1):
            info = self.dataset.get_data_info(row)
            if window:
                image = self._image(row, info)
                info = {**image.info_of(tuple(window)), 'raster': image.raster(tuple(window))}
            if (sample := self.dataset.prepare({**info, AIM: pick.place})) is not None:
                return sample
        raise UserError('The training pipeline refuses images with no boxes, so --empty fails.')

    def _image(self, row: int, info: dict[str, Any]) -> LargeImage:
        if self._last is None or self._last[0] != row:
            loader = self.dataset.pipeline.transforms[0]
            self._last = row, LargeImage(info, loader.input.tile, loader, self.dataset.prepare)
        return self._last[1]


def boxed_behind(dataset: Any) -> Iterator[Split]:
    """The images that have a box, in every split of the data behind a built dataset."""
    if hasattr(dataset, 'dataset') or hasattr(dataset, 'datasets'):
        for part in getattr(dataset, 'datasets', None) or [dataset.dataset]:
            yield from boxed_behind(part)
    elif hasattr(dataset, 'records'):
        yield from map(with_boxes, dataset.read()[0].splits.values())
    elif hasattr(dataset, 'get_data_info'):
        yield with_boxes(images_of(dataset))
