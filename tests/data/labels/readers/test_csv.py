import re

import pytest
from helpers.datasets import (
    SPLITS,
    TRAIN,
    VAL,
    csv_text,
    found,
    perfect_ap,
    scenes_of,
    write,
    write_csv,
    write_images,
)

from retina_plugin.data.labels.loading import load_data
from retina_plugin.errors import UserError

CLEAN = csv_text(TRAIN, 'images/')
HEADER = 'path,x1,y1,x2,y2,class\n'


def european(text):
    return re.sub(r'(\d)\.(\d)', r'\1,\2', text.replace(',', ';'))


def table(header, row, background):
    rows = [row(f'{stem}.jpg', *box) for stem, boxes in TRAIN.items() for box in boxes]
    return '\n'.join([header, *(','.join(map(str, cells)) for cells in rows), background])


AWKWARD = {
    'clean': CLEAN,
    'header': HEADER + CLEAN,
    'BOM and CRLF': '\ufeff' + (HEADER + CLEAN).replace('\n', '\r\n'),
    'semicolons': european(CLEAN),
    'semicolons, three decimals': european(CLEAN.replace('10.25', '10.250')),
    'separator line': 'sep=;\n' + european(HEADER + CLEAN),
    'tabs': CLEAN.replace(',', '\t'),
    'title': 'Pets, March,,,,\n,,,,,\n' + CLEAN,
    'title and header': 'Pets\n\n' + HEADER + CLEAN,
    'total': HEADER + CLEAN + 'Total,54.5,28.25,156,150,\n',
    'empty rows': CLEAN.replace('\n', '\n,,,,,\n\n'),
    'empty columns': ''.join(f',{line},\n' for line in CLEAN.splitlines()),
    'spaces': CLEAN.replace(',', ' , '),
    'quotes': re.sub('[^,\n]+', r'"\g<0>"', CLEAN),
    'letter case': HEADER.upper() + CLEAN.replace('images/a.jpg', 'Images/A.JPG'),
    'backslashes': CLEAN.replace('/', '\\'),
    'another machine': CLEAN.replace('images/', 'C:\\Users\\me\\images\\'),
    'bare names': CLEAN.replace('images/', ''),
    'joined files': ''.join(HEADER + line + '\n' for line in CLEAN.splitlines()),
    'TensorFlow': table(
        'filename,width,height,class,xmin,ymin,xmax,ymax',
        lambda path, *box: (path, 80, 64, *box),
        'c.jpg,80,64',
    ),
    'any order': table(
        'Label,Y Max,X Max,note,Y Min,X Min,Image Path',
        lambda path, name, x1, y1, x2, y2: (name, y2, x2, 'ok', y1, x1, path),
        ',,,,,,c.jpg',
    ),
    'corner and size': table(
        'image,x,y,width,height,label',
        lambda path, name, x1, y1, x2, y2: (path, x1, y1, x2 - x1, y2 - y1, name),
        'c.jpg',
    ),
    'centre and size': table(
        'image,x_center,y_center,w,h,label',
        lambda path, name, a, b, c, d: (path, (a + c) / 2, (b + d) / 2, c - a, d - b, name),
        'c.jpg',
    ),
    'from zero': 'path,x0,y0,x1,y1,class\n' + CLEAN,
}


@pytest.mark.parametrize('text', AWKWARD.values(), ids=AWKWARD)
def test_awkward_files_read_as_clean_ones(tmp_path, text):
    write(write_csv(tmp_path) / 'train.csv', text)
    data = load_data(tmp_path)
    assert scenes_of(data) == SPLITS
    assert not found(data.findings, 'size_mismatch') + found(data.findings, 'missing_image')
    assert perfect_ap(tmp_path, TRAIN, 'train') == pytest.approx(1)


def test_class_names_stay_text(tmp_path):
    scene = {'a': [(name, 1, 2, 30, 40) for name in ('NA', '1', '01', 'None', 'a', 'A')]}
    data = load_data(write_csv(tmp_path, {'train': scene, 'val': scene}))
    assert data.classes == ['01', '1', 'A', 'NA', 'None', 'a']


@pytest.mark.parametrize(
    'text',
    ['cat,2\nfox,1\ndog,0\n', 'cat,2.0\nfox,1.0\ndog,0.0\n', 'id;name\n0;dog\n1;fox\n2;cat\n'],
)
def test_class_map_gives_the_order(tmp_path, text):
    write(write_csv(tmp_path) / 'classes.csv', text)
    data = load_data(tmp_path)
    assert (data.classes, scenes_of(data)) == (['dog', 'fox', 'cat'], SPLITS)
    write(tmp_path / 'classes.csv', 'cat,0\n')
    with pytest.raises(UserError, match="train.csv, line 2: the class 'dog' is not in"):
        load_data(tmp_path)


@pytest.mark.parametrize('slip', ['cafe\u0301', 'CAFÉ', 'café.', 'ｃａｆé', 'café\xa0'])
def test_one_class_typed_in_two_ways(tmp_path, slip):
    scene = {'a': [(name, 1, 2, 30, 40) for name in (slip, 'café')]}
    assert load_data(write_csv(tmp_path, {'train': scene})).classes == ['café']


def test_a_folder_says_why_its_file_was_not_recognised(tmp_path):
    write(tmp_path / 'boxes.csv', 'filename,xmin,ymin,xmax,class\na.jpg,1,2,30,cat')
    with pytest.raises(UserError, match='boxes.csv has no rows of'):
        load_data(tmp_path)


def test_images_elsewhere(tmp_path):
    file = write(tmp_path / 'labels' / 'boxes.csv', csv_text(TRAIN))
    write_images(tmp_path / 'far' / 'away', TRAIN)
    assert scenes_of(load_data(file, images=tmp_path / 'far' / 'away')) == {'all': TRAIN}


def test_split_column(tmp_path):
    write_images(tmp_path, TRAIN | VAL)
    rows = [f'{split},{row}' for split in SPLITS for row in csv_text(SPLITS[split]).splitlines()]
    write(tmp_path / 'boxes.csv', 'split,' + HEADER + '\n'.join(rows))
    assert scenes_of(load_data(tmp_path)) == SPLITS


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        (CLEAN + 'a.jpg,1,2,x,4,cat', "line 5: 'x' is not a number"),
        (CLEAN + 'a.jpg,1,2,30,40,', 'line 5 needs four coordinates and a class'),
        (CLEAN + ',1,2,30,40,cat', 'line 5 names no image'),
        (CLEAN + 'a.jpg,1,5,2,30,40,cat', 'line 5 has more than 6 columns'),
        (CLEAN + 'a.jpg,"1,234",2,30,40,cat', 'line 5: .* decimals or thousands'),
        (european(CLEAN) + 'a.jpg;1.234;2;30;40;cat', "line 5: '1.234' may have"),
        (CLEAN.replace('cat', '"cat'), 'line 1: a quote'),
        (CLEAN.replace('cat', '"cat', 1).replace(',dog', ',dog"', 1), 'line 1: a quote'),
        ('bild,oben,links,unten,rechts,art\n' + CLEAN, 'no header with those names'),
        ('path,x1,y1,x2,y2,class,class\n' + CLEAN, "two columns headed 'class'"),
        ('a.jpg,0.1,0.1,0.5,0.5,cat', 'line 1: .* normalised'),
        ('', 'it is empty'),
    ],
    ids=range(12),
)
def test_errors_name_the_file_and_the_line(tmp_path, text, message):
    file = write(write_csv(tmp_path) / 'train.csv', text)
    with pytest.raises(UserError, match=f'train.csv.*{message}'):
        load_data(file)


def test_a_split_that_cannot_be_read_is_not_passed_over(tmp_path):
    write(write_csv(tmp_path) / 'val.csv', 'bild,oben,links,unten,rechts,art\n' + csv_text(VAL))
    with pytest.raises(UserError, match='val.csv'):
        load_data(tmp_path)
