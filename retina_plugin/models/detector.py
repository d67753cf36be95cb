"""RetinaNet with its convolutions laid out channels-last, and also compiled."""

from collections.abc import Callable
from functools import cache
from logging import WARNING
from typing import Any

import torch
from mmdet.models.detectors import RetinaNet
from mmdet.models.utils import unpack_gt_instances
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmengine.logging import print_log
from torch import Tensor

from retina_plugin.compat import narrow_convs
from retina_plugin.ops.focal_sum import has_kernel


def _convolutions(detector: Any, images: Tensor) -> Any:
    return detector.bbox_head(detector.extract_feat(images))


@cache
def _compiled(backend: Any) -> Callable[[Any, Tensor], Any]:
    print_log('Compiling the network. The first step can take several minutes.', 'current', WARNING)
    # Without this, Inductor specialises each conv's backward pass on height x width.
    options: Any = {'force_layout_optimization': True} if backend == 'inductor' else None
    return torch.compile(_convolutions, backend=backend, options=options)


@MODELS.register_module()
class ChannelsLastRetinaNet(RetinaNet):
    """Stock's `RetinaNet`, with its keys, state dict and results.

    Args:
        channels_last: Keep weights and feature maps in the layout that fast convolutions use.
    """

    def __init__(self, *args: Any, channels_last: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.channels_last = channels_last
        if channels_last:  # Now, before DDP and the optimiser copy the weights' strides.
            self.to(memory_format=torch.channels_last)
            narrow_convs.make_safe(self)

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        """The pyramid's feature maps."""
        if self.channels_last and not torch.compiler.is_exporting():
            batch_inputs = batch_inputs.contiguous(memory_format=torch.channels_last)
        return super().extract_feat(batch_inputs)


@MODELS.register_module()
class FastRetinaNet(ChannelsLastRetinaNet):
    """Also compiles the convolutions, with the batch and image sizes left symbolic.

    MMEngine's `compile=True` takes in matching too, and compiles again for each number of boxes.

    Args:
        compile_convs: Compile the training pass. None does so where Triton can run.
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
        wanted = has_kernel(batch_inputs.device) if wanted is None else wanted
        # torch would compile again for the one image that is left at the end of an epoch.
        left_over = len(batch_inputs) == 1 and self._has_had_several
        if left_over or not (wanted and self.training):
            return super().loss(batch_inputs, batch_data_samples)
        self._has_had_several = len(batch_inputs) > 1
        torch._dynamo.maybe_mark_dynamic(batch_inputs, [0, 2, 3])
        # Splitting the graph at DDP's buckets would carry symbolic sizes across the pieces.
        with torch._dynamo.config.patch(optimize_ddp=False):
            outputs = _compiled(self.backend)(self, batch_inputs)
        instances, ignored, metas = unpack_gt_instances(batch_data_samples)
        return self.bbox_head.loss_by_feat(*outputs, instances, metas, ignored)
