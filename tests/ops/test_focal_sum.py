import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from helpers.summed_loss import check_all, check_levels

from retina_plugin.ops.class_targets import ClassTargets, reference_sum
from retina_plugin.ops.fast import focal_blocks, focal_sum
from retina_plugin.ops.fast.focal_sum import focal_loss_sum
from retina_plugin.ops.focal import Focal


@pytest.mark.parametrize('block', [300, 1 << 16])
def test_blockwise_pass(block, monkeypatch):
    monkeypatch.setattr(focal_blocks, 'BLOCK_PER_THREAD', block)
    check_all(focal_blocks.blockwise_sum, 'cpu')


def test_reference():
    check_all(reference_sum, 'cpu')
    check_levels(reference_sum, 'cpu')


@pytest.mark.parametrize('offset', [-12, -5, 0, 3])
def test_blockwise_pass_is_precise_for_easy_and_hard_blocks(offset):
    x = (torch.rand(50, 4, 9) * 2 + offset).requires_grad_()
    given = ClassTargets(torch.full((50, 9), 4), torch.ones(50, 9)), Focal()
    fast, exact = focal_blocks.blockwise_sum(x, *given), reference_sum(x.double(), *given)
    torch.testing.assert_close(fast.double(), exact, rtol=5e-6, atol=0)
    grads = [torch.autograd.grad(value, x)[0] for value in (fast, exact)]
    torch.testing.assert_close(*grads, rtol=5e-6, atol=0)


def test_a_retained_graph_gives_the_same_gradient_twice():
    x = torch.randn(20, 3, 1, requires_grad=True)
    loss = 5 * focal_loss_sum(
        x, ClassTargets(torch.randint(4, (20, 1)), torch.ones(20, 1)), Focal()
    )
    first = torch.autograd.grad(loss, x, retain_graph=True)[0].clone()
    assert torch.equal(torch.autograd.grad(loss, x)[0], first)


@pytest.mark.gpu
def test_on_cuda():
    check_all(focal_loss_sum, 'cuda')
    check_levels(focal_loss_sum, 'cuda')


def test_kernel_in_the_interpreter():
    pytest.importorskip('triton')
    # Triton chooses between compiler and interpreter when it is imported.
    env = {**os.environ, 'TRITON_INTERPRET': '1', 'PYTHONPATH': os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, '-m', 'helpers.summed_loss'], env=env, capture_output=True, text=True
    )
    assert 'kernel checked' in done.stdout, done.stderr


@pytest.mark.parametrize('capability', [80, 90])
@pytest.mark.parametrize('backward', [False, True])
@pytest.mark.parametrize(('dtype', 'rich'), [('fp32', True), ('fp16', False), ('bf16', True)])
def test_kernel_builds(capability, backward, dtype, rich, tmp_path, monkeypatch):
    triton = pytest.importorskip('triton')
    from triton.backends.compiler import GPUTarget

    from retina_plugin.ops.fast.focal_triton import BLOCK, focal_kernel

    monkeypatch.setenv('TRITON_CACHE_DIR', str(tmp_path))
    constants = dict(ALPHA_PER_CLASS=rich, SOFT=rich, QUALITY=rich, HAS_UNLABELLED_CLASSES=rich)
    constants.update(LEVELS=5 if rich else 1, BACKWARD=backward, BLOCK=BLOCK)
    if not rich:  # A launch turns an argument that equals 1 into a constant.
        constants.update(inner=1, classes=1)
    types = dict.fromkeys(focal_kernel.arg_names, '*fp32')
    types.update(logits=f'*{dtype}', out=f'*{dtype}' if backward else '*fp32', labels='*i64')
    types.update(count='i64', classes='i32', inner='i32', anchors_per_image='i32', labelled='*i1')
    types.update(levels='*i8')
    types.update(dict.fromkeys(('background', 'gamma', 'cutoff'), 'fp32'))
    types.update(dict.fromkeys(constants, 'constexpr'))
    source = triton.compiler.ASTSource(focal_kernel, types, constants)
    built = triton.compile(source, target=GPUTarget('cuda', capability, 32))
    assert built.asm['cubin'] and f'sm_{capability}' in built.asm['ptx']
    pointer_steps = [line for line in built.asm['ttir'].splitlines() if 'tt.addptr' in line]
    assert any(f'!tt.ptr<{dtype.replace("fp", "f")}>, i64' in line for line in pointer_steps)


@pytest.mark.parametrize('fault', ['loss', 'gradient'])
def test_a_kernel_that_miscomputes_is_left_out_with_one_warning(monkeypatch, fault):
    triton_side = pytest.importorskip('retina_plugin.ops.fast.focal_triton')

    def wrong(*given):
        right = reference_sum(*given)
        return right + 0.01 * (right.detach() if fault == 'loss' else right - right.detach())

    check, card = focal_sum.check_against_reference, torch.device('cuda', 70 + len(fault))
    monkeypatch.setattr(triton_side, 'kernel_sum', wrong)
    monkeypatch.setattr(focal_sum, 'check_against_reference', lambda one, _: check(one, 'cpu'))
    with pytest.warns(UserWarning, match=f"kernel's {fault} is wrong") as warned:
        assert not focal_sum.has_kernel(card) and not focal_sum.has_kernel(card)
    assert len(warned) == 1
    check(reference_sum, 'cpu')


def test_a_card_with_no_triton_is_told_so_once(monkeypatch):
    monkeypatch.setattr(focal_sum.importlib.util, 'find_spec', lambda name: None)
    card = torch.device('cuda', 99)
    with pytest.warns(UserWarning, match='plain torch is used.*Triton is not installed') as warned:
        assert not focal_sum.has_kernel(card) and not focal_sum.has_kernel(card)
    assert len(warned) == 1


def test_the_kernels_check_covers_the_weighting_of_soft_targets():
    def ignores_quality(logits, targets, focal):
        return reference_sum(logits, targets, replace(focal, quality=False))

    with pytest.raises(ArithmeticError, match='loss is wrong'):
        focal_sum.check_against_reference(ignores_quality, torch.device('cpu'))


def test_a_card_that_is_full_for_a_moment_does_not_lose_the_kernel(monkeypatch):
    pytest.importorskip('triton')
    check = mock.Mock(side_effect=[torch.OutOfMemoryError(), None])
    monkeypatch.setattr(focal_sum, 'check_against_reference', check)
    card = torch.device('cuda', 98)
    with pytest.raises(torch.OutOfMemoryError):
        focal_sum.has_kernel(card)
    assert focal_sum.has_kernel(card)
