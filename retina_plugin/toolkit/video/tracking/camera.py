"""How the camera moved between two frames, going by their background.

The tracker's own estimates follow the objects too, or trust a handful of points. On a plain
background, such as open water, they take an object's motion for the camera's.
"""

import cv2
import numpy as np

from retina_plugin.runtime.images.raster import Raster

_SIDE = 480  # Pixels, of the copy that is compared.
_WINDOW = 15  # Pixels a side around a point that is followed.
_POINTS, _FEWEST = 300, 12
_AGREEING = 0.25  # The share of the points that must move as one.
_SPREAD = 0.25  # The share of the frame's width or height that those must span.


class Scene:
    """A small grey copy of a frame."""

    def __init__(self, frame: Raster) -> None:
        self._grey = cv2.cvtColor(frame.overview(_SIDE), cv2.COLOR_RGB2GRAY)
        self._scale = max(self._grey.shape) / max(frame.size)

    def motion_to(self, later: 'Scene', objects: np.ndarray) -> np.ndarray | None:
        """(2, 3): the affine map from this frame's pixels to `later`'s, if the background shows it.

        Args:
            objects: (N, 4) xyxy boxes in this frame, which are not background.
        """
        before, after = self._grey, later._grey
        if before.shape != after.shape or min(before.shape) < _WINDOW:
            return None
        background = np.full_like(before, 255)
        margin = np.array([-1, -1, 1, 1]) * (_WINDOW // 2)
        for x1, y1, x2, y2 in (objects * self._scale + margin).clip(0).astype(int):
            background[y1:y2, x1:x2] = 0
        points = cv2.goodFeaturesToTrack(before, _POINTS, 0.01, 5, mask=background)
        if points is None:
            return None
        # Optical flow is exact but looks only nearby, so it also starts from the likeliest pan.
        pan, _ = cv2.phaseCorrelate(before.astype(np.float32), after.astype(np.float32))
        fits = [_fit(before, after, points.reshape(-1, 2), start) for start in ((0, 0), pan)]
        motion, agreeing = max(fits, key=lambda fit: len(fit[1]))
        if motion is None or len(agreeing) < max(_FEWEST, _AGREEING * len(points)):
            return None
        if (np.ptp(agreeing, axis=0) < _SPREAD * np.array(before.shape[::-1])).all():
            return None  # It is an object that was not detected.
        return motion / [1, 1, self._scale]


def _fit(
    before: np.ndarray, after: np.ndarray, points: np.ndarray, start: object
) -> tuple[np.ndarray | None, np.ndarray]:
    """The shift, turn and zoom that most of the (N, 2) points agree on, and those points."""
    moved, found, _ = cv2.calcOpticalFlowPyrLK(
        before,
        after,
        points,
        points + np.array(start, np.float32),
        winSize=(_WINDOW, _WINDOW),
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    points, moved = points[found.ravel() > 0], moved[found.ravel() > 0]
    if len(points) < _FEWEST:
        return None, points[:0]
    motion, agrees = cv2.estimateAffinePartial2D(points, moved, ransacReprojThreshold=1.5)
    return motion, points[agrees.ravel() > 0]
