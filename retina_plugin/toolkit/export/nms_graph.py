"""The end of the graph, from candidates to detections: NMS, thresholds, and one class an object.

Every image gets the same number of rows, so boxes are marked and never removed: a box that has
been dropped has a score of 0. Shapes are (batch, rows) for scores and labels.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from retina_plugin.runtime.merging import same_object
from retina_plugin.runtime.onnx_network import CUT_SHORT, NO_LABEL, OUTPUTS
from retina_plugin.runtime.settings import Settings
from retina_plugin.toolkit.export.decode_graph import TOP_K, in_rounds
from retina_plugin.toolkit.export.nodes import Nodes, Value

CANDIDATES = tuple(f'candidate_{name}' for name in OUTPUTS)
NMS_BOXES = 5000  # TensorRT's NMS looks at only so many, and drops the rest with no word.
# Constants in the graph.
MIN_SCORE = 'min_score'
THRESHOLDS = 'thresholds'
_INT64 = 7  # ONNX's number for the type.


class _Rows(NamedTuple):
    boxes: Value
    scores: Value
    labels: Value


def add_detections(graph: Any, settings: Settings, candidates: int, is_sorted: bool) -> int:
    """Append the steps from `candidates` rows of `CANDIDATES` to `OUTPUTS`. Gives their rows.

    Args:
        is_sorted: The candidates come best first.
    """
    nodes = Nodes(graph)
    decoding = settings.decoding
    rows = min(candidates, decoding.max_detections)
    nodes.constant([float(max(decoding.min_score, 0))], MIN_SCORE)
    iou = nodes.constant([float(decoding.iou or 0)], 'iou')
    classes = 1 if decoding.class_agnostic else len(settings.classes)
    suppress = partial(_nms, nodes, classes=classes, iou=iou, most=rows)
    # With more rows than TOP_K, a pass's survivors would leave too little room for new boxes.
    needs_passes = candidates > NMS_BOXES and rows <= TOP_K

    given = _Rows(*CANDIDATES)
    if needs_passes and not is_sorted:
        given = _best(nodes, given, candidates)
    passing = _count_passing(nodes, given.scores)
    had_room = nodes('Less', passing, decoding.per_level)
    usable = _without_small(nodes, given, decoding.min_size)
    if needs_passes:
        found, seen = _nms_in_passes(nodes, usable, passing, suppress, candidates, rows)
        had_room = nodes('And', had_room, nodes('GreaterOrEqual', seen, passing))
    else:
        found = _best(nodes, usable._replace(scores=suppress(usable)), rows)

    is_real = nodes('Greater', found.scores, 0.0)
    labels = nodes('Where', is_real, found.labels, 0)
    is_shown = _is_shown(nodes, found._replace(labels=labels), settings, rows)
    scores = nodes('Where', is_shown, found.scores, nodes('Sub', 0.0, found.scores))
    spare = nodes('Where', had_room, NO_LABEL, CUT_SHORT)
    labels = nodes('Where', is_real, labels, spare)
    boxes = nodes('Where', nodes('Unsqueeze', is_real, [2]), found.boxes, 0.0)

    for value, name in zip(_best(nodes, _Rows(boxes, scores, labels), rows), OUTPUTS):
        nodes('Identity', value, name=name)
    return rows


def _without_small(nodes: Nodes, given: _Rows, min_size: float) -> _Rows:
    top_left, bottom_right = nodes.pair('Split', given.boxes, axis=2)
    shorter_side = nodes('ReduceMin', nodes('Sub', bottom_right, top_left), axes=[2], keepdims=0)
    is_large = nodes('Greater', shorter_side, float(min_size))
    return given._replace(scores=nodes('Where', is_large, given.scores, 0.0))


def _nms_in_passes(
    nodes: Nodes,
    given: _Rows,
    passing: Value,
    suppress: Callable[[_Rows], Value],
    candidates: int,
    rows: int,
) -> tuple[_Rows, Value]:
    """The best `rows` boxes after NMS on `NMS_BOXES` at a time, and (batch, 1) how many it saw.

    A box's fate depends only on better ones. So each pass takes the last pass's survivors and then
    the next candidates, and the result is that of one pass over all.

    Args:
        given: The candidates, best first.
        passing: (batch, 1) how many of them score over the lowest that NMS takes.
    """
    slots = nodes.constant(np.arange(NMS_BOXES)[None])
    seen = survivors = nodes('Mul', passing, 0)
    survivor_places = slots
    for _ in range(math.ceil(candidates / TOP_K)):
        is_done = nodes('GreaterOrEqual', seen, passing)
        next_places = nodes('Add', slots, nodes('Sub', seen, survivors))
        places = nodes('Where', nodes('Less', slots, survivors), survivor_places, next_places)
        seen = nodes('Add', seen, nodes('Sub', NMS_BOXES, survivors))

        is_passing = nodes('Less', places, passing)
        places = nodes('Where', is_passing, places, 0)  # The others may lie past the last row.
        scores = nodes('GatherElements', given.scores, places, axis=1)
        scores = nodes('Where', is_passing, scores, 0.0)
        # Most images are done after one pass. The later ones are then given nothing to compare.
        unsettled = _gathered(nodes, given, nodes('Where', is_done, 0.0, scores), places)
        scores = nodes('Where', is_done, scores, suppress(unsettled))

        best_scores, order = _top(nodes, scores, rows)
        best_places = nodes('GatherElements', places, order, axis=1)
        survivors = _count_passing(nodes, best_scores)
        survivor_places = nodes('Pad', best_places, [0, 0, 0, NMS_BOXES - rows])
    return _gathered(nodes, given, best_scores, best_places), seen


def _nms(nodes: Nodes, given: _Rows, classes: int, iou: Value, most: int) -> Value:
    """The scores of the boxes that NMS keeps, and 0 for the rest. With 1 class, all compete."""
    by_class = nodes('Unsqueeze', given.scores, [1])  # The operator wants a row for each class.
    if classes > 1:
        labels = nodes('Unsqueeze', given.labels, [1])
        is_of_class = nodes('Equal', labels, np.arange(classes).reshape(1, -1, 1))
        by_class = nodes('Where', is_of_class, by_class, 0.0)
    image_class_row = nodes('NonMaxSuppression', given.boxes, by_class, [most], iou, MIN_SCORE)
    image_row = nodes('Gather', image_class_row, [0, 2], axis=1)
    kept_scores = nodes('GatherND', given.scores, image_row)
    return nodes('ScatterND', nodes('Mul', given.scores, 0.0), image_row, kept_scores)


def _is_shown(nodes: Nodes, found: _Rows, settings: Settings, rows: int) -> Value:
    """`Rules.keeps`: the boxes that reach their threshold, and are their object's best class."""
    thresholds = nodes.constant(thresholds_of(settings), THRESHOLDS)
    reaches = nodes('GreaterOrEqual', found.scores, nodes('Gather', thresholds, found.labels))
    scores = nodes('Where', reaches, found.scores, 0.0)
    if len(settings.classes) > 1:
        # Within a class no two overlap by this much any more, so NMS drops only other classes'.
        iou = nodes.constant([float(same_object(settings.decoding.nms))], 'same_object')
        scores = _nms(nodes, found._replace(scores=scores), 1, iou, rows)
    return nodes('Greater', scores, 0.0)


def thresholds_of(settings: Settings) -> np.ndarray:
    """(C,) for each class, the lowest float32 that reaches its threshold."""
    exact = np.array(list(settings.default_thresholds().values()), float)
    nearest = exact.astype(np.float32)
    return np.where(nearest < exact, np.nextafter(nearest, np.float32(np.inf)), nearest)


def _count_passing(nodes: Nodes, scores: Value) -> Value:
    """(batch, 1) how many score over the lowest that NMS takes."""
    passing = nodes('Cast', nodes('Greater', scores, MIN_SCORE), to=_INT64)
    return nodes('ReduceSum', passing, [1])


def _best(nodes: Nodes, given: _Rows, count: int) -> _Rows:
    return _gathered(nodes, given, *_top(nodes, given.scores, count))


def _gathered(nodes: Nodes, given: _Rows, scores: Value, places: Value) -> _Rows:
    boxes = nodes('GatherND', given.boxes, nodes('Unsqueeze', places, [2]), batch_dims=1)
    return _Rows(boxes, scores, nodes('GatherElements', given.labels, places, axis=1))


def _top(nodes: Nodes, scores: Value, count: int) -> tuple[Value, Value]:
    """The `count` highest scores in order, and their places, by TopKs that TensorRT takes."""
    rounds: list[tuple[Value, Value]] = []
    for size in in_rounds(count):
        if rounds:
            taken, places = rounds[-1]
            below_all = nodes('Sub', taken, 3.0)
            scores = nodes('ScatterElements', scores, places, below_all, axis=1)
        rounds.append(nodes.pair('TopK', scores, [size], axis=1))
    all_scores, all_places = zip(*rounds)
    return nodes('Concat', *all_scores, axis=1), nodes('Concat', *all_places, axis=1)
