"""`ConvMuon`: Muon (Jordan et al., 2024) for convolutions' weights, and AdamW for the rest."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from mmdet.registry import OPTIMIZERS
from torch import Tensor
from torch.optim import Optimizer

_QUINTIC = (3.4445, -4.7750, 2.0315)  # Muon's polynomial: five rounds take (0.002, 1] to about 1.
_ROUNDS = 5


def orthogonalised(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Wide matrices with the same number of rows, each with its singular values moved to about 1.

    This is the Newton-Schulz iteration, run on X X^T in place of X. For a 3 x 3 convolution that
    is a ninth of the size, which matters on a CPU.
    """
    a, b, c = _QUINTIC
    gram = torch.stack([matrix @ matrix.T for matrix in matrices])
    size = gram.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None] + 1e-24
    eye = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    gram, mix = gram / size, eye * size.rsqrt()
    for done in range(1, _ROUNDS + 1):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c).add_(eye, alpha=a)
        mix = factor @ mix
        if done < _ROUNDS:
            gram = factor @ gram @ factor
    return [left @ matrix for left, matrix in zip(mix, matrices)]


@OPTIMIZERS.register_module()
class ConvMuon(Optimizer):
    """Steps each weight matrix equally far in all its directions, so it learns in fewer steps.

    Biases, norms and matrices with few rows, such as a head's outputs, take AdamW's step.

    Args:
        lr: AdamW's rate. A matrix's step has a root mean square of `lr * gain`.
        momentum: For the matrices.
        sides: The range of a matrix's shorter side. A parameter group may set its own.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.05,
        gain: float = 0.2,
        momentum: float = 0.9,
        sides: tuple[int, int] = (32, 512),
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        settings = dict(lr=lr, weight_decay=weight_decay, gain=gain, momentum=momentum)
        super().__init__(params, dict(settings, sides=sides, betas=betas, eps=eps))

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the parameters that have gradients."""
        for group in self.param_groups:
            least, most = group['sides']
            by_side: dict[int, list[Tensor]] = defaultdict(list)
            for param in group['params']:
                if param.grad is not None:
                    side = min(len(param), param[0].numel()) if param.dim() > 1 else 0
                    by_side[side if least <= side <= most else 0].append(param)
            for side, params in by_side.items():
                torch._foreach_mul_(params, 1 - group['lr'] * group['weight_decay'])
                (self._muon if side else self._adam)(params, group)

    def _kept(self, params: list[Tensor], name: str) -> list[Tensor]:
        for param in params:
            if name not in self.state[param]:
                self.state[param][name] = torch.zeros_like(param)
        return [self.state[param][name] for param in params]

    def _muon(self, params: list[Tensor], group: dict[str, Any]) -> None:
        grads: Any = [param.grad for param in params]
        means = self._kept(params, 'exp_avg')
        torch._foreach_lerp_(means, grads, 1 - group['momentum'])
        ahead = torch._foreach_lerp(grads, means, group['momentum'])  # Nesterov's.
        # Columns are taken in the order that they lie in memory, so that nothing is copied.
        rows = [
            each.as_strided((len(each), each[0].numel()), (each[0].numel(), 1)) for each in ahead
        ]
        wide = [each if len(each) <= each.shape[1] else each.T for each in rows]
        for matrix, step in zip(wide, orthogonalised(wide)):
            torch.mul(step, matrix.shape[1] ** 0.5, out=matrix)
        torch._foreach_add_(params, ahead, alpha=-group['lr'] * group['gain'])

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
