"""Parameter groups: one for each distinct setting, where MMEngine makes one for each tensor."""

from collections.abc import Sequence
from typing import Any

from mmdet.models.backbones import ResNet
from mmdet.registry import OPTIM_WRAPPER_CONSTRUCTORS
from mmengine.optim import DefaultOptimWrapperConstructor
from torch import nn

from retina_plugin.errors import UserError
from retina_plugin.models import TimmBackbone

Shares = dict[nn.Parameter, float]  # What each weight's learning rate is multiplied by.


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class MergedGroupsConstructor(DefaultOptimWrapperConstructor):
    """Reads `paramwise_cfg` as stock does. A fused optimiser launches its kernels per group.

    With its `decay_rate`, each block of a transformer, or each stage of a ResNet or of another
    `TimmBackbone`, learns at that share of the next one's rate. The last has the rate that the
    other keys give it.

    Raises:
        UserError: There is a `decay_rate`, and no such backbone.
    """

    def add_params(
        self, params: list[dict], module: nn.Module, prefix: str = '', is_dcn_module: Any = None
    ) -> None:
        super().add_params(params, module, prefix, is_dcn_module)
        if prefix:  # Stock calls this again for each child.
            return
        merged: dict[str, dict] = {}
        shares = _decayed_shares(module, self.paramwise_cfg.get('decay_rate', 1))
        for group in params:
            tensors = group.pop('params')
            share = shares.get(tensors[0], 1)
            if share != 1:
                group['lr'] = {**self.optimizer_cfg, **group}['lr'] * share
            settings = repr(sorted(group.items()))
            merged.setdefault(settings, {**group, 'params': []})['params'] += tensors
        params[:] = merged.values()


def _decayed_shares(model: nn.Module, rate: float) -> Shares:
    if not (isinstance(rate, int | float) and 0 < rate <= 1):
        raise UserError(f'decay_rate must be above 0 and at most 1, for no decay, not {rate!r}.')
    shares: Shares = {}
    for part in model.modules():
        if isinstance(part, TimmBackbone) and part.is_transformer:
            shares |= _by_block(part.net, rate)
        elif isinstance(part, TimmBackbone):
            shares |= _by_stage(part.net, [info['module'] for info in part.net.feature_info], rate)
        elif isinstance(part, ResNet) and hasattr(part, 'res_layers'):
            stem = [name for name, _ in part.named_children() if name not in part.res_layers]
            shares |= _by_stage(part, [stem[-1], *part.res_layers], rate)
    if rate != 1 and not shares:
        raise UserError(
            'decay_rate needs a ResNet or a TimmBackbone. Set optim_wrapper.paramwise_cfg.'
            'decay_rate=1, and give each layer of this backbone its own lr_mult in custom_keys.'
        )
    return shares


def _by_block(transformer: Any, rate: float) -> Shares:
    shares = dict.fromkeys(transformer.parameters(), rate ** len(transformer.blocks))  # Embeddings.
    shares |= dict.fromkeys(transformer.norm.parameters(), 1)
    for depth, block in enumerate(reversed(transformer.blocks)):
        shares |= dict.fromkeys(block.parameters(), rate**depth)
    return shares


def _by_stage(network: nn.Module, last_modules: Sequence[str], rate: float) -> Shares:
    """`last_modules` names the module that ends each stage, in the order that they are defined."""
    unfinished = list(last_modules)
    is_in_last_module = False
    shares: Shares = {}
    for name, module in network.named_modules():
        if is_in_last_module and len(unfinished) > 1 and not _is_within(name, unfinished[0]):
            del unfinished[0]
        is_in_last_module = _is_within(name, unfinished[0])
        shares |= dict.fromkeys(module.parameters(recurse=False), rate ** (len(unfinished) - 1))
    return shares


def _is_within(name: str, module: str) -> bool:
    return name == module or name.startswith(f'{module}.')
