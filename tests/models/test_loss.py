import pytest
import torch
import torch.nn.functional as F
from helpers.formula import formula
from mmdet.models.losses import FocalLoss, QualityFocalLoss
from torchvision.ops import sigmoid_focal_loss

from retina_plugin.errors import UserError
from retina_plugin.models import CutoffFocalLoss

GAMMAS = [0, 0.1, 0.5, 1, 2, 5]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def value_and_grad(loss, x, *args, **kwargs):
    x = x.detach().requires_grad_()
    value = loss(x, *args, **kwargs)
    return value, torch.autograd.grad(value.sum(), x)[0]


@pytest.mark.parametrize('gamma', GAMMAS)
@pytest.mark.parametrize('alpha', [0.25, None, [0.1, 0.5, 0.9]])
@pytest.mark.parametrize('cutoff', [0.5, 0.25])
def test_soft_targets_follow_the_formula(gamma, alpha, cutoff):
    x, y = 6 * torch.randn(200, 3), torch.rand(200, 3)
    y[:20] = cutoff  # Exactly at the cutoff is background.
    loss = CutoffFocalLoss(gamma=gamma, alpha=alpha, cutoff=cutoff, reduction='none')
    value, grad = value_and_grad(loss, x, y)
    expected, slope = formula(x, y, gamma, alpha, cutoff)
    torch.testing.assert_close(value.double(), expected, rtol=1e-4, atol=1e-12)
    torch.testing.assert_close(grad.double(), slope, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize('one_pass', [True, False])
@pytest.mark.parametrize('weight_shape', [None, (40,), (40, 1), (40, 5), (200,)])
@pytest.mark.parametrize(
    'call',
    [
        {},
        {'reduction_override': 'sum'},
        {'reduction_override': 'none'},
        {'avg_factor': 7},
        {'avg_factor': torch.tensor(7.0)},
        {'avg_factor': 7, 'reduction_override': 'none'},
    ],
)
def test_labels_give_stock_results(one_pass, weight_shape, call):
    x, labels = 3 * torch.randn(40, 5), torch.randint(6, (40,))
    weight = weight_shape and torch.rand(weight_shape)
    ours = CutoffFocalLoss(loss_weight=1.5, one_pass=one_pass)
    torch.testing.assert_close(
        value_and_grad(ours, x, labels, weight, **call),
        value_and_grad(FocalLoss(loss_weight=1.5), x, labels, weight, **call),
    )


@pytest.mark.parametrize('gamma', [0, 1, 2, 5])
@pytest.mark.parametrize('alpha', [0.25, None])
def test_hard_targets_give_torchvision_results(gamma, alpha):
    x, labels = 3 * torch.randn(40, 5), torch.randint(6, (40,))
    dense = F.one_hot(labels, 6)[:, :5].float()
    expected = value_and_grad(sigmoid_focal_loss, x, dense, alpha or -1, gamma, 'sum')
    loss = CutoffFocalLoss(gamma=gamma, alpha=alpha, reduction='sum')
    for target in (labels, dense):
        torch.testing.assert_close(value_and_grad(loss, x, target), expected)


@pytest.mark.parametrize('dtype', DTYPES)
@pytest.mark.parametrize('gamma', GAMMAS)
def test_finite_at_saturation(dtype, gamma):
    huge = torch.finfo(dtype).max
    for size in (6.25, 8.5, 16.75, 100, 1e4, huge):
        for sign in (1, -1):
            x = torch.full((1, 1), sign * size, dtype=dtype)
            for target in (*torch.tensor([[0], [1]]), *torch.tensor([0.3, 0.7]).view(2, 1, 1)):
                value, grad = value_and_grad(CutoffFocalLoss(gamma=gamma), x, target)
                assert value.isfinite() and grad.isfinite().all(), (x, target)


def test_a_confident_mistake_costs_its_logit():
    x = torch.tensor([[1e4, -1e4]])
    value, grad = value_and_grad(CutoffFocalLoss(reduction='sum'), x, torch.tensor([1]))
    assert value.item() == pytest.approx(0.75e4 + 0.25e4)
    assert grad.tolist() == [[0.75, -0.25]]


def test_probabilities_give_stock_results():
    p, labels = torch.rand(30, 4), torch.randint(5, (30,))
    torch.testing.assert_close(
        value_and_grad(CutoffFocalLoss(activated=True), p, labels),
        value_and_grad(FocalLoss(activated=True), p, labels),
    )


@pytest.mark.parametrize('target', [torch.zeros(0, dtype=torch.long), torch.zeros(0, 3)])
@pytest.mark.parametrize('weight', [None, torch.zeros(0)])
def test_no_rows_cost_nothing(target, weight):
    value, grad = value_and_grad(CutoffFocalLoss(), torch.zeros(0, 3), target, weight)
    assert value == 0 and grad.shape == (0, 3)


@pytest.mark.parametrize(
    'setting',
    [
        {'use_sigmoid': False},
        {'gamma': -1},
        {'gamma': '2'},
        {'alpha': 1.5},
        {'alpha': []},
        {'alpha': 'high'},
        {'cutoff': 1},
        {'reduction': 'max'},
    ],
)
def test_bad_settings_are_refused_by_name(setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        CutoffFocalLoss(**setting)


@pytest.mark.parametrize(
    ('alpha', 'target', 'weight', 'message'),
    [
        (0.25, torch.tensor([0, 4]), None, 'from 0 to 3'),
        (0.25, torch.tensor([0, -1]), None, 'from 0 to 3'),
        (0.25, torch.tensor([0.0, 1.0]), None, 'integer labels'),
        (0.25, torch.full((2, 3), 2.0), None, r'\[0, 1\]'),
        (0.25, torch.tensor([0, 1]), torch.ones(3), 'weight of shape'),
        ([0.1, 0.2], torch.tensor([0, 1]), None, '2 values, but there are 3'),
    ],
)
def test_bad_input_is_refused(alpha, target, weight, message):
    with pytest.raises(UserError, match=message):
        CutoffFocalLoss(alpha=alpha)(torch.zeros(2, 3), target, weight)


@pytest.mark.parametrize('reduction', ['none', 'mean', 'sum'])
@pytest.mark.parametrize('activated', [False, True])
@pytest.mark.parametrize('weighted', [False, True])
def test_labels_with_scores_give_quality_focal_loss(reduction, activated, weighted):
    x = (2 * torch.randn(40, 5)).requires_grad_()
    target = torch.randint(6, (40,)), torch.rand(40) * (torch.arange(40) > 2)
    weight, results = torch.rand(40) if weighted else None, []
    shared = dict(reduction=reduction, activated=activated, loss_weight=1.5)
    ours = CutoffFocalLoss(quality=True, cutoff=0, alpha=None, **shared)
    for loss in (ours, QualityFocalLoss(**shared)):
        value = loss(x.sigmoid() if activated else x, target, weight)
        results.append((value, torch.autograd.grad(value.sum(), x)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_float64_probabilities_keep_their_precision():
    p = torch.tensor([[0.123456789012, 0.999999]], dtype=torch.float64)
    y = torch.tensor([[1.0, 0.0]], dtype=torch.float64)
    loss = CutoffFocalLoss(activated=True, gamma=0, alpha=None, reduction='none')
    expected = F.binary_cross_entropy(p, y, reduction='none')
    torch.testing.assert_close(loss(p, y), expected, rtol=1e-9, atol=0)
