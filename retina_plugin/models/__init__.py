"""The registered parts: thin classes on top of `ops`."""

from retina_plugin.models.assigner import IgnoreStateAssigner
from retina_plugin.models.backbone import FoldedResNet
from retina_plugin.models.cell_norm import CellNorm
from retina_plugin.models.detector import ChannelsLastRetinaNet, FastRetinaNet
from retina_plugin.models.ghm import BatchedGHMC, BatchedGHMR
from retina_plugin.models.head import PriorRetinaHead
from retina_plugin.models.loss import CutoffFocalLoss
from retina_plugin.models.multi_view import MultiViewRetinaNet
from retina_plugin.models.preprocessor import BatchedDetDataPreprocessor
from retina_plugin.models.targets.ohem import OHEMAnchorMiner
from retina_plugin.models.timm_backbone import TimmBackbone
from retina_plugin.models.torchvision_anchors import TorchvisionAnchors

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
