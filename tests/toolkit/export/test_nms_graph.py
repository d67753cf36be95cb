"""The end of the graph alone, given made-up candidates, against torchvision and `Rules`."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torchvision.ops import nms

from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.decoding import Decoding
from retina_plugin.runtime.images.input import Input
from retina_plugin.runtime.path import Rules
from retina_plugin.runtime.settings import Settings
from retina_plugin.toolkit.export.graph import describe_outputs
from retina_plugin.toolkit.export.nms_graph import CANDIDATES, add_detections

OUTPUTS = ('boxes', 'scores', 'labels')
THRESHOLDS = dict(cat=0.7, dog=0.2)  # float32 has nothing equal to either.


def graph_for(candidates, max_detections=3840, is_sorted=False):
    decoding = Decoding(per_level=candidates + 1, max_detections=max_detections)
    settings = Settings(['cat', 'dog', 'owl'], THRESHOLDS, Input(), decoding, has_nms=True)
    graph = onnx.helper.make_graph([], 'end', describe_outputs(CANDIDATES, candidates), [])
    rows = add_detections(graph, settings, candidates, is_sorted)
    graph.output.extend(describe_outputs(OUTPUTS, rows))
    opset = onnx.helper.make_opsetid('', 17)
    return onnx.helper.make_model(graph, opset_imports=[opset], ir_version=8)


def run(model, images):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    given = [np.stack([getattr(image, name) for image in images]) for name in OUTPUTS]
    return [Boxes(*row) for row in zip(*session.run(None, dict(zip(CANDIDATES, given))))]


def crowd(seed, count, side, highest=1.0):
    """Whole pixels, so that no IoU is rounded to the other side of a threshold."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, side, (count, 2))
    boxes = np.c_[corners, corners + 23].astype(np.float32)
    scores = (rng.permutation(count) * highest / count).astype(np.float32)
    return Boxes(boxes, scores, rng.integers(0, 3, count))


def after_nms(given):
    given = given.select(given.scores > 0.05)
    apart = torch.from_numpy(given.boxes + 1000 * given.labels[:, None]).float()
    return given.select(nms(apart, torch.from_numpy(given.scores), 0.5).numpy())


@pytest.mark.parametrize(('count', 'is_sorted'), [(900, False), (19_200, False), (19_200, True)])
def test_its_passes_give_one_nms_and_it_shows_what_predict_keeps(count, is_sorted):
    images = [crowd(0, count, 150), crowd(1, count, 60), crowd(2, count, 150, highest=0.055)]
    if is_sorted:
        images = [image.best_first() for image in images]
    graph = graph_for(count, is_sorted=is_sorted)
    rules = Rules(thresholds=np.array([0.7, 0.2, 0.3]), same_object=0.7)
    hidden = 0
    for given, output in zip(images, run(graph, images)):
        expected = after_nms(given)
        kept = rules.keeps(expected)
        hidden += (expected.reach(rules.thresholds) & ~kept).sum()
        signed = replace(expected, scores=np.where(kept, expected.scores, -expected.scores))
        real = output.select(output.scores != 0)
        np.testing.assert_equal(vars(real), vars(signed.best_first()))
        assert set(output.labels[output.scores == 0]) == {-1}
    assert hidden > 20


def test_with_more_survivors_than_rows_it_gives_the_best():
    given = crowd(3, 12_000, 150)
    (output,) = run(graph_for(12_000, max_detections=300), [given])
    expected = after_nms(given)

    assert len(expected) > 300
    np.testing.assert_array_equal(np.sort(np.abs(output.scores)), np.sort(expected.scores[:300]))


def test_an_image_with_no_score_high_enough_has_only_spare_rows():
    (output,) = run(graph_for(7680), [crowd(0, 7680, 150, highest=0.04)])
    assert not output.scores.any() and not output.boxes.any()
    assert set(output.labels) == {-1}


def test_a_score_reaches_a_threshold_as_it_does_in_float64():
    scores = np.float32([0.70000005, 0.7, 0.2, 0.19999999])
    boxes = np.float32([[30 * at, 0, 30 * at + 9, 9] for at in range(4)])
    (output,) = run(graph_for(4), [Boxes(boxes, scores, np.array([0, 0, 1, 1]))])
    np.testing.assert_array_equal(output.scores, (scores * [1, -1, 1, -1])[[0, 2, 3, 1]])


def test_candidates_that_no_pass_got_to_are_marked():
    given = crowd(0, 7680, 23)
    apart = np.argsort(-given.scores)[:3700]
    given.boxes[apart] = np.float32([[50 + 30 * at, 0, 73 + 30 * at, 23] for at in range(3700)])
    (output,) = run(graph_for(7680), [given])
    assert set(output.labels[output.scores == 0]) == {-2}


def test_no_operator_is_given_more_than_tensorrt_takes():
    graph = onnx.shape_inference.infer_shapes(graph_for(38_400), data_prop=True).graph
    shapes = {value.name: value.type.tensor_type.shape.dim for value in graph.value_info}

    def rows(operator, place):
        nodes = [node for node in graph.node if node.op_type == operator]
        return {shapes[[*node.input, *node.output][place]][1].dim_value for node in nodes}

    assert rows('NonMaxSuppression', 0) == {5000, 3840}
    assert rows('TopK', -1) == {3840}
