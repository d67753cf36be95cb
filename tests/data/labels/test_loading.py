import json
import math

import pytest
from helpers.datasets import (
    CLASSES,
    SPLITS,
    TRAIN,
    VAL,
    WRITERS,
    coco_dict,
    csv_text,
    found,
    perfect_ap,
    scene_of,
    scenes_of,
    write,
    write_coco,
    write_csv,
    write_image,
    write_images,
    write_voc,
    write_yolo,
)

from retina_plugin import limits
from retina_plugin.data.labels import cleaning
from retina_plugin.data.labels.checks import preflight
from retina_plugin.data.labels.loading import load_data
from retina_plugin.errors import UserError

every_format = pytest.mark.parametrize('format', WRITERS)
MANY = {f'im{index}': TRAIN['a'] for index in range(20)}


@every_format
def test_every_format_gives_the_same_records_and_is_never_written_to(tmp_path, format):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob('*')}

    WRITERS[format](tmp_path)
    before = contents()
    data = load_data(tmp_path)
    preflight(data, ['train', 'val'])
    assert (data.format, data.classes, scenes_of(data)) == (format, CLASSES, SPLITS)
    assert perfect_ap(tmp_path) == pytest.approx(1)
    assert contents() == before


@every_format
@pytest.mark.parametrize(
    ('box', 'kind'),
    [
        ((5, 5, 5, 5), 'invalid_box'),
        ((30, 5, 10, 20), 'invalid_box'),
        ((math.nan, 5, 10, 20), 'invalid_box'),
        ((5, 5, math.inf, 20), 'invalid_box'),
        ((80, 5, 100, 20), 'outside_box'),
        ((5, -30, 20, -2), 'outside_box'),
    ],
)
def test_degenerate_boxes_are_dropped_counted_and_named(tmp_path, format, box, kind):
    WRITERS[format](tmp_path, {'train': TRAIN, 'val': VAL | {'e': [*VAL['e'], ('cat', *box)]}})
    data = load_data(tmp_path)
    assert scenes_of(data) == SPLITS
    assert [split.dropped for split in data.splits.values()] == [0, 1]
    assert found(data.findings, kind).endswith('e.jpg')
    assert perfect_ap(tmp_path) == pytest.approx(1)


@every_format
@pytest.mark.parametrize('open_at_once', [0, 2000])
@pytest.mark.parametrize('keep', [None, 0, 900])
def test_unreadable_images_are_named_before_step_one(
    tmp_path, format, keep, open_at_once, monkeypatch, log
):
    monkeypatch.setattr(cleaning, 'OPEN_AT_ONCE', open_at_once)
    [image] = WRITERS[format](tmp_path).rglob('b.jpg')
    image.unlink() if keep is None else write(image, image.read_bytes()[:keep])
    data = load_data(tmp_path)
    preflight(data, ['train', 'val'])
    named = 'b.txt' if (format, keep) == ('yolo', None) else 'b.jpg'
    assert named in log.text
    assert scene_of(data, 'train') == {'a': TRAIN['a'], 'c': []}


def test_training_is_refused_when_most_images_are_missing(tmp_path):
    (write_csv(tmp_path) / 'images').rename(tmp_path / 'elsewhere')
    with pytest.raises(UserError, match='3 of the 3 images .*a.jpg.* --images'):
        preflight(load_data(tmp_path), ['train'])


@pytest.mark.parametrize('open_at_once', [0, 2000])
@pytest.mark.parametrize('declared', [(10, 10), (800, 600)])
def test_a_wrong_declared_size_is_named_and_costs_no_box(
    tmp_path, declared, open_at_once, monkeypatch
):
    def edit(content, split):
        content['images'][0].update(width=declared[0], height=declared[1])

    monkeypatch.setattr(cleaning, 'OPEN_AT_ONCE', open_at_once)
    data = load_data(write_coco(tmp_path, edit=edit))
    preflight(data, ['train', 'val'])
    assert scenes_of(data) == SPLITS
    assert f'a.jpg is 80 x 64, declared {declared[0]} x' in found(data.findings, 'size_mismatch')
    assert perfect_ap(tmp_path) == pytest.approx(1)


def test_the_seeded_split_is_the_same_in_any_format_or_order_and_is_logged(tmp_path, log):
    held_out = []
    for step, (format, writer) in zip((1, -1, 1, -1), WRITERS.items()):
        data = load_data(writer(tmp_path / format, {'train': dict(list(MANY.items())[::step])}))
        train, val = scene_of(data, 'train'), scene_of(data, 'val')
        assert (len(train), len(val), train | val) == (16, 4, MANY)
        held_out.append(val)
        preflight(data, ['train', 'val'])
        assert '4 of 20 images are held out' in log.text
        log.clear()
    assert all(val == held_out[0] for val in held_out)


def test_augmented_copies_of_a_photo_stay_in_one_split(tmp_path):
    scene = {f'{photo}_jpg.rf.{copy}': TRAIN['b'] for photo in 'abcde' for copy in range(3)}
    val = scene_of(load_data(write_csv(tmp_path, {'train': scene})), 'val')
    assert len(val) == 3
    assert len({stem[0] for stem in val}) == 1


def test_a_lone_file_named_for_scoring_is_scored_whole(tmp_path):
    write_csv(tmp_path)
    assert scene_of(load_data(tmp_path / 'val.csv'), 'test') == VAL
    assert 'test' not in load_data(tmp_path / 'train.csv').splits


def test_val_data_may_be_in_another_format(tmp_path):
    write_images(tmp_path / 'one', TRAIN)
    file = write(tmp_path / 'one/boxes.json', json.dumps(coco_dict(TRAIN, ['dog', 'cat'])))
    other = write_voc(tmp_path / 'two', {'val': VAL})
    assert scenes_of(load_data(file, val_data=other)) == SPLITS
    assert perfect_ap(file, val_data=other) == pytest.approx(1)


def test_one_image_in_two_splits_is_logged(tmp_path, log):
    write_csv(tmp_path, {'train': TRAIN, 'val': VAL | {'a': TRAIN['a']}})
    preflight(load_data(tmp_path), ['train', 'val'])
    assert 'a.jpg is also in train' in log.text


def test_several_formats_need_a_choice(tmp_path):
    write_yolo(write_voc(tmp_path))
    with pytest.raises(UserError, match='several formats: voc .*, yolo .* --format'):
        load_data(tmp_path)
    assert scenes_of(load_data(tmp_path, format='yolo')) == SPLITS


def test_other_files_in_the_folder_are_not_taken_for_annotations(tmp_path):
    write(write_voc(tmp_path) / 'results.csv', 'epoch,a,b,c,d,e\n1,2,3,4,5,6\n')
    write(tmp_path / 'metrics.json', '{"coco/bbox_mAP": 0.5}')
    write(tmp_path / 'hyp.yaml', 'lr: 0.1')
    assert load_data(tmp_path).format == 'voc'


def test_paths_that_hold_no_usable_data(tmp_path):
    with pytest.raises(UserError, match='no data at .*--data demo'):
        load_data(tmp_path / 'gone')
    with pytest.raises(UserError, match='Found no annotations'):
        load_data(tmp_path)
    with pytest.raises(UserError, match='Unpack an archive'):
        load_data(write(tmp_path / 'data.zip', 'PK'))
    write(tmp_path / 'one.csv', csv_text({'a': TRAIN['a']}))
    write_image(tmp_path / 'a.jpg')
    with pytest.raises(UserError, match='too few images'):
        preflight(load_data(tmp_path), ['train', 'val'])
    write(tmp_path / 'two.csv', csv_text(VAL))
    with pytest.raises(UserError, match='several annotation files'):
        load_data(tmp_path)


def test_data_is_parsed_once_until_it_changes(tmp_path):
    data = load_data(write_csv(tmp_path))
    assert load_data(str(tmp_path)) is data
    write(tmp_path / 'val.csv', csv_text({'e': VAL['e']}))
    assert scene_of(load_data(tmp_path), 'val') == {'e': VAL['e']}


@every_format
def test_limit_on_boxes(tmp_path, format, monkeypatch):
    monkeypatch.setattr(limits, 'MAX_BOXES_PER_IMAGE', 1)
    with pytest.raises(UserError, match='a.jpg has more boxes than the limit'):
        load_data(WRITERS[format](tmp_path))


@pytest.mark.parametrize(
    ('name', 'limit'),
    [('a.json', 16 << 30), ('a.csv', 16 << 30), ('a.xml', 64 << 20), ('a.yaml', 4 << 20)],
)
def test_limit_on_file_size(tmp_path, name, limit):
    with open(tmp_path / name, 'wb') as file:
        file.truncate(limit + 1)  # Sparse, so it takes no room.
    with pytest.raises(UserError, match=f'{name} is .* over the limit'):
        load_data(tmp_path / name)
    (tmp_path / name).unlink()
