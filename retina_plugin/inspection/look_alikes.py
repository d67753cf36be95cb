"""Telling that two images show the same picture, though one was resized or saved again."""

from collections.abc import Iterator, Mapping

import cv2
import numpy as np

_SIDE, _COARSE = 32, 8
# Resizing and JPEG move a cell by a few grey levels. Between frames of a video some move by tens.
_MOST_LEVELS = 10
_MATRIX = 1 << 24  # Distances held at once.


def fingerprint(image: np.ndarray) -> np.ndarray:
    """The mean grey of each of 32 x 32 cells of an RGB image."""
    return _reduced(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), _SIDE)


def copies(
    ours: Mapping[int, np.ndarray], theirs: Mapping[int, np.ndarray]
) -> Iterator[tuple[int, int]]:
    """The key of each of our fingerprints that has a twin among theirs, and the twin's key.

    The nearest at 8 x 8 cells is found by a matrix product, and only that one is compared in full.
    """
    if not ours or not theirs:
        return
    asked, known = (
        np.stack([_reduced(one.astype(np.float32) - 128, _COARSE).ravel() for one in some.values()])
        for some in (ours, theirs)
    )
    halves, step = np.square(known).sum(axis=1) / 2, max(_MATRIX // len(known), 1)
    blocks = (asked[start : start + step] for start in range(0, len(asked), step))
    nearest = np.concatenate([(halves - block @ known.T).argmin(axis=1) for block in blocks])
    for (key, one), twin in zip(ours.items(), np.array(list(theirs))[nearest].tolist()):
        # Two faint pictures are close in grey levels, however unlike they are.
        if cv2.absdiff(one, theirs[twin]).max() <= min(_MOST_LEVELS, one.std() / 2):
            yield key, twin


def _reduced(grey: np.ndarray, side: int) -> np.ndarray:
    return cv2.resize(grey, (side, side), interpolation=cv2.INTER_AREA)
