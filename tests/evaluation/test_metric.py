import json

import numpy as np
import pytest
import torch
from helpers.scoring import A, B, C, evaluate, evaluation, sample
from mmdet.evaluation import CocoMetric
from mmdet.registry import METRICS
from mmengine.evaluator import Evaluator
from PIL import Image

from retina_plugin.errors import UserError
from retina_plugin.evaluation.confusion import confusion_in
from retina_plugin.evaluation.curves import Curve
from retina_plugin.evaluation.metric import RetinaMetric, evaluation_of
from retina_plugin.evaluation.mistakes import Review
from retina_plugin.evaluation.records import result_of


def noisy_samples(seed):
    rng = np.random.default_rng(seed)
    samples = []
    for image in range(12):
        corners = rng.uniform(0, 200, (rng.integers(0, 7), 2))
        boxes = np.c_[corners, corners + rng.uniform(8, 160, (len(corners), 1))]
        labelled = [
            (box.tolist(), int(rng.integers(2)), dict(ignore_flag=int(rng.random() < 0.15)))
            for box in boxes
        ]
        found = [
            ((box + rng.normal(0, 2, 4)).tolist(), label ^ (rng.random() < 0.2), rng.random())
            for box, label, _ in labelled * 2
            if rng.random() < 0.7
        ]
        samples.append(sample(labelled, found, image))
    return samples


@pytest.mark.parametrize(('seed', 'ious'), [(0, None), (1, None), (2, [0.5, 0.6, 0.75])])
def test_equals_stock_coco_metric(seed, ious):
    samples = noisy_samples(seed)
    stock = evaluate(samples, kind=CocoMetric, iou_thrs=ious and np.array(ious))
    ours = evaluate(samples, iou_thrs=ious)
    assert len(stock) == 6 and 0.1 < stock['bbox_mAP'] < 0.9
    assert {key: ours[key] for key in stock} == pytest.approx(stock, abs=5.1e-4)
    assert (ours['bbox_AP/cat'] + ours['bbox_AP/dog']) / 2 == pytest.approx(ours['bbox_mAP'])


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16])
def test_perfect_detections_score_one_whatever_the_image_ids(dtype):
    samples = [sample([(box, 0)], [(box, 0, 0.5)], 'same', dtype) for box in (A, B)]
    metrics = evaluate(samples)
    assert metrics['bbox_mAP'] == pytest.approx(1)
    assert 'bbox_AP/dog' not in metrics


def test_no_detections_score_zero(tmp_path):
    metrics = evaluate([sample([(A, 0)], [])], report_dir=tmp_path)
    assert metrics['bbox_mAP'] == metrics['bbox_mAP_50'] == metrics['bbox_AP/cat'] == 0
    assert 'best_threshold/cat' not in metrics and metrics['f1/cat'] == 0


def test_no_labels_leave_ap_undefined(tmp_path):
    assert evaluate([sample([], [(A, 0, 0.9)])], report_dir=tmp_path)['bbox_mAP'] == -1


def test_a_nan_box_matches_nothing():
    assert evaluate([sample([(A, 0)], [([float('nan')] * 4, 0, 0.9)])])['bbox_mAP'] == 0


@pytest.mark.parametrize(
    ('crowd', 'extra', 'expected'),
    [(1, B, 1), (0, B, 1), (1, [105, 5, 115, 15], 1), (0, [105, 5, 115, 15], 0.5)],
)
def test_a_crowd_excuses_what_is_inside_and_a_difficult_box_only_itself(crowd, extra, expected):
    labelled = [(A, 0), (B, 0, dict(ignore_flag=1, iscrowd=crowd))]
    metrics = evaluate([sample(labelled, [(extra, 0, 0.9), (A, 0, 0.8)])])
    assert metrics['bbox_mAP'] == pytest.approx(expected)


@pytest.mark.parametrize('proposal_nums', [None, (100, 300, 1000)])
def test_hundreds_of_detections_of_a_few_objects_are_scored_as_coco_metric_does(proposal_nums):
    misses = [([300, n / 2, 340, n / 2 + 40], 0, 0.9) for n in range(320)]
    small = [0, 100, 20, 120]
    samples = [
        sample([(A, 0), (B, 0)], [(A, 0, 0.95), *misses[:120], (B, 0, 0.1)], 0),
        sample([(small, 0)], [*misses, (small, 0, 0.2)], 1),
    ]
    ours = evaluate(samples, proposal_nums=proposal_nums)
    items = [key.removeprefix('bbox_') for key in ours if '@' in key or 'mAP' in key]
    stock = evaluate(samples, kind=CocoMetric, metric_items=items)
    assert len(stock) == 12
    assert stock['bbox_AR@100'] < stock['bbox_AR@300'] < stock['bbox_AR@1000']
    assert {key: ours[key] for key in stock} == pytest.approx(stock, abs=5.1e-4)
    assert evaluation(samples).by_class['cat'].ap50 == pytest.approx(stock['bbox_mAP_50'], abs=1e-3)
    assert ours['bbox_AR'] == ours['bbox_AR@100'] and 'cap_lifted_for' not in ours


@pytest.mark.parametrize(('objects', 'lifted_for'), [(100, None), (101, 101)])
def test_the_cap_is_lifted_only_past_a_hundred_objects_in_an_image(objects, lifted_for):
    boxes = [[10 * n, 0, 10 * n + 8, 8] for n in range(objects)]
    labelled = [(box, 0) for box in boxes] + [([0, 50, 90, 90], 0, dict(ignore_flag=1))]
    found = [([0, 200, 9, 209], 0, 0.95), *((box, 0, 0.9) for box in boxes)]
    metrics = evaluate([sample(labelled, found)])
    assert metrics.get('cap_lifted_for') == lifted_for
    assert metrics['bbox_AR'] == pytest.approx(1 if lifted_for else 0.99)


def test_more_than_a_hundred_objects_in_an_image_all_count():
    boxes = [[10 * i, 0, 10 * i + 8, 8] for i in range(150)]
    samples = [sample([(box, 0) for box in boxes], [(box, 0, 0.9) for box in boxes])]
    assert evaluate(samples)['bbox_mAP'] == pytest.approx(1)
    assert evaluate(samples, proposal_nums=[100])['bbox_mAP'] == pytest.approx(67 / 101)


def test_packed_annotations_serve_when_there_are_no_instances():
    packed = sample([], [(B, 0, 0.9), (A, 0, 0.8)])
    del packed['instances']
    with pytest.raises(UserError, match='without their annotations'):
        evaluate([packed | dict(gt_instances={})])
    for key, box in (('gt_instances', A), ('ignored_instances', B)):
        packed[key] = dict(bboxes=torch.tensor([box]), labels=torch.tensor([0]))
    assert evaluate([packed])['bbox_mAP'] == pytest.approx(1)


@pytest.mark.parametrize('seed', range(20))
def test_best_threshold_equals_a_search_over_every_score(seed):
    rng = np.random.default_rng(seed)
    scores = rng.integers(1, 10, 30) / 10  # Many ties.
    correct = rng.random(30) < scores

    def f1(threshold):
        return 2 * correct[scores >= threshold].sum() / ((scores >= threshold).sum() + 25)

    best = Curve.from_matches(scores, correct, 25).best()
    assert best.f1 == pytest.approx(max(map(f1, scores))) == pytest.approx(f1(best.threshold))


def test_confusion_counts_each_box_once():
    far, crowd = [300, 300, 340, 340], [0, 100, 200, 300]
    labelled = [(A, 0), (B, 0), (C, 1), (crowd, 1, dict(iscrowd=1))]
    found = [(A, 1, 0.9), (A, 0, 0.8), (B, 1, 0.7), (far, 0, 0.6)]
    found += [([10, 110, 30, 130], 1, 0.9), ([50, 110, 70, 130], 1, 0.9)]
    counts = confusion_in(Review([result_of(sample(labelled, found))], 2))
    assert counts.tolist() == [[1, 1, 0], [0, 0, 1], [1, 1, 0]]


def test_confusion_diagonal_gives_the_reported_precision_and_recall(tmp_path):
    samples = noisy_samples(3)
    metrics = evaluate(samples, report_dir=tmp_path)
    counts = confusion_in(evaluation(samples).review)
    for label, name in enumerate(['cat', 'dog']):
        right = counts[label, label]
        assert metrics[f'precision/{name}'] == pytest.approx(right / counts[:, label].sum())
        assert metrics[f'recall/{name}'] == pytest.approx(right / counts[label].sum())


def test_report_keeps_class_names_as_text(tmp_path, monkeypatch):
    logged = []
    monkeypatch.setattr('retina_plugin.evaluation.report.print_log', lambda *a: logged.append(a[0]))
    classes = ('[/bold] $\\nope{$', '_细胞')
    found = [(A, 0, 0.75), (C, 0, 0.25), (B, 1, 0.5)]
    evaluate([sample([(A, 0), (B, 1), (C, 1)], found)], classes, report_dir=tmp_path / 'new')
    rows = [[cell.strip() for cell in line.split('|')[1:-1]] for line in logged[0].splitlines()]
    lines = list(map(' '.join, rows))
    assert f'{classes[0]} 1 100.0 100.0 0.300 1.000 1.000 1.000 1 0.00' in lines
    assert f'{classes[1]} 2 50.5 50.5 0.300 1.000 0.500 0.667 1 1.00' in lines
    for name in ('pr_curves.png', 'confusion_matrix.png'):
        assert np.asarray(Image.open(tmp_path / 'new' / name)).std() > 10


@pytest.mark.parametrize('image', [17, '007'])
def test_detections_are_written_under_the_data_sets_ids(tmp_path, image):
    options = dict(format_only=True, outfile_prefix=tmp_path / 'out')
    assert not evaluate(
        [sample([], [(B, 1, 0.5)], image)], meta=dict(category_ids=[3, 9]), **options
    )
    assert json.loads((tmp_path / 'out.bbox.json').read_text()) == [
        dict(image_id=image, bbox=[100, 0, 40, 40], score=0.5, category_id=9)
    ]


def test_a_stock_evaluator_needs_only_its_type_changed():
    stock = dict(ann_file='absent.json', metric='bbox', format_only=False, backend_args=None)
    assert METRICS.build(dict(stock, type='RetinaMetric')).prefix == 'coco'


@pytest.mark.parametrize(
    'options',
    [
        dict(metric=['bbox', 'segm']),
        dict(metric_items=['AR@7']),
        dict(format_only=True),
        dict(iou_thrs=[50]),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(options):
    with pytest.raises(UserError, match=next(iter(options))):
        RetinaMetric(**options)


def test_a_label_beyond_the_classes_is_refused_with_both_numbers():
    with pytest.raises(UserError, match='5 classes.*names 2'):
        evaluate([sample([(A, 0)], [(A, 4, 0.9)])])


def test_thresholds_and_class_scores_come_typed_whatever_the_prefix():
    evaluator = Evaluator([RetinaMetric(prefix='val')])
    evaluator.dataset_meta = dict(classes=('a/b', 'dog', 'eel'))
    evaluator.process([sample([(A, 0), (B, 1)], [(A, 0, 0.75), (C, 0, 0.25)])])
    assert evaluation_of(evaluator) is None
    assert evaluator.evaluate(1)['val/threshold/a/b'] == 0.5
    found = evaluation_of(evaluator)
    assert found.thresholds == {'a/b': 0.5} and len(found.results) == 1
    assert {name: each.ap for name, each in found.by_class.items()} == {
        'a/b': pytest.approx(1),
        'dog': 0,
    }
