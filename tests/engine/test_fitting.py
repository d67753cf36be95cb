"""The precision, batch and workers that a run gets on a card, tried with stand-ins."""

import json
import math
import os
from unittest import mock

import pytest
import torch
from helpers.cards import FULL_CARD, StandInCard, main_on_unlike_cards, using
from helpers.engine import Mishap, assert_same_state, mishap, read, run_ranks, write_coco
from mmdet.models import FPN
from mmengine import Config, MessageHub
from PIL import Image
from torch.nn.modules.module import register_module_forward_pre_hook

import retina_plugin as rp
from retina_plugin.commands.cli import parse
from retina_plugin.commands.records.train import Train
from retina_plugin.commands.resuming import with_kept_flags
from retina_plugin.commands.train import build_config
from retina_plugin.config.catalog import load_config
from retina_plugin.config.longest_side import longest_side
from retina_plugin.engine.checkpoints.settings import saved_settings
from retina_plugin.engine.fitting import workers
from retina_plugin.engine.fitting.card import Card
from retina_plugin.engine.optim import precision_of
from retina_plugin.errors import UserError

MAIN = 'retinanet_r50_fpn_focal'
BATCH = 'train_dataloader.batch_size'
ONE_EPOCH = ('--epochs', 1, 'val_cfg=None', 'val_dataloader=None', 'val_evaluator=None')
ANY_STEPS = 'auto_batch.steps=1'


def config(*argv):
    return build_config(parse(Train, [str(word) for word in argv]))


def dtype_trained():
    return getattr(Mishap.runner.optim_wrapper, 'cast_dtype', torch.float32)


def batch_trained():
    return len(Mishap.seen[0][2])


@pytest.mark.parametrize('spills', [False, True])
def test_a_small_card_gets_float16_and_the_largest_batch_that_fits(
    project, tmp_path, capsys, spills
):
    card = StandInCard(images=5, spills=spills)
    with using(card):
        assert project.train(tmp_path, *ONE_EPOCH, ANY_STEPS) == 0
    assert (batch_trained(), dtype_trained()) == (5, torch.float16)
    assert Mishap.runner.optim_wrapper.loss_scaler.is_enabled()
    assert Mishap.seen[0][1] == pytest.approx(0.01 * math.sqrt(5 / 16))
    assert {shape[2:] for shape in card.tried} == {(64, 64)}  # The largest of 48 to 64 px.
    console = capsys.readouterr().out
    assert 'Training in float16' in console
    assert '5 images a step, as no more of 64 x 64 px fit' in console
    again = config(tmp_path / 'ours.py')
    assert (again.train_dataloader.batch_size, again.optim_wrapper.dtype) == (5, 'float16')
    assert not again.left_to_card


def test_the_main_config_is_tried_at_its_largest_shape_and_then_trains(project, tmp_path):
    narrow = dict(
        backbone=dict(depth=18, base_channels=4, init_cfg=None),
        neck=dict(in_channels=[4, 8, 16, 32], out_channels=8),
        bbox_head=dict(in_channels=8, feat_channels=8, stacked_convs=1, prior_prob='data'),
    )
    settings = {'model': narrow, 'auto_batch.steps': 1}
    card = StandInCard(images=4)
    with using(card):
        run = rp.train(
            MAIN,
            data=project.data,
            work_dir=tmp_path,
            epochs=1,
            image_size=200,
            cfg_options=settings,
        )
    assert {shape[2:] for shape in card.tried} == {(224, 224)}  # 200, padded.
    assert run.metrics['step'] == 2 and 'coco/bbox_mAP' in run.metrics
    assert read(tmp_path / 'epoch_1.pth')['optimizer']['loss_scaler']


def test_no_batch_is_larger_than_the_one_that_was_tried(project, tmp_path):
    """An epoch's last batch holds the upright and the wide images that are left over."""
    data = write_coco(tmp_path / 'data', dict(train=4, val=1))
    labels = data / 'annotations/instances_train.json'
    content = json.loads(labels.read_text())
    for image, size in zip(content['images'], [(96, 192), (192, 96)] * 2):
        path = data / 'train' / image['file_name']
        Image.open(path).crop((0, 0, *size)).save(path)
        image['width'], image['height'] = size
    labels.write_text(json.dumps(content))
    pixels = []

    def note_pixels(module, given):
        if type(module).__name__.endswith('ResNet'):
            pixels.append(given[0].numel())

    oblong = 'train_dataloader.dataset.pipeline.2.scale=[(128,64),(128,64)]'
    with using(StandInCard()), register_module_forward_pre_hook(note_pixels):
        status = project.train(
            tmp_path / 'work', '--no-amp', *ONE_EPOCH, ANY_STEPS, oblong, data=data
        )
    tried, trained = pixels
    assert status == 0
    assert tried == trained == 4 * 3 * 128 * 128


@pytest.mark.parametrize('error', FULL_CARD[1:])
def test_a_library_that_finds_the_card_full_only_lowers_the_batch(project, tmp_path, error):
    with using(StandInCard(images=3, error=error)):
        assert project.train(tmp_path, '--no-amp', *ONE_EPOCH, ANY_STEPS) == 0
    assert batch_trained() == 3


def test_a_model_that_only_runs_among_its_hooks_trains_as_written(project, tmp_path, capsys):
    def fades_in(level):
        return level * min(1, (MessageHub.get_current_instance().get_info('iter') + 1) / 10)

    with using(StandInCard()), with_neck_changed(fades_in):
        assert project.train(tmp_path, *ONE_EPOCH, ANY_STEPS) == 0
    assert (batch_trained(), dtype_trained()) == (2, torch.float32)
    assert 'The batch stays at 2, as a trial step raised TypeError' in capsys.readouterr().out


def test_cudnn_searches_for_algorithms_in_the_run_but_not_in_a_trial(project, tmp_path):
    searches = []

    def note_search(level):
        searches.append(torch.backends.cudnn.benchmark)
        return level

    options = ('--no-amp', *ONE_EPOCH, ANY_STEPS, 'env_cfg.cudnn_benchmark=True')
    with using(StandInCard()), with_neck_changed(note_search):
        assert project.train(tmp_path, *options) == 0
    assert (searches[0], searches[-1]) == (False, True)


@pytest.mark.gpu
def test_on_a_card_the_main_config_trains_in_its_own_choices_and_resumes(project, tmp_path):
    settings = {'model.backbone.init_cfg': None, 'auto_batch.steps': 1}
    run = rp.train(MAIN, data=project.data, work_dir=tmp_path, epochs=2, cfg_options=settings)
    assert math.isfinite(run.metrics['val_loss'])
    rp.train(MAIN, work_dir=tmp_path, epochs=3, resume=True)
    first = saved_settings(read(tmp_path / 'epoch_2.pth'))
    resumed = saved_settings(read(tmp_path / 'epoch_3.pth'))
    expected = 'float16' if Card().has_tensor_cores else 'float32'
    assert (
        precision_of(first['optim_wrapper']) == precision_of(resumed['optim_wrapper']) == expected
    )
    assert first['train_dataloader']['batch_size'] == resumed['train_dataloader']['batch_size'] > 1


@pytest.mark.gpu
def test_on_a_card_that_really_runs_out_the_chosen_batch_trains(project, tmp_path):
    limit = 3 * 2**30
    settings = {'model.backbone.init_cfg': None, 'auto_batch.steps': 1}
    Card().tidy()
    _, total = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total))
    try:
        with mock.patch.object(Card, 'usable_memory', return_value=limit):
            rp.train(MAIN, data=project.data, work_dir=tmp_path, epochs=3, cfg_options=settings)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert saved_settings(read(tmp_path / 'epoch_3.pth'))['train_dataloader']['batch_size'] < 16


@pytest.mark.parametrize(
    ('options', 'batch'),
    [
        ((), 2),  # 7 images would leave too few steps.
        (('auto_batch.steps=2',), 3),
        ((ANY_STEPS, 'auto_scale_lr.base_batch_size=4'), 4),
        ((ANY_STEPS, 'auto_scale_lr.base_batch_size=6', 'optim_wrapper.accumulative_counts=2'), 3),
    ],
)
def test_the_batch_stays_within_the_recipe_and_leaves_enough_steps(
    project, tmp_path, options, batch
):
    with using(StandInCard()):
        assert project.train(tmp_path, '--no-amp', *ONE_EPOCH, *options) == 0
    assert (batch_trained(), dtype_trained()) == (batch, torch.float32)


def test_with_no_tensor_cores_the_numbers_are_float32s(project, unbroken, tmp_path, capsys):
    with using(StandInCard(tensor_cores=False)):
        assert project.train(tmp_path) == 0
    assert 'float32, as Stand-in 1000 has no tensor cores' in capsys.readouterr().out
    assert_same_state(tmp_path / 'epoch_3.pth', unbroken[0] / 'epoch_3.pth')


def with_neck_changed(change):
    forward = FPN.forward
    return mock.patch.object(FPN, 'forward', lambda *given: tuple(map(change, forward(*given))))


def overflows(level):
    return level * 1e6 / 1e6


def has_no_finite_gradient(level):
    if level.requires_grad:
        level.register_hook(lambda gradient: gradient * 1e12 / 1e12)
    return level


def is_rounded_away(level):
    return 1000 * ((level / 1000 + 64) - 64)


@pytest.mark.parametrize(
    ('change', 'why'),
    [
        (overflows, 'its loss is not finite'),
        (has_no_finite_gradient, 'its gradient is not finite'),
        (is_rounded_away, 'its '),
    ],
)
def test_a_network_that_float16_gets_wrong_trains_in_float32(
    project, tmp_path, capsys, change, why
):
    with using(StandInCard()), with_neck_changed(change):
        assert project.train(tmp_path, *ONE_EPOCH) == 0
    assert dtype_trained() == torch.float32
    assert f'float16 differs from it on a first batch: {why}' in capsys.readouterr().out


def test_overflows_in_the_first_steps_only_lower_the_loss_scale(project, tmp_path):
    with using(StandInCard()):
        assert project.train(tmp_path, 'model.bbox_head.loss_cls.loss_weight=100') == 0
    assert dtype_trained() == torch.float16
    saved = read(tmp_path / 'epoch_3.pth')
    skipped = 16 - math.log2(saved['optimizer']['loss_scaler']['scale'])
    taken = max(state['step'] for state in saved['optimizer']['state'].values())
    assert skipped >= 1 and taken >= 1 and skipped + taken == 12
    assert all(weight.isfinite().all() for weight in saved['state_dict'].values())


def test_a_resumed_run_keeps_its_batch_and_precision(project, tmp_path):
    with using(StandInCard(images=3)):
        assert project.train(tmp_path / 'whole', ANY_STEPS) == 0
        assert project.train(tmp_path / 'broken', ANY_STEPS, *mishap('SIGTERM', 4)) == 143
    larger = StandInCard()
    with using(larger):
        assert project.train(tmp_path / 'broken', '--resume') == 0
    assert not larger.tried
    assert_same_state(tmp_path / 'whole/epoch_3.pth', tmp_path / 'broken/epoch_3.pth')
    assert project.train(tmp_path / 'broken', '--resume', '--epochs', 4) == 0  # With no card.
    assert (batch_trained(), dtype_trained()) == (3, torch.float32)


def test_a_run_that_recorded_no_flags_keeps_them_too(project, unbroken, tmp_path):
    checkpoint = read(unbroken[0] / 'epoch_1.pth')
    del checkpoint['meta']['flags'], checkpoint['meta']['extensions']
    torch.save({**checkpoint, 'format_version': 3}, tmp_path / 'epoch_1.pth')
    with using(StandInCard()):
        assert project.train(tmp_path, '--resume', ANY_STEPS) == 0
    assert_same_state(tmp_path / 'epoch_3.pth', unbroken[0] / 'epoch_3.pth')


def test_such_a_run_keeps_a_type_that_it_chose(project, tmp_path):
    assert project.train(tmp_path, '--amp', 'optim_wrapper.dtype=bfloat16', *ONE_EPOCH) == 0
    checkpoint = read(tmp_path / 'epoch_1.pth')
    del checkpoint['meta']['flags'], checkpoint['meta']['extensions']
    resumed, _ = with_kept_flags(Train(str(project.config), resume=True), checkpoint)
    assert precision_of(build_config(resumed).optim_wrapper, 'cuda') == 'bfloat16'
    resumed, _ = with_kept_flags(Train(str(project.config), resume=True, no_amp=True), checkpoint)
    assert precision_of(build_config(resumed).optim_wrapper, 'cuda') == 'float32'


def test_ranks_agree_on_what_the_weakest_card_can_do(project, tmp_path):
    argv = project.argv(
        'train', tmp_path / 'work', '--launcher', 'pytorch', '--epochs', 2, ANY_STEPS
    )
    statuses, outputs = run_ranks(argv, tmp_path, target=main_on_unlike_cards)
    assert statuses == [0, 0], outputs
    assert 'has no tensor cores' in outputs[0]
    assert 'Total batch 6 (3 per rank x 2 ranks' in outputs[0]
    assert 'loss_scaler' not in read(tmp_path / 'work/epoch_2.pth')['optimizer']


@pytest.mark.parametrize(
    ('text', 'flags', 'is_open'),
    [
        ('', (), True),
        ('val_dataloader = dict(batch_size=4)  # Not train_dataloader.batch_size.', (), True),
        ('', ('--batch-size', 2), False),
        ('', ('--cfg-options', f'{BATCH}=2'), False),
        ('', ('--cfg-options', 'auto_scale_lr.enable=False'), False),
        ('train_dataloader = dict(\n    batch_size=2,\n)', (), False),
        ("both = {'batch_size': 2}\ntrain_dataloader = dict(**both)", (), False),
        ('_base_.train_dataloader.batch_size = 2', (), False),
    ],
)
def test_a_batch_that_the_user_set_stands(tmp_path, text, flags, is_open):
    (tmp_path / 'parent.py').write_text(f"_base_ = 'retina_plugin::{MAIN}.py'\n{text}\n")
    (tmp_path / 'child.py').write_text("_base_ = 'parent.py'\n")
    cfg = config(tmp_path / 'child.py', *flags)
    assert (BATCH in cfg.left_to_card) == is_open
    assert cfg.train_dataloader.batch_size == 2


def test_what_each_kind_of_config_leaves_to_the_card():
    both_loaders = ['train_dataloader.num_workers', 'val_dataloader.num_workers']
    assert config(MAIN).left_to_card == ['precision', BATCH, *both_loaders]
    assert BATCH not in config('fast').left_to_card
    assert not config('mmdet::retinanet/retinanet_r50_fpn_1x_coco.py').left_to_card
    assert 'precision' not in config(MAIN, '--amp').left_to_card


@pytest.mark.parametrize('name', [MAIN, 'fast'])
@pytest.mark.parametrize('keyword', [dict(no_amp=True), dict(amp=False)])
def test_no_amp_gives_float32_on_any_card(name, keyword):
    cfg = build_config(Train(name, **keyword))
    assert precision_of(cfg.optim_wrapper, 'cuda') == 'float32'
    assert 'precision' not in cfg.left_to_card
    with pytest.raises(UserError, match='not both'):
        Train(name, amp=True, no_amp=True)


@pytest.mark.parametrize(
    ('name', 'flags', 'side'),
    [
        (MAIN, (), 1333),
        (MAIN, ('--image-size', 400), 400),
        (MAIN, ('--augment', 'aerial'), 1333),
        (MAIN, ('--cfg-options', 'train_dataloader.dataset.pipeline.3.type=Expand'), None),
        ('mmdet::retinanet/retinanet_r50_fpn_ms-640-800-3x_coco.py', (), 1333),
        ('mmdet::retinanet/retinanet_r50_fpn_8xb8-amp-lsj-200e_coco.py', (), 1024),
        ('mmdet::yolox/yolox_s_8xb8-300e_coco.py', (), None),
    ],
)
def test_the_longest_side_is_read_from_the_pipeline(name, flags, side):
    assert longest_side(config(name, *flags) if flags else load_config(name)) == side


@pytest.mark.parametrize(
    ('cores', 'quota', 'environment', 'expected'),
    [
        (1, 'max 100000', {}, 1),
        (6, 'max 100000', {}, 5),
        (128, 'max 100000', {}, 8),
        (128, '400000 100000', {}, 3),
        (32, 'max 100000', {'LOCAL_WORLD_SIZE': '8'}, 3),
        (6, 'max 100000', {'SLURM_NTASKS_PER_NODE': '8', 'SLURM_CPUS_PER_TASK': '6'}, 5),
    ],
)
def test_workers_follow_the_cores_that_a_rank_may_use(
    tmp_path, monkeypatch, cores, quota, environment, expected
):
    (tmp_path / 'cpu.max').write_text(quota)
    monkeypatch.setattr(workers, '_QUOTA_FILE', tmp_path / 'cpu.max')
    monkeypatch.setattr(workers, 'get_device', lambda: 'cuda')
    monkeypatch.setattr(os, 'sched_getaffinity', lambda process: range(cores))
    loaders = dict(train_dataloader=dict(num_workers=2), val_dataloader=dict(num_workers=2))
    cfg = Config(dict(loaders, left_to_card=['train_dataloader.num_workers']))
    with mock.patch.dict(os.environ, environment, clear=True):
        workers.choose_workers(cfg)
    assert (cfg.train_dataloader.num_workers, cfg.val_dataloader.num_workers) == (expected, 2)
