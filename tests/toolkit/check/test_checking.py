import numpy as np
import pytest
from helpers.datasets import SPLITS, TRAIN, found, write, write_coco, write_csv
from PIL import Image

from retina_plugin import check
from retina_plugin.errors import UserError

WRAPPED = """
_base_ = 'retina_plugin::retinanet_r18_fpn_focal_small.py'
load = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')]
part = dict(type='RetinaDataset', data_root='elsewhere', pipeline=load)
train_dataloader = dict(dataset=dict(
    _delete_=True,
    type='MultiImageMixDataset',
    dataset=dict(type='ConcatDataset', datasets=[part, part]),
    pipeline=[dict(type='Mosaic', img_scale=(80, 64)), dict(type='PackDetInputs')],
))
tested = dict(part, pipeline=_base_.test_pipeline)
test_dataloader = dict(dataset=dict(_delete_=True, type='ConcatDataset', datasets=[tested]))
"""


def photograph(seed):
    """Smooth, as noise would not survive resizing."""
    cells = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(cells).resize((320, 240), Image.Resampling.BICUBIC)


def test_adaptive_matching_gets_no_advice_on_anchors(tmp_path):
    poles = {f'p{i}': [('cat', x + i, 2, x + i + 3, 60) for x in (3, 25, 50)] for i in range(6)}
    write_csv(tmp_path, SPLITS | {'train': poles})
    assert found(check(tmp_path, config='retinanet_r50_fpn_focal').findings, 'poor_coverage')
    checkup = check(tmp_path)
    anchors = checkup.as_dict()['anchors']
    assert (anchors['coverage']['matched'], anchors['suggestion']) == (1, None)
    assert not found(checkup.findings, 'poor_coverage')
    assert repr(checkup).endswith('Training can go ahead.')


def test_a_picture_saved_again_in_another_set_is_found_but_a_changed_scene_is_not(tmp_path):
    box = [('cat', 4, 8, 36, 40)]
    first = write_csv(tmp_path / 'a', {'train': dict(a=box, b=box), 'val': dict(c=box)})
    second = write_csv(tmp_path / 'b', {'train': dict(d=box), 'val': dict(e=box, f=box)})
    for seed, path in enumerate(sorted(tmp_path.rglob('*.jpg'))):
        photograph(seed).save(path)
    photograph(0).resize((200, 200)).save(second / 'images/e.jpg', quality=60)
    changed = photograph(1)
    changed.paste('black', (100, 100, 116, 116))
    changed.save(second / 'images/f.jpg')
    assert found(check([first, second]).findings, 'shared_image') == (
        f'{second / "images/e.jpg"} is a copy of {first / "images/a.jpg"} in train'
    )


def test_a_report_replaces_only_a_report(tmp_path):
    data, page = write_csv(tmp_path / 'data'), write(tmp_path / 'site/index.html', 'My own page')
    with pytest.raises(UserError, match='in the way'):
        check(data, report=page.parent)
    assert page.read_text() == 'My own page'
    with pytest.raises(UserError, match='is an input'):
        check(data, sheet=data / 'images/a.jpg')
    page.unlink()
    for _ in range(2):
        assert check(data, report=page.parent, sheet=page.with_name('a.jpg')).report == page
    assert sorted(path.name for path in page.parent.glob('[!.]*')) == ['a.jpg', 'index.html']


def test_the_sheets_boxes_lie_on_their_objects_under_any_wrappers(tmp_path):
    data = write_coco(tmp_path / 'data', SPLITS | {'train': {'b': TRAIN['b']}})
    image = Image.new('RGB', (80, 64), 'blue')
    image.paste('red', TRAIN['b'][0][1:])
    image.save(data / 'train2017/b.jpg', quality=100, subsampling=0)
    checkup = check(data, config=write(tmp_path / 'wrapped.py', WRAPPED), sheet=tmp_path / 's.png')
    assert checkup.as_dict()['anchors']['input_size'] == 'up to 384 x 288'
    pixels = np.asarray(Image.open(checkup.sheet)).astype(int)
    red, blue = ((np.abs(pixels - colour) < 40).all(2) for colour in ((255, 0, 0), (0, 0, 255)))
    assert min(red.mean(), blue.mean()) > 0.05
    # A line has been drawn wherever the object meets its ground.
    assert not (red[:, :-4] & blue[:, 4:] & (pixels[:, 2:-2, 1] < 20)).any()
