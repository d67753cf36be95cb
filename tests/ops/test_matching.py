"""A padded batch matches as its images do alone, in MMDetection's own assigners."""

import pytest
import torch
from mmdet.models.task_modules import AnchorGenerator, ATSSAssigner, MaxIoUAssigner
from mmengine.structures import InstanceData
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from retina_plugin.benchmarking.synthetic import level_sizes, random_boxes
from retina_plugin.ops.boxes import Anchors, PaddedBoxes
from retina_plugin.ops.extra.adaptive import match_adaptively
from retina_plugin.ops.matching import Rules, match

SIZE = (256, 384)
LEVELS = AnchorGenerator([8, 16, 32, 64, 128], [1.0], [5]).grid_priors(
    level_sizes(SIZE), device='cpu'
)
ANCHORS, COUNTS = torch.cat(LEVELS), [len(level) for level in LEVELS]


def padded(counts, seed):
    draw = torch.Generator().manual_seed(seed)
    each = [random_boxes(count, SIZE, draw) for count in counts]
    alone = [InstanceData(bboxes=boxes, labels=torch.zeros(len(boxes)).long()) for boxes in each]
    return PaddedBoxes(pad_sequence(each, batch_first=True), counts), alone


def indices(matches):
    return torch.where(matches.state == 1, matches.box + 1, matches.state)


@pytest.mark.parametrize('matrix', [1 << 23, 5000, 400])
@pytest.mark.parametrize('sparse', [False, True])
def test_fixed_thresholds(matrix, sparse, monkeypatch):
    monkeypatch.setattr('retina_plugin.ops.boxes.MATRIX_PER_IMAGE', matrix)
    (boxes, truth), (regions, crowds) = padded([3, 21, 0, 9, 1], 0), padded([0, 1, 0, 5, 0], 1)
    stock = MaxIoUAssigner(0.5, 0.4, min_pos_iou=1e-9, ignore_iof_thr=0.5)
    wanted = [stock.assign(InstanceData(priors=ANCHORS), *each) for each in zip(truth, crowds)]
    found = match(Anchors(ANCHORS), boxes, Rules(region_iof=0.5), regions, sparse=sparse)
    assert torch.equal(indices(found), torch.stack([each.gt_inds for each in wanted]))


@pytest.mark.parametrize('matrix', [1 << 23, 5000])
def test_adaptive(matrix, monkeypatch):
    monkeypatch.setattr('retina_plugin.ops.boxes.MATRIX_PER_IMAGE', matrix)
    boxes, truth = padded([3, 21, 0, 9, 1], 0)
    wanted = [ATSSAssigner(9).assign(InstanceData(priors=ANCHORS), COUNTS, each) for each in truth]
    found = match_adaptively(Anchors(ANCHORS), COUNTS, boxes, 9, match_every_box=False)
    assert torch.equal(indices(found), torch.stack([each.gt_inds for each in wanted]))


class Sizes(TorchDispatchMode):
    largest = work = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not func.is_view:
            self.largest, self.work = max(self.largest, result.numel()), self.work + result.numel()
        return result


@pytest.mark.parametrize('adaptive', [False, True])
def test_one_crowded_image_costs_the_others_neither_memory_nor_time(adaptive):
    def cost(lengths):
        anchors = Anchors(torch.empty(20_000, 4, device='meta'))
        boxes = PaddedBoxes(torch.empty(len(lengths), max(lengths), 4, device='meta'), lengths)
        with Sizes() as seen:
            if adaptive:
                match_adaptively(anchors, [20_000], boxes, 9)
            else:
                match(anchors, boxes, Rules())
        return seen

    alone, in_batch = cost([10_000]), cost([7] * 8 + [10_000] + [7] * 7)
    assert in_batch.largest <= 1 << 27 and in_batch.work < 1.4 * alone.work
