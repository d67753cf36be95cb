"""`ConvMuon`: Muon (Jordan et al., 2024) for the layers' weights, and AdamW for the rest."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from mmdet.registry import OPTIMIZERS
from torch import Tensor
from torch.optim import Optimizer

_QUINTIC = (3.4445, -4.7750, 2.0315)  # Muon's polynomial: five rounds take (0.002, 1] to about 1.
_ROUNDS = 5
_FEWEST_ROWS = 32


def orthogonalised(stacks: Sequence[Tensor]) -> list[Tensor]:
    """(N, R, C) stacks of matrices that share R, with every singular value moved to about 1.

    This is the Newton-Schulz iteration, run on X X^T in place of X. For a 3 x 3 convolution that
    is at most a ninth of the size, which matters on a CPU.
    """
    a, b, c = _QUINTIC
    gram = torch.cat([stack @ stack.mT for stack in stacks])
    size = gram.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None] + 1e-24
    eye = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    gram, mix = gram / size, eye * size.rsqrt()
    for done in range(1, _ROUNDS + 1):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c).add_(eye, alpha=a)
        mix = factor @ mix
        if done < _ROUNDS:
            gram = factor @ gram @ factor
    return [left @ stack for left, stack in zip(mix.split([*map(len, stacks)]), stacks)]


@OPTIMIZERS.register_module()
class ConvMuon(Optimizer):
    """Moves a layer's weights equally far in all their directions, so it learns in fewer steps.

    Biases, norms and layers with under 32 outputs take AdamW's step.

    Args:
        lr: AdamW's rate. A layer's step has a root mean square of about `lr * gain`.
        momentum: For the layers.
        block: A layer's outputs are taken at most this many at a time, which bounds the cost.
            A parameter group with `block=0` takes AdamW's step.
    """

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
                torch._foreach_mul_(params, 1 - group['lr'] * group['weight_decay'])
                if rows:
                    self._muon(params, group, rows)
                else:
                    self._adam(params, group)

    def _kept(self, params: list[Tensor], name: str) -> list[Tensor]:
        for param in params:
            if name not in self.state[param]:
                self.state[param][name] = torch.zeros_like(param)
        return [self.state[param][name] for param in params]

    def _muon(self, params: list[Tensor], group: dict[str, Any], rows: int) -> None:
        grads: Any = [param.grad for param in params]
        means = self._kept(params, 'exp_avg')
        torch._foreach_lerp_(means, grads, 1 - group['momentum'])
        steps = torch._foreach_lerp(means, grads, 1 - group['momentum'])  # Nesterov's.
        # The order of the columns changes nothing, so they are taken as they lie in memory.
        flat = (step.as_strided((step.numel(),), (1,)) for step in steps)
        stacks = [each.view(len(step) // rows, rows, -1) for each, step in zip(flat, steps)]
        for stack, even in zip(stacks, orthogonalised(stacks)):
            torch.mul(even, max(stack.shape[1:]) ** 0.5, out=stack)
        torch._foreach_add_(params, steps, alpha=-group['lr'] * group['gain'])

    def _adam(self, params: list[Tensor], group: dict[str, Any]) -> None:
        grads: Any = [param.grad for param in params]
        means, squares = self._kept(params, 'exp_avg'), self._kept(params, 'exp_avg_sq')
        first, second = group['betas']
        torch._foreach_lerp_(means, grads, 1 - first)
        torch._foreach_mul_(squares, second)
        torch._foreach_addcmul_(squares, grads, grads, 1 - second)
        rates = []
        for param in params:
            step = self.state[param]['count'] = self.state[param].get('count', 0) + 1
            rates.append(-group['lr'] * (1 - second**step) ** 0.5 / (1 - first**step))
        spreads = torch._foreach_sqrt(squares)
        torch._foreach_add_(spreads, group['eps'])
        torch._foreach_addcdiv_(params, means, spreads, rates)


def _block_rows(param: Tensor, most: int) -> int:
    """How many outputs make one matrix, or 0 for AdamW's step."""
    if param.dim() < 2 or param.stride(0) * len(param) != param.numel():
        return 0
    return next((rows for rows in range(most, _FEWEST_ROWS - 1, -1) if len(param) % rows == 0), 0)
