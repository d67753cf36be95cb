"""`train --teacher`."""

import json
import shutil

import numpy as np
import pytest
from helpers.empty import write_empty
from helpers.engine import CLASSES, Mishap, assert_same_state, mishap, read, run_ranks, write_coco
from PIL import Image

from retina_plugin.commands.cli import main
from retina_plugin.engine.parts import hooks_of
from retina_plugin.modelfile.file import load_model, save_model
from retina_plugin.toolkit.teacher.hook import TeacherHook

LOSSES = {'loss_teacher_features', 'loss_teacher_cls', 'loss_teacher_bbox'}


@pytest.fixture(scope='module')
def teacher(unbroken):
    return '--teacher', unbroken[0] / 'model.pth'


@pytest.fixture(scope='module')
def taught(project, teacher, tmp_path_factory):
    work = tmp_path_factory.mktemp('taught')
    assert project.train(work, *teacher, '--seed', 4) == 0
    return work


def logged():
    """Each of the teacher's losses, at every step of the last run."""
    scalars = Mishap.runner.message_hub.log_scalars
    names = (name for name in LOSSES if f'train/{name}' in scalars)
    return {name: scalars[f'train/{name}'].data[0] for name in names}


def test_the_student_comes_to_resemble_its_teacher(project, teacher, tmp_path):
    ends = []
    for weight in (1e-6, 20):
        setting = f'default_hooks.teacher.features={weight}'
        assert project.train(tmp_path, *teacher, '--seed', 4, '--epochs', 2, setting) == 0
        assert logged().keys() == LOSSES
        ends.append(logged()['loss_teacher_features'][-3:].mean() / weight)
    assert ends[1] < 0.9 * ends[0]


def test_the_students_file_is_like_any_other(taught, unbroken):
    ours, plain = (read(work / 'model.pth') for work in (taught, unbroken[0]))
    assert ours.keys() == plain.keys() and ours['state_dict'].keys() == plain['state_dict'].keys()
    assert ours['config'] == plain['config'] and ours['seen'] == plain['seen']
    assert b'teacher' not in (taught / 'model.pth').read_bytes().lower()


def test_a_stopped_run_carries_on_exactly(project, teacher, taught, tmp_path):
    assert project.train(tmp_path, *teacher, '--seed', 4, *mishap('SIGTERM', 6)) == 143
    assert project.train(tmp_path, '--resume') == 0
    assert_same_state(tmp_path / 'epoch_3.pth', taught / 'epoch_3.pth')


def test_other_classes_are_named_and_another_order_is_followed(project, teacher, tmp_path, capsys):
    other = write_coco(tmp_path / 'other', classes=('cat', 'fox', 'owl'))
    assert project.train(tmp_path / 'a', *teacher, data=other) == 1
    assert 'It lacks fox. The data lacks dog.' in capsys.readouterr().err
    turned = write_coco(tmp_path / 'turned', classes=('owl', 'Cat', 'dog'))
    assert project.train(tmp_path / 'b', *teacher, '--epochs', 1, data=turned) == 0
    assert hooks_of(Mishap.runner, TeacherHook)[0]._labels.tolist() == [2, 0, 1]


def test_it_goes_with_mixed_precision_and_empty_images(project, teacher, tmp_path):
    empty = '--empty', write_empty(tmp_path / 'empty', 5)
    assert project.train(tmp_path / 'work', *teacher, *empty, '--amp', '--epochs', 1) == 0
    assert logged().keys() == LOSSES and all(np.isfinite(one).all() for one in logged().values())


def test_a_run_never_replaces_its_teacher(project, finished, capsys):
    before = (finished / 'model.pth').read_bytes()
    assert project.train(finished, '--teacher', finished / 'model.pth') == 1
    assert 'would replace its teacher' in capsys.readouterr().err
    assert (finished / 'model.pth').read_bytes() == before


def test_another_kind_of_student_learns_from_the_features(project, teacher, tmp_path, capsys):
    wider = 'model.neck.out_channels=12', 'model.bbox_head.in_channels=12'
    (tmp_path / 'stock.py').write_text(
        project.stock_config.read_text() + "custom_hooks = [dict(type='Mishap')]"
    )
    given = dict(config=tmp_path / 'stock.py')
    assert project.train(tmp_path / 'a', *teacher, '--epochs', 1, *wider, **given) == 0
    assert logged().keys() == {'loss_teacher_features'}
    assert project.train(tmp_path / 'b', *teacher, 'default_hooks.teacher.features=0', **given) == 1
    assert 'nothing to learn' in capsys.readouterr().err


def test_what_the_teacher_trained_on_is_not_scored(project, teacher, tmp_path):
    data = shutil.copytree(project.data, tmp_path / 'data')
    (data / 'train/train0.png').rename(data / 'val/val0.png')
    shutil.copy(data / 'test/test0.png', data / 'train/train0.png')
    assert project.train(tmp_path / 'work', *teacher, '--epochs', 1, data=data) == 0
    scored = Mishap.runner.val_dataloader.dataset.records.images.path
    assert sorted(path[-8:] for path in scored) == [f'val{n}.png' for n in (1, 2, 3, 4)]


def test_a_teacher_from_before_pictures_were_recorded_teaches(project, teacher, tmp_path):
    old = load_model(teacher[1])
    old.seen = None
    save_model(tmp_path / 'old.pth', old)
    given = '--teacher', tmp_path / 'old.pth', '--epochs', 1
    assert project.train(tmp_path / 'work', *given, *mishap('SIGTERM', 2)) == 143
    assert project.train(tmp_path / 'work', *given, '--resume') == 0
    assert len(Mishap.runner.val_dataloader.dataset) == 5
    assert read(tmp_path / 'work/model.pth')['seen']


def test_unlabelled_images_are_labelled_once_and_trained_on(project, teacher, tmp_path, capsys):
    bare, work = write_empty(tmp_path / 'bare', 3), tmp_path / 'work'

    def train(*extra):
        return project.train(work, *teacher, '--epochs', 1, '--data', bare, *extra)

    assert train(*mishap('SIGTERM', 2)) == 143
    first = list(Mishap.seen)
    (labels,) = work.glob('model_labelled_*/pseudo_labels.json')
    written = labels.stat().st_mtime_ns
    assert train('--resume') == 0
    assert labels.stat().st_mtime_ns == written and json.loads(labels.read_text())['annotations']
    trained = {name for _, _, names in first + Mishap.seen for name in names}
    assert len(trained) == 7 + 3 and {path.name for path in bare.iterdir()} <= trained
    assert len(Mishap.runner.val_dataloader.dataset) == 5
    assert f'retina test {work / "model.pth"} --data {project.data}\n' in capsys.readouterr().out


def test_unlabelled_images_need_a_teacher_and_some_labels(project, teacher, tmp_path, capsys):
    bare = write_empty(tmp_path / 'bare', 2)
    assert project.train(tmp_path / 'a', '--data', bare) == 1
    assert '--teacher' in capsys.readouterr().err
    assert project.train(tmp_path / 'a', *teacher, data=bare) == 1
    assert 'nothing to score the model on' in capsys.readouterr().err
    (bare / 'labels.json').write_text('{"images": [')  # Damaged labels are not no labels.
    assert project.train(tmp_path / 'a', *teacher, '--data', bare) == 1
    assert 'labels.json' in capsys.readouterr().err


def test_a_rename_that_would_change_the_teachers_labels_is_refused(
    project, teacher, tmp_path, capsys
):
    argv = project.argv('train', tmp_path / 'a', *teacher, '--data', write_empty(tmp_path / 'b', 1))
    assert main([*argv, '--rename', 'cat=dog', '--rename', 'dog=cat']) == 1
    assert "would change the teacher's labels" in capsys.readouterr().err


def test_an_unlabelled_copy_of_an_image_that_is_split_by_area_is_left_out(
    project, teacher, tmp_path, capsys
):
    big, bare = tmp_path / 'big', write_empty(tmp_path / 'bare', 1)
    big.mkdir()
    pixels = np.random.default_rng(0).integers(0, 255, (6, 8, 3), np.uint8)
    for folder in (big, bare):
        Image.fromarray(pixels).resize((320, 128)).save(folder / 'a.png')
    boxes = [(CLASSES[n % 3], 30 * n, 20, 30 * n + 20, 50) for n in range(10)]
    rows = (f'a.png,{x1},{y1},{x2},{y2},{name}\n' for name, x1, y1, x2, y2 in boxes)
    (big / 'boxes.csv').write_text(''.join(['image_path,xmin,ymin,xmax,ymax,label\n', *rows]))
    options = *teacher, '--data', bare, '--tile', 64, '--epochs', 1
    assert project.train(tmp_path / 'work', *options, data=big) == 0
    trained = Mishap.runner.train_dataloader.dataset.dataset.records.images.path
    assert str(big / 'a.png') in trained and str(bare / 'a.png') not in trained
    assert len(trained) == 2 and 'read its images in another way' in capsys.readouterr().out


def test_two_processes_share_one_set_of_labels(project, teacher, tmp_path):
    bare, work = write_empty(tmp_path / 'bare', 3), tmp_path / 'work'
    options = *teacher, '--data', bare, '--epochs', 1, '--launcher', 'pytorch'
    statuses, outputs = run_ranks(project.argv('train', work, *options), tmp_path)
    assert statuses == [0, 0], outputs
    assert sum('The teacher labels' in each for each in outputs) == 1
