import json
import math

import pytest
import torch
from helpers.formula import formula
from mmdet.registry import MODELS
from PIL import Image

from retina_plugin.benchmarking.margins import Margins
from retina_plugin.commands.cli import main
from retina_plugin.config.catalog import load_config
from retina_plugin.data.labels.loading import load_data


@pytest.mark.parametrize('gamma', [0, 0.5, 2])
def test_the_histogram_gives_the_sorted_cumulative_loss(gamma):
    logits, margins = 2 * torch.randn(50000) - 4, Margins()
    for part in logits.split(7000):
        margins.add(part)
    exact = formula(logits, torch.zeros(50000), gamma, None)[0].sort().values.cumsum(0)
    samples, loss = margins.cumulative(gamma)
    counted = (samples * 50000).round().long()
    expected = torch.nn.functional.pad(exact / exact[-1], (1, 0))[counted]
    torch.testing.assert_close(loss, expected, rtol=0, atol=1e-3)


def test_the_command_on_a_stock_checkpoint(tiny_config, tmp_path):
    classes = load_data('demo').classes
    config = tmp_path / 'stock.py'
    config.write_text(
        f'_base_ = {str(tiny_config)!r}\nmodel = dict(bbox_head=dict(num_classes={len(classes)}))\n'
    )
    weights = MODELS.build(load_config(config).model).state_dict()
    torch.save(
        {'state_dict': weights, 'meta': {'dataset_meta': {'classes': classes}}}, tmp_path / 'a.pth'
    )
    line = f'analyze {tmp_path}/a.pth --config {config} --data demo --max-images 4 --out {tmp_path}'
    assert main(line.split()) == 0

    found = json.loads((tmp_path / 'analysis.json').read_text())
    objects, background = (found['loss_in_hardest'][g]['samples'] for g in ('object', 'background'))
    shares = found['initial_object_share']
    # With no prior every sample costs log 2. With it, an object costs -log(0.01).
    assert shares['cross entropy, no prior'] == pytest.approx(
        objects / (objects + background), rel=0.02
    )
    ours, theirs = objects * math.log(0.01), background * math.log(0.99)
    assert shares['cross entropy, prior'] == pytest.approx(ours / (ours + theirs), rel=0.02)
    for name in ('loss_curves', 'cumulative_loss', 'initial_shares'):
        assert Image.open(tmp_path / f'{name}.png').width > 500
