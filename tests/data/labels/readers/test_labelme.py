import json

import pytest
from helpers.datasets import (
    SPLITS,
    found,
    scene_of,
    scenes_of,
    write,
    write_coco,
    write_image,
    write_images,
)

from retina_plugin.data.labels.loading import load_data
from retina_plugin.errors import UserError


def shape(label, kind, *points, group=None):
    return dict(label=label, shape_type=kind, points=points, group_id=group, flags={})


def save(file, shapes, image):
    content = dict(version='5.4.1', flags={}, shapes=shapes, imagePath=image, imageData=None)
    return write(file, json.dumps(dict(content, imageHeight=64, imageWidth=80)))


def test_folders_give_splits_and_an_image_with_no_file_is_not_background(tmp_path):
    for split, scene in SPLITS.items():
        write_images(tmp_path / split / 'images', {**scene, 'unseen': []})
        for stem, boxes in scene.items():
            # Dragged from the bottom right.
            shapes = [shape(name, 'rectangle', xyxy[2:], xyxy[:2]) for name, *xyxy in boxes]
            save(tmp_path / split / 'labels' / f'{stem}.json', shapes, f'..\\images\\{stem}.jpg')
    data = load_data(tmp_path)
    assert data.format == 'labelme' and scenes_of(data) == SPLITS
    assert found(data.findings, 'unlabelled_image').count('unseen.jpg') == 2


def test_each_shape_gives_the_box_around_it(tmp_path):
    write_image(tmp_path / 'test_1.png')
    shapes = [
        shape('cat', 'circle', (20, 20), (23, 24)),
        shape('cat', 'mask', (3, 4), (6, 6)),
        shape('dog', 'polygon', (1, 2), (9, 2), (9, 8), group=0),
        shape('dog', 'polygon', (20, 20), (30, 20), (30, 40), group=0),
        shape('dog', 'line', (1, 1), (9, 9)),
    ]
    boxes = [('cat', 15, 15, 25, 25), ('cat', 3, 4, 7, 7), ('dog', 1, 2, 30, 40)]
    for path in (save(tmp_path / 'test_1.json', shapes, 'before_renaming.png'), tmp_path):
        data = load_data(path)
        assert scene_of(data, 'all') == {'test_1': boxes}
        assert found(data.findings, 'boxless_object').endswith('shape 5')


def test_a_damaged_file_among_sound_ones_is_named(tmp_path):
    save(tmp_path / 'a.json', [shape('cat', 'rectangle', (1, 2), (3,))], 'a.jpg')
    with pytest.raises(UserError, match='a.json, shape 1: expected "points"'):
        load_data(tmp_path)
    with pytest.raises(UserError, match='shape_type.*square'):
        load_data(save(tmp_path / 'a.json', [shape('cat', 'square', (1, 2), (3, 4))], 'a.jpg'))
    write(tmp_path / 'b.json', '')
    with pytest.raises(UserError, match='b.json is not valid JSON'):
        load_data(tmp_path)


def test_a_conversion_is_read_and_its_originals_are_named(tmp_path):
    write_coco(tmp_path)
    save(tmp_path / 'train2017/a.json', [shape('owl', 'rectangle', (1, 2), (9, 9))], 'a.jpg')
    data = load_data(tmp_path)
    assert scenes_of(data) == SPLITS
    assert '--format labelme reads it' in found(data.findings, 'unread_data')
    assert load_data(tmp_path, format='labelme').classes == ['owl']
