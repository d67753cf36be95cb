"""`ConvMuon`: Muon (Jordan et al., 2024) for the layers' weights, and AdamW for the rest."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from mmdet.registry import OPTIMIZERS
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from retina_plugin.ops.fast.paths import takes_gpu_path

_QUINTIC = (3.4445, -4.7750, 2.0315)  # Muon's polynomial: five rounds take (0.002, 1] to about 1.
_FEWEST_ROWS = 32

_fused_sgd = partial(sgd, fused=True, nesterov=False, maximize=False)


def orthogonalised(stacks: Sequence[Tensor]) -> list[Tensor]:
    """(N, R, C) stacks of matrices that share R, with every singular value moved to about 1.

    This is the Newton-Schulz iteration, run on X X^T in place of X. For a 3 x 3 convolution that
    is at most a ninth of the size, which matters on a CPU.
    """
    # Each round multiplies what X X^T lost to rounding by 12. TF32 can bear only two of them.
    is_coarse = takes_gpu_path(stacks[0].device) and _may_use_tf32()
    for done, rounds in enumerate((2, 2, 1) if is_coarse else (5,)):
        stacks = _iterated(stacks, rounds, normalise=not done)
    return list(stacks)


def _iterated(stacks: Sequence[Tensor], rounds: int, normalise: bool) -> list[Tensor]:
    a, b, c = _QUINTIC
    gram = torch.cat([torch.bmm(stack, stack.mT) for stack in stacks])
    mix = eye = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    if normalise:
        size = gram.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None] + 1e-24
        gram, mix = gram / size, eye * size.rsqrt()
    for done in range(1, rounds + 1):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c).add_(eye, alpha=a)
        mix = factor if mix is eye else torch.bmm(factor, mix)
        if done < rounds:
            gram = torch.bmm(torch.bmm(factor, gram), factor)
    return [torch.bmm(*pair) for pair in zip(mix.split([*map(len, stacks)]), stacks)]


def _may_use_tf32() -> bool:
    """NVIDIA's containers turn it on, by a variable that no setting overrides in torch 2.7."""
    try:
        return torch.backends.cuda.matmul.allow_tf32
    except RuntimeError:  # It was set through the newer `fp32_precision`.
        return True


@OPTIMIZERS.register_module()
class ConvMuon(Optimizer):
    """Moves a layer's weights equally far in all their directions, so it learns in fewer steps.

    Biases, norms and layers with under 32 outputs take AdamW's step. Like a fused optimiser, it
    changes nothing while its `found_inf` is a tensor that holds 1, and never reads that back.

    Args:
        lr: AdamW's rate. A layer's step has a root mean square of about `lr * gain`.
        momentum: For the layers.
        block: A layer's outputs are taken at most this many at a time, which bounds the cost.
            A parameter group with `block=0` takes AdamW's step.
    """

    found_inf: Tensor | None = None

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.05,
        gain: float = 0.5,
        momentum: float = 0.9,
        block: int = 128,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        settings = dict(lr=lr, weight_decay=weight_decay, gain=gain, momentum=momentum)
        super().__init__(params, dict(settings, block=block, betas=betas, eps=eps))

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the parameters that have gradients."""
        for group in self.param_groups:
            by_rows: dict[int, list[Tensor]] = defaultdict(list)
            for param in group['params']:
                if param.grad is not None:
                    by_rows[_block_rows(param, group['block'])].append(param)
            for rows, params in by_rows.items():
                if rows:
                    self._muon(params, group, rows)
                else:
                    self._adam(params, group)

    def _kept(self, params: list[Tensor], name: str) -> list[Any]:
        for param in params:
            state = self.state[param]
            if name not in state:
                state[name] = torch.zeros_like(param)
            elif state[name].stride() != param.stride():  # A fused step walks raw memory.
                state[name] = torch.empty_like(param).copy_(state[name])
        return [self.state[param][name] for param in params]

    def _muon(self, params: list[Tensor], group: dict[str, Any], rows: int) -> None:
        # Layers with as many columns make one stack. The order of the columns changes nothing, so
        # they are taken as they lie in memory.
        by_width: dict[int, list[Tensor]] = defaultdict(list)
        for param in params:
            by_width[param.stride(0)].append(param)
        params = [param for layers in by_width.values() for param in layers]
        stacks = [
            layers[0].new_empty(sum(map(len, layers)) // rows, rows, width)
            for width, layers in by_width.items()
        ]
        grads: Any = [param.grad for param in params]
        steps, keep = _as_layers(stacks, by_width.values()), group['momentum']
        torch._foreach_copy_(steps, grads)
        # This updates the means, and leaves Nesterov's mix of mean and gradient, to scale.
        mixing = dict(lr=-keep / (1 - keep), momentum=keep, dampening=keep, weight_decay=0)
        _fused_sgd(steps, grads, self._kept(params, 'exp_avg'), found_inf=self.found_inf, **mixing)

        stacks = orthogonalised(stacks)
        torch._foreach_mul_(stacks, [group['gain'] * max(rows, width) ** 0.5 for width in by_width])
        moving = dict(lr=group['lr'], momentum=0, dampening=0, weight_decay=group['weight_decay'])
        steps = _as_layers(stacks, by_width.values())
        _fused_sgd(params, steps, [None] * len(params), found_inf=self.found_inf, **moving)

    def _adam(self, params: list[Tensor], group: dict[str, Any]) -> None:
        for param in params:
            if not torch.is_tensor(count := self.state[param].get('count', 0)):
                self.state[param]['count'] = param.new_full((), count, dtype=torch.float32)
        grads: Any = [param.grad for param in params]
        means, squares = self._kept(params, 'exp_avg'), self._kept(params, 'exp_avg_sq')
        counts = [self.state[param]['count'] for param in params]
        settings = {key: group[key] for key in ('lr', 'weight_decay', 'eps')}
        settings.update(zip(('beta1', 'beta2'), group['betas']), amsgrad=False, maximize=False)
        settings.update(fused=True, found_inf=self.found_inf)
        adamw(params, grads, means, squares, [], counts, **settings)


def _as_layers(stacks: Sequence[Tensor], layers: Iterable[list[Tensor]]) -> list[Tensor]:
    """Views of the stacks, each with the shape and strides of one of its layers."""
    return [
        view for stack, some in zip(stacks, layers) for view in _views_like(stack.view(-1), some)
    ]


def _block_rows(param: Tensor, most: int) -> int:
    """How many outputs make one matrix, or 0 for AdamW's step."""
    if param.dim() < 2 or param.stride(0) * len(param) != param.numel():
        return 0
    return next((rows for rows in range(most, _FEWEST_ROWS - 1, -1) if len(param) % rows == 0), 0)


def _views_like(flat: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """Views of tensors that lie end to end in `flat`, each with its weight's shape and strides."""
    pieces = flat.split([weight.numel() for weight in weights])
    return [piece.as_strided(like.shape, like.stride()) for piece, like in zip(pieces, weights)]
