"""Each class keeps its own rows when the classes are reordered, dropped or added to."""

import pytest
import torch
from mmdet.registry import MODELS
from torch import nn

from retina_plugin.modelfile.weights import fit_weights

OLD = ['cat', 'dog', 'owl']
ANCHORS = dict(
    anchor_generator=dict(type='AnchorGenerator', strides=[8], scales=[1], ratios=[1, 2])
)
SMALL = dict(in_channels=4, roi_feat_size=2)


def two_stage(classes):
    def box_head(**more):
        return MODELS.build(
            dict(type='Shared2FCBBoxHead', fc_out_channels=4, num_classes=classes, **SMALL, **more)
        )

    mask_head = dict(type='FCNMaskHead', num_convs=0, conv_out_channels=4, num_classes=classes)
    heads = dict(
        bbox_head=nn.ModuleList([box_head(), box_head(reg_class_agnostic=True)]),
        mask_head=MODELS.build(dict(mask_head, **SMALL)),
    )
    return nn.ModuleDict(dict(roi_head=nn.ModuleDict(heads)))


def randomised(model):
    for weight in model.parameters():
        nn.init.normal_(weight)
    return model


def loaded(build, trained, new):
    model = randomised(build(len(new)))
    transfer = fit_weights(model, trained.state_dict(), OLD, new)
    assert not transfer.missing and not transfer.misplaced
    model.load_state_dict(transfer.state)
    return model


NEW = [['owl', 'cat', 'dog'], ['owl', 'cat'], ['fox', 'owl', 'bee', 'cat']]


@pytest.mark.parametrize('new', NEW)
def test_a_two_stage_model_gives_each_class_what_it_did(new):
    features = torch.randn(5, 4, 2, 2)

    def outputs(model, classes, name):
        at = classes.index(name)
        scores, boxes = model.roi_head.bbox_head[0](features)
        later_scores, shared_box = model.roi_head.bbox_head[1](features)
        own_box = boxes.view(5, -1, 4)[:, at]
        mask = model.roi_head.mask_head(features)[:, at]
        return scores[:, at], scores[:, -1], own_box, later_scores[:, at], shared_box, mask

    trained = randomised(two_stage(3))
    model = loaded(two_stage, trained, new)
    for name in ('cat', 'owl'):
        torch.testing.assert_close(outputs(model, new, name), outputs(trained, OLD, name))


@pytest.mark.parametrize('new', NEW)
@pytest.mark.parametrize(
    'head',
    [
        dict(type='RetinaHead', in_channels=4, feat_channels=4, stacked_convs=1),
        dict(type='SSDHead', in_channels=[4], stacked_convs=1, feat_channels=12, **ANCHORS),
        dict(type='CenterNetHead', in_channels=4, feat_channels=4),
    ],
    ids=lambda head: head['type'],
)
def test_so_does_a_dense_head(head, new):
    def build(classes):
        return nn.ModuleDict(dict(bbox_head=MODELS.build(dict(head, num_classes=classes))))

    def scores(model, classes, name):
        channels = len(classes) + (head['type'] == 'SSDHead')
        first_level = model.bbox_head(features)[0][0]
        return first_level.unflatten(1, (-1, channels))[:, :, classes.index(name)]

    features = [torch.randn(1, 4, 3, 3)]
    trained = randomised(build(3))
    model = loaded(build, trained, new)
    for name in ('cat', 'owl'):
        torch.testing.assert_close(scores(model, new, name), scores(trained, OLD, name))
