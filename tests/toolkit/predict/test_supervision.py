import sys

import numpy as np
import pytest

from retina_plugin import Detections
from retina_plugin.errors import UserError

sv = pytest.importorskip('supervision')


def result(corners, ids=None):
    """Squares of 10 px, a dog and a cat by turns."""
    low = np.float32(corners).reshape(-1, 2)
    scores, labels = np.full(len(low), 0.5, np.float32), (np.arange(len(low)) + 1) % 2
    ids = None if ids is None else np.int64(ids)
    return Detections(np.c_[low, low + 10], scores, labels, ['cat', 'dog'], track_ids=ids)


def zone():
    return sv.PolygonZone(np.array([[0, 0], [40, 0], [40, 99], [0, 99]]))


def test_a_zone_picks_boxes_with_their_names():
    found = result([(5, 5), (60, 5), (20, 50)])
    theirs = found.to_supervision()
    inside = theirs[zone().trigger(theirs)]
    assert inside.xyxy.tolist() == [[5, 5, 15, 15], [20, 50, 30, 60]] and inside.tracker_id is None
    assert list(theirs['class_name']) == ['dog', 'cat', 'dog']
    assert theirs.class_id.tolist() == [1, 0, 1] and theirs.confidence.tolist() == [0.5] * 3
    theirs.xyxy[:] = 0
    assert found.boxes.any()


def test_a_line_counts_the_object_that_crosses_and_no_stray_boxes():
    line = sv.LineZone(sv.Point(50, 0), sv.Point(50, 99))
    for x, stray in zip(range(10, 90, 10), [0, 0, 0, 0, 80, 80, 80, 80]):
        line.trigger(result([(x, 10), (5, 40), (stray, 70)], [1, 2, -1]).to_supervision())
    assert line.in_count + line.out_count == 1
    assert {**line.in_count_per_class, **line.out_count_per_class} == {1: 1}


def test_an_annotator_writes_the_class_name():
    theirs, blank = result([(20, 50)], [1]).to_supervision(), np.zeros((99, 99, 3), np.uint8)
    annotator = sv.LabelAnnotator(color_lookup=sv.ColorLookup.TRACK)
    drawn = annotator.annotate(blank.copy(), theirs)
    assert drawn.any() and (drawn == annotator.annotate(blank, theirs, labels=['dog'])).all()


@pytest.mark.filterwarnings('error')
def test_an_empty_result_works_everywhere():
    theirs, blank = result([], []).to_supervision(), np.zeros((99, 99, 3), np.uint8)
    assert len(theirs) == len(result([]).to_supervision()) == len(zone().trigger(theirs)) == 0
    assert not any(map(len, sv.LineZone(sv.Point(50, 0), sv.Point(50, 99)).trigger(theirs)))
    for annotator in (sv.BoxAnnotator(), sv.LabelAnnotator(), sv.TraceAnnotator()):
        assert not annotator.annotate(blank, theirs).any()


def test_the_extra_is_named_when_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, 'supervision', None)
    with pytest.raises(UserError, match=r'retina-plugin\[track\]'):
        result([]).to_supervision()
