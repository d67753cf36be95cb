"""A photo's time and position go into the tables and the map layer, and nowhere else."""

import json

import numpy as np
import pytest
from helpers.deploy import picture, save_lively_model, save_picture, table
from PIL import Image
from PIL.TiffImagePlugin import IFDRational

from retina_plugin import save_predictions
from retina_plugin.toolkit.predict.exif import read_shot

pytestmark = pytest.mark.filterwarnings('ignore:The cap of')
SYDNEY = {1: 'S', 2: (33.0, 51.0, 36.0), 3: 'E', 4: (151.0, 12.0, 36.0)}  # -33.86, 151.21
DAWN = {0x9003: '2024:05:01 06:30:15'}


@pytest.fixture(scope='module')
def model(tmp_path_factory):
    return save_lively_model(tmp_path_factory.mktemp('model') / 'model.pth')


def save_photo(path, gps=SYDNEY, time=DAWN, turn=1, **options):
    exif = Image.Exif()
    exif[0x0112] = turn
    exif[0x8769], exif[0x8825] = time, gps
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(picture(0)).save(path, exif=exif.tobytes(), **options)
    return str(path)


@pytest.mark.parametrize('suffix', ['.jpg', '.png', '.webp', '.tif'])
def test_each_formats_tags_are_read(tmp_path, suffix):
    assert read_shot(save_photo(tmp_path / f'a{suffix}')) == ('2024-05-01T06:30:15', -33.86, 151.21)


@pytest.mark.parametrize(
    ('gps', 'expected'),
    [
        ({1: 'N', 2: (0.0, 30.0, 0.0), 3: 'W', 4: (0.0, 7.5, 0.0)}, (0.5, -0.125)),
        ({1: 'N', 2: (0.0, 0.0, 0.0), 3: 'E', 4: (36.8, 0.0, 0.0)}, (0, 36.8)),
        ({1: 'N', 2: (0.0, 0.0, 0.0), 3: 'E', 4: (0.0, 0.0, 0.0)}, (None, None)),
        ({**SYDNEY, 2: (IFDRational(0, 0),) * 3}, (None, None)),
        ({**SYDNEY, 9: 'V'}, (None, None)),
        ({**SYDNEY, 2: (133.0, 0.0, 0.0)}, (None, None)),
        ({2: SYDNEY[2], 4: SYDNEY[4]}, (None, None)),
    ],
    ids=['west', 'equator', 'zeros', '0/0', 'void', 'off the Earth', 'no hemisphere'],
)
def test_a_position_is_given_only_where_the_camera_had_one(tmp_path, gps, expected):
    assert read_shot(save_photo(tmp_path / 'a.jpg', gps)) == ('2024-05-01T06:30:15', *expected)


@pytest.mark.parametrize(
    ('time', 'expected'),
    [
        ({**DAWN, 0x9011: '+10:00'}, '2024-05-01T06:30:15+10:00'),
        ({0x9003: '0000:00:00 00:00:00', 0x9004: '2023/12/31 23:59:59\0'}, '2023-12-31T23:59:59'),
        ({0x9003: '    :  :     :  :  '}, None),
    ],
)
def test_the_time_is_the_cameras_own(tmp_path, time, expected):
    assert read_shot(save_photo(tmp_path / 'a.jpg', time=time)).taken_at == expected


def test_the_tables_and_the_map_say_when_and_where(tmp_path, model, capsys):
    save_photo(tmp_path / 'in/a.jpg')
    save_photo(tmp_path / 'in/b.jpg', gps={})
    save_picture(tmp_path / 'in/c.png')
    out = tmp_path / 'out'
    save_predictions(model, tmp_path / 'in', out, counts=True, csv=True, geojson=True)
    header, a, b, c = table(out / 'counts.csv')
    assert header == ['file_name', 'cat', 'dog', 'πουλί', 'taken_at', 'latitude', 'longitude']
    assert a[4:] == ['2024-05-01T06:30:15', '-33.86', '151.21']
    assert b[4:] == ['2024-05-01T06:30:15', '', ''] and c[4:] == ['', '', '']
    assert [row[-3:] for row in table(out / 'predictions.csv')[:2]] == [header[4:], a[4:]]
    (point,) = json.loads((out / 'predictions.geojson').read_bytes())['features']
    assert point['geometry'] == dict(type='Point', coordinates=[151.21, -33.86])
    counts = dict(zip(header[1:4], map(int, a[1:4])))
    assert point['properties'] == dict(file_name='a.jpg', taken_at=a[4], **counts)
    assert sum(counts.values()) and 'leaves out 2 images' in capsys.readouterr().err


def test_no_picture_or_label_holds_a_position(tmp_path, model):
    folder, secret = tmp_path / 'in', b'33,51.6S'
    save_photo(folder / 'plain.jpg', xmp=secret, comment=secret)
    save_photo(folder / 'progressive.jpg', progressive=True)
    with open(save_photo(folder / 'with_clip.jpg'), 'ab') as file:
        file.write(b'ftypmp42' + secret)
    save_photo(folder / 'turned.jpg', turn=6)
    for name in ('drawing.png', 'scan.tif', 'web.webp'):
        save_photo(folder / name)
    out = tmp_path / 'out'
    save_predictions(model, folder, out, crops=True, coco=True, labels='cvat', threshold=0.6)
    files = [path for path in out.rglob('[!.]*') if path.is_file()]
    pictures = [path for path in files if path.suffix in ('.jpg', '.png')]
    assert {path.relative_to(out).parts[0] for path in pictures} == {'drawn', 'crops', 'labels'}
    assert not any(Image.open(path).getexif() for path in pictures)
    assert not any(secret in path.read_bytes() or b'151.21' in path.read_bytes() for path in files)
    for name in ('plain.jpg', 'progressive.jpg', 'with_clip.jpg', 'drawing.png'):
        copy = out / 'labels/images' / name
        np.testing.assert_array_equal(Image.open(copy), Image.open(folder / name))
