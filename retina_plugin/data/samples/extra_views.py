"""Training samples from a model's extra views, which are added to those of its main view."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from mmdet.registry import DATASETS
from mmengine.dataset import Compose

from retina_plugin.data.samples.augment import AIM
from retina_plugin.data.samples.tiled import TiledDataset
from retina_plugin.data.samples.windows import ROOM, SMALLEST, boxes_of, window_around
from retina_plugin.errors import UserError
from retina_plugin.runtime.extra_views import ZoomedPart, window_side
from retina_plugin.runtime.images.input import ExtraView, Input
from retina_plugin.runtime.images.resizing import ResizeRule

_BACKGROUND = 1 / 3  # Windows that lie anywhere, for each one that is placed on an object.


class _Slot(NamedTuple):
    """An extra sample. Its image is fixed, so that a sampler can keep an image's together."""

    view: ExtraView
    image: int
    on_object: bool


@DATASETS.register_module()
class ExtraViewsDataset:
    """A training set's own samples, followed by windows at the scales of the extra views.

    A view that answers for a share p of the objects adds sqrt(p) samples on them for each of the
    set's own, so that rare objects are learned too, and a third as many that lie anywhere.

    Args:
        dataset: A `RetinaDataset`, or a `TiledDataset` around one.
        views, resize: As in `Input`, as plain data.
        view_pipeline: The steps for such a window, which is at its final scale already.
    """

    def __init__(
        self,
        dataset: Any,
        views: Any,
        view_pipeline: Sequence[Any],
        resize: Mapping[str, Any] | None = None,
    ) -> None:
        self.dataset = DATASETS.build(dataset) if isinstance(dataset, dict) else dataset
        is_tiled = isinstance(self.dataset, TiledDataset)
        self._input = Input(
            tile=self.dataset.tile if is_tiled else None,
            resize=ResizeRule.from_dict(resize) if resize else None,
            views=views,
        )
        reader = copy.copy(self.dataset.dataset if is_tiled else self.dataset)
        reader.pipeline = Compose(view_pipeline)
        self._prepare = reader.prepare
        self._max_refetch = reader.max_refetch
        self._images = self.dataset if is_tiled else TiledDataset(reader, self._input.views[0].tile)
        self._slots = self._plan(self._input.views)

    @property
    def metainfo(self) -> dict[str, Any]:
        return self.dataset.metainfo

    def full_init(self) -> None:
        """Nothing is left to do. MMEngine's wrappers ask."""

    def __len__(self) -> int:
        return len(self.dataset) + len(self._slots)

    def get_data_info(self, idx: int) -> dict[str, Any]:
        idx = range(len(self))[idx]
        if idx < len(self.dataset):
            return self.dataset.get_data_info(idx)
        return self._images.image(self._slots[idx - len(self.dataset)].image).info

    def get_cat_ids(self, idx: int) -> list[int]:
        """The labels in a sample's image, for `ClassBalancedDataset`."""
        return [instance['bbox_label'] for instance in self.get_data_info(idx)['instances']]

    def __getitem__(self, idx: int) -> Any:
        idx = range(len(self))[idx]
        if idx < len(self.dataset):
            return self.dataset[idx]
        slot = self._slots[idx - len(self.dataset)]
        for _ in range(self._max_refetch + 1):
            sample = self._prepare(self._window(slot))
            if sample is not None:
                return sample
            slot = self._slots[np.random.randint(len(self._slots))]  # A transform refused it.
        raise UserError('The training pipeline refused every window that it was given.')

    def _plan(self, views: Sequence[ExtraView]) -> list[_Slot]:
        """Each image that has an object for a view gets at least one sample on it."""
        image_count = self._images.image_count
        counts = np.zeros((image_count, len(views)), int)
        total = 0
        for place in range(image_count):
            info = self._images.image(place).info
            total += sum(not instance['ignore_flag'] for instance in info['instances'])
            counts[place] = [len(self._objects_for(view, info)) for view in views]
        slots = []
        for view, by_image in zip(views, counts.T):
            images = np.flatnonzero(by_image)
            if not len(images):
                continue
            wanted = math.ceil(len(self.dataset) * math.sqrt(by_image.sum() / total))
            on_objects = np.resize(images, max(wanted, len(images)))
            spaces = math.ceil(_BACKGROUND * len(on_objects))
            anywhere = np.arange(spaces) * image_count // spaces
            slots += [_Slot(view, image, True) for image in on_objects.tolist()]
            slots += [_Slot(view, image, False) for image in anywhere.tolist()]
        return slots

    def _objects_for(self, view: ExtraView, info: dict[str, Any]) -> list[dict[str, Any]]:
        """The instances that this view answers for, less those that a coarser one must show."""
        objects = [instance for instance in info['instances'] if not instance['ignore_flag']]
        boxes = boxes_of(objects)
        factor = self._input.main_factor(info['width'], info['height'])
        sizes = (boxes[:, 2:] - boxes[:, :2]) * factor
        suited = view.answers_for(sizes)
        if not view.is_finer:
            suited &= sizes.max(axis=1) * view.zoom <= ROOM * view.tile
        return [objects[row] for row in np.flatnonzero(suited)]

    def _window(self, slot: _Slot) -> dict[str, Any]:
        """A random window of the slot's image, described as an image of its own."""
        view = slot.view
        image = self._images.image(slot.image)
        zoom = view.zoom * self._input.main_factor(image.info['width'], image.info['height'])
        box = _random_box(self._objects_for(view, image.info)) if slot.on_object else None
        window = window_around(box, image.info['region'], window_side(zoom, view.tile))
        part = ZoomedPart(image.raster(window), zoom)
        info = image.info_of(window)
        info['width'], info['height'] = part.size
        info['raster'] = part
        info['instances'] = [_zoomed(instance, part, view) for instance in info['instances']]
        if box is not None:
            info[AIM] = (box - window[:2] * 2) * part.factors
        return info


def _random_box(objects: list[dict[str, Any]]) -> np.ndarray:
    """Each class is as likely as any other."""
    labels = np.array([instance['bbox_label'] for instance in objects])
    label = np.random.choice(np.unique(labels))
    return boxes_of(objects)[np.random.choice(np.flatnonzero(labels == label))]


def _zoomed(instance: dict[str, Any], part: ZoomedPart, view: ExtraView) -> dict[str, Any]:
    """An object that a coarser view shrinks to a speck is an ignore region there."""
    box = instance['bbox'] * part.factors
    sides = box[2:] - box[:2]
    zoomed = dict(instance, bbox=box.tolist(), area=float(sides.prod()))
    if not view.is_finer and sides.max() < SMALLEST:
        zoomed['ignore_flag'] = 1
    return zoomed
