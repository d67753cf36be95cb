import pytest
from helpers.datasets import (
    CLASSES,
    SPLITS,
    TRAIN,
    VAL,
    found,
    perfect_ap,
    scene_of,
    scenes_of,
    write,
    write_yolo,
)

from retina_plugin.data.labels.loading import load_data
from retina_plugin.errors import UserError

FOLDERS = 'train: images/train\nval: images/val\n'


@pytest.mark.parametrize(
    ('layout', 'settings'),
    [
        ('{kind}/{split}', FOLDERS + 'test:\nnames:\n  1: dog\n  0: cat'),
        ('{kind}/{split}', '\ufeffpath: ../datasets/gone\n' + FOLDERS + 'names: [cat, dog]'),
        ('{kind}/{split}', FOLDERS.replace('/', '\\') + 'names: [cat, dog]'),
        ('sub/{kind}/{split}', 'path: sub\n' + FOLDERS + 'nc: 2\nnames: [cat, dog]'),
        ('{split}/{kind}', 'train: ../train/images\nval: ../val/images\nnames: [cat, dog]'),
        ('{split}/{kind}', 'train: [/gone/train/images]\nval: C:\\val\\images\nnames: [cat, dog]'),
        ('{kind}/{split}', 'names: [cat, dog]\r' + FOLDERS.replace('\n', '\r')),
        ('{split}', 'train: train\nval: val\nnames: [cat, dog]'),
    ],
)
def test_layouts(tmp_path, layout, settings):
    file = write(write_yolo(tmp_path, layout=layout) / 'data.yaml', settings)
    for path in (tmp_path, file):
        data = load_data(path)
        assert (data.classes, scenes_of(data)) == (CLASSES, SPLITS)
    assert perfect_ap(tmp_path) == pytest.approx(1)


def test_lists_of_images(tmp_path):
    for split, scene in SPLITS.items():
        write(tmp_path / f'{split}.txt', '\n'.join(f'./images/{stem}.jpg' for stem in scene))
    write_yolo(tmp_path, layout='{kind}')
    write(tmp_path / 'data.yaml', 'train: train.txt\nval: val.txt\nnames: [cat, dog]')
    data = load_data(tmp_path)
    assert scenes_of(data) == SPLITS
    assert not found(data.findings, 'unused_file')


def test_linked_folders_loops_and_stray_files(tmp_path):
    root = write_yolo(tmp_path / 'data')
    (root / 'images').rename(tmp_path / 'photos')
    (root / 'images').symlink_to(tmp_path / 'photos')
    (root / 'images/train/loop').symlink_to(root / 'images/train')
    write(root / 'labels/train/classes.txt', 'cat\ndog\n')
    write(root / 'images/train/._a.jpg', 'left by macOS')
    write(root / 'labels/train/gone.txt', '0 .5 .5 .2 .2')
    data = load_data(root)
    assert scenes_of(data) == SPLITS
    assert found(data.findings, 'unused_file') == f'{root}/labels/train/gone.txt has no image'


def test_names_stay_text(tmp_path):
    write(write_yolo(tmp_path) / 'data.yaml', FOLDERS + 'names: [no, 01, null, 1.50]')
    assert load_data(tmp_path).classes == ['no', '01', 'null', '1.50']


def test_polygons_and_scores(tmp_path):
    write(write_yolo(tmp_path) / 'labels/val/e.txt', '1 .1 .25 .5 .25 .3 .75\n0 .5 .5 .5 .5 .75')
    data = load_data(tmp_path)
    assert scene_of(data, 'val')['e'] == [('dog', 8, 16, 40, 48), ('cat', 20, 16, 60, 48)]
    assert data.splits['val'].boxes.score.tolist() == [1, 1, 1, 0.75]


def test_a_missing_split_is_named_and_not_replaced_by_another(tmp_path):
    write_yolo(tmp_path, {'train': TRAIN | VAL}, layout='{kind}')
    write(tmp_path / 'data.yaml', 'train: images\nval: ../valid/images\nnames: [cat, dog]')
    data = load_data(tmp_path)
    assert list(data.given) == ['train']
    assert '../valid/images' in found(data.findings, 'missing_split')


@pytest.mark.parametrize(
    ('file', 'text', 'message'),
    [
        ('labels/train/a.txt', '\n2 .5 .5 .2 .2', 'line 2: there is no class 2'),
        ('labels/train/a.txt', '0 40 30 20 20', 'line 1 has coordinates in pixels'),
        ('labels/train/a.txt', '0 .5 .5 .2', 'line 1: expected a class id'),
        ('labels/train/a.txt', 'cat .5 .5 .2 .2', "line 1: 'cat' is not a number"),
        ('data.yaml', FOLDERS + 'nc: 3\nnames: [cat, dog]', 'nc is 3, but there are 2'),
        ('data.yaml', FOLDERS + 'names: [cat, dog', 'not valid YAML'),
        ('data.yaml', FOLDERS + 'names: cat', '`names` must list'),
        ('data.yaml', 'train: gone\nnames: [cat]', 'there is nothing at'),
    ],
)
def test_errors_name_the_file_and_the_line(tmp_path, file, text, message):
    write(write_yolo(tmp_path) / file, text)
    with pytest.raises(UserError, match=f'{file}.*{message}'):
        load_data(tmp_path)
