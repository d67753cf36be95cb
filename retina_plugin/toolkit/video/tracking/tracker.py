"""Giving each object a number, with BoT-SORT from the `trackers` package."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from retina_plugin.optional import require
from retina_plugin.toolkit.predict.detections import NO_TRACK, Detections
from retina_plugin.toolkit.video.tracking.camera import Scene

# All in seconds.
_PATIENCE = 1.5  # How long an object may be out of sight.
_LONGEST_STEP = 0.4  # Frames further apart count as this far, so an object may always miss two.
_BLINK = 0.25  # A new box that is gone this soon after is a false alarm.
_USUAL_STEP = 1 / 30  # What the tracker's model of motion is made for.

_SHARED = 0.5  # How much of two boxes must be shared, for the weaker to be a second box.
_WEAK_SHARE = 0.8  # A box is weak under this share of the other's score,
_WEAK_SCORE = 0.5  # or under this score.

_Extra = TypeVar('_Extra')


@dataclass(frozen=True)
class Moment:
    """A frame as the tracker sees it. `time` is in seconds, and a TIFF's pages have none."""

    found: Detections
    scene: Scene
    time: float | None


def library() -> ModuleType:
    """The `trackers` package. Raises UserError if it is not installed."""
    return require('trackers', 'Tracking')


def follow(
    frames: Iterable[tuple[Moment, _Extra]],
) -> Iterator[tuple[Detections, frozenset[int], _Extra]]:
    """For each frame of one video, its boxes with `track_ids`, and the ids that may come again.

    A frame is given once the next has been seen, as that shows which new boxes are objects.
    """
    tracker = _Tracker()
    held: list[_Extra] = []
    for moment, extra in frames:
        if (settled := tracker.advance(moment)) is not None:
            yield settled, tracker.alive, held.pop()
        held.append(extra)
    if held:
        yield tracker.finish(), frozenset(), held.pop()


class _Tracker:
    """BoT-SORT, set up so that our thresholds decide what is an object. It ignores classes.

    This uses two of its private names, so setup.cfg holds the package to one minor version.
    """

    def __init__(self) -> None:
        self._library = library()
        self._sort = self._library.BoTSORTTracker(
            lost_track_buffer=round(_PATIENCE / _USUAL_STEP),
            frame_rate=1 / _USUAL_STEP,
            minimum_iou_threshold_first_assoc=0.1,
            minimum_iou_threshold_unconfirmed_assoc=0.1,
            enable_cmc=False,
            instant_first_frame_activation=False,
        )
        self._sort._get_iou_matrix = self._overlaps
        self._clock = 0.0
        self._frames = 0
        self._sizes: dict[Any, np.ndarray] = {}  # Each track's largest width and height of late.
        self._last: Moment | None = None
        self._tracks: dict[int, Any] = {}  # That of each box in the last frame, by row.

    @property
    def alive(self) -> frozenset[int]:
        return frozenset(map(_number, self._sort.tracks))

    def advance(self, moment: Moment) -> Detections | None:
        """Take in a frame, and give the boxes of the one before it."""
        last = self._last
        tracks = self._tracks
        step = _USUAL_STEP
        if last:
            step = _step(last.time, moment.time)
            if self._frames == 1 or step > _BLINK:
                self._believe_new_boxes()
            motion = last.scene.motion_to(moment.scene, _with_unsure(last.found))
            self._library.CMC.apply_batch(motion, self._sort.tracks)
        self._last = moment
        self._tracks = self._match(moment.found, step)
        return _numbered(last.found, tracks) if last else None

    def finish(self) -> Detections:
        """The boxes of the last frame."""
        assert self._last
        self._believe_new_boxes()
        return _numbered(self._last.found, self._tracks)

    def _match(self, found: Detections, step: float) -> dict[int, Any]:
        import supervision as sv

        self._clock += step
        self._frames += 1
        self._keep_sizes(step)
        boxes = _with_unsure(found)
        rows = np.arange(len(boxes))
        # The tracker's thresholds are for all classes. At 0.5 a box keeps a track, but starts none.
        sureness = np.where(rows < len(found), 1, 0.5)
        given = sv.Detections(boxes, confidence=sureness, class_id=rows)
        matched = self._sort.update(given, timestamp=self._clock)
        known = {track.tracker_id: track for track in self._sort.tracks}
        new = (track for track in self._sort.tracks if not track.age)  # In the order of `matched`.
        tracks = {
            row: next(new) if key == NO_TRACK else known[key]
            for row, key in zip(matched.class_id.tolist(), matched.tracker_id.tolist())
            if row < len(found)
        }
        self._drop_second_boxes(found, tracks)
        return tracks

    def _drop_second_boxes(self, found: Detections, tracks: dict[int, Any]) -> None:
        """A weak box on an object starts no track. If it is another object, it will once they part.

        Where the weak box has taken the object's track, that goes back to the strong one.
        """
        for row in sorted(tracks, reverse=True):  # Boxes come best first.
            if row not in tracks or tracks[row].age:
                continue
            partners = np.flatnonzero(_on_one_object(found, row)).tolist()
            partner = next((other for other in partners if other in tracks), None)
            if partner is not None:
                self._sort.tracks.remove(tracks.pop(row))
                tracks[min(row, partner)] = tracks.pop(partner)

    def _keep_sizes(self, step: float) -> None:
        """A box shrinks as its object goes behind something. Look for it at its earlier size."""
        earlier = self._sizes
        self._sizes = {}
        for track in self._sort.tracks:
            state = track.state_estimator.kf.state[:, 0]  # x, y, width, height, and their speeds.
            size = np.maximum(state[2:4], earlier.get(track, 0) * math.exp(-step / _PATIENCE))
            self._sizes[track] = size
            state[6:] = 0
            if track.time_since_update:
                state[2:4] = size

    def _overlaps(self, tracks: list[Any], boxes: np.ndarray, expected: dict) -> np.ndarray:
        """(tracks, boxes) IoUs of grown boxes: the longer a track is unseen, the more they grow."""
        overlaps = np.zeros((len(tracks), len(boxes)))
        for row, track in zip(overlaps, tracks):
            grown = self._library.BIoU(min(0.3 + 3 * track.time_since_update_seconds, 1))
            row[:] = grown.compute(expected[id(track)][None], boxes)[0]
        return overlaps

    def _believe_new_boxes(self) -> None:
        """Where one sighting is all that a real object might get, don't wait for a second."""
        for track in self._tracks.values():
            if track.tracker_id == NO_TRACK:
                track.tracker_id = self._sort._allocate_tracker_id()


def _step(before: float | None, now: float | None) -> float:
    if before is None or now is None:
        return _LONGEST_STEP
    return min(now - before, _LONGEST_STEP) if now - before > 1e-6 else _USUAL_STEP


def _on_one_object(found: Detections, row: int) -> np.ndarray:
    """(N,) which boxes overlap that of `row` so far that, one being weak, both show one object."""
    boxes = found.boxes
    sides = np.minimum(boxes[:, 2:], boxes[row, 2:]) - np.maximum(boxes[:, :2], boxes[row, :2])
    shared = sides.clip(0).prod(axis=1)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    # A box may be of part of an object. One of another class may be of something in front of it.
    is_same_class = found.labels == found.labels[row]
    whole = np.where(is_same_class, np.minimum(areas, areas[row]), areas + areas[row] - shared)
    weaker = np.minimum(found.scores, found.scores[row])
    stronger = np.maximum(found.scores, found.scores[row])
    is_weak = (weaker < _WEAK_SHARE * stronger) | (weaker < _WEAK_SCORE)
    return (shared >= _SHARED * whole) & is_weak & (np.arange(len(found)) != row)


def _with_unsure(found: Detections) -> np.ndarray:
    return np.concatenate([found.boxes, found.unsure.boxes]) if found.unsure else found.boxes


def _number(track: Any) -> int:
    return NO_TRACK if track.tracker_id == NO_TRACK else track.tracker_id + 1


def _numbered(found: Detections, tracks: dict[int, Any]) -> Detections:
    ids = [_number(tracks[row]) if row in tracks else NO_TRACK for row in range(len(found))]
    return replace(found, track_ids=np.array(ids, np.int64))
