"""Every printed score is true of the model file, on images that it never trained on."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers.datasets import csv_text, write
from helpers.engine import Mishap, average_precisions, read
from helpers.scenes import HELD_BY_NAME, export, numbers_of, scene
from PIL import Image, ImageOps

import retina_plugin as rp
from retina_plugin.data.images import fingerprints
from retina_plugin.data.labels import records
from retina_plugin.data.labels.loading import load_data
from retina_plugin.messages import points
from retina_plugin.progress import progress

ONE = dict(epochs=1, cfg_options={'train_cfg.val_interval': 1})


def trained_on():
    return sorted(set(numbers_of(name for _, _, names in Mishap.seen for name in names)))


def scored_on(scored):
    return numbers_of(result.path for result in scored.details.results)


def assert_same_scores(first, second):
    first, second = ({**average_precisions(one), 'loss': 0} for one in (first, second))
    assert first == pytest.approx(second, abs=1e-6)


@pytest.fixture(scope='module')
def first(project, tmp_path_factory):
    """A run on scenes 0 to 9, its data, and the scenes that it held out."""
    folder = tmp_path_factory.mktemp('first')
    data = export(folder / 'data', range(10))
    run = rp.train(project.config, data=data, work_dir=folder / 'run', epochs=8)
    assert run.metrics['coco/bbox_mAP'] > 0
    return run, data, sorted(set(range(10)) - set(trained_on()))


@pytest.mark.parametrize('file', ['model.pth', 'epoch_8.pth', 'model.onnx'])
def test_what_was_trained_on_is_left_out_of_any_export(first, file, tmp_path):
    run, _, held = first
    model = run.work_dir / file
    if file.endswith('.onnx'):
        model = rp.export(run.model, tmp_path / file).path
    again = export(tmp_path / 'again', range(13), 'new', 0.75, '.jpg')
    where = dict(data=again, work_dir=tmp_path / 'scores')
    scored = rp.evaluate(model, split='all', **where)
    assert scored_on(scored) == [*held, 10, 11, 12]
    assert 'Left out 8 of the 13 images' in str(scored)
    assert scored_on(rp.evaluate(model, **where))[:-1] == held
    assert len(scored_on(rp.evaluate(model, split='train', **where))) == 10
    own = export(tmp_path / 'test', sorted(set(range(10)) - set(held)), 'own')
    with pytest.raises(rp.UserError, match='trains on every labelled image.*--split train'):
        rp.evaluate(model, data=own, work_dir=tmp_path / 'none')


def test_the_record_is_small_and_has_no_names(first):
    content = read(first[0].model)
    assert len(content['seen']) < 10 * 170
    assert b'a_0.png' not in first[0].model.read_bytes()


def test_a_bar_shows_while_the_starting_model_is_scored(project, first, tmp_path, monkeypatch):
    run, data, _ = first
    bars = []

    def noted(what, **style):
        assert all(bar.disable for bar in bars)  # Each is closed before the next is drawn.
        bars.append(progress(what, **style))
        return bars[-1]

    monkeypatch.setattr('retina_plugin.engine.hooks.progress.progress', noted)
    monkeypatch.setattr('retina_plugin.engine.hooks.progress.is_watched', lambda stream: True)
    rp.train(project.config, load_from=run.model, data=data, work_dir=tmp_path, **ONE)
    assert [bar.desc for bar in bars[:2]] == ['Validating', 'Training']
    assert bars[0].n == bars[0].total


def test_rounds_of_corrections_share_their_validation_images(project, first, tmp_path):
    run, data, held = first
    kept = min(set(range(10)) - set(held))
    labels = {kept: [], held[0]: [('owl', 10, 10, 60, 60)]}
    fixes = export(tmp_path / 'fixes', [*labels, 20, 21], 'fix', 0.75, '.jpg', labels=labels)
    where = dict(data=data, corrections=fixes, work_dir=tmp_path / 'run', **ONE)
    second = rp.train(project.config, load_from=run.model, **where)
    assert trained_on() == sorted({*range(10), 20, 21} - set(held))
    before, now = (
        rp.evaluate(one.model, data=data, corrections=fixes, work_dir=tmp_path / 'scores')
        for one in (run, second)
    )
    assert scored_on(before) == scored_on(now) == held
    assert_same_scores(second.start, before.metrics)
    assert_same_scores(second.metrics, now.metrics)
    start = points(before.metrics['coco/bbox_mAP'])
    assert f'Starting model, on the same images: AP {start}' in str(second)
    assert f'--corrections {fixes}' in str(second)
    assert str(fixes) in (second.work_dir / 'ours.py').read_text()
    assert rp.train(project.config, resume=True, **where).start == second.start

    # A grandchild that never met the first run's training images still knows them.
    other = export(tmp_path / 'other', range(30, 35), labels={30: [('fox', 5, 5, 50, 50)]})
    third = rp.train(
        project.config, load_from=second.model, data=other, work_dir=tmp_path / '3', **ONE
    )
    assert (
        scored_on(rp.evaluate(third.model, data=data, split='all', work_dir=tmp_path / '4')) == held
    )


@pytest.mark.parametrize('change', ['labels', 'images', 'older file'])
def test_resuming_on_other_validation_data_reports_the_files_true_score(
    project, first, change, tmp_path
):
    run, _, held = first
    work = shutil.copytree(run.work_dir, tmp_path / 'run')
    content = read(work / 'model.pth')
    content['metrics']['coco/bbox_mAP'] = 0.99  # As if the earlier data had been easy.
    if change == 'older file':
        del content['meta']['validated_on']
    torch.save(content, work / 'model.pth')
    labels = {held[0]: [('cat', 60, 40, 120, 90)]} if change == 'labels' else {}
    data = export(tmp_path / 'data', range(15 if change == 'images' else 10), labels=labels)
    resumed = rp.train(project.config, data=data, work_dir=work, epochs=9, resume=True)
    scored = rp.evaluate(resumed.model, data=data, work_dir=tmp_path / 'scores')
    assert scored_on(scored)[:2] == held and not set(scored_on(scored)) & set(trained_on())
    assert_same_scores(resumed.metrics, scored.metrics)
    assert json.loads((work / 'metrics.json').read_text()) == resumed.metrics
    earlier = rp.evaluate(run.model, data=data, work_dir=tmp_path / 'earlier')
    assert resumed.metrics['coco/bbox_mAP'] >= earlier.metrics['coco/bbox_mAP']
    (kept,) = work.glob('model_step_*.pth')
    torch.testing.assert_close(read(kept)['state_dict'], content['state_dict'], rtol=0, atol=0)


def test_a_picture_in_both_splits_is_not_trained_on(project, tmp_path):
    export(tmp_path / 'data', range(6), file='train.csv')
    data = export(tmp_path / 'data', [5, 6], 'copy', 0.75, '.jpg', 'val.csv')
    run = rp.train(project.config, data=data, work_dir=tmp_path / 'run', **ONE)
    assert trained_on() == [*range(5)]
    assert 'Left 1 image out of training' in str(run)
    assert scored_on(rp.evaluate(run.model, data=data, work_dir=tmp_path / 'scores')) == [5, 6]


def test_no_step_waits_and_a_copy_that_turns_up_later_is_not_scored(project, tmp_path, monkeypatch):
    export(tmp_path / 'data', range(6), file='train.csv')
    other_boxes = {5: [('owl', 70, 50, 74, 54)]}
    data = export(tmp_path / 'data', [5, 6, 7], 'copy', 0.75, '.jpg', 'val.csv', other_boxes)
    steps_done = []
    decode = fingerprints._cells

    def noting(*args):
        steps_done.append(len(Mishap.seen))
        return decode(*args)

    monkeypatch.setattr(fingerprints, '_cells', noting)
    Mishap.seen = []
    where = dict(data=data, work_dir=tmp_path / 'run')
    run = rp.train(project.config, **where, **ONE)
    assert steps_done == [len(Mishap.seen)] * 9 and trained_on() == [*range(6)]
    assert 'Left 1 image out of validation' in str(run)
    assert numbers_of(Mishap.runner.val_dataloader.dataset.records.images.path) == [6, 7]
    scored = rp.evaluate(run.model, data=data, work_dir=tmp_path / 'scores')
    assert scored_on(scored) == [6, 7]
    assert_same_scores(run.metrics, scored.metrics)

    fingerprints._by_stamp.clear()  # As in a new process.
    rp.train(project.config, **where, epochs=2, resume=True)
    assert len(steps_done) == 9 and not list(run.work_dir.glob('model_step_*'))


def test_large_data_with_no_split_resumes_on_the_same_images(project, tmp_path, monkeypatch):
    monkeypatch.setattr(records, 'SMALL', 5)
    data = export(tmp_path / 'data', range(10))
    held = numbers_of(load_data(data).splits['val'].images.path)
    rows = (data / 'boxes.csv').read_text()
    export(data, held[:1], 'z', 0.75, labels={held[0]: []})
    write(data / 'boxes.csv', rows + (data / 'boxes.csv').read_text())
    where = dict(data=data, work_dir=tmp_path / 'run')
    assert 'Left 1 image out of validation' in str(rp.train(project.config, **where, **ONE))
    before = Mishap.runner.train_dataloader.dataset.records.images.path
    rp.train(project.config, **where, epochs=2, resume=True)
    assert Mishap.runner.train_dataloader.dataset.records.images.path.tolist() == before.tolist()
    assert numbers_of(Mishap.runner.val_dataloader.dataset.records.images.path) == held[1:]


def test_roboflows_copies_of_a_training_photo_are_not_scored(first, tmp_path):
    run, _, held = first
    learned = min(set(range(10)) - set(held))
    data = export(tmp_path / 'data', [learned], 'x.rf.a', file='train.csv')
    export(data, [held[0]], 'y.rf.a', file='val.csv')
    export(data, [learned, 21], 'x.rf.b', file='test.csv')  # Another photo had that name too.
    mirrored = data / f'x.rf.b_{learned}.png'
    ImageOps.mirror(Image.open(mirrored)).save(mirrored)
    scored = rp.evaluate(run.model, data=data, work_dir=tmp_path / 'scores')
    assert scored_on(scored) == [21] and 'Left out 1 of the 2 images' in str(scored)


def test_an_older_run_resumes_and_is_scored_with_its_own_split(project, first, tmp_path):
    content = read(first[0].work_dir / 'epoch_8.pth') | dict(format_version=1)
    del content['seen'], content['meta']['validated_on']
    torch.save(content, old := tmp_path / 'epoch_8.pth')
    data = export(tmp_path / 'data', range(20))
    assert scored_on(rp.evaluate(old, data=data, work_dir=tmp_path / 'scores')) == HELD_BY_NAME
    run = rp.train(project.config, data=data, work_dir=tmp_path / 'run', epochs=9, resume=old)
    assert trained_on() == sorted(set(range(20)) - set(HELD_BY_NAME))
    assert (
        scored_on(rp.evaluate(run.model, data=data, work_dir=tmp_path / 'scores')) == HELD_BY_NAME
    )


def test_a_large_image_stays_cut_where_it_was(project, tmp_path):
    def survey(name, lefts):
        boxes = [('cat', x, 20, x + 30, 60) for x in lefts]
        file = write(tmp_path / name / 'boxes.csv', csv_text({name: boxes}))
        scene(0)[0].resize((300, 96)).save(file.with_name(f'{name}.jpg'))
        return dict(data=file, work_dir=tmp_path / f'{name}_run')

    run = rp.train(project.config, **survey('a', [0, 50, 100, 180, 250]), tile=64, **ONE)
    relabelled = survey(
        'b', [0, 20, 40, 60, 80, 100, 120, 140, 180, 250]
    )  # Alone, it is cut at 175.
    tuned = rp.train(project.config, **relabelled, tile=64, load_from=run.model, **ONE)
    for split in ('val', 'all'):
        (result,) = rp.evaluate(tuned.model, **relabelled, split=split).details.results
        assert result.boxes[:, 0].min() >= 230
        np.testing.assert_array_equal(result.truth.boxes, [[250, 20, 280, 60]])
