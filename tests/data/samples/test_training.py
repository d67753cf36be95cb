"""The data's path through `retina train`."""

import pytest
from helpers.datasets import TRAIN, VAL, write, write_coco, write_yolo

from retina_plugin.commands.cli import main
from retina_plugin.models import PriorRetinaHead


def train(config, data, work_dir):
    flags = ['--data', data, '--epochs', 1, '--batch-size', 3, '--work-dir', work_dir]
    return main(['train', str(config), *map(str, flags)])


def test_findings_are_logged_before_training_starts(tmp_path, tiny_config):
    broken = {'f': [('cat', 9, 9, 9, 9)], 'g': VAL['e']}
    data = write_yolo(tmp_path / 'data', {'train': TRAIN | VAL | broken})
    write(data / 'images/train/g.jpg', '')
    assert train(tiny_config, data, tmp_path / 'run') == 0
    [log] = (tmp_path / 'run').glob('*/*.log')
    before, _ = log.read_text().split('Training on')
    for text in ('f.txt, line 1', 'g.jpg is empty', 'a seeded one was made'):
        assert before.count(text) == 1


def test_scores_reach_the_head(tmp_path, tiny_config, monkeypatch):
    def edit(content, split):
        for one, score in zip(content['annotations'], (0.3, 0.6, 0.9)):
            one['score'] = score

    def loss(self, features, samples):
        if self.training:
            seen.extend(score for one in samples for score in one.gt_instances.scores.tolist())
        return real_loss(self, features, samples)

    seen, real_loss = [], PriorRetinaHead.loss
    monkeypatch.setattr(PriorRetinaHead, 'loss', loss)
    assert train(tiny_config, write_coco(tmp_path / 'data', edit=edit), tmp_path / 'run') == 0
    assert sorted(seen) == pytest.approx([0.3, 0.6, 0.9])
