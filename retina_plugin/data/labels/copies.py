"""Which files of two splits show the same picture. Boxes, names and sketches only nominate a pair.

Pairs are (P, 2) arrays: a row of `ours`, and a row of `theirs`. Every image that has a copy is in
a pair, though not with each of its copies.
"""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from retina_plugin.data.images.comparing import (
    coarse_difference,
    difference,
    is_augmented_copy,
    same_bytes,
)
from retina_plugin.data.images.fingerprints import FINGERPRINT, fingerprints_of
from retina_plugin.data.images.look_alikes import (
    NEIGHBOURS,
    are_frames,
    look_alike,
    look_alikes,
    same_keys,
    stand_out,
)
from retina_plugin.data.images.reading import read_all
from retina_plugin.data.labels.places import Places, have_same_boxes, same_boxes
from retina_plugin.data.labels.records import Split, real_paths

_MOST_IN_DOUBT = 300  # Pairs that `evident_copies` decodes.
_MOST_OF_A_NAME = 200  # Pairs. With more, Roboflow's name is a camera's `image.jpg`.
_SAVED_ALIKE = 0.1  # Grey levels by which a frame differs, if it is saved again just as it was.
_CLEARLY_BEST = 0.8
_FRAMES_TRIED = 12
_NO_PAIRS = np.empty((0, 2), np.int64)


def roboflow_source(path: str) -> str | None:
    """Roboflow names the augmented copies of one photo NAME.rf.HASH. This is the NAME."""
    name, mark, _ = os.path.basename(path).partition('.rf.')
    return name if mark else None


def evident_copies(ours: Split, theirs: Split) -> np.ndarray:
    """The copies that paths, boxes or Roboflow's names give away. Few images are decoded."""
    same_files = _same_files(ours, theirs)
    nominated = _both_ways(same_boxes, Places.of(ours), Places.of(theirs), len(ours), len(theirs))
    nominated = _unsettled(nominated, same_files)
    identical = nominated[np.array(_compare(same_bytes, ours, theirs, nominated), bool)]
    in_doubt = _unsettled(nominated, identical)[:_MOST_IN_DOUBT]
    our_prints, their_prints = _fingerprints_in(ours, theirs, in_doubt)
    confirmed = _confirmed(ours, theirs, our_prints, their_prints, in_doubt)
    found = _union(same_files, identical, confirmed)
    return _union(found, _augmented_copies(ours, theirs, found, _MOST_IN_DOUBT))


def all_copies(ours: Split, theirs: Split, relabelled: bool = False) -> np.ndarray:
    """Every copy, whatever its name, size, format and labels. Every image is decoded.

    Args:
        relabelled: `ours` are few, and their boxes say nothing, so more frames are tried for each.
    """
    our_prints = ours.fingerprints
    their_prints = theirs.fingerprints
    same_pixels = same_keys(our_prints['digest'], their_prints['digest'])
    same_pixels = same_pixels[our_prints['digest'][same_pixels[:, 0]] > 0]
    identical = _union(_same_files(ours, theirs), same_pixels)
    suspects = _NO_PAIRS
    if relabelled:
        namesakes = same_keys(_stems(ours), _stems(theirs))
        suspects = _union(namesakes, look_alikes(our_prints, their_prints, _FRAMES_TRIED))
    nominated = _union(
        _both_ways(same_boxes, Places.of(ours), Places.of(theirs), len(ours), len(theirs)),
        _both_ways(look_alikes, our_prints, their_prints, len(ours), len(theirs)),
        suspects,
    )
    in_doubt = nominated[~_have_same_pixels(our_prints, their_prints, nominated)]
    confirmed = _confirmed(ours, theirs, our_prints, their_prints, in_doubt, suspects)
    return _union(identical, _with_identical(confirmed, our_prints, their_prints))


def _augmented_copies(
    ours: Split, theirs: Split, known: np.ndarray, most: int | None = None
) -> np.ndarray:
    """Those with one name from Roboflow, whose pixels show that they came from one photo.

    Args:
        known: Pairs that need no second look.
        most: How many pairs to decode.
    """
    our_rows = _by_roboflow_source(ours)
    their_rows = _by_roboflow_source(theirs) if our_rows else {}
    nominated: list[tuple[int, int]] = []
    for name, rows in our_rows.items():
        namesakes = their_rows.get(name, ())
        if len(rows) * len(namesakes) <= _MOST_OF_A_NAME:
            nominated += itertools.product(rows, namesakes)
    pairs = np.array(nominated, np.int64).reshape(-1, 2)
    pairs = _unsettled(pairs, known)[:most]
    return pairs[np.array(_compare(is_augmented_copy, ours, theirs, pairs), bool)]


def leaks(ours: Split, theirs: Split) -> np.ndarray:
    """All that would flatter a score on one, of a model that trains on the other."""
    found = all_copies(ours, theirs)
    return _union(found, _augmented_copies(ours, theirs, found))


def mask_of(rows: np.ndarray, split: Split) -> np.ndarray:
    """(N,) which images of `split` are among `rows`, such as one column of some pairs."""
    mask = np.zeros(len(split), bool)
    mask[rows] = True
    return mask


def _confirmed(
    ours: Split,
    theirs: Split,
    our_prints: np.ndarray,
    their_prints: np.ndarray,
    pairs: np.ndarray,
    suspects: np.ndarray = _NO_PAIRS,
) -> np.ndarray:
    """The look-alikes whose pixels agree. Among frames, those must single out one.

    Args:
        suspects: Pairs of frames to compare even if their sketches and boxes don't point to them.
    """
    pairs = pairs[look_alike(our_prints[pairs[:, 0]], their_prints[pairs[:, 1]])]
    if not len(pairs):
        return pairs
    among_frames = are_frames(our_prints, pairs[:, 0]) | are_frames(their_prints, pairs[:, 1])
    saved_alike = our_prints['encoding'][pairs[:, 0]] == their_prints['encoding'][pairs[:, 1]]

    # Comparing each frame with all its look-alikes would take many times as long as decoding it.
    boxes_agree = ~saved_alike
    boxes_agree[~saved_alike] = have_same_boxes(
        Places.of(ours), Places.of(theirs), pairs[~saved_alike]
    )
    is_suspect = np.isin(pairs @ (len(theirs), 1), suspects @ (len(theirs), 1)) & ~saved_alike
    worth_it = ~among_frames | boxes_agree | is_suspect | stand_out(pairs, our_prints, their_prints)
    worth_it |= _have_same_pixels(our_prints, their_prints, pairs)

    # A resized photograph's boxes make up for fine detail, but no more: they may be placeholders.
    is_resized = (ours.images.size[pairs[:, 0]] != theirs.images.size[pairs[:, 1]]).any(axis=1)
    coarsely = boxes_agree & is_resized & ~among_frames
    finely = worth_it & ~coarsely
    gaps = np.full(len(pairs), np.inf)
    gaps[coarsely] = _compare(coarse_difference, ours, theirs, pairs[coarsely])
    gaps[finely] = _compare(difference, ours, theirs, pairs[finely])

    # Where nothing moves, only the sensor's noise tells two frames apart.
    gaps[among_frames & saved_alike & (gaps > _SAVED_ALIKE)] = np.inf
    our_best = _is_clearly_best(pairs[:, 0], their_prints[pairs[:, 1]], gaps)
    their_best = _is_clearly_best(pairs[:, 1], our_prints[pairs[:, 0]], gaps)
    return pairs[np.isfinite(gaps) & (~among_frames | (our_best & their_best))]


def _is_clearly_best(images: np.ndarray, partners: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """(P,) whether an image differs clearly less from this partner than from its other frames."""
    rivals = defaultdict(list)
    groups = list(zip(images.tolist(), partners['encoding'].tolist()))
    digests = partners['digest'].tolist()
    agreeing = np.flatnonzero(np.isfinite(gaps)).tolist()
    for index in agreeing:
        rivals[groups[index]].append(index)
    best = np.zeros(len(gaps), bool)
    for indices in rivals.values():
        winner = min(indices, key=gaps.__getitem__)
        others = [gaps[index] for index in indices if digests[index] != digests[winner]]
        if gaps[winner] <= _CLEARLY_BEST * min(others, default=np.inf):
            best[[index for index in indices if digests[index] == digests[winner]]] = True
    return best


def _both_ways(
    search: Callable[[Any, Any, int], np.ndarray],
    ours: Any,
    theirs: Any,
    our_count: int,
    their_count: int,
) -> np.ndarray:
    """Each image nominates, so any number of copies is found. The smaller side tries more."""
    forward = search(ours, theirs, NEIGHBOURS if our_count <= their_count else 1)
    backward = search(theirs, ours, NEIGHBOURS if their_count <= our_count else 1)
    return _union(forward, backward[:, ::-1])


def _with_identical(
    pairs: np.ndarray, our_prints: np.ndarray, their_prints: np.ndarray
) -> np.ndarray:
    """These pairs, and more for the images that have the same pixels as one in them."""
    ours = same_keys(our_prints['digest'], our_prints['digest'][pairs[:, 0]])
    theirs = same_keys(their_prints['digest'], their_prints['digest'][pairs[:, 1]])
    return _union(
        np.column_stack([ours[:, 0], pairs[ours[:, 1], 1]]),
        np.column_stack([pairs[theirs[:, 1], 0], theirs[:, 0]]),
        pairs,
    )


def _have_same_pixels(ours: np.ndarray, theirs: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    return ours['digest'][pairs[:, 0]] == theirs['digest'][pairs[:, 1]]


def _fingerprints_in(ours: Split, theirs: Split, pairs: np.ndarray) -> list[np.ndarray]:
    """Each split's fingerprints, which are blank but for the images in `pairs`."""
    both = []
    for split, rows in zip((ours, theirs), map(np.unique, pairs.T)):
        prints = np.zeros(len(split), FINGERPRINT)
        prints['sketch'] = np.nan
        prints[rows] = fingerprints_of(split.files(rows))
        both.append(prints)
    return both


def _compare(compare: Callable, ours: Split, theirs: Split, pairs: np.ndarray) -> list[Any]:
    return read_all('Comparing images', compare, ours.files(pairs[:, 0]), theirs.files(pairs[:, 1]))


def _same_files(ours: Split, theirs: Split) -> np.ndarray:
    return same_keys(_hashes(real_paths(ours)), _hashes(real_paths(theirs)))


def _stems(split: Split) -> np.ndarray:
    return _hashes([os.path.basename(path).rpartition('.')[0] for path in split.images.path])


def _hashes(texts: list[str]) -> np.ndarray:
    return np.fromiter(map(hash, texts), np.int64, len(texts))


def _by_roboflow_source(split: Split) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, path in enumerate(split.images.path):
        if '.rf.' in path and (name := roboflow_source(path)):
            rows[name].append(row)
    return rows


def _unsettled(pairs: np.ndarray, found: np.ndarray) -> np.ndarray:
    """The pairs with an image that is not yet known to have a copy."""
    return pairs[~(np.isin(pairs[:, 0], found[:, 0]) & np.isin(pairs[:, 1], found[:, 1]))]


def _union(*pairs: np.ndarray) -> np.ndarray:
    return np.unique(np.concatenate(pairs), axis=0)
