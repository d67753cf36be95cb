"""How many boxes of an image or a tile are scored. All of a data set's are held at once."""

import math
from typing import Any

import numpy as np
from mmdet.datasets import CocoDataset

from retina_plugin.runtime.cap import COCO_CAP, MAX_DETECTIONS
from retina_plugin.runtime.tiles import tile_windows

NOTABLE = 0.05  # The score above which a box that a crowd's cap cuts off is worth a warning.
# Views times the square of their cap, which is what NMS costs on a model that fires everywhere.
_WORK = 5 * 10**9
_FOR_EACH_OBJECT = 4  # Room that is always left, in the most crowded image.
_COCO_MEAN = 20  # Its images have 7 objects on average, and none has 100.


def room_in(dataset: Any) -> int | None:
    """The most boxes that a view may give. None for COCO, whose scores go by the config's cap."""
    tile, views, objects = getattr(dataset, 'tile', None), 0, [0]
    for index in range(len(dataset)):
        info = dataset.get_data_info(index) if hasattr(dataset, 'get_data_info') else {}
        views += len(tile_windows(info['width'], info['height'], tile)) if tile else 1
        objects.append(len(info.get('instances', ())))
    meta = getattr(dataset, 'metainfo', {})
    classes = (meta[0] if isinstance(meta, list) else meta).get('classes') or ()
    is_sparse = max(objects) <= COCO_CAP and sum(objects) <= _COCO_MEAN * views
    if is_sparse and not tile and set(classes) == set(CocoDataset.METAINFO['classes']):
        return None
    room = max(math.isqrt(_WORK // max(views, 1)), _FOR_EACH_OBJECT * max(objects))
    return int(np.clip(room, COCO_CAP, MAX_DETECTIONS))
