import json

import pytest
from helpers.datasets import (
    CLASSES,
    SPLITS,
    TRAIN,
    VAL,
    coco_dict,
    found,
    perfect_ap,
    scenes_of,
    write,
    write_coco,
    write_images,
)
from mmdet.datasets import CocoDataset

from retina_plugin.data.labels.loading import load_data
from retina_plugin.data.samples.dataset import RetinaDataset
from retina_plugin.errors import UserError


def each(key, change):
    """An edit that updates every entry of one list with `change(entry)`."""
    return lambda content, split: [entry.update(change(entry)) for entry in content[key]]


def without(key, *names):
    return lambda content, split: [entry.pop(name) for entry in content[key] for name in names]


def category_ids(ids, only=None):
    def edit(content, split):
        if only in (None, split):
            each('categories', lambda one: {'id': ids[one['id']]})(content, split)
            each('annotations', lambda one: {'category_id': ids[one['category_id']]})(content, 0)
            content['categories'].sort(key=lambda one: one['id'])

    return edit


def text_image_ids(content, split):
    each('images', lambda one: {'id': f'img-{one["id"]}'})(content, split)
    each('annotations', lambda one: {'image_id': f'img-{one["image_id"]}'})(content, split)


def super_category(name):
    def edit(content, split):
        each('categories', lambda one: {'supercategory': name})(content, split)
        content['categories'].insert(0, {'id': 0, 'name': name, 'supercategory': 'none'})

    return edit


def capitals_in_val(content, split):
    if split == 'val':
        each('categories', lambda one: {'name': one['name'].upper()})(content, split)


AWKWARD = {
    'val in another order': category_ids({1: 2, 2: 1}, only='val'),
    'val in another case': capitals_in_val,
    'category ids from 0': category_ids({1: 0, 2: 1}),
    'category ids with gaps': category_ids({1: 7, 2: 90}),
    'annotation ids from 0': each('annotations', lambda one: {'id': one['id'] - 1}),
    'annotation ids repeat': each('annotations', lambda one: {'id': 1}),
    'no id, area or iscrowd': without('annotations', 'id', 'area', 'iscrowd'),
    'area 0': each('annotations', lambda one: {'area': 0}),
    'no sizes': without('images', 'width', 'height'),
    'text ids': text_image_ids,
    'mixed ids': each('annotations', lambda one: {'image_id': str(one['image_id'])}),
    'float ids': each('annotations', lambda one: {'category_id': float(one['category_id'])}),
    'text numbers': each('annotations', lambda one: {'bbox': list(map(str, one['bbox']))}),
    'text flags': each('annotations', lambda one: {'iscrowd': 'False'}),
    'super-category': super_category('pets'),
    'super-category named like a class': super_category('dog'),
    'paths from another machine': each(
        'images', lambda e: {'file_name': 'C:\\x\\' + e['file_name']}
    ),
}


@pytest.mark.parametrize('edit', AWKWARD.values(), ids=AWKWARD)
def test_awkward_files_read_as_clean_ones(tmp_path, edit):
    data = load_data(write_coco(tmp_path, edit=edit))
    assert (data.classes, scenes_of(data)) == (CLASSES, SPLITS)
    assert perfect_ap(tmp_path) == pytest.approx(1)


def test_validation_file_that_lacks_a_category(tmp_path):
    write_coco(tmp_path, {'train': TRAIN})
    write_coco(tmp_path, {'val': {'e': VAL['e']}}, classes=['dog'])
    assert perfect_ap(tmp_path) == pytest.approx(1)


@pytest.mark.parametrize(
    ('file', 'images', 'names'),
    [
        ('{}/_annotations.coco.json', '{}', ('train', 'valid')),
        ('annotations/instances_{}.json', 'images/{}', ('Train', 'Validation')),
        ('annotations/{}.json', 'images', ('train', 'val')),
        ('{}/labels.json', '{}/data', ('train', 'validation')),
    ],
)
def test_layouts(tmp_path, file, images, names):
    for name, scene in zip(names, SPLITS.values()):
        write(tmp_path / file.format(name), '\ufeff' + json.dumps(coco_dict(scene)))
        write_images(tmp_path / images.format(name), scene)
    assert scenes_of(load_data(tmp_path)) == SPLITS


def test_images_with_one_name_in_two_splits_are_not_confused(tmp_path):
    write_coco(tmp_path, {'train': TRAIN, 'val': TRAIN})
    (tmp_path / 'val2017/a.jpg').unlink()
    paths = load_data(tmp_path).splits['val'].images.path
    assert list(paths) == [str(tmp_path / 'val2017' / name) for name in ('b.jpg', 'c.jpg')]


def test_official_layout_gives_stocks_classes_and_records(tmp_path):
    classes = list(CocoDataset.METAINFO['classes'])

    def official(content, split):
        category_ids({id: id + id // 12 for id in range(1, 81)})(content, split)
        content['categories'][0]['supercategory'] = 'person'
        content['annotations'][0]['iscrowd'] = 1

    write_coco(tmp_path, classes=classes, edit=official)
    for other in ('captions_val2017', 'person_keypoints_val2017'):
        write(tmp_path / 'annotations' / f'{other}.json', '{"images": []}')
    assert load_data(tmp_path).classes == classes
    keys = dict(
        data_root=str(tmp_path),
        ann_file='annotations/instances_val2017.json',
        data_prefix=dict(img='val2017/'),
        test_mode=True,
    )
    stock, ours = CocoDataset(**keys), RetinaDataset(**keys)
    assert ours.metainfo['category_ids'] == stock.cat_ids
    assert len(ours) == len(stock) == 2
    for index in range(2):
        expected, got = stock.get_data_info(index), ours.get_data_info(index)
        for key in ('img_id', 'img_path', 'width', 'height'):
            assert got[key] == expected[key]
        shared = expected['instances'][0]
        assert [{key: one[key] for key in shared} for one in got['instances']] == (
            expected['instances']
        )


def test_boxes_of_unlisted_images_are_counted_and_named(tmp_path):
    write_coco(tmp_path, edit=lambda content, split: content['annotations'][0].update(image_id=99))
    data = load_data(tmp_path)
    assert data.splits['train'].dropped == 1
    assert 'train2017.json, annotation 1, image_id 99' in found(data.findings, 'orphan_box')


@pytest.mark.parametrize(
    ('edit', 'message'),
    [
        (each('annotations', lambda _: {'category_id': 5}), 'annotation 1: category_id 5'),
        (each('annotations', lambda _: {'bbox': [1, 2, 3]}), 'annotation 1: expected a bbox'),
        (each('annotations', lambda _: {'bbox': '1234'}), 'annotation 1: expected a bbox'),
        (each('annotations', lambda _: {'score': 87}), 'annotation 1: .* the score 87'),
        (each('annotations', lambda _: {'bbox': [0.1, 0.2, 0.5, 0.5]}), 'normalised'),
        (each('images', lambda _: {'id': 1}), 'image id 1 is both a.jpg and b.jpg'),
        (each('categories', lambda _: {'id': 1}), 'category id 1 has two names'),
        (each('categories', lambda _: {'name': ' '}), 'id 1 has an empty name'),
        (without('images', 'file_name'), 'entry 1 of "images"'),
        (without('annotations', 'category_id'), 'entry 1 of "annotations"'),
        (without('annotations', 'image_id'), 'entry 1 of "annotations"'),
        (lambda content, split: content.pop('categories'), 'no list "categories"'),
    ],
)
def test_errors_name_the_file_and_the_entry(tmp_path, edit, message):
    with pytest.raises(UserError, match=f'instances_train2017.json.*{message}'):
        load_data(write_coco(tmp_path, edit=edit))


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        ('{\n"images": [', 'not valid JSON.*line 2'),
        ('[' * 100_000, 'not valid JSON'),
        ('[{"image_id": 1, "category_id": 1}]', 'list of results'),
        ('{}'.encode('utf-16'), 'not UTF-8'),
    ],
    ids=range(4),
)
def test_files_that_are_not_coco(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        load_data(write(tmp_path / 'a.json', content))


def test_a_split_that_cannot_be_read_is_not_passed_over(tmp_path):
    write(write_coco(tmp_path) / 'annotations/instances_val2017.json', '')
    with pytest.raises(UserError, match='instances_val2017.json is not valid JSON'):
        load_data(tmp_path)
