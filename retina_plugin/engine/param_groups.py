"""Parameter groups: one for each distinct setting, where MMEngine makes one for each tensor."""

from typing import Any

from mmdet.registry import OPTIM_WRAPPER_CONSTRUCTORS
from mmengine.optim import DefaultOptimWrapperConstructor
from torch import nn

from retina_plugin.errors import UserError
from retina_plugin.models import TimmBackbone


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class MergedGroupsConstructor(DefaultOptimWrapperConstructor):
    """Reads `paramwise_cfg` as stock does. A fused optimiser launches its kernels per group.

    With its `decay_rate`, each block of a `TimmBackbone`'s transformer learns at that share of the
    next one's rate. The last has the rate that the other keys give it.
    """

    def add_params(
        self, params: list[dict], module: nn.Module, prefix: str = '', is_dcn_module: Any = None
    ) -> None:
        super().add_params(params, module, prefix, is_dcn_module)
        if prefix:  # Stock calls this again for each child.
            return
        merged: dict[str, dict] = {}
        shares = _block_shares(module, self.paramwise_cfg.get('decay_rate', 1))
        for group in params:
            tensors = group.pop('params')
            if (share := shares.get(tensors[0], 1)) != 1:
                group['lr'] = {**self.optimizer_cfg, **group}['lr'] * share
            settings = repr(sorted(group.items()))
            merged.setdefault(settings, {**group, 'params': []})['params'] += tensors
        params[:] = merged.values()


def _block_shares(model: nn.Module, rate: float) -> dict[nn.Parameter, float]:
    if not (isinstance(rate, int | float) and 0 < rate <= 1):
        raise UserError(f'decay_rate must be above 0 and at most 1, for no decay, not {rate!r}.')
    shares: dict[nn.Parameter, float] = {}
    for part in model.modules():
        if isinstance(part, TimmBackbone) and part.is_transformer:
            net = part.net
            shares |= dict.fromkeys(net.parameters(), rate ** len(net.blocks))  # The embeddings.
            shares |= dict.fromkeys(net.norm.parameters(), 1)
            for depth, block in enumerate(reversed(net.blocks)):
                shares |= dict.fromkeys(block.parameters(), rate**depth)
    return shares
