import base64
import csv
import io
from html.parser import HTMLParser

import pytest
from helpers.scoring import A, B, C, evaluation, sample
from PIL import Image

from retina_plugin.toolkit.reports.error_page import write_errors

D, E = [0, 100, 40, 140], [100, 100, 140, 140]


class Page(HTMLParser):
    """Each element's attributes by tag, and all the text."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text = {}, ''
        self.feed(path.read_text(encoding='utf-8'))

    def handle_starttag(self, tag, attrs):
        self.tags.setdefault(tag, []).append(dict(attrs))

    def handle_data(self, data):
        self.text += data


def report(folder, samples, **options):
    page = Page(write_errors(evaluation(samples, **options), folder))
    with open(folder / 'errors.csv', encoding='utf-8-sig', newline='') as file:
        return page, list(csv.reader(file))


def on_picture(path, labelled, found):
    """A black picture, in which box B is red."""
    path.parent.mkdir(exist_ok=True)
    picture = Image.new('RGB', (400, 400))
    picture.paste('red', B)
    picture.save(path, format='PNG')
    return sample(labelled, found) | dict(img_path=str(path))


def test_each_mistake_has_one_row_most_confident_first(tmp_path):
    labelled = [(A, 0), (B, 0), (C, 1), (D, 1)]
    found = [(A, 0, 0.875), (A, 0, 0.5), (B, 1, 0.75), ([200, 0, 240, 10], 1, 0.375)]
    found += [(D, 1, 0.25), (E, 0, 0.4375)]
    samples = [
        on_picture(tmp_path / 'a' / 'x.png', labelled, found),
        on_picture(tmp_path / 'b' / 'x.png', [], [(E, 0, 0.625)]),
    ]
    page, rows = report(tmp_path, samples, thresholds={'cat': 0.5})
    assert rows[0] == ['file_name', 'kind', 'label', 'predicted', 'score', 'x1', 'y1', 'x2', 'y2']
    assert [[*row[:5], [float(x) for x in row[5:]]] for row in rows[1:]] == [
        ['a/x.png', 'wrong_class', 'cat', 'dog', '0.75', B],
        ['b/x.png', 'unlabelled', '', 'cat', '0.625', E],
        ['a/x.png', 'duplicate', 'cat', 'cat', '0.5', A],
        ['a/x.png', 'loose_box', 'dog', 'dog', '0.375', [200, 0, 240, 10]],
        ['a/x.png', 'missed', 'dog', '', '', D],
    ]
    assert [each['data-classes'] for each in page.tags['figure']] == ['1 0', '0', '0 0', '1 1', '1']
    totals = [each['data-totals'] for each in page.tags['option'][:3]]
    assert totals == ['[1, 1, 1, 1, 1]', '[1, 1, 0, 1, 0]', '[1, 0, 1, 0, 1]']

    image, box = page.tags['image'][0], page.tags['rect'][0]
    crop = Image.open(io.BytesIO(base64.b64decode(image['href'].split(',')[1])))
    x, y = (float(box[key]) - float(image[key]) for key in 'xy')
    red = crop.getchannel('R').point(lambda value: value > 127)
    assert red.getbbox() == (x, y, x + 40, y + 40)


def test_names_stay_text(tmp_path):
    classes = ('=cmd()', '</option><script>alert(1)</script>{{ 7 * 7 }}"细胞')
    name = '@"><img src=x onerror=alert(1)>.png'
    samples = [on_picture(tmp_path / name, [(A, 0)], [(A, 1, 0.9)])]
    page, rows = report(tmp_path, samples, classes=classes)
    assert rows[1][:4] == [f"'{name}", 'wrong_class', "'=cmd()", classes[1]]
    assert len(page.tags['script']) == 1 and 'img' not in page.tags
    assert name in page.text and classes[1] in page.text


def test_the_page_is_bounded_and_still_shows_a_rare_class(tmp_path):
    common = on_picture(tmp_path / 'a.png', [], [(A, 0, 0.9)] * 50)
    page, rows = report(tmp_path, [common] * 40 + [common | sample([], [(A, 1, 0.4)])])
    assert len(rows) == 1 + 2001
    assert [each['data-classes'] for each in page.tags['figure']] == ['0'] * 59 + ['1']


@pytest.mark.parametrize('labelled', [[], [(A, 0)]])
def test_no_mistakes_give_an_empty_report(tmp_path, labelled):
    page, rows = report(tmp_path, [sample(labelled, [(*each, 0.9) for each in labelled])])
    assert len(rows) == 1 and 'figure' not in page.tags


def test_an_image_that_has_gone_keeps_its_row(tmp_path):
    page, rows = report(tmp_path, [sample([(A, 0)], []) | dict(img_path=str(tmp_path / 'a.png'))])
    assert rows[1][:2] == ['a.png', 'missed'] and 'could not be read' in page.text
