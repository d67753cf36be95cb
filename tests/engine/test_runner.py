"""`retina train` and `retina test`, from flags to files."""

import json
import math
import os
import pickle
import re
import shutil
from unittest import mock

import pytest
import torch
from helpers.engine import CLASSES, Mishap, average_precisions, read, write_coco
from mmdet.models import RetinaNet
from mmdet.registry import MODELS
from mmengine import Config
from mmengine.registry import RUNNERS
from mmengine.runner import Runner
from PIL import Image

from retina_plugin.compat.process_state import kept_state
from retina_plugin.engine.parts import bare_model
from retina_plugin.engine.runner import RetinaRunner


def metrics(work):
    return json.loads((work / 'metrics.json').read_text())


def scores(work):
    return average_precisions(metrics(work))


def stock_data(project):
    """Options that have a stock config's own CocoDataset and CocoMetric read the project's data."""
    for stage in ('train', 'val', 'test'):
        labels = f'{project.data}/annotations/instances_{stage}.json'
        yield f'{stage}_dataloader.dataset.ann_file={labels}'
        yield f'{stage}_dataloader.dataset.data_prefix.img={project.data / stage}'
        yield f'{stage}_dataloader.dataset.metainfo.classes={",".join(CLASSES)}'
        if stage != 'train':
            yield f'{stage}_evaluator.ann_file={labels}'


def test_a_run_leaves_its_best_weights_their_scores_and_curves(project, tmp_path, capsys):
    data = shutil.copytree(project.data, tmp_path / 'data')
    shutil.rmtree(data / 'test')  # Training must not need these images.
    work = tmp_path / 'work'
    options = ('train_cfg.val_interval=1', 'default_hooks.curves._delete_=True')
    options += ('default_hooks.curves.type=CurvesHook', 'default_hooks.checkpoint.save_best=auto')
    assert project.train(work, '--image-size', 96, '--tensorboard', *options, data=data) == 0
    console = capsys.readouterr().out
    assert f'Model: {work / "model.pth"}\n' in console and len(console.splitlines()) < 30 + 3
    assert f'scaled to {0.01 * math.sqrt(2 / 16):.4g} by the square-root rule' in console
    log = next(work.glob('*/*.log')).read_text()
    assert all(part in log and part not in console for part in ('Config:', 'System env'))
    assert re.findall(r'Epoch\(train\) \[(\d)\]', console) == ['1', '2', '3']  # It is piped.

    history, best = json.loads((work / 'history.json').read_text()), metrics(work)
    assert [point['epoch'] for point in history['val']] == [1, 2, 3]
    assert best['coco/bbox_mAP'] == max(point['coco/bbox_mAP'] for point in history['val']) > 0
    assert {'val_loss', 'coco/bbox_AP/owl'} <= best.keys()
    assert Image.open(work / 'curves.png').size == (1000, 400)
    assert b'coco/bbox_AP/owl' in next(work.rglob('events.out.*')).read_bytes()
    assert len(list(work.glob('best_*.pth'))) == 1

    # The same scores with no --image-size, as the file remembers it.
    assert project.test(tmp_path / 'again', work / 'model.pth', '--split', 'val') == 0
    assert scores(tmp_path / 'again') == pytest.approx(scores(work))


def test_a_resumed_run_keeps_better_earlier_weights(project, finished):
    content = read(finished / 'model.pth')
    content['metrics']['coco/bbox_mAP'] = 1.0
    torch.save(content, finished / 'model.pth')
    before = (finished / 'model.pth').read_bytes()
    assert project.train(finished, '--resume', '--epochs', 4) == 0
    assert (finished / 'model.pth').read_bytes() == before
    assert metrics(finished) == content['metrics']


def test_no_detections_score_zero(project, tmp_path):
    assert project.train(tmp_path, '--epochs', 1, 'model.test_cfg.score_thr=0.999') == 0
    assert metrics(tmp_path)['coco/bbox_mAP'] == 0 and (tmp_path / 'model.pth').exists()


@pytest.mark.parametrize('is_wanted', [True, False])
def test_freed_memory_is_kept_only_for_a_config_that_asks(project, tmp_path, is_wanted):
    with mock.patch('retina_plugin.engine.running.keeping_freed_memory') as keeping:
        assert project.train(tmp_path, f'env_cfg.keep_memory={is_wanted}') == 0
    assert keeping.return_value.__enter__.called == is_wanted


@pytest.mark.parametrize('has_other_layer', [True, False])
def test_starting_weights_with_other_layers_draw_a_warning(
    project, unbroken, tmp_path, capsys, has_other_layer
):
    weights = read(unbroken[0] / 'model.pth')['state_dict']
    bias = weights.pop('bbox_head.retina_reg.bias')
    if has_other_layer:
        weights['bbox_head.other.bias'] = bias
    torch.save(weights, tmp_path / 'start.pth')

    assert (
        project.train(tmp_path / 'run', '--epochs', 1, '--load-from', tmp_path / 'start.pth') == 0
    )

    printed = ''.join(capsys.readouterr())
    assert ('holds another network than the config' in printed) == has_other_layer


def test_without_validation_the_last_weights_are_kept(project, tmp_path):
    off = ('val_cfg=None', 'val_dataloader=None', 'val_evaluator=None')
    assert project.train(tmp_path, '--epochs', 1, *off) == 0
    last, model = (read(tmp_path / name)['state_dict'] for name in ('epoch_1.pth', 'model.pth'))
    torch.testing.assert_close(dict(model), dict(last))


@pytest.mark.parametrize('own_data', [False, True])
def test_validation_loss_is_the_training_loss_on_resized_boxes(project, tmp_path, own_data):
    options = (*stock_data(project), 'model.bbox_head.num_classes=3') if own_data else ()
    options += ('train_cfg.max_epochs=1', '--auto-scale-lr')
    where = dict(config=project.stock_config, data=False if own_data else None)
    assert project.train(tmp_path, *options, **where) == 0

    cfg = Config.fromfile(tmp_path / 'stock.py')
    steps = cfg.val_dataloader.dataset.pipeline
    steps[1], steps[2] = steps[2], steps[1]  # Boxes first, so that Resize scales them.
    cfg.update(load_from=str(tmp_path / 'model.pth'), work_dir=str(tmp_path / 'check'))
    runner = RUNNERS.build(cfg)
    loader = runner.val_dataloader
    runner.load_or_resume()
    model = bare_model(runner).eval()
    with torch.no_grad():
        batches = (model.data_preprocessor(batch) for batch in loader)
        losses = [model.parse_losses(model(**batch, mode='loss'))[0].item() for batch in batches]
    assert metrics(tmp_path)['val_loss'] == pytest.approx(sum(losses) / 5, rel=1e-5)


def test_no_validation_loss_is_given_that_would_bypass_the_detectors_own_code(project, tmp_path):
    class Doubled(RetinaNet):
        def extract_feat(self, images):
            return tuple(2 * level for level in super().extract_feat(images))

    with mock.patch.dict(MODELS.module_dict, Doubled=Doubled):
        assert project.train(tmp_path, 'model.type=Doubled', 'train_cfg.max_epochs=1') == 0
    assert 'coco/bbox_mAP' in metrics(tmp_path) and 'val_loss' not in metrics(tmp_path)
    [log] = tmp_path.glob('*/*.log')
    assert 'loss is left out, because Doubled overrides extract_feat' in log.read_text()


def test_deterministic_mode_gives_cublas_the_setting_that_torch_asks_for():
    with mock.patch.dict(os.environ, clear=True), kept_state():
        RetinaRunner.__new__(RetinaRunner).set_randomness(0, deterministic=True)
        assert os.environ['CUBLAS_WORKSPACE_CONFIG'] == ':4096:8'
        assert torch.are_deterministic_algorithms_enabled()


def test_stock_flags_work_on_a_stock_config_with_its_own_data(project, tmp_path, capsys):
    options = (*stock_data(project), 'model.bbox_head.num_classes=3')
    where = dict(config=project.stock_config, data=False)
    accumulate = 'optim_wrapper.accumulative_counts=2'
    flags = ('--amp', '--auto-scale-lr', '--resume', '--epochs', 1, '--local-rank', 0)
    assert project.train(tmp_path, *flags, accumulate, *options, **where) == 0
    assert 'scaled to 0.0025 by the linear rule for SGD' in capsys.readouterr().out
    flags = ('--out', tmp_path / 'out.pkl', '--show-dir', 'drawn', '--tta', '--image-size', 32)
    assert project.test(tmp_path, tmp_path / 'epoch_1.pth', *flags, *options, **where) == 0
    assert len(pickle.loads((tmp_path / 'out.pkl').read_bytes())) == 3
    assert len(list(tmp_path.glob('*/drawn/*.png'))) == 3
    assert 'coco/bbox_mAP' in metrics(tmp_path)


def test_our_config_trains_under_the_stock_runner(unbroken, tmp_path):
    cfg = Config.fromfile(unbroken[0] / 'ours.py')
    cfg.merge_from_dict({'work_dir': str(tmp_path), 'train_cfg.max_epochs': 1})
    Runner.from_cfg(cfg).train()
    assert metrics(tmp_path)['step'] == 4 and (tmp_path / 'epoch_1.pth').exists()


def test_testing_defaults_to_the_test_split_and_takes_tta(project, unbroken, tmp_path, capsys):
    flags = ('--tta', 'tta_pipeline=None', '--out', tmp_path / 'out.pkl')
    assert project.test(tmp_path, unbroken[0] / 'model.pth', *flags) == 0
    assert 'On the test split' in capsys.readouterr().out
    paths = [each['img_path'] for each in pickle.loads((tmp_path / 'out.pkl').read_bytes())]
    assert [path[-9:] for path in paths] == ['test0.png', 'test1.png', 'test2.png']


def test_testing_matches_classes_by_name(project, unbroken, tmp_path, capsys):
    data = write_coco(tmp_path / 'data', dict(train=7, val=5))
    for path in data.glob('annotations/*.json'):
        content = json.loads(path.read_text())
        for record, key in [(c, 'id') for c in content['categories']] + [
            (box, 'category_id') for box in content['annotations']
        ]:
            record[key] = 9 - record[key]
        content['categories'].reverse()
        path.write_text(json.dumps(content))
    assert project.test(tmp_path, unbroken[0] / 'model.pth', data=data) == 0
    assert 'On the val split' in capsys.readouterr().out
    assert scores(tmp_path) == pytest.approx(scores(unbroken[0]))


@pytest.mark.parametrize(
    ('extra', 'data', 'message'),
    [
        ((), False, '--data demo'),
        (('model.bbox_head.num_classes=80',), None, 'num_classes=80, but the data has 3 classes'),
        (('model.bbox_head.num_classes=2',), None, 'num_classes=2, but the data has 3 classes'),
        (('--images', 'here'), False, '--images needs --data'),
        (('param_scheduler.7.end=1',), None, '--cfg-options does not fit'),
        (('--resume', 'absent.pth'), None, 'no checkpoint at absent.pth'),
    ],
)
def test_mistakes_are_refused_before_step_one(project, tmp_path, capsys, extra, data, message):
    Mishap.seen = []
    assert project.train(tmp_path, *extra, data=data) == 1
    assert message in capsys.readouterr().err and not Mishap.seen


def test_starting_weights_that_cannot_be_had_give_the_ways_round(project, tmp_path, capsys):
    init = dict(_delete_=True, type='Pretrained', checkpoint=tmp_path / 'absent.pth')
    options = [f'model.backbone.init_cfg.{key}={value}' for key, value in init.items()]
    assert project.train(tmp_path, *options) == 1
    assert 'To start from scratch' in capsys.readouterr().err


@pytest.mark.parametrize(
    ('extra', 'message'),
    [
        (('model.bbox_head.stacked_convs=2',), 'does not fit the model'),
        (('--split', 'holdout'), 'Its splits are train, val, test'),
        (('--out', 'out.json'), 'must end in .pkl'),
    ],
)
def test_a_wrong_test_is_refused(project, unbroken, tmp_path, capsys, extra, message):
    assert project.test(tmp_path, unbroken[0] / 'model.pth', *extra) == 1
    assert message in capsys.readouterr().err and not (tmp_path / 'metrics.json').exists()
