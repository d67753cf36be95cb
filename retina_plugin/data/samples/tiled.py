"""A dataset of large images, served by windows that are cut as they are needed."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import shapely
from mmdet.registry import DATA_SAMPLERS, DATASETS
from mmengine.dataset import DefaultSampler

from retina_plugin.data.samples import windows
from retina_plugin.data.samples.transforms import LoadOrientedImage
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.decoders import held_bytes
from retina_plugin.runtime.images.raster import Raster
from retina_plugin.runtime.images.values import Window

HELD_BYTES = 384 << 20  # Decoded images that a process keeps, unless one alone is larger.
_HELD_IMAGES = 64
_COST = 'held_bytes'


@dataclass
class LargeImage:
    """One image's annotations, and its pixels once they are asked for.

    Attributes:
        info: As `get_data_info` gives it, with the `region` that is used and the boxes in that.
    """

    info: dict[str, Any]
    tile: int
    loader: LoadOrientedImage
    prepare: Callable[[dict[str, Any]], Any]  # The dataset's pipeline.
    _raster: Raster | None = None

    def __post_init__(self) -> None:
        size = self.info['width'], self.info['height']
        self._boxes = windows.boxes_of(self.info['instances']).clip(0, size * 2)

    @cached_property
    def _index(self) -> shapely.STRtree:
        """So that a window costs only as much as the boxes in it."""
        return shapely.STRtree(shapely.box(*self._boxes.T))

    def raster(self, window: Window) -> Raster:
        self._raster = self._raster or self.loader.open(self.info)
        return self._raster.within(window)

    def info_of(self, window: Window) -> dict[str, Any]:
        """A window, described as an image of its own."""
        rows = np.sort(self._index.query(shapely.box(*window)))
        near = [self.info['instances'][row] for row in rows]
        instances = windows.instances_in(window, near, self._boxes[rows])
        size = dict(width=window[2] - window[0], height=window[3] - window[1])
        return {**self.info, **size, 'instances': instances, 'window': window}

    def sample(self, window: Window) -> Any:
        """A window, as the pipeline packs it."""
        return self.prepare({**self.info_of(window), 'raster': self.raster(window)})


@DATASETS.register_module()
class TiledDataset:
    """Wraps a dataset whose pipeline starts with a `LoadOrientedImage`.

    In training a sample is a window, and an epoch's windows cover every image. In test mode it is
    a `LargeImage`, which this package's validation and test loops predict by tiles.

    Args:
        tile: The side of a window, in pixels. By default, the loader's.
        part: 'train' or 'val', to use only that part of `images`.
        images: The paths of those that are split by area. Any others are only trained on.
        cuts: By path, the share of an image's longer side that a model has trained on. It is
            split there, and with no `part` only the rest of it is used.
    """

    def __init__(
        self,
        dataset: Any,
        tile: int | None = None,
        part: str | None = None,
        images: Sequence[str] = (),
        cuts: Mapping[str, float] | None = None,
    ) -> None:
        self.dataset = DATASETS.build(dataset) if isinstance(dataset, dict) else dataset
        loader = next(iter(self.dataset.pipeline.transforms), None)
        if not (isinstance(loader, LoadOrientedImage) and (tile := tile or loader.input.tile)):
            raise UserError('TiledDataset needs a `tile`, and LoadOrientedImage as the first step.')
        self._loader, self.tile, self.test_mode = loader, tile, self.dataset.test_mode
        infos = map(self.dataset.get_data_info, range(len(self.dataset)))
        regions = {row: _region(info, part, images, cuts or {}) for row, info in enumerate(infos)}
        self._regions = [(row, region) for row, region in regions.items() if region]
        corners = np.array([region for _, region in self._regions]).reshape(-1, 4)
        cells = windows.training_grid(corners[:, 2:] - corners[:, :2], self.tile).prod(axis=1)
        self._starts = np.r_[0, np.cumsum(np.ones_like(cells) if self.test_mode else cells)]
        self._held: OrderedDict[int, LargeImage] = OrderedDict()

    @property
    def metainfo(self) -> dict[str, Any]:
        return self.dataset.metainfo

    def shares(self) -> dict[int, float]:
        """By row of the inner dataset, how much of each image is used."""
        infos = ((row, self.dataset.get_data_info(row), at) for row, at in self._regions)
        return {
            row: (x2 - x1) * (y2 - y1) / (info['width'] * info['height'])
            for row, info, (x1, y1, x2, y2) in infos
        }

    def full_init(self) -> None:
        """Nothing is left to do. MMEngine's wrappers ask."""

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), '_held': OrderedDict()}

    def get_data_info(self, idx: int) -> dict[str, Any]:
        if self.test_mode:
            return self._image(idx).info
        image, window = self._window(idx)
        return image.info_of(window)

    def __getitem__(self, idx: int) -> Any:
        if self.test_mode:
            return dict(large_image=self._image(idx))
        for _ in range(self.dataset.max_refetch + 1):
            image, window = self._window(idx)
            if (sample := image.sample(window)) is not None:
                return sample
            idx = np.random.randint(len(self))  # A transform refused it, as stock's crops may.
        raise UserError('The training pipeline refused every window that it was given.')

    @property
    def image_count(self) -> int:
        return len(self._regions)

    def image(self, place: int) -> LargeImage:
        """One of those images. The last few are kept, with any pixels that were decoded."""
        image = self._held.pop(place) if place in self._held else self._image(place)
        self._held[place] = image
        while len(self._held) > 1 and not _fit([held.info[_COST] for held in self._held.values()]):
            self._held.popitem(last=False)
        return image

    def _window(self, idx: int) -> tuple[LargeImage, Window]:
        idx = range(len(self))[idx]
        place = int(np.searchsorted(self._starts, idx, side='right')) - 1
        image = self.image(place)
        cell = idx - self._starts[place]
        return image, windows.training_window(image.info['region'], self.tile, cell)

    def _image(self, place: int) -> LargeImage:
        row, region = self._regions[place]
        info = self.dataset.get_data_info(row)
        size = info['width'], info['height']
        if region != (0, 0, *size):
            boxes = windows.boxes_of(info['instances']).clip(0, size * 2)
            info['instances'] = windows.instances_in(region, info['instances'], boxes, moved=False)
        cost = held_bytes(info['img_path'], size, self.tile)
        prepare = getattr(self.dataset, 'prepare', self.dataset.pipeline)
        return LargeImage({**info, 'region': region, _COST: cost}, self.tile, self._loader, prepare)


def _region(
    info: dict[str, Any], part: str | None, images: Sequence[str], cuts: Mapping[str, float]
) -> Window | None:
    if share := cuts.get(info['img_path']):
        return windows.cut_at(info['width'], info['height'], share)[part or 'val']
    objects = [one for one in info['instances'] if not one['ignore_flag']]
    if part and objects and info['img_path'] in images:
        return windows.split_by_area(info['width'], info['height'], windows.boxes_of(objects))[part]
    return None if part == 'val' else (0, 0, info['width'], info['height'])


def _fit(costs: list[int]) -> bool:
    return len(costs) <= _HELD_IMAGES and sum(costs) <= HELD_BYTES


@DATA_SAMPLERS.register_module()
class TileSampler(DefaultSampler):
    """Shuffles the images, and then the windows of as many as can be held decoded at once.

    So a process decodes a JPEG at most once an epoch, however many there are.
    """

    def __init__(self, dataset: Any, **kwargs: Any) -> None:
        super().__init__(dataset, **kwargs)
        self._images: dict[tuple[str, int], list[int]] = {}
        for idx in range(len(dataset)):
            info = dataset.get_data_info(idx)
            self._images.setdefault((info['img_path'], info.get(_COST, 0)), []).append(idx)

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng([self.seed, self.epoch])
        images = list(self._images.items())
        groups: list[list[int]] = []
        costs: list[int] = []
        for place in rng.permutation(len(images)):
            (_, cost), indices = images[place]
            if not (groups and _fit([*costs, cost])):
                groups.append([])
                costs = []
            groups[-1] += indices
            costs.append(cost)
        order = itertools.chain.from_iterable(rng.permutation(one).tolist() for one in groups)
        return itertools.islice(itertools.cycle(order), self.rank, self.total_size, self.world_size)
