"""torchvision's own RetinaNets, with random weights, to hold imported ones to."""

from functools import partial

import torch
from helpers.deploy import assert_same, picture
from torch import nn
from torchvision.models import detection, resnet18
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.retinanet import RetinaNetHead
from torchvision.ops import FrozenBatchNorm2d
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

import retina_plugin as rp
from retina_plugin.modelfile.file import load_model, save_model
from retina_plugin.toolkit.predict.detections import Detections

SMALL = dict(min_size=160, max_size=266)


def as_tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1) / 255


@torch.no_grad()
def liven(network):
    """Random weights, in every norm too, whose scores and boxes vary with the image."""
    network.eval()
    for name, value in network.state_dict().items():
        if value.dim() == 4:
            nn.init.kaiming_normal_(value)
        elif name.endswith('running_var'):  # So small that the norm's epsilon counts.
            value.uniform_(1e-4, 2e-4)
        elif name.endswith('weight'):
            value.uniform_(0.5, 1).mul_(0.01 if '.body.' in name else 1)
        elif value.is_floating_point():
            value.normal_(0, 0.05)
    features = network.backbone(as_tensor(picture(0, 96, 64))[None])
    outputs = network.head(list(features.values()))
    scores, boxes = network.head.classification_head, network.head.regression_head
    scores.cls_logits.weight /= outputs['cls_logits'].std()
    scores.cls_logits.bias -= 6
    boxes.bbox_reg.weight *= 0.1 / outputs['bbox_regression'].std()
    return network


def light_network(version, outputs, width):
    """torchvision's own classes, set up as its two builders do, but on a ResNet-18."""
    norm = partial(FrozenBatchNorm2d, eps=0.0) if version == 1 else nn.BatchNorm2d
    extra = LastLevelP6P7(width if version == 1 else 512, width)
    levels = dict(layer2='0', layer3='1', layer4='2')
    backbone = BackboneWithFPN(resnet18(norm_layer=norm), levels, [128, 256, 512], width, extra)
    head = RetinaNetHead(width, 9, outputs, partial(nn.GroupNorm, 32)) if version == 2 else None
    return liven(detection.RetinaNet(backbone, outputs, head=head, **SMALL))


def imported(content, folder, **options):
    torch.save(content, folder / 'theirs.pth')
    return rp.import_weights(folder / 'theirs.pth', folder / 'model.pth', **options).path


def shrunk(path):
    """The same file at a fifth of its image size, which spares 96% of the arithmetic."""
    file = load_model(path)
    assert file.config['test_pipeline'][1]['scale'] == (1333, 800)
    file.config['test_pipeline'][1]['scale'] = (SMALL['max_size'], SMALL['min_size'])
    save_model(path, file)
    return path


@torch.no_grad()
def assert_as_torchvision(path, network, sizes=((120, 90), (251, 403)), threshold='all'):
    detector = rp.Detector(path, threshold=threshold, max_detections=300, device='cpu')
    for size in sizes:
        image = picture(1, *size)
        [found] = network([as_tensor(image)])
        assert_same(detector(image), Detections(*(each.numpy() for each in found.values())))
