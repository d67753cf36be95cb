from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from helpers.cards import FULL_CARD
from mmdet.evaluation import DumpDetResults
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import Config
from mmengine.dataset import DefaultSampler, pseudo_collate
from mmengine.evaluator import Evaluator
from mmengine.runner import TestLoop as StockTestLoop
from mmengine.runner import ValLoop as StockValLoop
from mmengine.structures import BaseDataElement, InstanceData
from torch.utils.data import DataLoader

from retina_plugin.config.catalog import load_config
from retina_plugin.engine.hooks.val_loss import ValLossHook
from retina_plugin.evaluation.batches import ShapeSampler, runs_of_one_size
from retina_plugin.evaluation.loops import UnpaddedTestLoop, UnpaddedValLoop
from retina_plugin.evaluation.metric import RetinaMetric
from retina_plugin.ops.fast.paths import gpu_path

WIDTHS = [4, 4, 6, 4]
# Heights and widths. Padded to a multiple of 32, the wide ones have one size, and so do the tall.
SIZES = [(64, 96), (96, 64), (60, 90), (90, 61), (64, 90), (96, 60), (59, 96)]


class Scenes:
    """Noise, in which the image at each index has one box more than the last."""

    metainfo = dict(classes=('cat', 'dog'))

    def __len__(self):
        return len(SIZES)

    def get_data_info(self, index):
        height, width = SIZES[index]
        boxes = [
            dict(bbox=[3 * n, 2 * n, 3 * n + 34, 2 * n + 30], bbox_label=n % 2, ignore_flag=0)
            for n in range(index + 1)
        ]
        return dict(img_id=index, width=width, height=height, instances=boxes)

    def __getitem__(self, index):
        size = SIZES[index]
        shapes = dict(img_shape=size, ori_shape=size, scale_factor=(1.0, 1.0))
        pixels = torch.randint(256, (3, *size), generator=torch.Generator().manual_seed(index))
        sample = DetDataSample(metainfo=self.get_data_info(index) | shapes)
        return dict(inputs=pixels.byte(), data_samples=sample)


@pytest.fixture
def model():
    """The main config's parts, narrow, with scores that depend on the pixels."""
    cfg = load_config('retinanet_r50_fpn_focal').model
    cfg.backbone.update(depth=18, base_channels=4, init_cfg=None)
    cfg.neck.update(in_channels=[4, 8, 16, 32], out_channels=8)
    cfg.bbox_head.update(num_classes=2, in_channels=8, feat_channels=8, stacked_convs=1)
    return MODELS.build(cfg).eval()


def validate(model, batch_size, kind=UnpaddedValLoop, others=(), **options):
    """The metrics, the metric's details, and the size of each batch that the backbone got."""
    scenes = Scenes()
    sampler = DefaultSampler(scenes, shuffle=False, seed=0)
    loader = DataLoader(scenes, batch_size, sampler=sampler, collate_fn=pseudo_collate)
    runner = SimpleNamespace(
        model=model, visualizer=Mock(), cfg=Config(), distributed=False, val_dataloader=loader
    )
    hook = ValLossHook()
    runner.call_hook = lambda name, **given: getattr(hook, name)(runner, **given)
    metric = RetinaMetric(**options)
    batches = []
    with model.backbone.register_forward_hook(lambda _, given, __: batches.append(len(given[0]))):
        metrics = kind(runner, loader, Evaluator([metric, *others])).run()
    return metrics, metric.evaluation, batches


def assert_same_boxes(evaluation, wanted):
    assert [result.image_id for result in evaluation.results] == list(range(len(SIZES)))
    for result, alone in zip(evaluation.results, wanted.results, strict=True):
        assert len(alone) == 100
        assert result.scores == pytest.approx(alone.scores, abs=1e-5)
        assert result.boxes.sum(axis=0) == pytest.approx(alone.boxes.sum(axis=0), abs=0.1)


@pytest.mark.parametrize('views', [None, 2])
def test_a_batch_is_split_where_the_size_changes(views):
    def collated(numbers):
        items = [dict(inputs=torch.full((3, 2, WIDTHS[n]), n), data_samples=n) for n in numbers]
        if views:
            items = [{key: [value] * views for key, value in item.items()} for item in items]
        return pseudo_collate(items)

    parts = list(runs_of_one_size(collated(range(4))))
    torch.testing.assert_close(parts, [collated([0, 1]), collated([2]), collated([3])])
    parts = list(runs_of_one_size(collated(range(4)), divisor=8))
    torch.testing.assert_close(parts, [collated(range(4))])


def test_batches_of_one_shape_give_stocks_scores_one_at_a_time(model):
    wanted, alone, _ = validate(model, 1, StockValLoop)
    metrics, evaluation, batches = validate(model, 4)
    assert batches == [4, 3]
    assert_same_boxes(evaluation, alone)
    assert wanted['coco/bbox_mAP'] > 0
    assert metrics == pytest.approx(wanted, abs=1e-4)


def test_another_metric_gets_the_images_in_the_data_sets_order(model, tmp_path):
    dump = DumpDetResults(str(tmp_path / 'boxes.pkl'))
    dump.process = Mock()
    validate(model, 4, others=[dump])
    ids = [sample['img_id'] for call in dump.process.call_args_list for sample in call.args[1]]
    assert ids == list(range(len(SIZES)))


def test_ranks_share_the_sorted_images_and_repeats_come_last(monkeypatch):
    shares = []
    for rank in range(2):
        monkeypatch.setattr('mmengine.dataset.sampler.get_dist_info', lambda rank=rank: (rank, 2))
        sampler = ShapeSampler(Scenes(), shuffle=False, seed=0)
        sampler.sort_by_shape()
        shares.append(list(sampler))
    gathered = [index for pair in zip(*shares) for index in pair]
    assert gathered[:7] == sampler.order == [6, 2, 0, 4, 3, 1, 5]


@pytest.mark.parametrize('error', FULL_CARD)
def test_a_card_with_little_memory_gets_smaller_batches(model, error):
    def run_out(module, given):
        if len(given[0]) > 2:
            raise error

    wanted, alone, _ = validate(model, 1)
    model.backbone.register_forward_pre_hook(run_out)
    with gpu_path():
        metrics, evaluation, batches = validate(model, 8)
    assert batches == [2, 2, 2, 1]
    assert_same_boxes(evaluation, alone)
    assert metrics['val_loss'] == pytest.approx(wanted['val_loss'], rel=1e-5)


def test_a_cpu_takes_only_so_many_pixels_at_once(model, monkeypatch):
    monkeypatch.setattr('retina_plugin.evaluation.loops._CPU_PIXELS', 3 * 64 * 96)
    assert validate(model, 8)[2] == [3, 1, 3]


@pytest.mark.parametrize('way', ['cpu', 'gpu', 'own predict'])
def test_the_loss_is_the_mean_of_each_images_own_from_one_pass(model, way, monkeypatch):
    losses = []
    for item in map(Scenes().__getitem__, range(len(SIZES))):
        sample = item['data_samples']
        sample.gt_instances = InstanceData(
            bboxes=torch.tensor([box['bbox'] for box in sample.instances]).float(),
            labels=torch.tensor([box['bbox_label'] for box in sample.instances]),
        )
        batch = model.data_preprocessor(pseudo_collate([item]))
        losses.append(model.parse_losses(model(**batch, mode='loss'))[0].item())

    stock_conv = torch.nn.functional.conv2d
    finest_maps = []

    def conv2d(features, weight, *args):
        if weight is model.bbox_head.retina_cls.weight and features.shape[2:].numel() == 8 * 12:
            finest_maps.extend(features)
        return stock_conv(features, weight, *args)

    monkeypatch.setattr(torch.nn.functional, 'conv2d', conv2d)
    if way == 'own predict':
        model.predict = Mock(wraps=model.predict)
    with gpu_path() if way == 'gpu' else torch.no_grad():
        metrics, *_ = validate(model, 4)
    assert metrics['val_loss'] == pytest.approx(sum(losses) / len(SIZES), rel=1e-5)
    assert len(finest_maps) == len(SIZES) * (2 if way == 'own predict' else 1)
    assert ('predict' in vars(model)) == (way == 'own predict')


def test_ap_keeps_cocos_cap_while_counts_are_of_all_that_predict_draws(model, tmp_path):
    wanted, alone, _ = validate(model, 1, StockValLoop)
    metrics, evaluation, _ = validate(model, 4, report_dir=tmp_path)
    assert_same_boxes(evaluation, alone)
    assert metrics['coco/bbox_mAP'] == pytest.approx(wanted['coco/bbox_mAP'])

    model.bbox_head.test_cfg.update(max_per_img=9999, nms_pre=9999)
    unlimited, *_ = validate(model, 1, StockValLoop, report_dir=tmp_path)
    counts = {key: value for key, value in unlimited.items() if 'counted' in key}
    assert sum(counts.values()) > 100 * len(SIZES)
    assert {key: metrics[key] for key in counts} == counts


@pytest.mark.parametrize('extra', [{}, dict(masks=torch.ones(1, 8, 8))], ids=['boxes', 'masks'])
def test_a_models_outputs_and_losses_reach_the_evaluator_as_in_stocks_loop(extra):
    fields = dict(bboxes=torch.ones(1, 4), scores=torch.ones(1), labels=torch.tensor([2]), **extra)
    model = torch.nn.Module()
    model.test_step = lambda batch: [
        DetDataSample(pred_instances=InstanceData(**fields)),
        BaseDataElement(loss=dict(loss_own=torch.tensor(3.0))),
    ]
    seen = []
    for kind in (StockTestLoop, UnpaddedTestLoop):
        loop = kind(Mock(model=model, cfg=Config()), DataLoader(Scenes()), Mock(metrics=[]))
        loop.run_iter(0, dict(inputs=[torch.zeros(3, 8, 8)], data_samples=[DetDataSample()]))
        (sample,) = loop.evaluator.process.call_args.kwargs['data_samples']
        torch.testing.assert_close(sample.pred_instances.to_dict(), fields)
        hooks = [call.args for call in loop.runner.call_hook.call_args_list]
        seen.append((hooks, loop.test_loss['loss_own'].mean()))
    assert seen[0] == seen[1]
