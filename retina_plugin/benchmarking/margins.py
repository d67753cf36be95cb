"""How wrong a model is on each (anchor, class) sample, as histograms of a fixed size.

A sample's margin is its logit, negated if it is an object. Its loss depends on nothing else and
rises with it, so a histogram of margins stands for the sorted losses at every gamma.
"""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from mmdet.models.utils import unpack_gt_instances
from mmdet.registry import DATASETS
from mmengine.dataset import pseudo_collate
from torch import Tensor, nn

from retina_plugin.config.input import dataset_for, input_of
from retina_plugin.config.lookup import type_name
from retina_plugin.errors import UserError
from retina_plugin.modelfile.file import ModelFile
from retina_plugin.models.prior import DEFAULT_PRIOR, prior_bias
from retina_plugin.models.targets.anchor_targets import Targets
from retina_plugin.models.targets.building import build_targets, predictions_for_assigner
from retina_plugin.ops.focal import Focal, focal_loss
from retina_plugin.ops.layout import rows_by_image
from retina_plugin.ops.matching import AnchorState

_LIMIT = 40.0  # Margins beyond it go in the end bins.
_BINS = 16000  # Each is 0.005 wide.
_CENTRES = (torch.arange(_BINS, dtype=torch.float64) + 0.5) * (2 * _LIMIT / _BINS) - _LIMIT


@dataclass
class Margins:
    """A count of samples by margin."""

    counts: Tensor = field(default_factory=lambda: torch.zeros(_BINS, dtype=torch.long))

    def add(self, margins: Tensor) -> None:
        """Count these samples."""
        bins = ((margins.flatten() + _LIMIT) * (_BINS / (2 * _LIMIT))).clamp(0, _BINS - 1)
        self.counts += torch.bincount(bins.long(), minlength=_BINS).cpu()

    def losses(self, gamma: float) -> Tensor:
        """Each bin's summed loss, without alpha."""
        return self.counts * focal_loss(_CENTRES, torch.zeros_like(_CENTRES), Focal(gamma, None))

    def cumulative(self, gamma: float) -> tuple[Tensor, Tensor]:
        """Shares of the samples and of their loss, each rising from 0 to 1, easiest first."""
        return _cumulative_share(self.counts), _cumulative_share(self.losses(gamma))


def _cumulative_share(values: Tensor) -> Tensor:
    from_zero = nn.functional.pad(values, (1, 0))
    return from_zero.double().cumsum(0) / from_zero.sum()


@dataclass
class Groups:
    """Margins of the object samples and of the background samples. Ignored anchors are left out."""

    object: Margins = field(default_factory=Margins)
    background: Margins = field(default_factory=Margins)

    def add(self, logits: Sequence[Tensor], targets: Targets, classes: int) -> None:
        """Count one batch's class maps."""
        is_trained = targets.state != AnchorState.IGNORE
        rows = rows_by_image(logits, classes)[is_trained].float()
        labels = targets.labels[is_trained]
        is_object = labels[:, None] == torch.arange(classes, device=rows.device)
        self.object.add(-rows[is_object])
        self.background.add(rows[~is_object])

    def object_share(self, gamma: float, alpha: float) -> float:
        """The part of the whole loss that comes from object samples."""
        object_loss = alpha * self.object.losses(gamma).sum()
        background_loss = (1 - alpha) * self.background.losses(gamma).sum()
        return float(object_loss / (object_loss + background_loss))


def labelled_images(model: ModelFile, **source: Any) -> Any:
    """The data as the model sees it at test time, with its boxes resized too."""
    load, *rest = model.config['test_pipeline']
    rest = [step for step in rest if type_name(step) != 'LoadAnnotations']
    pipeline = [load, dict(type='LoadAnnotations'), *rest]
    metainfo = dict(classes=model.classes)
    config = dict(type='RetinaDataset', pipeline=pipeline, metainfo=metainfo, **source)
    return DATASETS.build(dataset_for(config, input_of(model.config)))


@torch.no_grad()
def collect(model: ModelFile, samples: Iterable[dict], device: str) -> dict[str, Groups]:
    """Margins of the 'trained' head, and of a fresh one with the 'prior' and with 'no prior'.

    Raises:
        UserError: It is not a RetinaNet, or the data has no objects.
    """
    settings = model.config['model'].get('bbox_head', {})
    if type_name(settings) not in ('RetinaHead', 'PriorRetinaHead'):
        raise UserError('`retina analyze` needs a model with a RetinaHead or a PriorRetinaHead.')
    settings['type'] = 'PriorRetinaHead'
    detector: Any = model.build().to(device)
    head = detector.bbox_head
    classes = len(model.classes)
    if not head.train_cfg or not head.use_sigmoid_cls:
        raise UserError('`retina analyze` needs a model with a train_cfg and sigmoid scores.')
    fresh = copy.deepcopy(head)
    torch.manual_seed(0)
    fresh.init_weights()
    nn.init.zeros_(fresh.retina_cls.bias)
    prior = prior_bias(head.prior_prob or DEFAULT_PRIOR, classes).to(device)
    prior = prior.repeat(head.num_base_priors)[:, None, None]

    found = {name: Groups() for name in ('trained', 'prior', 'no prior')}
    for sample in samples:
        batch = detector.data_preprocessor(pseudo_collate([sample]))
        features = detector.extract_feat(batch['inputs'])
        instances, ignored, metas = unpack_gt_instances(batch['data_samples'])
        grid = head.anchor_cache.grid(features)
        logits, deltas = head(features)
        predicted = predictions_for_assigner(head, logits, deltas, grid)
        targets = build_targets(head, grid, instances, metas, ignored, predicted)
        untrained = fresh.class_logits(features)
        found['trained'].add(logits, targets, classes)
        found['no prior'].add(untrained, targets, classes)
        found['prior'].add([level + prior for level in untrained], targets, classes)
    if not found['trained'].object.counts.any():
        raise UserError('No anchor matched an object in these images. Run `retina check`.')
    return found
