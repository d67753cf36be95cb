"""Data that could be read wrongly with no sign of it. Each is read rightly, named or refused."""

import json
import os
import random

import numpy as np
import pytest
from helpers.datasets import (
    SPLITS,
    TRAIN,
    VAL,
    WRITERS,
    coco_dict,
    csv_text,
    found,
    scene_of,
    scenes_of,
    skip_unless_pillow_writes,
    voc_xml,
    write,
    write_coco,
    write_csv,
    write_image,
    write_images,
    write_voc,
    write_yolo,
    yolo_text,
)

from retina_plugin.data.labels.loading import load_data
from retina_plugin.errors import UserError

BOX = (4, 8, 36, 40)


def table(folder, text):
    write_images(folder, TRAIN)
    return write(folder / 'boxes.csv', text).parent


def everything_said(data):
    return '\n'.join(finding.describe(100) for finding in data.findings)


def test_a_missing_image_is_not_taken_from_a_neighbour(tmp_path):
    write_images(tmp_path / 'cats', ['a', 'c'])
    write_images(tmp_path / 'dog_data', ['b'])
    data = load_data(write(tmp_path / 'cats/ann.json', json.dumps(coco_dict(TRAIN))))
    assert list(scene_of(data, 'all')) == ['a', 'c']
    assert found(data.findings, 'missing_image') == str(tmp_path / 'cats/b.jpg')


@pytest.mark.parametrize('format', ['csv', 'coco'])
def test_two_paths_never_become_one_image(tmp_path, format):
    write_images(tmp_path / 'images', ['a'])
    scene = {'C:\\cam1\\a': TRAIN['a'], 'C:\\cam2\\a': TRAIN['b']}
    text = csv_text(scene) if format == 'csv' else json.dumps(coco_dict(scene))
    write(tmp_path / f'boxes.{format.replace("coco", "json")}', text)
    with pytest.raises(UserError, match='cam1/a.jpg and C:/cam2/a.jpg are different paths'):
        load_data(tmp_path)


def test_a_listed_name_keeps_what_follows_its_full_stop(tmp_path):
    write_voc(tmp_path, {'train': {'v1': TRAIN['a']}, 'val': {'v1.2': TRAIN['b']}})
    write(tmp_path / 'ImageSets/Main/val.txt', 'v1.2\nv1.3\n')
    data = load_data(tmp_path)
    assert scene_of(data, 'val') == {'v1.2': TRAIN['b']}
    assert found(data.findings, 'missing_annotation').endswith('line 2: v1.3')


def test_classes_named_by_numbers_are_not_taken_for_ids(tmp_path):
    scene = {'a': [(name, *BOX) for name in '125']}
    write(tmp_path / 'classes.csv', '1,0\n2,1\n5,2\n')
    assert scene_of(load_data(table(tmp_path, csv_text(scene))), 'all') == scene


def test_a_class_file_is_named_and_can_be_left_out(tmp_path):
    write(tmp_path / 'classes.csv', 'wet,0\ndry,1\n')
    table(tmp_path, csv_text({'a': [('0', *BOX)]}))
    assert 'classes.csv' in found(load_data(tmp_path).findings, 'named_by_id')
    assert load_data(tmp_path, class_file='none').classes == ['0']
    table(tmp_path, csv_text(TRAIN))
    with pytest.raises(UserError, match='--class-file none'):
        load_data(tmp_path)


@pytest.mark.parametrize('names', ['{0: cat, 1: dog, 1: owl}', '{0: cat, 1: dog, "01": owl}'])
def test_an_id_that_is_given_twice_is_refused(tmp_path, names):
    write(write_yolo(tmp_path) / 'data.yaml', f'names: {names}\ntrain: images/train')
    with pytest.raises(UserError, match='id 1 is given twice'):
        load_data(tmp_path)


def test_classes_that_look_like_remarks_are_read(tmp_path):
    names = ['#2 bolt', 'Total', 'nut']
    text = 'label,image_id,xmin,ymin,xmax,ymax\n' + ''.join(f'{n},a,4,8,36,40\n' for n in names)
    assert scene_of(load_data(table(tmp_path, text)), 'all') == {'a': [(n, *BOX) for n in names]}


def test_every_column_is_read_or_named(tmp_path):
    text = 'path,x1,y1,x2,y2,class,scores,weather,angle\na.jpg,4,8,36,40,cat,0.25,wet,30\n'
    data = load_data(table(tmp_path, text))
    assert data.given['all'].boxes.score.tolist() == [0.25]
    assert 'weather' in found(data.findings, 'unread')
    assert 'angle' in found(data.findings, 'unread_data')


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        ('image_name,label_name,bbox\na.jpg,cat,"[4, 8, 36, 40]"\n', 'bbox. It needs a column'),
        ('a.jpg,0.1,0.2,0.5,0.6,cat\n', 'normalised coordinates'),
    ],
)
def test_a_table_that_would_need_a_guess_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_data(table(tmp_path, text))


def test_a_placeholder_box_is_no_object(tmp_path):
    data = load_data(table(tmp_path, csv_text(TRAIN | {'c': [('cat', 0, 0, 1, 1)]})))
    assert scene_of(data, 'all') == TRAIN and 'a.jpg,,,,,' in everything_said(data)


def test_a_rotated_box_is_the_upright_box_around_it(tmp_path):
    def turn(content, split):
        content['annotations'][0].update(bbox=[23, 27, 50, 10], attributes={'rotation': 90})

    write_coco(tmp_path / 'coco', edit=turn)
    write_images(tmp_path / 'voc', ['a'])
    xml = voc_xml('a', [('cat', 23, 27, 73, 37)]).replace('<diff', '<rotation>90</rotation><diff')
    write(tmp_path / 'voc/a.xml', xml)
    write_yolo(tmp_path / 'obb', {'train': {'a': []}}, layout='{split}/{kind}')
    write(tmp_path / 'obb/train/labelTxt/a.txt', '48 7 53 30 48 57 43 30 cat 0\n')
    for name in ('coco', 'voc', 'obb'):
        data = load_data(tmp_path / name)
        assert scene_of(data, data.given_name('train'))['a'][0] == ('cat', 43, 7, 53, 57)
        assert found(data.findings, 'rotated_box')


def test_a_split_that_the_yaml_lacks_or_misnames_is_named(tmp_path):
    write_yolo(tmp_path, SPLITS | {'test': VAL}, layout='{split}/{kind}')
    write(tmp_path / 'data.yaml', 'names: [cat, dog]\ntrain: train/images\nval: ../valid/images')
    data = load_data(tmp_path)
    assert f'There is {tmp_path}/val/images' in found(data.findings, 'missing_split')
    assert 'add it there as `test`' in found(data.findings, 'unread_data')


def test_folders_that_are_too_deep_or_closed_are_named(tmp_path, monkeypatch):
    write_csv(tmp_path)
    write(tmp_path / 'p/q/r/s/t/more.csv', csv_text(TRAIN))
    (tmp_path / 'closed').mkdir()
    access = os.access  # Permissions don't stop a superuser, who may be running this.
    monkeypatch.setattr(
        os, 'access', lambda at, how: 'closed' not in str(at)[-6:] and access(at, how)
    )
    said = found(load_data(tmp_path).findings, 'unread_data')
    assert 't is more than 4 folders down' in said and 'closed cannot be read' in said


def test_darknets_layout(tmp_path):
    write_images(tmp_path / 'obj_train_data', TRAIN)
    for stem, boxes in TRAIN.items():
        write(tmp_path / f'obj_train_data/{stem}.txt', yolo_text(boxes))
    write(tmp_path / 'train.txt', ''.join(f'data/obj_train_data/{stem}.jpg\n' for stem in TRAIN))
    write(tmp_path / 'obj.names', 'cat\ndog\n')
    write(tmp_path / 'obj.data', 'classes = 2\ntrain = data/train.txt\nnames = data/obj.names\n')
    data = load_data(tmp_path)
    assert scene_of(data, 'train') | scene_of(data, 'val') == TRAIN


def test_a_yaml_may_list_images_and_give_only_a_count(tmp_path):
    listed = json.dumps([f'images/train/{stem}.jpg' for stem in TRAIN])
    write(write_yolo(tmp_path) / 'data.yaml', f'nc: 2\ntrain: {listed}\nval: images/val')
    data = load_data(tmp_path)
    assert data.classes == ['class_0', 'class_1']
    assert scene_of(data, 'train')['b'] == [('class_1', *TRAIN['b'][0][1:])]


def test_a_folder_of_images_may_mix_formats(tmp_path):
    write_yolo(tmp_path)
    for stem, suffix in zip(TRAIN, ('.avif', '.jp2', '.mpo')):
        skip_unless_pillow_writes(suffix)
        (tmp_path / f'images/train/{stem}.jpg').unlink()
        write_image(tmp_path / f'images/train/{stem}{suffix}')
    assert scenes_of(load_data(tmp_path)) == SPLITS


def test_coco_files_with_no_boxes_are_no_rivals(tmp_path):
    content = coco_dict(TRAIN)
    for annotation in content['annotations']:
        del annotation['bbox']
    write(write_coco(tmp_path) / 'annotations/labels_train.json', json.dumps(content))
    data = load_data(tmp_path)
    assert scenes_of(data) == SPLITS and 'labels_train.json' in everything_said(data)


def test_text_ids_are_kept(tmp_path):
    def as_text(content, split):
        for entry in content['images'] + content['annotations']:
            key = 'id' if 'file_name' in entry else 'image_id'
            entry[key] = f'shot-{entry[key]}'

    data = load_data(write_coco(tmp_path, edit=as_text))
    assert data.given['val'].images.id.tolist() == ['shot-1', 'shot-2']
    assert scenes_of(data) == SPLITS


def test_xml_in_another_encoding_says_to_save_it_as_utf8(tmp_path):
    text = '<?xml version="1.0" encoding="GBK"?>' + voc_xml('a', [('猫', *BOX)])
    write(write_voc(tmp_path) / 'Annotations/a.xml', text.encode('gbk'))
    with pytest.raises(UserError, match='Save it again as UTF-8'):
        load_data(tmp_path)


@pytest.mark.parametrize(
    'folders',
    [
        ['images/jpg', 'images/png', 'images/png'],
        ['images', 'images', 'images_extra'],
        ['all_images'] * 3,
    ],
)
def test_images_in_folders_beside_the_annotations(tmp_path, folders):
    paths = [write_image(tmp_path / at / f'{stem}.jpg') for at, stem in zip(folders, TRAIN)]
    data = load_data(write(tmp_path / 'json/a.json', json.dumps(coco_dict(TRAIN))))
    assert data.given['all'].images.path.tolist() == [*map(str, paths)]


def test_one_stray_image_does_not_choose_the_folder(tmp_path):
    write_image(write_voc(tmp_path) / 'Annotations/a.jpg')
    assert scenes_of(load_data(tmp_path)) == SPLITS


def test_images_from_outside_the_data_are_warned_of_or_refused(tmp_path):
    write_images(tmp_path / 'images', TRAIN)
    folder = write(tmp_path / 'pets/a.json', json.dumps(coco_dict(TRAIN))).parent
    assert found(load_data(folder).findings, 'image_folder') == str(tmp_path / 'images')
    write_images(folder / 'raw', TRAIN)
    with pytest.raises(UserError, match='raw or those in'):
        load_data(folder)


def test_a_folder_called_test_may_serve_as_val(tmp_path):
    write_yolo(tmp_path, {'train': TRAIN, 'test': VAL}, layout='{split}/{kind}')
    write(tmp_path / 'data.yaml', 'names: [cat, dog]\ntrain: train/images\nval: test/images')
    data = load_data(tmp_path)
    assert scenes_of(data) == SPLITS and not found(data.findings, 'unread_data')


def test_a_split_field_of_coco_images_is_warned_of(tmp_path):
    write_coco(tmp_path, edit=lambda content, _: content['images'][0].update(split='test'))
    assert found(load_data(tmp_path).findings, 'unread_data').endswith(': split')


def add_clutter(rng, root):
    """A few files that have nothing to do with the data set at `root`, in it and beside it."""
    other = {stem: [('owl', 1, 1, 20, 20)] for stem in rng.sample('abdex', 2)}
    stem = next(iter(other))
    texts = {
        'classes.csv': 'wet,0\ndry,1\n',
        'classes.txt': 'wet\ndry\n',
        'notes.txt': 'Ring the lab.\n',
        'train.txt': 'x.jpg\n',
        'results.json': '[{"image_id": 1, "score": 0.5}]',
        'labels.json': json.dumps(coco_dict(other, ['owl'])),
        'other.csv': csv_text(other),
        'prices.csv': 'item,price\nlens,12\n',
        f'{stem}.xml': voc_xml(stem, other[stem]),
        'args.yaml': 'epochs: 3\n',
    }
    names = (
        '',
        '..',
        '../images',
        '../dog_data',
        'images_old',
        'masks',
        'test',
        'runs/val',
        'data',
    )
    for _ in range(rng.randint(1, 4)):
        folder, name = root / rng.choice(names), rng.choice([*texts, *[f'{stem}.jpg'] * 5])
        if not (folder / name).exists():
            write(folder / name, texts[name]) if name in texts else write_image(folder / name)


@pytest.mark.parametrize('format', WRITERS)
def test_clutter_changes_nothing_that_is_read_without_a_word(tmp_path, format):
    def reading(data):
        paths = {name: split.images.path.tolist() for name, split in data.given.items()}
        return data.classes, scenes_of(data), paths

    outcomes = []
    for seed in range(40):
        root = WRITERS[format](tmp_path / str(seed) / 'pets')
        before = load_data(root)
        add_clutter(random.Random(seed), root)
        try:
            after = load_data(root)
        except UserError:
            continue
        outcomes.append(same := reading(after) == reading(before))
        assert same or everything_said(after) != everything_said(before), seed
    assert np.sum(outcomes) >= 20  # Most clutter must change nothing at all.
