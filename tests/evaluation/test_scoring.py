import tracemalloc

import numpy as np
import pytest
from helpers.scoring import A, B, C, evaluate, evaluation, pycocotools_eval, sample

from retina_plugin.evaluation import matching
from retina_plugin.evaluation.records import result_of
from retina_plugin.evaluation.scoring import COCO_IOUS, Limits, score


def awkward_results(rng, classes):
    """Boxes on a coarse grid and scores in steps, so that overlaps, areas and scores all tie."""

    def boxes(count):
        corners = rng.integers(0, 4, (count, 2)) * 16
        return np.c_[corners, corners + rng.choice([16, 32, 48, 96, 112], (count, 2))].tolist()

    results = []
    for image in rng.permutation(rng.integers(1, 7)).tolist():  # Ties go by id, not by place.
        labelled = [
            (box, rng.integers(classes), flags)
            for box in boxes(rng.integers(0, 14))
            for kind in [rng.random()]
            for flags in [dict(ignore_flag=kind < 0.3, iscrowd=kind < 0.12)]
        ]
        for _, _, flags in labelled[::4]:
            flags['area'] = rng.choice([500, 32**2, 5000, 96**2, 20000])  # As of a mask.
        near = [
            ((box + rng.choice([0, 0, 0, 0, 4, -8], 4)).tolist(), label)
            for box, label, _ in labelled * 2
            if rng.random() < 0.6
        ]
        anywhere = [(box, rng.integers(classes)) for box in boxes(rng.integers(0, 12))]
        found = [(box, label, rng.integers(1, 8) / 8) for box, label in near + anywhere]
        results.append(result_of(sample(labelled, found, image)))
    return results


def mean(precision):
    return precision[precision > -1].mean() if (precision > -1).any() else -1


@pytest.mark.parametrize('seed', range(60))
def test_every_ap_and_ar_equals_pycocotools(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    classes, cap = rng.integers(1, 5), [None, 2, 5][seed % 3]
    ious = [0.1, 0.3, 0.5, 0.6, 0.7, 0.75, 1] if seed % 4 == 0 else COCO_IOUS
    if seed % 2:
        monkeypatch.setattr(matching, '_BLOCK', 3)  # As in a crowded image.
    results = awkward_results(rng, classes)
    ours = score(results, classes, ious, Limits.of_coco([cap]) if cap else Limits(recalls=(1000,)))
    limit = cap or 1000
    accumulated = pycocotools_eval(results, classes, ious, limit).eval
    theirs = accumulated['precision'][..., 0]
    recalls = np.moveaxis(accumulated['recall'][..., 0], -1, 0)
    at_50, at_75 = theirs[ious.index(0.5)], theirs[ious.index(0.75)]
    sizes = dict(zip(['mAP', 'mAP_s', 'mAP_m', 'mAP_l'], np.moveaxis(theirs, -1, 0)))
    expected = sizes | dict(mAP_50=at_50[..., 0], mAP_75=at_75[..., 0])
    expected |= {f'AR{size}@{limit}': own for size, own in zip(['', '_s', '_m', '_l'], recalls)}
    expected['AR'] = recalls[0]
    assert ours.summary == pytest.approx({k: mean(v) for k, v in expected.items()}, abs=1e-12)
    for label in range(classes):
        each = ours.classes.get(label)
        assert ((each.ap, each.ap50) if each else (-1, -1)) == pytest.approx(
            (mean(theirs[:, :, label, 0]), mean(at_50[:, label, 0])), abs=1e-12
        )


def test_a_crowd_of_thousands_is_scored_whole_in_little_memory():
    corners = np.mgrid[:60, :100].reshape(2, -1).T * 20
    boxes = np.c_[corners, corners + 16].tolist()
    crowd = sample([(box, 0) for box in boxes], [(box, 0, 0.9) for box in boxes[:4500]])
    found = evaluation([crowd])
    assert found.summary['mAP'] == pytest.approx(76 / 101)
    tracemalloc.start()
    count, peak = found.counts['cat'], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count.labelled, count.counted, count.error) == (6000, 4500, 1500)
    assert peak < 6000 * 4500 * 8 / 10  # A tenth of the whole table of overlaps.


def test_a_class_is_not_scored_where_it_is_unlabelled(tmp_path):
    cats = sample([(A, 0)], [(A, 0, 0.5), (B, 1, 0.9), (C, 1, 0.9)])
    dogs = sample([(A, 1)], [(A, 1, 0.5), (B, 1, 0.4)])
    assert evaluate([cats, dogs])['bbox_AP/dog'] == pytest.approx(1 / 3)
    samples = [cats | dict(unlabelled_classes=(1,)), dogs]
    metrics = evaluate(samples, outfile_prefix=tmp_path / 'out')
    assert metrics['bbox_AP/dog'] == metrics['bbox_AP/cat'] == pytest.approx(1)
    assert (tmp_path / 'out.bbox.json').read_text().count('"bbox"') == 5
    dog = evaluation(samples).counts['dog']
    assert (dog.labelled, dog.counted, dog.error) == (1, 2, 1)


def test_counts_are_at_the_models_thresholds_and_errors_do_not_cancel():
    region = [0, 100, 200, 300]
    over = sample([(A, 0)], [(A, 0, 0.9), (B, 0, 0.625), (C, 0, 0.5), (C, 1, 0.35), (B, 1, 0.25)])
    under = sample([(A, 0), (region, 0, dict(iscrowd=1))], [([10, 110, 30, 130], 0, 0.9)])
    counts = evaluation([over, under, sample([], [])], thresholds={'cat': 0.625}).counts
    assert {name: (n.labelled, n.counted, n.error) for name, n in counts.items()} == {
        'cat': (2, 2, pytest.approx(2 / 3)),
        'dog': (0, 1, pytest.approx(1 / 3)),
    }
