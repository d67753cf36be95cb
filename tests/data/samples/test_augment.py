import numpy as np
import pytest
from mmcv.transforms import Compose
from mmdet.structures.bbox import HorizontalBoxes

from retina_plugin.config.augment import apply_augment
from retina_plugin.config.catalog import load_config
from retina_plugin.data.samples.augment import RandomView
from retina_plugin.errors import UserError


def sample(box=(30, 20, 90, 50), size=(120, 200)):
    """A white box on black, which a view's pixels can be measured against."""
    image = np.zeros((*size, 3), np.uint8)
    image[box[1] : box[3], box[0] : box[2]] = 255
    return dict(
        img=image,
        img_shape=size,
        gt_bboxes=HorizontalBoxes(np.array([box], np.float32)),
        gt_bboxes_labels=np.array([2]),
        gt_ignore_flags=np.array([False]),
    )


def white_box(image):
    rows, columns = np.nonzero(image.min(axis=2) > 127)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize('augment', ['none', 'photo', 'aerial'])
def test_boxes_follow_the_pixels(augment):
    np.random.seed(0)
    view = RandomView((200, 200), 128, stretch=1.3, on_object=1, colour=(0, 0, 0), augment=augment)
    for _ in range(40):
        seen = view(sample())
        assert seen['img'].shape == (128, 128, 3) and seen['gt_bboxes_labels'].tolist() == [2]
        np.testing.assert_allclose(seen['gt_bboxes'].numpy()[0], white_box(seen['img']), atol=0.51)


def test_a_sliver_is_an_ignore_region_and_an_unseen_box_is_dropped():
    np.random.seed(0)
    view, outcomes = RandomView(None, 40, on_object=0, augment='none'), set()
    for _ in range(200):
        seen = view(sample((30, 20, 60, 50), (80, 100)))
        share = (seen['img'][..., 0] == 255).sum() / 900
        wanted = [] if share == 0 else [bool(share < 0.3)]
        assert seen['gt_ignore_flags'].tolist() == wanted
        outcomes.add(tuple(wanted))
    assert len(outcomes) == 3


def poses(config, augment):
    """How many of the square's eight flips and turns the training pipeline shows."""
    cfg = load_config(config)
    apply_augment(cfg, augment)
    steps = cfg.train_dataloader.dataset.pipeline[2:-1]
    for step in steps:
        if step['type'] == 'RandomView':
            step.update(scale=None, crop_size=64, zoom=(1, 1), stretch=1, colour=(0, 0, 0))
        elif step['type'] == 'Resize':
            step.update(scale=(64, 64))
    np.random.seed(0)
    views = [Compose(steps)(sample((4, 8, 28, 16), (64, 64))) for _ in range(80)]
    assert all(view['gt_bboxes'].numpy()[0].tolist() == white_box(view['img']) for view in views)
    return {tuple(white_box(view['img'])) for view in views}


@pytest.mark.parametrize(
    'config', ['retinanet_r18_fpn_focal_photo', 'retinanet_r18_fpn_focal_small']
)
def test_photo_never_turns_a_picture_over_and_aerial_turns_it_every_way(config):
    assert poses(config, 'none') == {(4, 8, 28, 16)}
    assert poses(config, 'photo') == {(4, 8, 28, 16), (36, 8, 60, 16)}
    assert len(poses(config, 'aerial')) == 8


def test_none_refuses_a_random_step_that_it_does_not_know():
    with pytest.raises(UserError, match='RandomResize'):
        apply_augment(
            load_config('mmdet::retinanet/retinanet_r50_fpn_ms-640-800-3x_coco.py'), 'none'
        )
