"""Thresholds, and the figures at them, are of the boxes that `predict` gives."""

import numpy as np
import pytest
from helpers.scoring import A, B, C, evaluation, sample

from retina_plugin.evaluation.confusion import confusion_in
from retina_plugin.evaluation.metric import RetinaMetric


def test_a_report_is_at_the_stored_thresholds_not_at_the_best(tmp_path):
    metric = RetinaMetric(report_dir=tmp_path)
    metric.dataset_meta, metric.stored_thresholds = dict(classes=['cat']), dict(cat=0.625)
    metric.process({}, [sample([(A, 0), (B, 0)], [(A, 0, 0.75), (B, 0, 0.5), (C, 0, 0.25)])])
    metrics = metric.evaluate(1)
    expected = dict(threshold=0.625, precision=1, recall=0.5, f1=2 / 3, best_threshold=0.375)
    assert {key: metrics[f'coco/{key}/cat'] for key in expected} == pytest.approx(expected)


def test_an_objects_second_class_is_neither_right_nor_wrong():
    scored = evaluation([sample([(A, 0), (B, 1)], [(A, 1, 0.9), (A, 0, 0.8), (B, 1, 0.7)])])
    assert scored.by_class['cat'].ap == 1
    assert {n: (p.precision, p.recall) for n, p in scored.points.items()} == dict(
        cat=(0, 0), dog=(0.5, 1)
    )
    assert confusion_in(scored.review).tolist() == [[0, 1, 0], [0, 1, 0], [0, 0, 0]]


def test_a_box_finds_the_object_whose_better_box_is_hidden():
    found = [(A, 1, 0.9), (A, 0, 0.8), ([0, 0, 40, 24], 0, 0.7)]
    assert evaluation([sample([(A, 0)], found)]).points['cat'].f1 == 1


def test_boxes_that_predict_hides_do_not_raise_a_threshold():
    cats = [sample([(A, 0)], [(A, 0, 0.875), (A, 1, 0.5)], image) for image in range(5)]
    dogs = sample([(A, 1), (B, 1)], [(A, 1, 0.75), (B, 1, 0.25), (C, 1, 0.125)], 5)
    best = evaluation([*cats, dogs]).best['dog']
    assert (best.threshold, best.f1) == (0.1875, 1)


def test_a_threshold_that_drops_nothing_leaves_room_under_the_weakest_box():
    assert evaluation([sample([(A, 0)], [(A, 0, 0.875)])]).thresholds == dict(cat=0.4375)


@pytest.mark.parametrize('seed', range(10))
def test_the_chosen_thresholds_give_the_f1_that_they_were_chosen_for(seed):
    rng = np.random.default_rng(seed)
    samples = [
        sample(
            [(box, rng.integers(2)) for box in (A, B)],
            [(box, label, rng.integers(1, 16) / 16) for box in (A, B, C) for label in (0, 1)],
            image,
        )
        for image in range(8)
    ]
    tuned = evaluation(samples)
    assert tuned.best == evaluation(samples, thresholds=tuned.thresholds).points
    for label, point in enumerate(tuned.best.values()):
        right = given = wanted = 0
        for each in samples:
            scores = each['pred_instances']['scores'].numpy().reshape(3, 2)
            passed = np.where(scores >= list(tuned.thresholds.values()), scores, 0)
            said = np.where(passed.any(axis=1), passed.argmax(axis=1), -1) == label
            truth = np.array([one['bbox_label'] == label for one in each['instances']])
            right, given = right + (said[:2] & truth).sum(), given + said.sum()
            wanted += truth.sum()
        assert point.f1 == pytest.approx(2 * right / (given + wanted))
