import random

import pytest
import torch
from mmdet.models.task_modules import AnchorGenerator, MaxIoUAssigner
from mmdet.structures.bbox import HorizontalBoxes
from mmengine.structures import InstanceData

from retina_plugin.benchmarking.memory import peak_bytes
from retina_plugin.benchmarking.synthetic import random_boxes
from retina_plugin.errors import UserError
from retina_plugin.models import IgnoreStateAssigner
from retina_plugin.ops.fast import overlap_blocks

both_paths = pytest.mark.parametrize('sparse', [True, False])


def grid(height=96, width=128):
    strides = [8, 16, 32]
    generator = AnchorGenerator(strides, [0.5, 1, 2], octave_base_scale=2, scales_per_octave=3)
    return torch.cat(
        generator.grid_priors([(height // s, width // s) for s in strides], device='cpu')
    )


def assign(assigner, anchors, boxes, regions=None):
    boxes = torch.tensor(boxes).float().view(-1, 4) if isinstance(boxes, list) else boxes
    result = assigner.assign(
        InstanceData(priors=anchors),
        InstanceData(bboxes=boxes, labels=torch.arange(len(boxes)) % 5),
        None if regions is None else InstanceData(bboxes=regions),
    )
    return (
        result.num_gts,
        result.gt_inds.tolist(),
        result.labels.tolist(),
        result.max_overlaps.tolist(),
    )


@both_paths
@pytest.mark.parametrize('seed', range(60))
def test_equals_stock_on_valid_boxes(seed, sparse, monkeypatch):
    choose, generator = random.Random(seed).choice, torch.Generator().manual_seed(seed)
    monkeypatch.setattr('retina_plugin.ops.boxes.MATRIX_PER_IMAGE', choose([500, 1 << 23]))
    monkeypatch.setattr(overlap_blocks, 'IOUS_AT_ONCE', choose([256, 1 << 18]))
    anchors = grid()[: choose([None, -17])]
    if choose([False, False, True]):
        anchors = anchors[torch.randperm(len(anchors), generator=generator)]
    boxes = random_boxes(choose([1, 4, 40]), (96, 128), generator)
    if choose([False, True]):  # Whole pixels and repeats make ties.
        boxes = torch.cat([boxes[:, :2].floor(), boxes[:, 2:].ceil()], dim=1).repeat(2, 1)
    settings = dict(
        pos_iou_thr=choose([0.5, 0.7]),
        neg_iou_thr=choose([0.4, 0.5, (0.1, 0.3)]),
        min_pos_iou=choose([1e-9, 0.3]),
        gt_max_assign_all=choose([True, False]),
        match_low_quality=choose([True, True, False]),
        ignore_iof_thr=choose([-1, 0.5]),
        ignore_wrt_candidates=choose([True, False]),
    )
    regions = random_boxes(choose([0, 2]), (96, 128), generator)
    ours = IgnoreStateAssigner(**settings, sparse=sparse)
    expected = assign(MaxIoUAssigner(**settings), anchors, boxes, regions)
    assert assign(ours, anchors, boxes, regions) == expected


@both_paths
@pytest.mark.parametrize(
    'bad',
    [
        [50, 50, 50, 50],
        [60, 60, 20, 20],
        [60, 10, 20, 50],
        [5000, 5000, 5050, 5050],
        [torch.nan, 0, 30, 30],
        [0, 0, torch.inf, 30],
    ],
)
def test_a_bad_box_matches_nothing(bad, sparse):
    ours, good = IgnoreStateAssigner(sparse=sparse), [10, 10, 40, 50]
    assert (
        assign(ours, grid(), [good, bad])[1:]
        == assign(MaxIoUAssigner(0.5, 0.4), grid(), [good])[1:]
    )
    assert set(assign(ours, grid(), [bad])[1]) == {0}


def test_regions_hold_on_an_image_with_no_boxes():
    anchors = torch.tensor([[0.0, 0, 10, 10], [50, 50, 60, 60]])
    result = assign(
        IgnoreStateAssigner(ignore_iof_thr=0.5), anchors, [], torch.tensor([[0.0, 0, 20, 20]])
    )
    assert result[:3] == (0, [-1, 0], [-1, -1])


@pytest.mark.parametrize(('inclusive', 'at_threshold'), [(False, -1), (True, 0)])
def test_states_at_the_thresholds(inclusive, at_threshold):
    anchors = torch.tensor([[0.0, 0, 10, height] for height in (3.9, 4, 4.5, 5)])
    assigner = IgnoreStateAssigner(neg_iou_inclusive=inclusive, match_low_quality=False)
    assert assign(assigner, anchors, [[0, 0, 10, 10]])[1] == [0, at_threshold, -1, 1]


def test_takes_lists_box_types_and_no_anchors():
    boxes = torch.tensor([[10.0, 10, 40, 50]])
    expected = assign(MaxIoUAssigner(0.5, (0.1, 0.4)), grid(), boxes)
    ours = IgnoreStateAssigner(neg_iou_thr=[0.1, 0.4])
    assert assign(ours, HorizontalBoxes(grid()), HorizontalBoxes(boxes)) == expected
    assert assign(ours, torch.zeros(0, 4), boxes) == (1, [], [], [])


@pytest.mark.parametrize(
    'setting',
    [
        {'neg_iou_thr': 0.6},
        {'neg_iou_thr': [0.1, 0.2, 0.3]},
        {'pos_iou_thr': 50},
        {'adaptive_topk': 9, 'iou_calculator': dict(type='BboxOverlaps2D', dtype='fp16')},
    ],
)
def test_bad_settings_are_refused_by_name(setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        IgnoreStateAssigner(**setting)


def test_no_matrix_of_all_boxes_and_anchors_is_built():
    anchors, boxes = (
        grid(256, 256),
        random_boxes(2000, (256, 256), torch.Generator().manual_seed(0)),
    )
    peak = peak_bytes(lambda: assign(IgnoreStateAssigner(), anchors, boxes), 'cpu')
    assert 0 < peak < 4 * len(anchors) * len(boxes) / 2
