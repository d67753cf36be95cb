"""The box around a COCO `segmentation`, for an object that has no box of its own."""

from typing import Any

from retina_plugin.data.labels.drafts import around_points
from retina_plugin.data.labels.text import json_number


def box_around(segmentation: Any) -> list[float] | None:
    """x, y, width and height, or None if it is neither polygons nor a mask's runs."""
    try:
        if isinstance(segmentation, dict):
            return _around_mask(segmentation)
        return _around_polygons(segmentation)
    except (LookupError, OverflowError, TypeError, ValueError):
        return None


def _around_polygons(polygons: list) -> list[float] | None:
    if not isinstance(polygons[0], list):  # Some tools leave out the list around a lone polygon.
        polygons = [polygons]
    if any(len(polygon) % 2 for polygon in polygons):
        return None
    x1, y1, x2, y2 = around_points([json_number(value) for part in polygons for value in part])
    return [x1, y1, x2 - x1, y2 - y1]


def _around_mask(runs: dict) -> list[float] | None:
    from pycocotools import mask

    height, width = map(int, runs['size'])
    if height < 1 or width < 1:  # pycocotools would divide by them.
        return None
    if isinstance(runs['counts'], list):
        runs = mask.frPyObjects(runs, height, width)
    return mask.toBbox(runs).tolist()
