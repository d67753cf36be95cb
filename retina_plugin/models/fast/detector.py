"""RetinaNet with its memory laid out for the device, and with its network compiled."""

from collections.abc import Callable, Iterator
from functools import cache, reduce
from logging import WARNING
from typing import Any

import torch
from mmdet.models.detectors import RetinaNet
from mmdet.models.utils import unpack_gt_instances
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmengine.logging import print_log
from torch import Tensor, nn

from retina_plugin.compat import narrow_convs
from retina_plugin.models.fast.fallback import (
    falls_back,
    foreign_methods,
    hooks,
    overrides,
    overrides_in_bases,
    record_methods,
)
from retina_plugin.models.fast.layout import channels_last_faults, channels_last_trains_faster


@MODELS.register_module()
@record_methods
class ChannelsLastRetinaNet(RetinaNet):
    """Stock's `RetinaNet`, with its keys, state dict and results.

    Args:
        channels_last: Whether to keep weights and feature maps in the channels-last memory layout.
            None uses that layout wherever it is faster. Even with True, it is not used where torch
            is known to give wrong gradients in it.
        replay: Has no effect. Configs and model files of release 0.3 can hold this key.
    """

    def __init__(
        self,
        *args: Any,
        channels_last: bool | None = None,
        replay: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if replay is not None:
            print_log('Steps are no longer replayed, so model.replay has no effect.', 'current')
        self.channels_last = channels_last
        self.trains_channels_last = False
        self._predicts_channels_last = False
        if channels_last is not False:
            narrow_convs.make_safe(self)
        self._choose_layout()

    def _apply(self, *args: Any, **kwargs: Any) -> 'ChannelsLastRetinaNet':
        """Choose the layout again after each move to a device, which torch makes with this method.

        That is early enough for DDP and the optimiser, which copy the weights' strides.
        """
        super()._apply(*args, **kwargs)
        self._choose_layout()
        return self

    def _choose_layout(self) -> None:
        device = next(self.parameters()).device
        allowed = self.channels_last is not False
        if allowed and falls_back(self, 'Channels-last', channels_last_faults(self, device)):
            allowed = False
        self._predicts_channels_last = allowed

        is_preferred = self.channels_last is True or channels_last_trains_faster(device)
        wanted = allowed and is_preferred
        if wanted != self.trains_channels_last:
            # Set before the conversion, because `to` calls this method again through `_apply`.
            self.trains_channels_last = wanted
            nn.Module.to(self, memory_format=_memory_format(wanted))  # type: ignore[call-overload]

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        """The pyramid's feature maps."""
        if torch.is_grad_enabled():
            channels_last = self.trains_channels_last
        else:
            channels_last = self._predicts_channels_last
        if not torch.compiler.is_exporting():
            batch_inputs = batch_inputs.contiguous(memory_format=_memory_format(channels_last))
        return super().extract_feat(batch_inputs)

    def parse_losses(self, losses: dict[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
        """The total loss and the values to log, as in MMEngine but in fewer operations."""
        is_overridden = any(overrides_in_bases(self, ChannelsLastRetinaNet, 'parse_losses'))
        loss_names = [name for name in losses if 'loss' in name]
        are_all_scalars = all(_holds_only_scalars(value) for value in losses.values())
        if is_overridden or not loss_names or not are_all_scalars:
            return super().parse_losses(losses)
        logged = {name: _sum_of_scalars(value) for name, value in losses.items()}
        total = reduce(torch.add, [logged[name] for name in loss_names])
        return total, {'loss': total, **logged}


def _memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def _holds_only_scalars(value: Any) -> bool:
    """Whether `value` is a tensor with no dimensions, or a list of at least one such tensor."""
    items = value if isinstance(value, list) else [value]
    return len(items) > 0 and all(isinstance(item, Tensor) and item.dim() == 0 for item in items)


def _sum_of_scalars(value: Tensor | list[Tensor]) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return value[0] if len(value) == 1 else torch.stack(value).sum()


@MODELS.register_module()
class FastRetinaNet(ChannelsLastRetinaNet):
    """Can also compile the network for training, once for all batch sizes and image sizes.

    MMEngine's `compile=True` would compile matching too, and again for each new number of boxes.

    Args:
        compile_convs: Whether to compile. It takes minutes, and on an H100 in float16 the step is
            no faster for it.
        backend: `torch.compile`'s backend.
    """

    def __init__(
        self,
        *args: Any,
        compile_convs: bool = False,
        backend: Any = 'inductor',
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.compile_convs = compile_convs
        self.backend = backend
        self._compiled_for_several_images = False

    def loss(self, batch_inputs: Tensor, batch_data_samples: SampleList) -> dict[str, Any]:
        """The head's losses."""
        if not self._runs_compiled(batch_inputs):
            return super().loss(batch_inputs, batch_data_samples)

        self._compiled_for_several_images = len(batch_inputs) > 1
        torch._dynamo.maybe_mark_dynamic(batch_inputs, [0, 2, 3])  # Batch, height and width.
        # `optimize_ddp` would cut the graph into pieces, which can't share symbolic sizes.
        with torch._dynamo.config.patch(optimize_ddp=False):
            network = _compiled_network(self.backend)
            logits, deltas = network(self, batch_inputs)
        instances, ignored, metas = unpack_gt_instances(batch_data_samples)
        return self.bbox_head.loss_by_feat(logits, deltas, instances, metas, ignored)

    def _runs_compiled(self, images: Tensor) -> bool:
        if not (self.compile_convs and self.training):
            return False
        if len(images) == 1 and self._compiled_for_several_images:
            return False  # torch would compile again for the one image left at an epoch's end.
        return not falls_back(self, 'Compiling', self._compile_obstacles())

    def _compile_obstacles(self) -> Iterator[str]:
        """The overrides and hooks that the compiled network would not run."""
        yield from overrides_in_bases(self, FastRetinaNet, 'loss')
        yield from overrides(self.bbox_head, 'loss')
        yield from foreign_methods(self.bbox_head, 'loss_by_feat')
        for part in self.children():
            for module in part.modules():
                yield from hooks(module)


def _run_network(detector: Any, images: Tensor) -> Any:
    return detector.bbox_head(detector.extract_feat(images))


@cache
def _compiled_network(backend: Any) -> Callable[[Any, Tensor], Any]:
    print_log('Compiling the network. This step can take several minutes.', 'current', WARNING)
    # Without this option, Inductor compiles each conv's backward pass for one image size only.
    options: Any = {'force_layout_optimization': True} if backend == 'inductor' else None
    return torch.compile(_run_network, backend=backend, options=options)
