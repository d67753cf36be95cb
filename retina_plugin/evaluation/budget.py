"""How many boxes of an image or a tile are scored. All of a data set's are held at once."""

import math
from typing import Any, NamedTuple

import numpy as np

from retina_plugin.runtime.cap import COCO_CAP, MAX_DETECTIONS
from retina_plugin.runtime.tiles import tile_windows

NOTABLE = 0.05  # The score above which a box that a crowd's cap cuts off is worth a warning.
# Views times the square of their cap, which is what NMS costs on a model that fires everywhere.
_WORK = 5 * 10**9
_FOR_EACH_OBJECT = 4  # Room that is always left, in the most crowded image.


class Room(NamedTuple):
    """What a data set can afford.

    Attributes:
        boxes: The most that an image or a tile may give.
        is_needed: If not, AP goes by the config's cap, as MMDetection's does.
    """

    boxes: int
    is_needed: bool


def lifts_cap(most_objects: int) -> bool:
    """Whether COCO's rule would leave no way to find all of the most crowded image's objects."""
    return most_objects > COCO_CAP


def room_in(dataset: Any) -> Room:
    """Tiles always need their room: COCO's rule is about whole images."""
    tile = getattr(dataset, 'tile', None)
    views = 0
    most_objects = 0
    for index in range(len(dataset)):
        info = dataset.get_data_info(index) if hasattr(dataset, 'get_data_info') else {}
        views += len(tile_windows(info['width'], info['height'], tile)) if tile else 1
        objects = sum(not box.get('ignore_flag') for box in info.get('instances', ()))
        most_objects = max(most_objects, objects)
    affordable = math.isqrt(_WORK // max(views, 1))
    boxes = np.clip(max(affordable, _FOR_EACH_OBJECT * most_objects), COCO_CAP, MAX_DETECTIONS)
    return Room(int(boxes), is_needed=bool(tile) or lifts_cap(most_objects))
