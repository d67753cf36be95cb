"""The classes of docs/extending.md, as they are written there."""

import re
import sys
from pathlib import Path

import pytest
import torch
from helpers.detectors import narrow
from helpers.formula import formula
from helpers.heads import assert_same, features, make_head, samples
from mmdet.registry import MODELS, TASK_UTILS
from torchvision.ops import box_iou

from retina_plugin.benchmarking.synthetic import synthetic_batch

PAGE = (Path(__file__).parents[2] / 'docs/extending.md').read_text(encoding='utf-8')


@pytest.fixture(scope='module')
def config(tmp_path_factory):
    folder, blocks = tmp_path_factory.mktemp('mine'), re.findall(r'```python\n(.*?)```', PAGE, re.S)
    (folder / 'my_parts.py').write_text('\n\n'.join(blocks[:3]))
    (folder / 'my_retinanet.py').write_text(blocks[3])
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        __import__('my_parts')
        yield folder / 'my_retinanet.py'
    del sys.modules['my_parts'], TASK_UTILS.module_dict['CautiousAssigner']
    del MODELS.module_dict['CoolerFocalLoss'], MODELS.module_dict['SmallFirstHead']


@pytest.mark.parametrize('changed', ['loss', 'assigner', 'head'])
def test_each_changes_the_loss_as_it_says(config, changed, either_path):
    assigner = dict(type='CautiousAssigner' if changed == 'assigner' else 'IgnoreStateAssigner')
    head = make_head(
        type='SmallFirstHead' if changed == 'head' else 'PriorRetinaHead',
        loss_cls=dict(type='CoolerFocalLoss' if changed == 'loss' else 'CutoffFocalLoss'),
        train_cfg=dict(assigner=dict(assigner, match_low_quality=False)),
    )
    x, (sample,) = features(1), samples(1, boxes=8)
    logits = torch.cat([level.permute(0, 2, 3, 1).reshape(-1, 3) for level in head(x)[0]])
    anchors = torch.cat(head.prior_generator.grid_priors([f.shape[2:] for f in x], device='cpu'))
    iou, box = box_iou(anchors, sample.gt_instances.bboxes).max(dim=1)
    targets = (
        torch.nn.functional.one_hot(sample.gt_instances.labels[box], 3) * (iou >= 0.5)[:, None]
    )
    weights = ((iou >= 0.5) | (iou == 0 if changed == 'assigner' else iou < 0.4)).double()
    weights *= 1 + (changed == 'head') * (anchors[:, 2] - anchors[:, 0] < 64)
    values, _ = formula(logits / (2 if changed == 'loss' else 1), targets)
    expected = (values.sum(dim=1) * weights).sum() / targets.sum()
    assert_same(sum(head.loss(x, [sample])['loss_cls']).double(), expected)


def test_the_config_trains_with_all_three(config, log):
    model, _ = narrow(config)
    data = model.data_preprocessor(synthetic_batch(1, (64, 64), 2, 80), True)
    model.parse_losses(model.train()(**data, mode='loss'))[0].backward()
    assert model.bbox_head.retina_cls.weight.grad.any()
    assert re.search(r'^    (The fast path.*)', PAGE, re.M)[1] in log.text
