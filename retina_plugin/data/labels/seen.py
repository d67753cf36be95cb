"""A model's record of the pictures that it has trained and been validated on.

It holds no pixels and no names: only each picture's fingerprint, and where its boxes lay.
"""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from retina_plugin.data.images.fingerprints import (
    FINGERPRINT,
    SKETCH_LENGTH,
    patterns_of_boxes,
    sketch_keys,
)
from retina_plugin.data.images.look_alikes import (
    are_frames,
    distances,
    look_alike,
    look_alikes,
    stand_out,
)
from retina_plugin.data.labels.places import Places, have_same_boxes, same_boxes, unmatched_boxes
from retina_plugin.data.labels.records import Split
from retina_plugin.errors import UserError

NEW = -1  # In place of a share: the model has not seen the picture.
LATE_COPY = 2  # Likewise: it was held out, and then found to be a copy of a training image.

_PREFIX = '4:'  # Format 3's text is base64 alone, which has no colon.
_ROW = np.dtype([('print', FINGERPRINT), ('size', '<u4', 2), ('boxes', '<u4'), ('share', '<f4')])
_ROW_OF_FORMAT_3 = np.dtype([('sketch', '<f2', SKETCH_LENGTH), ('share', '<f4'), ('original', '?')])
# How far an ordinary copy moves a sketch: these grey levels, and more over its shorter side.
_DRIFT = 0.25
_DRIFT_BY_SIDE = 50
_DRIFT_SAVED_ALIKE = 0.015  # If it is saved again just as it was.
_FAINTEST = 15  # Levels by which an object differs from what it hides, in grey or in colour.


def _no_places() -> Places:
    return Places(np.empty((0, 2), np.int64), np.empty(0, np.int64), np.empty((0, 4), '<u2'))


@dataclass(frozen=True, eq=False)
class Seen:
    """What a model, its teachers and the models that it started from have seen.

    Attributes:
        fingerprints: (N,) those from format 3 have only a sketch, and a digest of 0.
        shares: (N,) 1 for a picture that was trained on, and 0 for a validation image. For a
            large image that was cut in two, it is the share of the longer side that was trained on.
        by_name: The model is from before this was kept, when file names decided the split.
    """

    fingerprints: np.ndarray = field(default_factory=lambda: np.empty(0, FINGERPRINT))
    places: Places = field(default_factory=_no_places)
    shares: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    by_name: bool = False

    def __len__(self) -> int:
        return len(self.shares)

    @classmethod
    def of(cls, parts: Sequence[tuple[Split, np.ndarray]]) -> 'Seen':
        """The record of some splits, each with the share of every image that is trained on."""
        records = [cls(split.fingerprints, Places.of(split), shares) for split, shares in parts]
        every = _end_to_end([cls(), *records])
        return every._keep(every.fingerprints['digest'] > 0)

    @classmethod
    def of_text(cls, text: str | None) -> 'Seen':
        """Undo `as_text`. None stands for an older model. Raises UserError if it is damaged."""
        if text is None:
            return cls(by_name=True)
        try:
            content = base64.b64decode(text.removeprefix(_PREFIX), validate=True)
            return _unpacked(content) if text.startswith(_PREFIX) else _of_format_3(content)
        except (AttributeError, TypeError, ValueError):
            raise UserError("The model's record of its training images is damaged.") from None

    def as_text(self) -> str:
        if not len(self):
            return ''
        rows = np.empty(len(self), _ROW)
        rows['print'] = self.fingerprints
        rows['size'] = self.places.sizes
        rows['boxes'] = self.places.counts
        rows['share'] = self.shares
        content = len(rows).to_bytes(4, 'little') + rows.tobytes() + self.places.boxes.tobytes()
        return _PREFIX + base64.b64encode(content).decode()

    def trained(self, split: Split) -> np.ndarray:
        """(N,) how much of each image was trained on, or `NEW`."""
        if not len(self):
            return np.full(len(split), float(NEW))
        return self._shares_of(split.fingerprints, Places.of(split))

    def joined(self, other: 'Seen') -> 'Seen':
        """Both records. A picture that either has trained on is trained on."""
        ours = np.maximum(self.shares, other._shares_of(self.fingerprints, self.places))
        theirs = np.maximum(other.shares, self._shares_of(other.fingerprints, other.places))
        both = _end_to_end([replace(other, shares=theirs), replace(self, shares=ours)])
        return replace(both._without_repeats(), by_name=self.by_name or other.by_name)

    def _shares_of(self, prints: np.ndarray, places: Places) -> np.ndarray:
        """A picture is known by its pixels, or else by its sketch if something confirms that."""
        shares = self._shares_by_pixels(prints)
        unknown = shares == NEW
        if not len(self) or not unknown.any():
            return shares
        pairs = np.concatenate(
            [
                self._confirmed_by_boxes(prints, places, unknown),
                self._confirmed_by_sketch(prints, places, unknown),
            ]
        )
        np.maximum.at(shares, pairs[:, 0], self.shares[pairs[:, 1]])
        return shares

    def _shares_by_pixels(self, prints: np.ndarray) -> np.ndarray:
        """Format 3 has no digests, so where either side lacks one, an equal sketch stands in."""
        our_digests = self.fingerprints['digest']
        our_sketches = sketch_keys(self.fingerprints)
        sketches = sketch_keys(prints)
        is_old = our_digests == 0
        by_digest = _looked_up(prints['digest'], our_digests[~is_old], self.shares[~is_old])
        by_old_sketch = _looked_up(sketches, our_sketches[is_old], self.shares[is_old])
        shares = np.maximum(by_digest, by_old_sketch)
        has_none = prints['digest'] == 0
        shares[has_none] = _looked_up(sketches[has_none], our_sketches, self.shares)
        return shares

    def _confirmed_by_boxes(
        self, prints: np.ndarray, places: Places, unknown: np.ndarray
    ) -> np.ndarray:
        """Pairs of look-alikes whose boxes lie in the same places."""
        by_boxes = same_boxes(places.keep(unknown), self.places)
        by_sketch = look_alikes(prints[unknown], self.fingerprints)
        by_sketch = by_sketch[have_same_boxes(places.keep(unknown), self.places, by_sketch)]
        pairs = np.unique(np.concatenate([by_boxes, by_sketch]), axis=0)
        pairs[:, 0] = np.flatnonzero(unknown)[pairs[:, 0]]
        # A harsh resize moves a sketch far. Boxes excuse that only if no other picture has them,
        # as many do with a placeholder or an object that stands still.
        is_resized = (places.sizes[pairs[:, 0]] != self.places.sizes[pairs[:, 1]]).any(axis=1)
        is_near = self._barely_differ(prints, places, pairs) | (is_resized & _is_only_match(pairs))
        pairs = pairs[is_near & look_alike(prints[pairs[:, 0]], self.fingerprints[pairs[:, 1]])]

        # A camera's later frame can have a recorded one's boxes, if the object stands still or
        # comes back. It then has that one's encoding too, where a copy would have another.
        asked = prints[pairs[:, 0]]
        recorded = self.fingerprints[pairs[:, 1]]
        is_frame = asked['encoding'] == recorded['encoding']
        among_asked = are_frames(prints, pairs[is_frame, 0])
        among_recorded = are_frames(self.fingerprints, pairs[is_frame, 1])
        is_frame[is_frame] = among_asked | among_recorded
        is_saved_again = _is_only_match(pairs) & (distances(asked, recorded) <= _DRIFT_SAVED_ALIKE)
        return pairs[~is_frame | is_saved_again]

    def _confirmed_by_sketch(
        self, prints: np.ndarray, places: Places, unknown: np.ndarray
    ) -> np.ndarray:
        """Pairs whose sketches stand out among all frames, and show that no object has moved."""
        pairs = look_alikes(prints[unknown], self.fingerprints, 1)
        pairs[:, 0] = np.flatnonzero(unknown)[pairs[:, 0]]
        pairs = pairs[stand_out(pairs, prints, self.fingerprints)]
        # Format 3 has nothing else to go by.
        is_old = (prints['digest'][pairs[:, 0]] == 0) | (
            self.fingerprints['digest'][pairs[:, 1]] == 0
        )
        confirmed = is_old.copy()
        for index in np.flatnonzero(~is_old & self._barely_differ(prints, places, pairs)):
            confirmed[index] = self._only_labels_differ(prints, places, pairs[index])
        return pairs[confirmed]

    def _barely_differ(self, prints: np.ndarray, places: Places, pairs: np.ndarray) -> np.ndarray:
        """(P,) whether the sketches are as near as an ordinary copy's is."""
        asked = prints[pairs[:, 0]]
        recorded = self.fingerprints[pairs[:, 1]]
        sides = np.minimum(places.sizes[pairs[:, 0]], self.places.sizes[pairs[:, 1]]).min(axis=1)
        drift = _DRIFT + _DRIFT_BY_SIDE / sides.clip(1)
        same_grey = distances(asked, recorded) <= drift
        return same_grey & (distances(asked, recorded, 'colour') <= 2 * drift)

    def _only_labels_differ(self, prints: np.ndarray, places: Places, pair: np.ndarray) -> bool:
        """Had objects come or gone with the boxes that differ, the sketch would have moved more."""
        added, removed = unmatched_boxes(places, self.places, pair)
        if not len(added) and not len(removed):
            return True
        added_grey, added_colour = patterns_of_boxes(added)
        removed_grey, removed_colour = patterns_of_boxes(removed)
        least_grey = _FAINTEST * np.linalg.norm(added_grey - removed_grey)
        least_colour = _FAINTEST * np.linalg.norm(added_colour - removed_colour)
        asked = prints[pair[0]]
        recorded = self.fingerprints[pair[1]]
        same_grey = distances(asked, recorded) <= least_grey
        return bool(same_grey and distances(asked, recorded, 'colour') <= least_colour)

    def _without_repeats(self) -> 'Seen':
        """One row for each picture and set of boxes, and none of format 3 beside a newer one."""
        digests = self.fingerprints['digest']
        sketches = sketch_keys(self.fingerprints)
        keys = zip(digests.tolist(), sketches.tolist(), map(bytes, self.places.summaries))
        rows: dict[tuple, int] = {}
        firsts = np.array([rows.setdefault(key, row) for row, key in enumerate(keys)], np.int64)
        shares = self.shares.copy()
        np.maximum.at(shares, firsts, self.shares)
        outdated = (digests == 0) & np.isin(sketches, sketches[digests > 0])
        return replace(self, shares=shares)._keep((firsts == np.arange(len(self))) & ~outdated)

    def _keep(self, keep: np.ndarray) -> 'Seen':
        return Seen(self.fingerprints[keep], self.places.keep(keep), self.shares[keep])


def _is_only_match(pairs: np.ndarray) -> np.ndarray:
    """(P,) whether a pair's first picture is in no other pair."""
    return np.bincount(pairs[:, 0])[pairs[:, 0]] == 1


def _looked_up(keys: np.ndarray, known: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """For each of `keys`, the largest share of a `known` key that equals it, or `NEW`."""
    order = np.argsort(shares)
    largest = dict(zip(known[order].tolist(), shares[order].tolist()))
    return np.array([largest.get(key, NEW) for key in keys.tolist()], float)


def _end_to_end(records: Sequence[Seen]) -> Seen:
    return Seen(
        np.concatenate([record.fingerprints for record in records]),
        Places.joined([record.places for record in records]),
        np.concatenate([record.shares for record in records]).astype(np.float32),
    )


def _unpacked(content: bytes) -> Seen:
    count = int.from_bytes(content[:4], 'little')
    rows = np.frombuffer(content, _ROW, count, offset=4)
    boxes = np.frombuffer(content[4 + rows.nbytes :], '<u2').reshape(int(rows['boxes'].sum()), 4)
    places = Places(rows['size'].astype(np.int64), rows['boxes'].astype(np.int64), boxes)
    return Seen(rows['print'].copy(), places, rows['share'].copy())


def _of_format_3(content: bytes) -> Seen:
    rows = np.frombuffer(content, _ROW_OF_FORMAT_3)
    prints = np.zeros(len(rows), FINGERPRINT)
    prints['sketch'] = rows['sketch']
    # One that is not original is listed already in another encoding, so it is no rival frame.
    prints['encoding'] = np.where(rows['original'], 0, np.arange(len(rows)) + 1)
    sizes = np.zeros((len(rows), 2), np.int64)
    places = Places(sizes, np.zeros(len(rows), np.int64), _no_places().boxes)
    return Seen(prints, places, rows['share'].copy())
