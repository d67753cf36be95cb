"""Whether two files show the same picture, going by their pixels."""

import filecmp
import math

import cv2
import numpy as np

from retina_plugin.data.images.fingerprints import READ_WHOLE
from retina_plugin.data.images.reading import ImageFile
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.decoders import open_file
from retina_plugin.runtime.images.values import Size, turned

_LONGEST = 2048  # Pixels. Larger images are compared at this size.
_BLUR = 1.5  # Pixels. It takes out what compression and resampling do to fine detail.
# Levels by which a copy differs after that, down to JPEG's quality 30. Colour is kept less well.
_TOLERANCE = np.array([12, 24, 24], np.float32)
_TIMES_THE_MEAN = 12
# Beside an edge it differs by more: this share of the step over 3 pixels.
_AT_EDGES_RESAVED = 0.1
_AT_EDGES_RESIZED = 0.6
_SQUARE = (384, 384)  # What augmented copies are compared at.
_MATCHED_POINTS = 25
_MOVED = 0.02  # Of the side. Less than this is a camera's shake, and no crop or rotation.


def same_bytes(first: ImageFile, second: ImageFile) -> bool:
    try:
        return filecmp.cmp(first.path, second.path, shallow=False)
    except OSError:
        return False


def difference(first: ImageFile, second: ImageFile, scale: float = 1) -> float:
    """The mean difference in grey levels, or infinity if any spot differs more than in a copy.

    Args:
        scale: They are compared at this share of the smaller one's size.
    """
    width, height = np.minimum(first.size, second.size).tolist()
    shrink = min(_LONGEST / max(width, height, 1), scale)
    size = max(round(width * shrink), 1), max(round(height * shrink), 1)
    ours = _pixels(first, size)
    theirs = _pixels(second, size)
    at_edges = _AT_EDGES_RESAVED if first.size == second.size else _AT_EDGES_RESIZED
    if ours is None or theirs is None or not _agree_everywhere(ours, theirs, at_edges):
        return math.inf
    return float(np.abs(ours[..., 0] - theirs[..., 0]).mean())


def coarse_difference(first: ImageFile, second: ImageFile) -> float:
    """`difference` without the finest detail, which a harsh resize spoils."""
    return difference(first, second, 0.5)


def is_augmented_copy(first: ImageFile, second: ImageFile) -> bool:
    """Whether one is the other, mirrored, turned, cropped or made lighter or darker."""
    ours = _pixels(first, _SQUARE)
    theirs = _pixels(second, _SQUARE)
    if ours is None or theirs is None:
        return False
    theirs = _with_levels_of(theirs, ours)
    ways = (np.ascontiguousarray(turned(theirs, orientation)) for orientation in range(1, 9))
    best = min(ways, key=lambda way: cv2.norm(way, ours, cv2.NORM_L1))
    if _agree_everywhere(ours, best, _AT_EDGES_RESIZED):
        return True
    return _is_moved(ours, theirs) or _is_moved(ours, theirs[:, ::-1])


def _pixels(file: ImageFile, size: Size) -> np.ndarray | None:
    """(H, W, 3) grey and two colours of the upright picture, or None if it can't be read whole."""
    try:
        with open_file(file.path) as image:
            if math.prod(image.header.stored) > READ_WHOLE:
                return None
            samples = image.samples(image.header.orientation_for(file.size))
            values, _ = samples.read((0, 0, samples.shape[1], samples.shape[0]))
    except UserError:
        return None
    values = values[..., :3] if samples.colours >= 3 else values[..., [0, 0, 0]]
    if image.header.deep:
        values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
        values *= 128 / (np.sqrt(np.square(values).mean()) or 1)
    small = cv2.resize(np.ascontiguousarray(values), size, interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(small.astype(np.float32), cv2.COLOR_RGB2YCrCb)


def _agree_everywhere(ours: np.ndarray, theirs: np.ndarray, at_edges: float) -> bool:
    """An edge or a texture excuses a difference only if both have it, so a new object does not."""
    our_blur, our_detail = _blur_and_detail(ours)
    their_blur, their_detail = _blur_and_detail(theirs)
    gaps = cv2.absdiff(our_blur, their_blur)
    # The closer they agree on the whole, the less one spot may differ.
    usual = np.array(cv2.mean(gaps)[:3], np.float32)
    tolerance = np.minimum(_TOLERANCE, _TOLERANCE / 3 + _TIMES_THE_MEAN * usual)
    return bool((gaps <= tolerance + at_edges * np.minimum(our_detail, their_detail)).all())


def _blur_and_detail(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    blurred = cv2.GaussianBlur(pixels, (0, 0), _BLUR)
    edges = cv2.morphologyEx(blurred, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    texture = cv2.GaussianBlur(cv2.absdiff(pixels, blurred), (0, 0), _BLUR)
    return blurred, edges + texture


def _with_levels_of(pixels: np.ndarray, other: np.ndarray) -> np.ndarray:
    """`pixels`, with each channel's mean and spread made those of `other`."""
    axes = 0, 1
    gain = (other.std(axes, np.float64) + 1) / (pixels.std(axes, np.float64) + 1)
    matched = (pixels - pixels.mean(axes, np.float64)) * gain + other.mean(axes, np.float64)
    return matched.astype(np.float32)


def _is_moved(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Whether many points of one are found in the other, all under one crop or rotation."""
    finder = cv2.ORB.create(fastThreshold=8)
    our_points, our_marks = finder.detectAndCompute(_grey_bytes(ours), None)
    their_points, their_marks = finder.detectAndCompute(_grey_bytes(theirs), None)
    if min(len(our_points), len(their_points)) < _MATCHED_POINTS:
        return False
    matches = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True).match(our_marks, their_marks)
    if len(matches) < _MATCHED_POINTS:
        return False
    here = np.array([our_points[match.queryIdx].pt for match in matches])
    there = np.array([their_points[match.trainIdx].pt for match in matches])
    transform, fitting = cv2.estimateAffine2D(here, there)
    fits = fitting.ravel() > 0
    if transform is None or fits.sum() < _MATCHED_POINTS:
        return False
    # Points on one object would fit as well, if the same object is in two photographs.
    spread = np.ptp(here[fits], axis=0).min() / _SQUARE[0]
    moved = np.abs(here[fits] - there[fits]).max() / _SQUARE[0]
    return bool(spread > 0.25 and moved > _MOVED)


def _grey_bytes(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., 0].clip(0, 255).astype(np.uint8)
