import pytest
from helpers.datasets import SIZE, TRAIN, VAL, found, scene_of, scenes_of, write, write_image

from retina_plugin.data.labels.loading import load_data
from retina_plugin.data.labels.records import Kind
from retina_plugin.errors import UserError

LABELS = '<label><name>dog</name></label><label><name>cat</name><type>rectangle</type></label>'
LABELS += '<label><name>night</name><type>tag</type></label>'


def box(name, x1, y1, x2, y2, more='', inside=''):
    return f'<box label="{name}" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}" {more}>{inside}</box>'


def image(name, shapes, more=''):
    return (
        f'<image id="0" name="{name}" width="{SIZE[0]}" height="{SIZE[1]}" {more}>{shapes}</image>'
    )


def save(folder, body, meta='task'):
    head = f'<version>1.1</version><meta><{meta}><labels>{LABELS}</labels></{meta}></meta>'
    text = f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>{head}{body}</annotations>'
    return write(folder / 'annotations.xml', text)


def test_a_projects_subsets_are_its_splits(tmp_path):
    body = ''
    for subset, scene in (('Train', TRAIN), ('Validation', VAL)):
        for stem, boxes in scene.items():
            write_image(tmp_path / 'images' / subset / f'{stem}.jpg')
            body += image(f'{stem}.jpg', ''.join(box(*one) for one in boxes), f'subset="{subset}"')
    for path in (save(tmp_path, body, 'project'), tmp_path):
        data = load_data(path)
        assert (data.format, data.classes) == ('cvat', ['dog', 'cat'])
        assert scenes_of(data) == {'train': TRAIN, 'val': VAL}


def test_each_shape_gives_the_box_around_it(tmp_path):
    write_image(tmp_path / 'images/frame_000000.PNG')
    shapes = [
        box('cat', 10, 20, 50, 30, 'rotation="90.00"'),
        '<ellipse label="cat" cx="40" cy="30" rx="20" ry="5" rotation="90"/>',
        '<mask label="cat" rle="0, 12" left="3" top="4" width="4" height="3"/>',
        '<polygon label="dog" points="1,2;9,2;9,8" group_id="1"/>',
        '<polygon label="dog" points="20,20;30,20;30,40" group_id="1"/>',
        box('dog', 1, 1, 9, 9, inside='<attribute name="iscrowd">true</attribute>'),
        '<points label="dog" points="5,5"/><tag label="night"/>',
    ]
    data = load_data(save(tmp_path, image('frame_000000', ''.join(shapes))))
    cats = [('cat', 25, 5, 35, 45), ('cat', 35, 10, 45, 50), ('cat', 3, 4, 7, 7)]
    dogs = [('dog', 1, 2, 30, 40), ('dog', 1, 1, 9, 9)]
    assert scene_of(data, 'all') == {'frame_000000': cats + dogs}
    assert data.splits['all'].boxes.kind.tolist() == [Kind.OBJECT] * 4 + [Kind.CROWD]
    assert found(data.findings, 'rotated_box').endswith('shape 1 of frame_000000')
    assert found(data.findings, 'boxless_object').endswith('shape 7 of frame_000000')
    assert 'night' in found(data.findings, 'unread')


@pytest.mark.parametrize(
    ('body', 'message'),
    [
        ('<track id="0" label="cat"><box frame="0"/></track>', 'video.*"CVAT for images 1.1"'),
        (image('a.jpg', box('cat', 1, 'two', 3, 4)), "shape 1 of a.jpg, ytl: 'two' is not a"),
        (image('a.jpg', box('', 1, 2, 3, 4)), 'shape 1 of a.jpg has no class'),
        (image('a.jpg', '<polygon label="cat" points="1,5,2,5;3,4"/>'), 'expected points'),
        ('<image', 'not valid XML'),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, body, message):
    save(tmp_path, body)
    with pytest.raises(UserError, match=message):
        load_data(tmp_path)
