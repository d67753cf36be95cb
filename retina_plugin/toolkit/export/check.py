"""Holding an exported graph, run by ONNX Runtime, to the PyTorch model.

Two correct runtimes round differently, so they break near-ties differently, and from there NMS
keeps other boxes. Comparing the two lists of detections would therefore fail good files. The check
asks instead what must hold however ties fall.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from retina_plugin.errors import UserError
from retina_plugin.optional import require
from retina_plugin.runtime.boxes import Boxes, Thresholds
from retina_plugin.runtime.decoding import Decoding
from retina_plugin.runtime.images.raster import Raster
from retina_plugin.runtime.images.values import InMemory
from retina_plugin.runtime.merging import overlaps, same_object
from retina_plugin.runtime.onnx_network import (
    INPUT,
    OUTPUTS,
    OnnxNetwork,
    as_batch,
    every_box,
    open_session,
    run_session,
)
from retina_plugin.runtime.path import Rules, detect
from retina_plugin.runtime.settings import Settings
from retina_plugin.runtime.view import Viewer
from retina_plugin.toolkit.export.decode_graph import TOP_K
from retina_plugin.toolkit.export.graph import describe_outputs
from retina_plugin.toolkit.export.nms_graph import CANDIDATES, MIN_SCORE, THRESHOLDS
from retina_plugin.toolkit.predict.torch_network import TorchNetwork

# (images, height, width). Neither is the traced size. The second is a multiple of the stride, and
# takes several of a transformer's windows.
_PROBES = ((2, 150, 203), (1, 608, 96))
_PIXELS = 0.05  # How far a box's side may be from PyTorch's.
_RELATIVE = 0.002  # And a score, as a share of it,
_SMALL_SCORE = 0.005  # after this is added: ONNX Runtime's sigmoid is rough near 0.
_IOU = 1e-4
_SHOWN_CHECKED = 500  # The best rows. Their fate does not depend on the rest.
_ALL = 2**31


@dataclass(frozen=True)
class Agreement:
    """How many boxes were compared, and the largest differences."""

    boxes: int
    pixels: float
    score: float


def check_graph(file: bytes, network: TorchNetwork, settings: Settings) -> Agreement:
    """Run both on seeded images of several sizes, or of the one that the graph takes.

    Raises:
        UserError: They differ.
    """
    exported = OnnxNetwork('The exported graph', 'cpu', file)
    opened = open_session(_opened_up(file), 'cpu') if settings.has_nms else None
    decoding = replace(settings.decoding, min_score=-1)
    rng = np.random.default_rng(0)
    gaps: list[np.ndarray] = []
    for count, height, width in [(1, *exported.shape)] if exported.shape else _PROBES:
        images = [_probe(rng, height, width) for _ in range(count)]
        if opened:
            outputs = opened.run([*CANDIDATES, *OUTPUTS], {INPUT: as_batch(images)})
            candidates = [every_box(rows) for rows in map(Boxes, *outputs[:3])]
            last_rows = list(map(Boxes, *outputs[3:]))
        else:
            last_rows = run_session(exported.session, images)
            candidates = [every_box(rows) for rows in last_rows]
        best = network(images, decoding)
        every = network(images, replace(decoding, per_level=_ALL))
        if decoding.per_level > TOP_K:
            best = [found.best_first().select(slice(decoding.per_level)) for found in best]
        gaps += map(_check_candidates, candidates, best, every)
        if opened:
            for before, rows in zip(candidates, last_rows):
                _check_nms(before, every_box(rows), decoding)
                _check_shown(rows, 0, decoding)
        _check_path(exported, images, [every_box(rows) for rows in last_rows], settings)
        if opened:
            thresholds = np.array(list(settings.default_thresholds().values()))
            for rows in run_session(exported.session, images):
                _check_shown(rows, thresholds, decoding)
    gap = np.concatenate(gaps)
    return Agreement(len(gap), float(gap[:, :4].max()), float(gap[:, 4].max()))


def _check_path(
    exported: OnnxNetwork, images: list[np.ndarray], outputs: list[Boxes], settings: Settings
) -> None:
    """The file, opened and run as `predict` does it, must give what these outputs come to."""
    decoding = settings.decoding
    stored = exported.settings.decoding
    # With NMS inside, it is for the graph alone to drop low scores.
    stored = replace(stored, min_score=-1) if settings.has_nms else stored
    look = Viewer(exported, stored, batch_size=len(images))
    rasters = [Raster(InMemory(image)) for image in images]
    found = detect(rasters, look, Rules(view_cap=stored.max_detections))
    for image, output, (real, _) in zip(images, outputs, found, strict=True):
        wanted = output.select(output.scores > decoding.min_score)
        wanted = wanted.cut_to(image.shape[1::-1]) if exported.shape else wanted
        if not settings.has_nms:
            wanted = exported.suppress(wanted.longer_than(decoding.min_size), decoding)
        wanted = wanted.select(slice(decoding.max_detections))
        # Two equal scores come in another order once a threshold withholds them.
        same = sorted(real.boxes.tolist()) == sorted(wanted.boxes.tolist())
        _expect(same, 'the lowest score kept' if settings.has_nms else 'the detections')


def _check_shown(rows: Boxes, thresholds: Thresholds, decoding: Decoding) -> None:
    """The rows with a score over 0 must be those that `Rules.keeps`, however ties fall."""
    _expect(bool((np.diff(rows.scores) <= 0).all()), 'the order of detections')
    found = every_box(rows)
    floor = found.scores[_SHOWN_CHECKED] if len(found) > _SHOWN_CHECKED else 0
    reaching = found.select(found.reach(thresholds) & (found.scores > floor))
    between_classes = replace(decoding, iou=same_object(decoding.nms), class_agnostic=True)
    _check_nms(reaching, rows.select(rows.scores > floor), between_classes, step='the last step')


def _probe(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    patches = rng.integers(0, 224, (height // 24 + 1, width // 24 + 1, 3))
    patches = patches.repeat(24, axis=0).repeat(24, axis=1)[:height, :width]
    return (patches + rng.integers(0, 32, patches.shape)).astype(np.uint8)


def _opened_up(file: bytes) -> bytes:
    """A copy that shows its candidates and keeps any score, so that NMS has work to do."""
    onnx = require('onnx', 'An ONNX file')
    proto = onnx.load_from_string(file)
    proto.graph.output.extend(describe_outputs(CANDIDATES, None))
    for constant in proto.graph.initializer:
        if constant.name in (MIN_SCORE, THRESHOLDS):
            zeros = np.zeros(constant.dims, np.float32)
            constant.CopyFrom(onnx.numpy_helper.from_array(zeros, constant.name))
    return proto.SerializeToString()


def _check_candidates(ours: Boxes, best: Boxes, every: Boxes) -> np.ndarray:
    """Our scores must be PyTorch's best, and each box one of its own. Gives (N, 5) gaps."""
    if not len(best) or not np.isfinite(every.boxes).all():
        raise UserError("The model's output is not finite, so its weights are damaged.")
    _expect(len(ours) == len(best), 'the number of candidates')
    _expect(np.isfinite(ours.boxes).all(), 'the boxes')
    ranked = _score_units(np.sort(ours.scores)) - _score_units(np.sort(best.scores))
    _expect(np.abs(ranked).max() <= 1, 'the scores')
    gaps = []
    for label in np.unique(ours.labels):
        mine = ours.select(ours.labels == label)
        theirs = every.select(every.labels == label)
        _expect(len(theirs) > 0, 'the labels')
        distance, nearest = KDTree(_points(theirs)).query(_points(mine), p=np.inf)
        _expect(bool(distance.max() <= 1), 'the boxes')
        twins = theirs.select(nearest)
        gaps.append(np.abs(np.c_[mine.boxes - twins.boxes, mine.scores - twins.scores]))
    return np.concatenate(gaps)


def _score_units(scores: np.ndarray) -> np.ndarray:
    return np.log(scores + _SMALL_SCORE) / _RELATIVE


def _points(found: Boxes) -> np.ndarray:
    """(N, 5) box and score, in units of what each may differ by."""
    return np.c_[found.boxes / _PIXELS, _score_units(found.scores)]


def _check_nms(before: Boxes, after: Boxes, decoding: Decoding, step: str = 'NMS') -> None:
    """What is kept must not overlap, and what is dropped must overlap something as good."""
    before = before.select(before.scores > 0).longer_than(decoding.min_size)
    rows = {tuple(row) for row in np.c_[before.boxes, before.scores, before.labels]}
    kept = np.c_[after.boxes, after.scores, after.labels]
    _expect(all(tuple(row) in rows for row in kept), f'the boxes that {step} returns')
    assert decoding.iou is not None
    first, second = _rivals(after, after, decoding.iou + _IOU, decoding)
    _expect((first == second).all(), f'the boxes that {step} keeps')
    if len(after) == decoding.max_detections or (after.capped and len(after)):
        before = before.select(before.scores > after.scores[-1])
    # Two boxes with no area have no IoU, and either may or may not drop the other.
    before = before.longer_than(0)
    first, second = _rivals(before, after, min(decoding.iou, 1) - _IOU, decoding)
    covered = np.unique(first[before.scores[first] <= after.scores[second]])
    _expect(len(covered) == len(before), f'the boxes that {step} drops')


def _rivals(first: Boxes, second: Boxes, iou: float, decoding: Decoding) -> tuple[np.ndarray, ...]:
    """The rows of the pairs that NMS compares, and that overlap by more than `iou`."""
    if decoding.class_agnostic:
        return overlaps(first.boxes, second.boxes, iou)[:2]
    pairs = [np.empty((2, 0), int)]
    for label in np.unique(first.labels):
        mine = np.flatnonzero(first.labels == label)
        theirs = np.flatnonzero(second.labels == label)
        i, j, _ = overlaps(first.boxes[mine], second.boxes[theirs], iou)
        pairs.append(np.stack([mine[i], theirs[j]]))
    rows, columns = np.concatenate(pairs, axis=1)
    return rows, columns


def _expect(holds: Any, what: str) -> None:
    if not holds:
        raise UserError(
            f'ONNX Runtime and PyTorch disagree on {what}, so no file was written. Some part of '
            'this model does not export for every image size.'
        )
