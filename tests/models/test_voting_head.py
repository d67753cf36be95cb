"""The head's `voting`."""

import warnings

import pytest
import torch
from helpers.deploy import save_lively_model, stock_config
from helpers.heads import STOCK, assert_same, features, make_head, outcome, samples
from mmdet.models.dense_heads import RetinaHead

from retina_plugin.errors import UserError
from retina_plugin.modelfile.file import load_model
from retina_plugin.models import PriorRetinaHead
from retina_plugin.ops.extra.voting import vote

EVERY_BOX = dict(nms_pre=-1, min_bbox_size=-1, score_thr=0, nms=None, max_per_img=None)
SIZE = (64, 96)


@pytest.mark.parametrize(
    'coder', ['DeltaXYWHBBoxCoder', 'TBLRBBoxCoder', 'LegacyDeltaXYWHBBoxCoder']
)
@pytest.mark.parametrize('threshold_first', [True, False])
def test_it_predicts_the_vote_on_stocks_boxes(coder, threshold_first):
    settings = dict(test_cfg=EVERY_BOX, bbox_coder=dict(type=coder))
    stock = make_head(STOCK, **settings)
    ours = make_head(voting=True, threshold_first=threshold_first, **settings)
    for head in (stock, ours):
        head.retina_reg.weight.data *= 0.02
        head.retina_reg.bias.data.fill_(0.2)
    x, batch = features(size=SIZE), samples(size=SIZE)
    with torch.no_grad():
        logits, deltas = stock(x)
        found = ours.predict(x, batch)
    sizes = [level.shape[2:] for level in x]
    anchors = stock.prior_generator.grid_priors(sizes, device='cpu')
    for image, result in enumerate(found):
        rows = [level[image].permute(1, 2, 0).reshape(1, -1, 3) for level in logits]
        boxes = [
            stock.bbox_coder.decode(priors, level[image].permute(1, 2, 0).reshape(-1, 4))[None]
            for priors, level in zip(anchors, deltas)
        ]
        rows, boxes = (torch.cat(each, dim=1)[0] for each in vote(rows, boxes, sizes))
        boxes = boxes.clamp(min=0).minimum(torch.tensor(SIZE[::-1] * 2) - ('Legacy' in coder) * 1.0)
        for label in range(3):
            own = result[result.labels == label]
            scores, best = rows[:, label].sigmoid().topk(5)
            assert_same(own.scores.topk(5).values, scores)
            assert torch.cdist(boxes[best], own.bboxes, p=1).amin(dim=1).max() < 0.01


def test_a_subclass_that_decodes_for_itself_is_given_the_vote():
    class Own(PriorRetinaHead):
        def _predict_by_feat_single(self, *args, **kwargs):
            return RetinaHead._predict_by_feat_single(self, *args, **kwargs)

    plain, ours, own = make_head(), make_head(voting=True), make_head(voting=True)
    own.__class__ = Own
    with torch.no_grad():
        before, wanted, found = (h.predict(features(), samples())[0] for h in (plain, ours, own))
    assert_same((found.bboxes, found.scores), (wanted.bboxes, wanted.scores))
    assert not torch.equal(before.scores[:5], wanted.scores[:5])


def test_training_is_as_it_was():
    assert_same(outcome(make_head(voting=True), samples()), outcome(make_head(), samples()))


def test_a_softmax_is_refused():
    with pytest.raises(UserError, match='voting=False'):
        make_head(voting=True, loss_cls=dict(type='CrossEntropyLoss'))


@pytest.mark.parametrize('voted', [False, True])
def test_a_config_that_changes_the_scores_under_stored_thresholds_is_warned_of(tmp_path, voted):
    own, other = (
        stock_config({'model.bbox_head': dict(type='PriorRetinaHead', voting=value)})
        for value in (voted, not voted)
    )
    path = save_lively_model(tmp_path / 'model.pth', own, thresholds={'cat': 0.5})
    with warnings.catch_warnings():
        warnings.filterwarnings('error', message='.*voting')
        assert load_model(path).thresholds == load_model(path, own).thresholds == {'cat': 0.5}
    with pytest.warns(UserWarning, match=f'chosen with voting={voted}'):
        load_model(path, other)
