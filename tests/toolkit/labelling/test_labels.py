import json
import shutil
import tracemalloc
from pathlib import Path
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
import yaml
from globox import Annotation, AnnotationSet
from helpers.cameras import save_heic
from helpers.deploy import picture, read_predictions, save_lively_model, save_picture, table
from PIL import Image, ImageOps

from retina_plugin import UserError, save_predictions
from retina_plugin.data.labels.loading import load_data
from retina_plugin.runtime.images.raster import open_raster
from retina_plugin.toolkit.labelling import copies

pytestmark = pytest.mark.filterwarnings('ignore:The cap of', 'ignore:No scaling')

FORMATS = ['yolo', 'coco', 'voc', 'cvat', 'label-studio']
CLASSES = ['no', '<b> & "R&D": #1', '$image πουλί']
# What each input is called in the data set.
NAMES = {
    'a/x.jpg': 'a_x.jpg',
    'b/x.jpg': 'b_x.jpg',
    'turned.jpg': 'turned.jpg',
    'test.tif': 'test.png',
    'classes.png': 'classes_2.png',
    "#1 & 'é' 5%.png": "_1 & 'é' 5%.png",
    'blank.png': 'blank.png',
}


@pytest.fixture(scope='module')
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp('model') / 'model.pth'
    return save_lively_model(path, classes=CLASSES, thresholds=dict.fromkeys(CLASSES, 0.5))


@pytest.fixture(scope='module')
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp('photos')
    for seed, name in enumerate(NAMES):
        save_picture(folder / name, seed)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(picture(2)).save(folder / 'turned.jpg', exif=exif)
    Image.new('RGB', (96, 64), (124, 116, 104)).save(folder / 'blank.png')
    return folder


def predict(model, inputs, out, format, **more):
    save_predictions(model, inputs, out, labels=format, no_pictures=True, **more)
    return out / 'labels'


def predicted(out):
    scene = {name: [] for name in NAMES.values()}
    for row in read_predictions(out):
        x, y, width, height = row['bbox']
        scene[NAMES[row['file_name']]].append((row['category_name'], x, y, x + width, y + height))
    return scene


def read_back(folder):
    data = load_data(folder)
    [split] = data.given.values()
    scene = {Path(path).name: [] for path in split.images.path}
    for image, label, box in zip(split.boxes.image, split.boxes.label, split.boxes.xyxy):
        scene[Path(split.images.path[image]).name].append((data.classes[label], *box))
    assert data.model_labelled and (split.boxes.score == 1).all()
    return scene


def read_by_globox(folder, format):
    if format == 'yolo':
        names = yaml.safe_load((folder / 'data.yaml').read_bytes())['names']
        found = AnnotationSet()
        for line in (folder / 'train.txt').read_text('utf-8').splitlines():
            image = folder / line
            labels = folder / Path(line.replace('/images/', '/labels/')).with_suffix('.txt')
            how = dict(image_id=image.name, image_size=Image.open(image).size)
            found.add(Annotation.from_yolo_v5(labels, **how))
        found.map_labels({str(id): name for id, name in names.items()})
    elif format == 'coco':
        found = AnnotationSet.from_coco(folder / 'annotations/instances_default.json')
    elif format == 'voc':
        assert json.loads((folder / 'dataset_meta.json').read_bytes())['labels'] == CLASSES
        found = AnnotationSet.from_pascal_voc(folder / 'Annotations')
    else:
        found = AnnotationSet.from_cvat(folder / 'annotations.xml')
    return {one.image_id: [(box.label, *box.ltrb) for box in one.boxes] for one in found}


def read_as_label_studio_documents(folder):
    """Percentages of the image that the browser is served, in classes that the config offers."""
    config, scene = ElementTree.parse(folder / 'label_config.xml'), {}
    control = config.find('RectangleLabels')
    offered = [one.get('alias') or one.get('value') for one in control]
    assert offered == CLASSES and not any('$' in one.get('value') for one in control)
    for task in json.loads((folder / 'tasks.json').read_bytes()):
        url = urlsplit(task['data'][config.find('Image').get('value')[1:]])
        assert url.path == '/data/local-files/' and 'annotations' not in task
        image = folder / parse_qs(url.query)['d'][0]
        scene[image.name], size = [], Image.open(image).size
        for region in task['predictions'][0]['result']:
            assert (region['from_name'], region['to_name']) == tuple(control.attrib.values())
            value = region['value']
            x, y, width, height = (
                np.multiply([value[k] for k in ('x', 'y', 'width', 'height')], size * 2) / 100
            )
            scene[image.name].append((*value['rectanglelabels'], x, y, x + width, y + height))
    return scene


def assert_same(scene, expected):
    assert scene.keys() == expected.keys()
    for name, boxes in expected.items():
        assert [box[0] for box in scene[name]] == [box[0] for box in boxes]
        np.testing.assert_allclose([b[1:] for b in scene[name]], [b[1:] for b in boxes], atol=1e-3)


@pytest.mark.parametrize('format', FORMATS)
def test_a_moved_data_set_gives_the_predicted_boxes_least_sure_first(
    model, photos, tmp_path, format
):
    out = tmp_path / 'out'
    folder = Path(shutil.move(predict(model, photos, out, format), tmp_path / 'moved'))
    expected = predicted(out)
    assert expected['turned.jpg'] and not expected['blank.png']
    assert {box[0] for boxes in expected.values() for box in boxes} == set(CLASSES)
    assert_same(scene := read_back(folder), expected)
    assert list(scene) == [NAMES[row[0]] for row in table(out / 'uncertainty.csv')[1:]]
    is_theirs = format == 'label-studio'
    assert_same(
        read_as_label_studio_documents(folder) if is_theirs else read_by_globox(folder, format),
        expected,
    )


def test_copies_are_upright_for_a_tool_that_ignores_tags(model, photos, tmp_path):
    images = predict(model, photos, tmp_path, 'cvat') / 'images'
    upright = ImageOps.exif_transpose(Image.open(photos / 'turned.jpg'))
    copy = Image.open(images / 'turned.jpg')
    assert not copy.getexif() and np.abs(np.array(copy, int) - upright).mean() < 3
    assert (images / 'a_x.jpg').read_bytes() == (photos / 'a/x.jpg').read_bytes()
    np.testing.assert_array_equal(Image.open(images / 'test.png'), Image.open(photos / 'test.tif'))


def test_frames_pages_and_other_formats_become_pictures(model, tmp_path, capsys):
    av, inputs = pytest.importorskip('av'), tmp_path / 'in'
    inputs.mkdir()
    with av.open(str(inputs / 'clip.mp4'), 'w') as file:
        stream = file.add_stream('h264', 25, width=120, height=90)
        for seed in range(3):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture(seed), 'rgb24')))
        file.mux(stream.encode())
    pages = [Image.fromarray(picture(seed)) for seed in range(3)]
    pages[0].save(inputs / 'scan.tif', save_all=True, append_images=pages[1:])
    save_heic(inputs / 'phone.heic', picture(0, 128, 64), quarter_turns=1)
    tifffile.imwrite(inputs / 'deep.tif', picture(1).astype(np.uint16) << 8)
    folder = predict(model, inputs, tmp_path / 'out', 'coco', frame_step=2)
    scene = read_back(folder)
    frames = {
        f'{name}_00000{n}.{kind}'
        for n in (0, 2)
        for name, kind in (('clip', 'jpg'), ('scan', 'png'))
    }
    assert scene.keys() == {'phone.jpg', 'deep.png', *frames}
    assert sum(map(len, scene.values())) == len(read_predictions(tmp_path / 'out'))
    shown = {name: Image.open(folder / 'images/default' / name) for name in scene}
    assert shown['phone.jpg'].size == (64, 128)
    np.testing.assert_array_equal(shown['scan_000002.png'], picture(2))
    np.testing.assert_array_equal(shown['deep.png'], picture(1))
    assert 'such as deep.tif as the 8-bit RGB' in capsys.readouterr().err


@pytest.mark.parametrize('format', FORMATS[1:])
def test_the_labels_of_a_converted_image_fit_its_original(model, tmp_path, format):
    original = save_picture(tmp_path / 'scans/a.tif')
    folder = predict(model, original, tmp_path / 'out', format)
    [split] = load_data(folder, images=tmp_path / 'scans').given.values()
    assert split.images.path.tolist() == [original] and len(split.boxes.label)


def test_an_image_too_large_to_show_is_copied_a_tile_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, '_TILE', 64)
    monkeypatch.setattr(copies, 'SHOWN_PIXELS', 1000)
    path, pixels = str(tmp_path / 'map.tif'), picture(0, 1000, 1010)
    tifffile.imwrite(path, pixels, tile=(64, 64), description='Taken at 51.5 N')
    raster = open_raster(path)
    tracemalloc.start()
    copy = copies.save_copy(path, raster, tmp_path / 'copy')
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < pixels.nbytes / 3 and b'51.5 N' not in copy.read_bytes()
    np.testing.assert_array_equal(Image.open(copy), pixels)


def test_a_label_studio_task_scores_lower_the_less_sure_the_model_is(model, photos, tmp_path):
    tasks = json.loads(
        (predict(model, photos, tmp_path, 'label-studio') / 'tasks.json').read_bytes()
    )
    doubts = [float(row[1]) for row in table(tmp_path / 'uncertainty.csv')[1:]]
    scores = [task['predictions'][0]['score'] for task in tasks]
    assert scores == pytest.approx([1 / (1 + doubt) for doubt in doubts], abs=1e-6)
    assert scores == sorted(scores) and scores[0] < scores[-1] == 1


def test_our_predictions_are_not_labels_once_label_studio_has_exported_them(
    model, photos, tmp_path
):
    folder = predict(model, photos, tmp_path, 'label-studio')
    tasks = [dict(one, annotations=[]) for one in json.loads((folder / 'tasks.json').read_bytes())]
    tasks[0]['annotations'] = tasks[0]['predictions']
    (export := folder / 'export.json').write_text(json.dumps(tasks))
    data = load_data(export)
    assert len(data.given['all']) == 1 and not data.model_labelled


def test_labels_corrected_in_place_move_aside_whole_for_the_next_round(model, tmp_path, capsys):
    save_picture(tmp_path / 'a.jpg')
    predict(model, tmp_path, tmp_path, 'voc')
    folder = predict(model, tmp_path, tmp_path, 'yolo')  # Nothing was corrected, so it is replaced.
    first = read_back(folder)
    assert list(first) == ['a.jpg'] and not (folder / 'JPEGImages').exists()
    for round in (1, 2):
        (folder / 'labels/train/a.txt').write_text(f'0 0.5 0.5 0.{round} 0.5\n')
        save_predictions(model, tmp_path, tmp_path, no_pictures=True)  # It leaves labels alone.
        assert read_back(predict(model, tmp_path, tmp_path, 'yolo')) == first
        assert f'it is now {folder}_{round}.' in capsys.readouterr().err
    assert_same(read_back(tmp_path / 'labels_1'), {'a.jpg': [('no', 54, 22.5, 66, 67.5)]})
    assert_same(read_back(tmp_path / 'labels_2'), {'a.jpg': [('no', 48, 22.5, 72, 67.5)]})


def test_label_studios_rounds_share_a_folder_and_each_export_keeps_its_images(model, tmp_path):
    def submit(folder, name):
        tasks = json.loads((folder / 'tasks.json').read_bytes())
        done = [dict(task, annotations=task['predictions']) for task in tasks]
        (folder / name).write_text(json.dumps(done))

    def images_of(export):
        [split] = load_data(export).given.values()
        return {Path(path).name: Path(path).read_bytes() for path in split.images.path}

    def card(name, seeds):
        paths = [
            save_picture(tmp_path / name / f'{stem}.jpg', seed) for stem, seed in seeds.items()
        ]
        return [Path(path).read_bytes() for path in paths]

    a, b, c = card('first', dict(a=0, b=1, c=2))
    folder = predict(model, tmp_path / 'first', tmp_path / 'out', 'label-studio')
    submit(folder, 'round_1.json')
    _, other_b, d = card('second', dict(a=0, b=3, d=4))
    for _ in range(2):
        predict(model, tmp_path / 'second', tmp_path / 'out', 'label-studio')
    submit(folder, 'round_2.json')
    assert images_of(folder / 'round_1.json') == {'a.jpg': a, 'b.jpg': b, 'c.jpg': c}
    assert images_of(folder / 'round_2.json') == {'a.jpg': a, 'b_2.jpg': other_b, 'd.jpg': d}
    assert len(list((folder / 'images').iterdir())) == 5


def test_the_users_own_folder_of_labels_is_refused(model, tmp_path):
    image = save_picture(tmp_path / 'a.jpg')
    (tmp_path / 'labels').mkdir()
    (tmp_path / 'labels/a.txt').write_text('mine')
    with pytest.raises(UserError, match='labels is in the way'):
        predict(model, image, tmp_path, 'yolo')
    assert sorted(path.name for path in tmp_path.rglob('*')) == ['a.jpg', 'a.txt', 'labels']
