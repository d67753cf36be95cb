"""What the head's helpers read from it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol

from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor, nn

if TYPE_CHECKING:
    from retina_plugin.models.targets.anchor_cache import AnchorCache


class Head(Protocol):
    """`PriorRetinaHead`, as its helpers see it. `Any` marks a part that a config may swap."""

    num_classes: int
    num_base_priors: int
    cls_out_channels: int
    use_sigmoid_cls: bool
    reg_decoded_bbox: bool
    prior_prob: Any
    label_smoothing: float
    soft_target: str | None
    padding: str
    ignore_background_above: float | None
    voting: bool
    train_cfg: ConfigDict
    retina_cls: nn.Conv2d
    retina_reg: nn.Conv2d
    cls_convs: nn.ModuleList
    reg_convs: nn.ModuleList
    assigner: Any
    sampler: Any
    miner: Any
    bbox_coder: Any
    loss_cls: Any
    loss_bbox: Any

    @property
    def anchor_cache(self) -> 'AnchorCache': ...

    def prior_bias(self) -> Tensor: ...

    def parameters(self) -> Iterator[nn.Parameter]: ...

    def _bbox_post_process(self, *args: Any, **kwargs: Any) -> InstanceData: ...
