"""The registered parts. The paper is in loss.py, assigner.py, prior.py and head.py.

`targets/` goes from boxes to losses, `fast/` has the fast paths, `extra/` the optional methods, and
`checks/` the refusals. The formulas on tensors are in the package `ops`.

"Stock" means MMDetection's own code. In shapes, B counts images, N anchors, M an image's boxes,
C classes or channels, and A the anchors of one cell.
"""

from retina_plugin.models.assigner import IgnoreStateAssigner
from retina_plugin.models.extra.cell_norm import CellNorm
from retina_plugin.models.extra.ghm import BatchedGHMC, BatchedGHMR
from retina_plugin.models.extra.multi_view import MultiViewRetinaNet
from retina_plugin.models.extra.ohem import OHEMAnchorMiner
from retina_plugin.models.extra.timm_backbone import TimmBackbone
from retina_plugin.models.extra.torchvision_anchors import TorchvisionAnchors
from retina_plugin.models.fast.backbone import FoldedResNet
from retina_plugin.models.fast.detector import ChannelsLastRetinaNet, FastRetinaNet
from retina_plugin.models.fast.preprocessor import BatchedDetDataPreprocessor
from retina_plugin.models.head import PriorRetinaHead
from retina_plugin.models.loss import CutoffFocalLoss

__all__ = [
    'BatchedDetDataPreprocessor',
    'BatchedGHMC',
    'BatchedGHMR',
    'CellNorm',
    'ChannelsLastRetinaNet',
    'CutoffFocalLoss',
    'FastRetinaNet',
    'FoldedResNet',
    'IgnoreStateAssigner',
    'MultiViewRetinaNet',
    'OHEMAnchorMiner',
    'PriorRetinaHead',
    'TimmBackbone',
    'TorchvisionAnchors',
]
