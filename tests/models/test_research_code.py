"""What a researcher does to a loss or a head works with ours."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from helpers.heads import STOCK, assert_same, features, make_head, outcome, samples, total
from mmdet.models import RetinaHead
from mmengine.model import normal_init
from torch import nn
from torchvision.ops import sigmoid_focal_loss

from retina_plugin.errors import UserError
from retina_plugin.models import CutoffFocalLoss, PriorRetinaHead


class Learning(CutoffFocalLoss):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.gamma = nn.Parameter(torch.tensor(2.0))
        self.alpha = nn.Parameter(torch.tensor(0.25))


@pytest.mark.parametrize('name', ['gamma', 'alpha'])
def test_a_setting_can_be_learned(name, either_path):
    head = make_head()
    head.loss_cls = Learning()
    setting = getattr(head.loss_cls, name)
    (gradient,) = torch.autograd.grad(total(head.loss(features(), samples())), setting)

    def stock_loss(change):
        loss_cls = dict(type='FocalLoss', use_sigmoid=True, **{name: setting.item() + change})
        return total(make_head(STOCK, loss_cls=loss_cls).loss(features(), samples())).item()

    expected = (stock_loss(0.01) - stock_loss(-0.01)) / 0.02
    assert gradient.item() == pytest.approx(expected, rel=0.01)


def test_gamma_can_be_given_as_a_parameter():
    loss = CutoffFocalLoss(gamma=nn.Parameter(torch.tensor(2.0)))
    loss(torch.randn(9, 3), torch.randint(4, (9,))).backward()
    assert [name for name, _ in loss.named_parameters()] == ['gamma']
    assert loss.gamma.grad < 0  # More focus makes every loss smaller.


def test_a_gradient_penalty_is_stocks(either_path):
    def penalty_gradients(head):
        x = features()
        grads = torch.autograd.grad(total(head.loss(x, samples())), x, create_graph=True)
        penalty = sum(grad.square().sum() for grad in grads)
        return torch.autograd.grad(penalty, [*head.parameters()], materialize_grads=True)

    assert_same(penalty_gradients(make_head()), penalty_gradients(make_head(STOCK)))


def test_the_hessian_is_torchvisions():
    logits = torch.randn(4, 3)
    labels = torch.tensor([0, 3, 2, 3])
    one_hot = F.one_hot(labels, 4)[:, :3].float()
    expected = torch.func.hessian(lambda x: sigmoid_focal_loss(x, one_hot).mean())(logits)

    def ours(x):
        return CutoffFocalLoss()(x, labels)

    assert_same(torch.autograd.functional.hessian(ours, logits), expected)
    assert_same(torch.func.hessian(ours)(logits), expected)


def overriding(name, calls=PriorRetinaHead):
    def method(self, *args, **kwargs):
        return getattr(calls, name)(self, *args, **kwargs)

    return type('Mine', (PriorRetinaHead,), {name: method})


def scored_samples(size):
    batch = samples(3, boxes=6, size=size)
    batch[0].gt_instances.scores = torch.linspace(0.1, 0.9, 6)
    batch[0].set_metainfo(dict(pad_shape=(size[0] - 16, size[1] - 16)))
    batch[2].gt_instances.scores = torch.linspace(1.0, 0.3, 6)
    return batch


@pytest.mark.parametrize('size', [(160, 224), (56, 64)], ids=['usual', 'two levels of one cell'])
@pytest.mark.parametrize('settings', [{}, dict(soft_target='iou')], ids=str)
@pytest.mark.parametrize(
    ('name', 'calls'),
    [
        ('get_anchors', PriorRetinaHead),
        ('get_targets', PriorRetinaHead),
        ('_get_targets_single', PriorRetinaHead),
        ('loss_by_feat_single', PriorRetinaHead),
        ('loss_by_feat', RetinaHead),
    ],
)
def test_scores_survive_an_override(name, calls, settings, size):
    head = make_head(type=overriding(name, calls), **settings)
    assert_same(*(outcome(one, scored_samples(size)) for one in (head, make_head(**settings))))
    unscored = samples(size=size)  # Nothing is left over from the batch before.
    assert_same(outcome(head, unscored), outcome(make_head(**settings), unscored))


@pytest.mark.parametrize('settings', [{}, dict(soft_target='iou')], ids=str)
@pytest.mark.parametrize('name', ['get_targets', '_get_targets_single', 'loss_by_feat_single'])
def test_an_override_that_would_drop_them_is_refused(name, settings):
    head = make_head(type=overriding(name, RetinaHead), **settings)
    with pytest.raises(UserError, match=f'cannot be honoured.*Mine overrides {name} without'):
        head.loss(features(3), scored_samples((160, 224)))


class Initialising(PriorRetinaHead):
    bias = 0.0

    def init_weights(self):
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                normal_init(module, std=0.03)
        nn.init.constant_(self.retina_cls.bias, self.bias)


class Inheriting(Initialising):
    pass


@pytest.mark.parametrize('kind', [Initialising, Inheriting])
@pytest.mark.parametrize(
    ('prior_prob', 'own_bias', 'score'),
    [(0.02, 0, 0.02), (None, 0, 0.5), (0.01, -math.log(9), 0.1)],
)
def test_an_own_init_weights_keeps_the_prior_unless_it_sets_one(kind, prior_prob, own_bias, score):
    head = copy.deepcopy(make_head(type=kind, prior_prob=prior_prob))
    head.bias = own_bias
    head.init_weights()
    assert_same(head.retina_cls.bias.sigmoid(), torch.full((27,), score))
    assert head.retina_reg.weight.std().item() == pytest.approx(0.03, rel=0.1)
