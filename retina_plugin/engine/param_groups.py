"""One parameter group for each distinct setting. MMEngine makes one for each tensor."""

from typing import Any

from mmdet.registry import OPTIM_WRAPPER_CONSTRUCTORS
from mmengine.optim import DefaultOptimWrapperConstructor
from torch import nn


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class MergedGroupsConstructor(DefaultOptimWrapperConstructor):
    """Reads `paramwise_cfg` as stock does. A fused optimiser launches its kernels per group."""

    def add_params(
        self, params: list[dict], module: nn.Module, prefix: str = '', is_dcn_module: Any = None
    ) -> None:
        super().add_params(params, module, prefix, is_dcn_module)
        if prefix:  # Stock calls this again for each child.
            return
        merged: dict[str, dict] = {}
        for group in params:
            tensors = group.pop('params')
            settings = repr(sorted(group.items()))
            merged.setdefault(settings, {**group, 'params': []})['params'] += tensors
        params[:] = merged.values()
