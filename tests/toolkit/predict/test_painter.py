import numpy as np
import pytest
from PIL import Image, ImageDraw

from retina_plugin import Detections
from retina_plugin.errors import UserError
from retina_plugin.toolkit.predict.painter import Painter, backdrop
from retina_plugin.toolkit.predict.pixels import open_image


def draw(boxes, name='cat', size=(192, 192)):
    count = len(boxes)
    found = Detections(np.float32(boxes).reshape(-1, 4), np.full(count, 0.5), np.zeros(count, int))
    grey = np.full((size[1], size[0], 3), 128, np.uint8)
    return np.asarray(Painter([name]).draw(backdrop(open_image(grey)), found, size))


@pytest.fixture
def tags(monkeypatch):
    """The text and the rectangle of each label that is drawn."""
    drawn, real = [], ImageDraw.ImageDraw.text

    def text(pen, xy, words, *, font, anchor, **options):
        drawn.append((words, pen.textbbox(xy, words, font, anchor)))
        real(pen, xy, words, font=font, anchor=anchor, **options)

    monkeypatch.setattr(ImageDraw.ImageDraw, 'text', text)
    return drawn


@pytest.mark.parametrize(
    ('size', 'expected'),
    [((192, 96), (768, 384)), ((1000, 900), (1000, 900)), ((8192, 1), (4096, 1))],
)
def test_pictures_are_neither_tiny_nor_huge(size, expected):
    assert backdrop(open_image(np.zeros((size[1], size[0], 3), np.uint8))).size == expected


def test_a_box_is_drawn_where_the_object_is():
    picture = draw([[50, 60, 100, 120]])
    assert picture[400, 200].tolist() == picture[480, 300].tolist() == [255, 110, 156]
    assert (picture[260:460, 220:380] == 128).all() and (picture[490:] == 128).all()
    assert (draw([]) == 128).all()


def test_labels_stay_inside_the_picture_and_off_one_another(tags):
    corners = [[0, 0, 9, 9], [183, 0, 192, 9], [183, 183, 192, 192], [0, 0, 192, 192]]
    assert draw(corners + [[80, 80, 99, 99]] * 2).shape == (768, 768, 3)
    ink = np.zeros((768, 768), int)
    for _, rectangle in tags:
        x1, y1, x2, y2 = map(int, rectangle)
        assert min(x1, y1) >= 0 and max(x2, y2) <= 768
        ink[y1:y2, x1:x2] += 1
    assert len(tags) == 6 and ink.max() == 1


def test_a_key_stands_in_for_labels_that_have_no_room(tags):
    assert draw([[80, 80, 90, 90]] * 40).shape[0] > 768
    assert tags[-1][0] == 'cat (40)'


@pytest.mark.parametrize('names', [('γάτα', 'πάπι'), ('кот', 'пёс'), ('חתול', 'ברוז'), ('é', 'ő')])
def test_other_scripts_are_drawn_as_letters_not_as_boxes(names):
    first, second = (draw([[50, 60, 100, 120]], name) for name in names)
    assert (first != second).any()


def test_a_name_that_no_font_covers_is_given_by_number(tags, monkeypatch):
    monkeypatch.setattr('matplotlib.font_manager.fontManager.ttflist', [])
    assert Painter(['cat', '猫猫猫']).unwritable == ['猫猫猫']
    draw([[50, 60, 100, 120]], '猫猫猫')
    assert tags[0][0] == '#0 0.50'


def test_a_font_that_is_not_one_is_named(tmp_path):
    Image.new('L', (1, 1)).save(tmp_path / 'font.ttf', 'PNG')
    for name in ('font.ttf', 'absent.ttf'):
        with pytest.raises(UserError, match=name):
            Painter(['cat'], str(tmp_path / name))
