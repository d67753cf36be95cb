import pytest
import torch
from mmdet.models.task_modules import AnchorGenerator, ATSSAssigner
from mmengine.structures import InstanceData

from retina_plugin.benchmarking.synthetic import random_boxes
from retina_plugin.errors import UserError
from retina_plugin.models import IgnoreStateAssigner
from retina_plugin.ops.boxes import Anchors, PaddedBoxes

SIZE, STRIDES = (256, 384), (8, 16, 32, 64, 128)
LEVELS = AnchorGenerator(STRIDES, [1.0], [5]).grid_priors(
    [(SIZE[0] // s, SIZE[1] // s) for s in STRIDES], device='cpu'
)
PRIORS, COUNTS = InstanceData(priors=torch.cat(LEVELS)), [len(level) for level in LEVELS]
CENTRES = (PRIORS.priors[:, :2] + PRIORS.priors[:, 2:]) / 2


def truth(boxes):
    boxes = torch.as_tensor(boxes, dtype=torch.float32).reshape(-1, 4)
    return InstanceData(bboxes=boxes, labels=torch.arange(len(boxes)) % 3)


def owners(boxes, regions=(), **settings):
    assigner = IgnoreStateAssigner(adaptive_topk=9, ignore_iof_thr=0.5, **settings)
    return assigner.assign(PRIORS, truth(boxes), truth(regions), num_level_priors=COUNTS).gt_inds


@pytest.mark.parametrize('matrix', [1 << 23, 5000])
@pytest.mark.parametrize('count', [0, 1, 7, 60])
def test_it_matches_as_atss_does(count, matrix, monkeypatch):
    monkeypatch.setattr('retina_plugin.ops.boxes.MATRIX_PER_IMAGE', matrix)
    boxes = random_boxes(count, SIZE, torch.Generator().manual_seed(count))
    stock = ATSSAssigner(topk=9).assign(PRIORS, COUNTS, truth(boxes)).gt_inds
    assert torch.equal(owners(boxes, match_low_quality=False), stock)


def test_a_box_between_the_centres_takes_the_nearest_anchor():
    tiny = [41.0, 49, 44, 53]
    assert not ATSSAssigner(topk=9).assign(PRIORS, COUNTS, truth(tiny)).gt_inds.any()
    assert PRIORS.priors[owners(tiny) > 0].tolist() == [[20, 28, 60, 68]]


@pytest.mark.parametrize(
    'bad', [[9, 9, 9, 40], [50, 50, 20, 20], [0, 0, torch.nan, 9], [0, 0, torch.inf, 9]]
)
def test_a_bad_box_matches_nothing_and_harms_no_other(bad):
    good = [100.0, 60, 171, 130]
    assert torch.equal(owners([good, bad]), owners(good))


@pytest.mark.parametrize('boxes', [[], [[100.0, 60, 171, 130]]])
def test_a_region_ignores_the_background_anchors_that_it_holds(boxes):
    held = ((torch.tensor([90, 50]) < CENTRES) & (torch.tensor([201, 150]) > CENTRES)).all(dim=1)
    plain = owners(boxes)
    assert torch.equal(
        owners(boxes, [90.0, 50, 201, 150]), plain.masked_fill(held & (plain == 0), -1)
    )


def test_anchors_on_padding_are_no_candidates():
    kept = CENTRES[:, 0] < 200
    boxes = truth(random_boxes(20, (256, 200), torch.Generator().manual_seed(1)))
    counts = [int(level.sum()) for level in kept.split(COUNTS)]
    stock = ATSSAssigner(topk=9).assign(PRIORS[kept], counts, boxes).gt_inds
    assigner = IgnoreStateAssigner(adaptive_topk=9, match_low_quality=False)
    given = Anchors(PRIORS.priors), PaddedBoxes.of_one(boxes.bboxes)
    state, box, *_ = assigner.match(*given, None, ~kept[None], COUNTS)
    assert torch.equal((box + 1)[0, kept], stock) and (state[0, ~kept] == -1).all()


def test_a_head_that_gives_no_levels_is_told_so():
    with pytest.raises(UserError, match='PriorRetinaHead'):
        IgnoreStateAssigner(adaptive_topk=9).assign(PRIORS, truth([]))
