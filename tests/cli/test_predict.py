import csv
import os
import shutil
import threading
import weakref
from math import ceil

import numpy as np
import pytest
from helpers.deploy import read_predictions, save_lively_model, save_picture, table
from PIL import Image
from pycocotools.coco import COCO

from retina_plugin import Detections, Detector
from retina_plugin.commands.cli import main
from retina_plugin.data.labels.loading import load_data
from retina_plugin.data.samples.dataset import RetinaDataset
from retina_plugin.toolkit.predict import reading
from retina_plugin.toolkit.predict.journal import Journal
from retina_plugin.toolkit.predict.pictures import folder_names
from retina_plugin.toolkit.predict.torch_network import TorchNetwork

CLASSES = ['=1+1', 'red, "ripe"', 'πουλί [/b]']


@pytest.fixture(scope='module')
def model(tmp_path_factory):
    return save_lively_model(tmp_path_factory.mktemp('model') / 'model.pth', classes=CLASSES)


@pytest.fixture
def predict(model, tmp_path):
    def run(*args, out=tmp_path / 'out'):
        return main(['predict', model, *map(str, args), '--out', str(out)])

    return run


def names_in(folder):
    return list(dict.fromkeys(row['file_name'] for row in read_predictions(folder)))


def drawn_in(folder):
    root = folder / 'drawn'
    return sorted(path.relative_to(root).as_posix() for path in root.rglob('*') if path.is_file())


def test_predictions_are_the_detectors_as_corner_and_size(tmp_path, model, predict):
    path = save_picture(tmp_path / 'in' / 'a.jpg', 0, 300, 170)
    assert predict(tmp_path / 'in') == 0
    rows, found = read_predictions(tmp_path / 'out'), Detector(model)(path)
    assert len(rows) == len(found) > 0
    for row, (x1, y1, x2, y2), score, label in zip(rows, found.boxes, found.scores, found.labels):
        assert row == dict(
            file_name='a.jpg',
            bbox=pytest.approx([x1, y1, x2 - x1, y2 - y1], abs=0.011),
            score=pytest.approx(score, abs=1e-6),
            category_id=label,
            category_name=CLASSES[label],
        )
    assert Image.open(tmp_path / 'out' / 'drawn' / 'a.jpg').width == 768


def test_files_folders_and_globs_give_each_image_once_under_its_own_name(tmp_path, predict):
    names = ['[x]/a.png', 'b/a.JPG', 'b/a.png', 'b/deep/a.bmp', 'b/deep/a.bmp.jpg', 'c/a.png']
    for seed, name in enumerate(names):
        save_picture(tmp_path / 'in' / name, seed)
    for other in ('b/notes.txt', 'b/._a.png', 'c/notes.txt'):
        (tmp_path / 'in' / other).write_text('not an image')
    given = [tmp_path / 'in' / each for each in ('[x]/a.png', 'b', 'c/*', 'b/a.png')]
    assert predict(*given) == 0
    assert names_in(tmp_path / 'out') == names
    assert drawn_in(tmp_path / 'out') == sorted({*names, 'b/deep/a.bmp.jpg.jpg'} - {names[3]})


def test_unreadable_images_are_named_and_skipped(tmp_path, predict, capsys):
    folder = tmp_path / 'in'
    for name in ('a.jpg', 'z.jpg'):
        save_picture(folder / name)
    bad = {'empty.png': b'', 'cut.jpg': (folder / 'a.jpg').read_bytes()[:900], 'new.heic': b'ftyp'}
    for name, content in bad.items():
        (folder / name).write_bytes(content)
    (folder / 'link.jpg').symlink_to('gone.jpg')
    assert predict(folder) == 3
    warnings = capsys.readouterr().err
    assert all(name in warnings for name in [*bad, 'link.jpg']) and '4 of 6' in warnings
    assert names_in(tmp_path / 'out') == drawn_in(tmp_path / 'out') == ['a.jpg', 'z.jpg']

    assert predict(folder / 'cut.jpg') == 1
    assert names_in(tmp_path / 'out') == ['a.jpg', 'z.jpg']


@pytest.mark.parametrize('name', ['absent.jpg', '*.png', '.'])
def test_an_input_with_no_images_is_an_error(tmp_path, predict, capsys, name):
    assert predict(tmp_path / name) == 1
    assert 'no images at' in capsys.readouterr().err and not (tmp_path / 'out').exists()


def test_outputs_among_the_inputs_are_neither_read_nor_written_over_them(tmp_path, predict, capsys):
    save_picture(tmp_path / 'a.png')
    before = (tmp_path / 'a.png').read_bytes()
    for _ in range(2):
        assert predict(tmp_path, out=tmp_path) == 0
    assert names_in(tmp_path) == ['a.png'] and (tmp_path / 'a.png').read_bytes() == before
    assert predict(tmp_path / 'drawn', out=tmp_path) == 1
    assert 'another --out' in capsys.readouterr().err


def test_an_image_with_nothing_in_it_gives_an_empty_list(tmp_path, predict, capsys):
    assert predict(save_picture(tmp_path / 'a.png'), '--threshold', 1, '--no-pictures') == 0
    assert read_predictions(tmp_path / 'out') == [] and drawn_in(tmp_path / 'out') == []
    assert '--threshold all' in capsys.readouterr().out


def test_options_reach_the_detector(tmp_path, model, predict, capsys):
    path = save_picture(tmp_path / 'a.png', 0, 200, 150)
    flags = '--tile 100 --overlap 40 --soft-nms --class-agnostic --max-detections 3 --threshold .2'
    assert predict(path, *flags.split(), '--class-threshold', '=1+1=0.9') == 0
    assert 'cap of 3 detections' in capsys.readouterr().err
    options = dict(tile=100, overlap=40, soft_nms=True, class_agnostic=True, max_detections=3)
    (found,) = Detector(model, threshold=0.2, class_thresholds={'=1+1': 0.9}, **options).stream(
        [path]
    )
    scores = [row['score'] for row in read_predictions(tmp_path / 'out')]
    assert len(scores) > 3 and scores == pytest.approx(found.scores, abs=1e-6)


def test_the_csv_holds_no_formula(tmp_path, predict):
    assert predict(save_picture(tmp_path / '@a;b.png'), '--csv', '--threshold', 'all') == 0
    with open(tmp_path / 'out' / 'predictions.csv', encoding='utf-8-sig', newline='') as file:
        rows = list(csv.DictReader(file))
    assert {row['file_name'] for row in rows} == {"'@a;b.png"}
    assert {row['category_name'] for row in rows} == {"'=1+1", *CLASSES[1:]}
    for row, expected in zip(rows, read_predictions(tmp_path / 'out'), strict=True):
        numbers = [float(row[key]) for key in ('x', 'y', 'width', 'height', 'score')]
        assert numbers == [*expected['bbox'], expected['score']]


def test_a_file_name_that_is_not_utf8_survives(tmp_path, predict):
    name = os.fsdecode(b'caf\xe9.png')
    try:
        save_picture(tmp_path / 'in' / name)
    except OSError:
        pytest.skip('This file system takes only UTF-8 names.')
    assert predict(tmp_path / 'in', '--csv', '--coco') == 0
    assert names_in(tmp_path / 'out') == [name]


def test_pseudo_labels_are_read_back_as_objects_and_ignore_regions(tmp_path, model, predict):
    for seed, name in enumerate(['a/x.png', 'b/x.png']):
        save_picture(tmp_path / 'in' / name, seed)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(tmp_path / 'in/a/x.png').save(tmp_path / 'in/turned.jpg', exif=exif)
    assert predict(tmp_path / 'in', '--coco') == 0
    moved = shutil.move(tmp_path / 'out', tmp_path / 'moved')
    annotations = COCO(moved / 'pseudo_labels.json').anns.values()
    for crowd, (low, high) in enumerate([(0.3, 1), (0.15, 0.3)]):
        scores = [each['model_score'] for each in annotations if each['iscrowd'] == crowd]
        assert low <= min(scores) < 0.5 and max(scores) < high
    data = load_data(moved)
    assert data.classes == CLASSES and 'model_score' not in repr(list(data.findings))

    dataset = RetinaDataset(moved / 'pseudo_labels.json', split='all', test_mode=True)
    assert len(dataset) == 3
    for info in map(dataset.get_data_info, range(3)):
        name = os.path.relpath(info['img_path'], tmp_path / 'in')
        rows = [row for row in read_predictions(moved) if row['file_name'] == name]
        assert (info['width'], info['height']) == ((90, 120) if 'turned' in name else (120, 90))
        objects = [each for each in info['instances'] if not each['ignore_flag']]
        assert 0 < len(objects) == len(rows) < len(info['instances'])
        for instance, row in zip(objects, rows):
            x, y, width, height = row['bbox']
            assert instance['bbox'] == pytest.approx([x, y, x + width, y + height], abs=1e-3)
            assert (instance['score'], instance['bbox_label']) == (1, row['category_id'])


def test_images_are_ranked_by_how_near_their_boxes_are_to_the_threshold(
    tmp_path, predict, monkeypatch
):
    scores = dict(a=[0.9, 0.8, 0.7], b=[], c=[0.4, 0.3], d=[0.55, 0.1])
    for name in scores:
        save_picture(tmp_path / 'in' / f'{name}.png')
    results = (
        Detections(
            np.float32([[x, 0, x + 9, 9] for x in (0, 20, 40)])[: len(each)],
            np.float32(each),
            np.zeros(len(each), int),
        )
        for each in scores.values()
    )
    monkeypatch.setattr(TorchNetwork, '__call__', lambda *_: [next(results)])
    assert predict(tmp_path / 'in', '--threshold', 0.4, '--batch-size', 1, '--counts') == 0
    assert table(tmp_path / 'out' / 'uncertainty.csv')[1:] == [
        ['c.png', '1.5', '1', '1'],
        ['d.png', '0.25', '1', '0'],
        ['a.png', '0.0', '3', '0'],
        ['b.png', '0.0', '0', '0'],
    ]
    assert table(tmp_path / 'out' / 'counts.csv') == [
        ['file_name', "'=1+1", *CLASSES[1:]],
        *([f'{name}.png', count, '0', '0'] for name, count in zip('abcd', '3011')),
    ]


def test_crops_hold_each_boxs_pixels_and_follow_the_last_run(tmp_path, predict):
    pixels = np.asarray(Image.open(save_picture(tmp_path / 'a.png')))
    folders, sizes = ['=1+1', 'red, _ripe_', 'πουλί [_b]'], []
    for threshold in (0.2, 0.4):
        assert predict(tmp_path, '--crops', '--threshold', threshold, out=tmp_path) == 0
        rows = read_predictions(tmp_path)
        sizes.append(len(rows))
        assert names_in(tmp_path) == ['a.png']
        assert len(list((tmp_path / 'crops').rglob('*.png'))) == len(rows)
        for number, row in enumerate(rows):
            x, y, width, height = row['bbox']
            rows_and_columns = np.s_[
                int(y) : ceil(y + height - 1e-6), int(x) : ceil(x + width - 1e-6)
            ]
            crop = Image.open(
                tmp_path / 'crops' / folders[row['category_id']] / f'a.png_{number}.png'
            )
            np.testing.assert_array_equal(crop, pixels[rows_and_columns])
    assert sizes[0] > sizes[1] > 0


def test_every_class_gets_a_folder_of_its_own_inside_crops():
    classes = ['..', '../up', '/root', 'a\\b', 'Cat', 'cat', 'nul', 'dot.', '', 'é' * 300]
    expected = ['__', '_._up', '_root', 'a_b', 'Cat', 'cat_5', '_nul', 'dot_', '_', 'é' * 50]
    assert folder_names(classes) == expected


@pytest.mark.parametrize(
    'name', ['drawn/a.png', 'predictions.json', 'counts.csv', 'uncertainty.csv']
)
def test_a_file_that_predict_did_not_write_is_left_alone(tmp_path, predict, capsys, name):
    image, theirs = save_picture(tmp_path / 'a.png'), tmp_path / 'out' / name
    theirs.parent.mkdir(parents=True)
    theirs.write_text('mine')
    assert predict(image, '--counts') == 1
    assert theirs.read_text() == 'mine' and name in capsys.readouterr().err


def test_an_input_among_the_crops_is_left_alone(tmp_path, predict, capsys):
    assert predict(save_picture(tmp_path / 'out' / 'crops' / 'a.png'), '--crops') == 1
    assert 'is an input' in capsys.readouterr().err


def test_only_a_few_images_are_held_in_memory(tmp_path, predict, monkeypatch):
    for number in range(30):
        save_picture(tmp_path / 'in' / f'{number}.jpg')
    monkeypatch.setattr('os.cpu_count', lambda: 1)
    images, backdrops = weakref.WeakSet(), weakref.WeakValueDictionary()
    held, real = [], reading.backdrop

    def watched(image, **limits):
        picture = real(image, **limits)
        held.append((len(images), len(backdrops)))
        images.add(image)
        backdrops[len(held)] = picture
        return picture

    monkeypatch.setattr(reading, 'backdrop', watched)
    assert predict(tmp_path / 'in', '--batch-size', 2) == 0
    most_images, most_backdrops = np.max(held, axis=0)
    assert len(held) == 30 and most_images == 0 and most_backdrops <= 9


def test_images_are_read_and_saved_while_the_network_runs(tmp_path, predict, monkeypatch):
    for number in range(3):
        save_picture(tmp_path / 'in' / f'{number}.jpg')
    last_is_read, first_is_saved = threading.Event(), threading.Event()
    events = iter([last_is_read, first_is_saved, first_is_saved])

    def open_raster(path, *args, real=reading.open_raster):
        if path.endswith('2.jpg'):
            last_is_read.set()
        return real(path, *args)

    def add(*args, real=Journal.add):
        real(*args)
        first_is_saved.set()

    def network(*args, real=TorchNetwork.__call__):
        assert next(events).wait(30)
        return real(*args)

    monkeypatch.setattr(reading, 'open_raster', open_raster)
    monkeypatch.setattr(Journal, 'add', add)
    monkeypatch.setattr(TorchNetwork, '__call__', network)
    assert predict(tmp_path / 'in', '--batch-size', 1) == 0


@pytest.mark.parametrize(('flags', 'width'), [([], 1600), (['--tile', 1600], 3200)])
def test_a_large_photo_is_drawn_at_half_size_unless_it_is_tiled(tmp_path, predict, flags, width):
    assert predict(save_picture(tmp_path / 'a.jpg', 0, 3200, 100), *flags) == 0
    assert Image.open(tmp_path / 'out/drawn/a.jpg').width == width


def test_pseudo_labels_can_be_trained_on(tmp_path, predict, tiny_config):
    for number in range(6):
        save_picture(tmp_path / 'in' / f'{number}.png', number)
    assert predict(tmp_path / 'in', '--coco', '--no-pictures') == 0
    flags = ['--data', tmp_path / 'out' / 'pseudo_labels.json', '--work-dir', tmp_path / 'run']
    assert main(['train', *map(str, [tiny_config, *flags]), '--epochs', '1']) == 0
    assert Detector(tmp_path / 'run' / 'model.pth').classes == CLASSES
