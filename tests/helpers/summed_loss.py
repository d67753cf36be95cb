"""Checks that every implementation of `focal_loss_sum` has to pass.

Run as a program under TRITON_INTERPRET=1, it puts the kernel through them with no GPU.
"""

import itertools

import torch
import torch.nn.functional as F
from helpers.formula import formula

from retina_plugin.ops.class_targets import ClassTargets
from retina_plugin.ops.focal import Focal
from retina_plugin.ops.layout import Levels

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
SHAPES = ((150, 7, 1), (4, 3, 131), (2, 1, 700), (2, 1203, 1))
SETTINGS = (
    dict(gamma=2.0, alpha=0.25, soft=False, background=0.0),
    dict(gamma=0.5, alpha='per class', soft=True, background=0.05),
    dict(gamma=0.0, alpha=None, soft=True, background=0.0),
    dict(gamma=5.0, alpha=0.25, soft=False, background=0.1),
    dict(gamma=2.0, alpha=0.25, soft=True, background=0.05, quality=True),
    dict(gamma=1.5, alpha='per class', soft=False, background=0.01, quality=True),
)


def check_formula(
    implementation, device, dtype, shape, gamma, alpha, soft, background, quality=False
):
    outer, classes, inner = shape
    x = (4 * torch.randn(shape) - 2).to(dtype)
    labels = torch.randint(classes, (outer, inner))
    labels[torch.rand(outer, inner) < 0.7] = classes
    weights = torch.randint(3, (outer, inner)).float()
    scores = torch.rand(outer, inner) if soft else torch.ones(outer, inner)
    alpha = torch.rand(classes).tolist() if alpha == 'per class' else alpha and [alpha]
    targets = torch.full((outer, inner, classes + 1), background)
    targets = targets.scatter(2, labels[..., None], scores[..., None])[..., :classes]
    values, slopes = formula(x.transpose(1, 2), targets, gamma, alpha, quality=quality)

    x = x.to(device).requires_grad_()
    given = labels.to(device), weights.to(device), scores.to(device) if soft else None
    value = implementation(
        x, ClassTargets(*given, background), Focal(gamma, alpha and tuple(alpha), quality=quality)
    )
    grad = torch.autograd.grad(3 * value, x)[0].transpose(1, 2).double().cpu()
    assert value.dtype == torch.float32
    torch.testing.assert_close(
        value.double().cpu(), (values * weights[..., None]).sum(), rtol=1e-5, atol=0
    )
    rtol = max(1e-4, 2 * torch.finfo(dtype).eps)
    torch.testing.assert_close(grad, 3 * slopes * weights[..., None], rtol=rtol, atol=1e-5)
    assert not grad[weights == 0].any()


def check_quality_and_partial_labels(implementation, device, shape, gamma):
    outer, classes, inner = shape
    x = (3 * torch.randn(shape) - 2).double().requires_grad_()
    labels = torch.randint(3 * classes, (outer, inner)).clamp(max=classes)
    scores, labelled = torch.rand(outer, inner) * 0.9 + 0.1, torch.rand(2, classes) < 0.5
    targets = torch.zeros(outer, classes + 1, inner).scatter(1, labels[:, None], scores[:, None])
    targets = targets[:, :classes].double()
    each = F.binary_cross_entropy_with_logits(x, targets, reduction='none')
    each = each * (targets - x.sigmoid()).abs() ** gamma  # Quality focal loss, as in its paper.
    wanted = sum(
        each[row, :, labels[row] < classes].sum()
        + each[row, labelled[row * 2 // outer]][:, labels[row] == classes].sum()
        for row in range(outer)
    )

    narrow = x.detach().float().to(device).requires_grad_()
    given = (each.to(device) for each in (labels, torch.ones(outer, inner), scores))
    value = implementation(
        narrow, ClassTargets(*given, labelled=labelled.to(device)), Focal(gamma, None, 0.0, True)
    )
    grad, slopes = torch.autograd.grad(value, narrow)[0].cpu(), torch.autograd.grad(wanted, x)[0]
    torch.testing.assert_close(value.double().cpu(), wanted, rtol=1e-5, atol=0)
    torch.testing.assert_close(grad.double(), slopes, rtol=1e-3, atol=1e-5)
    assert not grad[slopes == 0].any()


def check_extremes(implementation, device):
    labels, weights = torch.tensor([[0], [1], [2]], device=device), torch.ones(3, 1, device=device)
    for dtype, gamma in itertools.product(DTYPES, (0.0, 0.5, 5.0)):
        x = torch.tensor([[[1e4], [-1e4]]] * 3, dtype=dtype, device=device, requires_grad=True)
        value = implementation(x, ClassTargets(labels, weights), Focal(gamma))
        assert value.isfinite()
        assert torch.autograd.grad(value, x)[0].flatten().tolist() == [0, 0, 0.75, -0.25, 0.75, 0]

    # Unscaled, this gradient is below the smallest float16. A loss scale must still recover it.
    x = torch.full((3, 2, 1), -7.0, dtype=torch.float16, device=device, requires_grad=True)
    value = implementation(x, ClassTargets(labels, weights), Focal())
    grad = torch.autograd.grad(65536 * value, x)[0][2, 0, 0].item()
    assert abs(grad / (65536 * formula(x[2], torch.zeros(2, 1))[1][0, 0]) - 1) < 2e-3


def check_levels(implementation, device):
    for outer, classes, inner in SHAPES:
        x = (3 * torch.randn(outer, classes, inner) - 2).to(device).requires_grad_()
        labels = torch.randint(3 * classes, (outer, inner)).clamp(max=classes)
        level, scale = torch.randint(3, (outer, inner)), torch.tensor([1.0, 0.0, 5.0])
        targets = F.one_hot(labels, classes + 1)[..., :classes]
        values, slopes = formula(x.detach().cpu().transpose(1, 2), targets)
        given = labels.to(device), torch.ones(outer, inner, device=device)
        levels = Levels(level.to(device, torch.int8), 3)
        found = implementation(x, ClassTargets(*given, levels=levels), Focal())
        wanted = torch.stack([values[level == each].sum() for each in range(3)])
        torch.testing.assert_close(found.double().cpu(), wanted, rtol=1e-5, atol=0)
        grad = torch.autograd.grad(found, x, scale.to(device))[0].transpose(1, 2).double().cpu()
        torch.testing.assert_close(grad, slopes * scale[level, None], rtol=1e-4, atol=1e-5)


def check_second_derivative(implementation, device):
    x = (2 * torch.randn(4, 3, 5) - 1).to(device).requires_grad_()
    labels = torch.randint(6, (4, 5)).clamp(max=3)
    targets = F.one_hot(labels, 4)[..., :3]
    # Each element's gradient depends on its own logit alone, so a central difference gives all.
    rows = x.detach().double().transpose(1, 2)
    expected = (formula(rows + 1e-5, targets)[1] - formula(rows - 1e-5, targets)[1]) / 2e-5

    given = ClassTargets(labels.to(device), torch.ones(4, 5, device=device))
    (grad,) = torch.autograd.grad(3 * implementation(x, given, Focal()), x, create_graph=True)
    second = torch.autograd.grad(grad.sum(), x)[0].transpose(1, 2).double().cpu()
    torch.testing.assert_close(second, 3 * expected, rtol=1e-3, atol=1e-5)


def check_all(implementation, device):
    torch.manual_seed(0)
    for dtype, shape, settings in itertools.product(DTYPES, SHAPES, SETTINGS):
        check_formula(implementation, device, dtype, shape, **settings)
    for shape, gamma in itertools.product(SHAPES, (2.0, 1.5)):
        check_quality_and_partial_labels(implementation, device, shape, gamma)
    check_extremes(implementation, device)
    check_second_derivative(implementation, device)


if __name__ == '__main__':
    from retina_plugin.ops.fast.focal_sum import check_against_reference
    from retina_plugin.ops.fast.focal_triton import kernel_sum

    check_against_reference(kernel_sum, torch.device('cpu'))
    check_all(kernel_sum, 'cpu')
    check_levels(kernel_sum, 'cpu')
    print('kernel checked')
