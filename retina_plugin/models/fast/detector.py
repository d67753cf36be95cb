"""RetinaNet with its memory laid out for the device, and its step replayed or compiled."""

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
    foreign_methods,
    hooks,
    is_traced,
    overrides,
    overrides_behind,
    remembered,
    steps_aside,
)
from retina_plugin.models.fast.replay import Replay
from retina_plugin.ops.fast.focal_sum import has_kernel
from retina_plugin.ops.fast.paths import takes_gpu_path


def _convolutions(detector: Any, images: Tensor) -> Any:
    return detector.bbox_head(detector.extract_feat(images))


@cache
def _compiled(backend: Any) -> Callable[[Any, Tensor], Any]:
    print_log('Compiling the network. The first step can take several minutes.', 'current', WARNING)
    # Without this, Inductor specialises each conv's backward pass on height x width.
    options: Any = {'force_layout_optimization': True} if backend == 'inductor' else None
    return torch.compile(_convolutions, backend=backend, options=options)


def _trains_faster_channels_last(device: torch.device) -> bool:
    """With AVX2 alone, oneDNN's backward pass is slower in that layout. Its forward pass is not."""
    return takes_gpu_path(device) or torch.backends.cpu.get_cpu_capability() != 'AVX2'


@MODELS.register_module()
@remembered
class ChannelsLastRetinaNet(RetinaNet):
    """Stock's `RetinaNet`, with its keys, state dict and results.

    Args:
        channels_last: Keep weights and feature maps in the layout that fast convolutions use.
            None does so wherever that is faster.
        replay: On a GPU, capture training steps as CUDA graphs. The keys are those of `Replay`.
    """

    def __init__(
        self,
        *args: Any,
        channels_last: bool | None = None,
        replay: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.channels_last = channels_last
        self.replay = None if replay is None else Replay(**replay)
        self._trains_channels_last = False
        if channels_last is not False:
            narrow_convs.make_safe(self)
        self._lay_out()

    def _apply(self, *args: Any, **kwargs: Any) -> 'ChannelsLastRetinaNet':
        super()._apply(*args, **kwargs)
        self._lay_out()  # On arriving at a device, before DDP and the optimiser copy the strides.
        return self

    def _lay_out(self) -> None:
        wanted = self.channels_last
        if wanted is None:
            wanted = _trains_faster_channels_last(next(self.parameters()).device)
        if wanted != self._trains_channels_last:
            self._trains_channels_last = wanted
            layout = torch.channels_last if wanted else torch.contiguous_format
            nn.Module.to(self, memory_format=layout)  # type: ignore[call-overload]

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        """The pyramid's feature maps."""
        only_forward = self.channels_last is None and not torch.is_grad_enabled()
        if (self._trains_channels_last or only_forward) and not torch.compiler.is_exporting():
            batch_inputs = batch_inputs.contiguous(memory_format=torch.channels_last)
        return super().extract_feat(batch_inputs)

    def loss(self, batch_inputs: Tensor, batch_data_samples: SampleList) -> dict[str, Any]:
        """The head's losses."""
        trains = self.training and torch.is_grad_enabled() and not batch_inputs.requires_grad
        losses = None
        if self.replay and trains and takes_gpu_path(batch_inputs.device) and not is_traced():
            losses = self.replay.loss(self, batch_inputs, batch_data_samples)
        return losses or super().loss(batch_inputs, batch_data_samples)

    def parse_losses(self, losses: dict[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
        """Stock's total and values to log, in fewer operations where all are scalars."""
        listed = {name: each if isinstance(each, list) else [each] for name, each in losses.items()}
        scalars = (
            each and all(getattr(v, 'ndim', 1) == 0 for v in each) for each in listed.values()
        )
        usual = all(scalars) and any('loss' in name for name in listed)
        if not usual or any(overrides_behind(self, ChannelsLastRetinaNet, 'parse_losses')):
            return super().parse_losses(losses)
        logged = {n: torch.stack(v).sum() if len(v) > 1 else v[0] for n, v in listed.items()}
        total = reduce(torch.add, (value for name, value in logged.items() if 'loss' in name))
        return total, {'loss': total, **logged}


@MODELS.register_module()
class FastRetinaNet(ChannelsLastRetinaNet):
    """Also compiles the convolutions, with the batch and image sizes left symbolic.

    MMEngine's `compile=True` takes in matching too, and compiles again for each number of boxes.

    Args:
        compile_convs: Compile the training pass. None does so where Triton can run, unless
            `replay` is set. A compiled pass is not replayed.
        backend: `torch.compile`'s backend.
    """

    def __init__(
        self,
        *args: Any,
        compile_convs: bool | None = None,
        backend: Any = 'inductor',
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.compile_convs, self.backend = compile_convs, backend
        self._has_had_several = False

    def loss(self, batch_inputs: Tensor, batch_data_samples: SampleList) -> dict[str, Any]:
        """The head's losses."""
        wanted = self.compile_convs
        if wanted is None:
            wanted = not self.replay and batch_inputs.is_cuda and has_kernel(batch_inputs.device)
        # torch would compile again for the one image that is left at the end of an epoch.
        left_over = len(batch_inputs) == 1 and self._has_had_several
        wanted = wanted and self.training and not left_over
        if not wanted or steps_aside(self, 'Compiling', self._watchers()):
            return super().loss(batch_inputs, batch_data_samples)
        self._has_had_several = len(batch_inputs) > 1
        torch._dynamo.maybe_mark_dynamic(batch_inputs, [0, 2, 3])
        # Splitting the graph at DDP's buckets would carry symbolic sizes across the pieces.
        with torch._dynamo.config.patch(optimize_ddp=False):
            outputs = _compiled(self.backend)(self, batch_inputs)
        instances, ignored, metas = unpack_gt_instances(batch_data_samples)
        return self.bbox_head.loss_by_feat(*outputs, instances, metas, ignored)

    def _watchers(self) -> Iterator[str]:
        yield from overrides_behind(self, FastRetinaNet, 'loss')
        yield from overrides(self.bbox_head, 'loss')
        yield from foreign_methods(self.bbox_head, 'loss_by_feat')
        for part in self.children():
            for module in part.modules():
                yield from hooks(module)
