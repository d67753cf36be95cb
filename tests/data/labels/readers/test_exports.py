"""Labels as tools really save them."""

import json
import os

import numpy as np
import pytest
from helpers.datasets import (
    CLASSES,
    SIZE,
    TRAIN,
    VAL,
    coco_dict,
    found,
    scene_of,
    voc_xml,
    write,
    write_image,
    write_images,
    yolo_text,
)
from PIL import Image
from pycocotools import mask as coco_mask

from retina_plugin import limits
from retina_plugin.data.labels.loading import load_data
from retina_plugin.data.labels.records import Kind
from retina_plugin.errors import UserError
from retina_plugin.spreadsheets import csv_line

SCENE = {'my cat': VAL['d'], 'b(1)': VAL['e'], 'plain': TRAIN['a']}
UPLOADS = {'my cat': '0a1b2c3d-my_cat', 'b(1)': '9f00aa11__b%281%29', 'plain': '12345678-plain'}


def only_split(data):
    (name,) = data.given
    return name


def scene(data):
    return scene_of(data, only_split(data))


def boxes(data):
    return data.given[only_split(data)].boxes


def write_upload_labels(folder):
    write(folder / 'classes.txt', '\n'.join(CLASSES))
    for stem, objects in SCENE.items():
        write(folder / f'labels/{UPLOADS[stem]}.txt', yolo_text(objects))
    return folder


@pytest.mark.parametrize('images', ['export/images', 'photos'])
def test_label_studios_yolo_finds_the_original_images(tmp_path, images):
    export = write_upload_labels(tmp_path / 'export')
    write_images(tmp_path / images, [*SCENE, 'never shown'])
    data = load_data(export, images=tmp_path / images if images == 'photos' else None)
    assert scene(data) == SCENE  # The image that nobody labelled is not background.


def test_label_studios_yolo_without_images_asks_for_them(tmp_path):
    with pytest.raises(UserError, match='none of their images.*--images'):
        load_data(write_upload_labels(tmp_path))


@pytest.mark.parametrize('images', ['export/images', 'photos'])
def test_two_uploads_of_one_name_are_refused(tmp_path, images):
    export = write_upload_labels(tmp_path / 'export')
    write(export / 'labels/abcdef01-plain.txt', yolo_text(VAL['e']))
    write_images(tmp_path / images, SCENE)
    with pytest.raises(UserError, match='12345678-plain.* and .*abcdef01-plain'):
        load_data(export, images=tmp_path / images if images == 'photos' else None)


def test_a_date_is_not_an_uploads_prefix(tmp_path):
    write(tmp_path / 'classes.txt', '\n'.join(CLASSES))
    write_images(tmp_path / 'images', ['cam', 'd'])
    write(tmp_path / 'labels/d.txt', yolo_text(VAL['d']))
    write(tmp_path / 'labels/20240131-cam.txt', yolo_text(VAL['e']))
    assert scene(load_data(tmp_path)) == {'cam': [], 'd': VAL['d']}


@pytest.mark.parametrize('format', ['coco', 'voc'])
def test_label_studios_other_exports_find_the_original_images(tmp_path, format):
    uploaded = {UPLOADS[stem]: objects for stem, objects in SCENE.items()}
    if format == 'coco':
        write(tmp_path / 'export/result.json', json.dumps(coco_dict(uploaded)))
    else:
        for stem, objects in uploaded.items():
            write(tmp_path / f'export/Annotations/{stem}.xml', voc_xml(stem, objects))
    write_images(tmp_path / 'photos', SCENE)
    assert scene(load_data(tmp_path / 'export', images=tmp_path / 'photos')) == SCENE


def yolo_ending_in(folder, endings):
    """Two cats in each of two images."""
    write(folder / 'classes.txt', 'cat')
    write_images(folder, 'ab')
    lines = [f'0 {x} .5 .25 .5 {ending}' for x, ending in zip((0.25, 0.75) * 2, endings)]
    write(folder / 'a.txt', '\n'.join(lines[:2]))
    write(folder / 'b.txt', '\n'.join(lines[2:]))
    return folder


@pytest.mark.parametrize(
    ('endings', 'scores', 'has_ids'),
    [
        ('2|3|3|17', [1, 1, 1, 1], True),
        ('0|1|1|0', [1, 1, 1, 1], True),
        ('4.0|1.0|4.0|1.0', [1, 1, 1, 1], True),
        ('0||-1|-1', [1, 1, 1, 1], True),  # Only some are tracked.
        ('.75 0|.5 1|.75 1|.25 0', [0.75, 0.5, 0.75, 0.25], True),
        ('.75|1|1|.5', [0.75, 1, 1, 0.5], False),
        ('1|1|1|1', [1, 1, 1, 1], False),
        ('1.0|0.0|1.0|1.0', [1, 0, 1, 1], False),
    ],
)
def test_track_ids_are_told_from_scores(tmp_path, endings, scores, has_ids):
    data = load_data(yolo_ending_in(tmp_path, endings.split('|')))
    assert boxes(data).score.tolist() == scores
    assert boxes(data).xyxy.tolist() == [[10, 16, 30, 48], [50, 16, 70, 48]] * 2
    assert bool(found(data.findings, 'track_id')) == has_ids


@pytest.mark.parametrize(
    ('endings', 'message'), [('90 90 80 70', 'divide percentages'), ('0 0 0 1', 'scores or flags')]
)
def test_whole_numbers_that_repeat_in_an_image_are_not_ids(tmp_path, endings, message):
    with pytest.raises(UserError, match=message):
        load_data(yolo_ending_in(tmp_path, endings.split()))


def coco_with(folder, **fields):
    content = coco_dict({'e': [('dog', 5, 10, 45, 30)]})
    content['annotations'][0].update(fields)
    write_images(folder, 'e')
    write(folder / 'labels.json', json.dumps(content))
    return load_data(folder)


def runs(compressed):
    pixels = np.zeros(SIZE[::-1], np.uint8, order='F')
    pixels[10:30, 5:45] = 1
    if compressed:
        return dict(size=pixels.shape, counts=coco_mask.encode(pixels)['counts'].decode())
    changes = np.flatnonzero(np.diff(pixels.ravel('F'), prepend=0))
    return dict(size=pixels.shape, counts=np.diff([0, *changes, pixels.size]).tolist())


@pytest.mark.parametrize(
    ('fields', 'kind'),
    [
        (dict(segmentation=runs(False), attributes=dict(occluded=False)), Kind.OBJECT),
        (dict(segmentation=runs(False)), Kind.CROWD),  # COCO's own.
        (dict(segmentation=runs(False), attributes=dict(occluded=False, iscrowd=True)), Kind.CROWD),
        (dict(segmentation=[], attributes=dict(occluded=False)), Kind.CROWD),
    ],
)
def test_only_cvats_masks_are_objects_despite_iscrowd(tmp_path, fields, kind):
    data = coco_with(tmp_path, iscrowd=1, **fields)
    assert boxes(data).kind.tolist() == [kind]
    assert bool(found(data.findings, 'cvat_mask')) == (kind == Kind.OBJECT)


@pytest.mark.parametrize('bbox', [[], None, [0, 0, 0, 0]])
@pytest.mark.parametrize(
    'outline',
    [
        [[5, 10, 45, 20, 20, 30]],
        [5, 10, 45, 20, 20, 30],
        [[5, 10, 9, 10, 9, 12], [40, 20, 45, 20, 45, 30]],
        runs(True),
        runs(False),
    ],
)
def test_an_object_with_no_bbox_has_the_box_around_its_outline(tmp_path, bbox, outline):
    data = coco_with(tmp_path, bbox=bbox, segmentation=outline)
    assert scene(data) == {'e': [('dog', 5, 10, 45, 30)]}


@pytest.mark.parametrize('outline', [[], [[]], [[1, 2, 3]], 'x', dict(size=[0, 0], counts='ab')])
def test_an_object_with_neither_is_named(tmp_path, outline):
    assert found(coco_with(tmp_path, bbox=[], segmentation=outline).findings, 'boxless_object')


@pytest.mark.parametrize(
    ('names', 'similar'),
    [
        (['red-disc', 'red_disc'], True),
        (['Traffic light', 'trafficlight'], True),
        (['t–shirt', 't-shirt'], True),
        (['CD4-', 'CD4'], False),
        (['-ve', '+ve'], False),
    ],
)
def test_classes_that_differ_in_a_hyphen_are_kept_and_named(tmp_path, names, similar):
    for stem, name in zip('ab', names):
        write_image(tmp_path / f'{stem}.jpg')
        write(tmp_path / f'{stem}.xml', voc_xml(stem, [(name, 4, 8, 36, 40)]))
    data = load_data(tmp_path)
    assert sorted(data.classes) == sorted(names)
    assert all(name in found(data.findings, 'similar_class') for name in names) == similar


def test_our_own_csv_reads_back_with_the_same_names(tmp_path):
    names = ['+ve', '-ve', '=1', '@home', "'+quoted", "'tis"]
    write_image(tmp_path / '-a.jpg')
    rows = [['-a.jpg', 4, 8, 36, 40, name] for name in names]
    (tmp_path / 'boxes.csv').write_bytes(b''.join(map(csv_line, rows)))
    assert b'"+' not in (tmp_path / 'boxes.csv').read_bytes()
    assert scene(load_data(tmp_path)) == {'-a': [(name, 4, 8, 36, 40) for name in names]}


def label_pages(folder, how):
    objects = [[('cat', 4, 8, 36, 40)], [('dog', 20, 4, 60, 30)]]
    if how.startswith('csv'):
        rows = [f'stack.tif,4,8,36,40,cat,{page}' for page in (0, 1)]
        header = f'filename,xmin,ymin,xmax,ymax,label,{how.partition(" ")[2]}'
        write(folder / 'boxes.csv', '\n'.join([header, *rows]))
    elif how.startswith('coco'):
        content = coco_dict(
            dict(zip('ab', objects)) if how == 'coco entries' else {'a': TRAIN['a']}
        )
        for image in content['images']:
            image['file_name'] = 'stack.tif'
        if how == 'coco field':
            content['annotations'][1]['slice_index'] = 1
        write(folder / 'labels.json', json.dumps(content))
    elif how == 'voc':
        for page, on_page in enumerate(objects):
            text = voc_xml('stack', on_page).replace('stack.jpg', 'stack.tif')
            write(folder / f'stack_{page}.xml', text)
    elif how == 'yolo':
        write(folder / 'data.yaml', 'train: .\nnames: [cat, dog]')
        for page, on_page in enumerate(objects):
            write(folder / f'stack_z{page}.txt', yolo_text(on_page))
    else:
        ring = [[4, 8], [36, 8], [36, 40], [4, 8]]
        geometry = dict(type='Polygon', coordinates=[ring], plane=dict(c=-1, z=1, t=0))
        properties = dict(objectType='annotation', classification=dict(name='cat'))
        feature = dict(type='Feature', geometry=geometry, properties=properties)
        write(folder / 'stack.geojson', json.dumps([feature]))


@pytest.mark.parametrize(
    'how', ['csv page', 'csv Z', 'coco entries', 'coco field', 'voc', 'yolo', 'qupath']
)
def test_labels_for_each_page_of_a_stack_are_refused(tmp_path, how):
    first, second = (Image.new('RGB', SIZE, colour) for colour in ('red', 'blue'))
    first.save(tmp_path / 'stack.tif', save_all=True, append_images=[second])
    label_pages(tmp_path, how)
    with pytest.raises(UserError, match='stack.tif has several frames or pages'):
        load_data(tmp_path)


def test_a_column_of_frames_means_nothing_for_an_image_of_one_page(tmp_path):
    Image.new('RGB', SIZE).save(tmp_path / 'stack.tif')
    label_pages(tmp_path, 'csv frame')
    assert len(boxes(load_data(tmp_path)).label) == 2


def test_a_json_file_past_the_limit_is_refused_unread(tmp_path):
    file = write(tmp_path / 'train.json', '{"images": [')
    os.truncate(file, limits.MAX_DATA_SET_FILE + 1)  # Sparse, so it takes no room.
    for path in (tmp_path, file):
        with pytest.raises(UserError, match='train.json is 16,384 MiB, over the limit'):
            load_data(path)


@pytest.mark.parametrize('layout', ['clip_{}/{}', 'frames_{}/{}', 'data_{}/{kind}/{}'])
def test_each_of_many_voc_folders_is_listed_a_few_times(tmp_path, layout, monkeypatch):
    for number in range(30):
        write_image(tmp_path / layout.format(number, 'a.jpg', kind='img'))
        write(tmp_path / layout.format(number, 'a.xml', kind='ann'), voc_xml('a', VAL['e']))
    listed = []
    for name in ('listdir', 'scandir'):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, real=real: listed.append(path) or real(path))
    data = load_data(tmp_path)
    assert len(boxes(data).label) == 30
    assert not found(data.findings, 'rival_images')
    assert max(map([*map(str, listed)].count, map(str, listed))) < 10
