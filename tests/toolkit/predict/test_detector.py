import warnings

import cv2
import numpy as np
import pytest
import torch
from helpers.deploy import (
    CLASSES,
    assert_same,
    lively_weights,
    picture,
    save_lively_model,
    save_picture,
    stock_config,
)
from mmdet.apis import inference_detector, init_detector
from PIL import Image
from torchvision.ops import box_iou

from retina_plugin import Detections, Detector
from retina_plugin.errors import UserError
from retina_plugin.toolkit.predict.torch_network import TorchNetwork

pytestmark = pytest.mark.filterwarnings('ignore:The cap of')
STORED = {'cat': 0.5, 'dog': 0.2}


@pytest.fixture(scope='module')
def model(tmp_path_factory):
    return save_lively_model(tmp_path_factory.mktemp('model') / 'model.pth', thresholds=STORED)


@pytest.fixture(scope='module')
def detector(model):
    return Detector(model, threshold='all')


@pytest.mark.parametrize(
    'changes',
    [
        {},
        {'model.data_preprocessor.bgr_to_rgb': False, 'model.test_cfg.min_bbox_size': 20},
        {'test_dataloader.dataset.pipeline.1.keep_ratio': False},
        {'model.test_cfg.nms': dict(type='soft_nms', method='gaussian')},
        {'model.test_cfg.nms.class_agnostic': True},
    ],
)
def test_a_stock_checkpoint_gives_what_mmdetection_gives(tmp_path, changes):
    cfg, config, checkpoint = stock_config(changes), tmp_path / 'c.py', str(tmp_path / 'zoo.pth')
    cfg.dump(config)
    torch.save(dict(state_dict=lively_weights(cfg.model), meta=dict(CLASSES=CLASSES)), checkpoint)
    path = save_picture(tmp_path / 'a.png', 1, 131, 203)
    stock = init_detector(cfg, checkpoint, palette='random', device='cpu')
    expected = inference_detector(stock, path).pred_instances.numpy()
    found = Detector(checkpoint, config=config, threshold='all', max_detections=100)(path)
    assert_same(found, Detections(expected.bboxes, expected.scores, expected.labels))
    assert found.names == [CLASSES[label] for label in found.labels]
    with pytest.raises(UserError, match='--config'):
        Detector(checkpoint)


def test_results_do_not_depend_on_batching(model, detector):
    sizes = [(120, 90), (90, 120), (120, 90), (300, 40), (1, 1), (120, 90), (2000, 3)]
    images = [picture(seed, *size) for seed, size in enumerate(sizes)]
    alone = Detector(model, threshold='all', batch_size=1)
    for image, found in zip(images, detector(images), strict=True):
        assert_same(found, alone(image))


def test_paths_arrays_and_pil_images_agree(tmp_path, detector):
    path, rgb = save_picture(tmp_path / 'a.png'), picture(0)
    expected = detector(path)
    for image in (tmp_path / 'a.png', rgb, Image.fromarray(rgb).convert('RGBA')):
        assert_same(detector(image), expected)
    assert_same(detector(cv2.imread(path)[..., ::-1]), expected)
    assert not np.array_equal(detector(cv2.imread(path)).scores, expected.scores)


def test_turned_grey_and_sixteen_bit_images_agree_with_their_files(tmp_path, detector):
    exif, grey = Image.Exif(), picture(0)[..., 0]
    exif[0x0112] = 6
    Image.fromarray(np.rot90(grey)).save(tmp_path / 'turned.png', exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / 'deep.png')
    for name in ('turned.png', 'deep.png'):
        assert_same(detector(tmp_path / name), detector(grey))
        assert_same(detector(Image.open(tmp_path / name)), detector(grey))


@pytest.mark.parametrize(
    ('image', 'message'),
    [
        (np.zeros((9, 9, 3)), 'uint8'),
        (np.zeros((3, 9, 9), np.uint8), 'channels last'),
        (np.zeros((0, 9, 3), np.uint8), r'\(0, 9, 3\)'),
        (torch.zeros(9, 9, 3), 'Tensor'),
        (None, 'NoneType'),
        ('absent.jpg', 'absent.jpg'),
    ],
)
def test_what_is_not_clearly_an_image_is_refused(detector, image, message):
    with pytest.raises(UserError, match=message):
        detector(image)


@pytest.mark.parametrize(
    ('options', 'lowest'),
    [
        ({}, [0.5, 0.2, 0.3]),
        (dict(threshold=0.4), [0.4, 0.4, 0.4]),
        (dict(class_thresholds={'cat': 0.25}), [0.25, 0.2, 0.3]),
    ],
)
def test_stored_thresholds_are_the_default(model, detector, options, lowest):
    everything = detector(picture(0))
    expected = everything.select(everything.scores >= np.array(lowest)[everything.labels])
    assert everything.scores[-1] < 0.2
    assert_same(Detector(model, multi_label=True, **options)(picture(0)), expected)


def test_a_threshold_under_the_configs_is_followed(tmp_path):
    shy = save_lively_model(tmp_path / 'shy.pth', bias=-10)
    assert Detector(shy, threshold='all')(picture(0)).boxes.shape == (0, 4)
    assert len(Detector(shy, threshold=0.0001)(picture(0))) > 10


def test_class_agnostic_nms_leaves_no_overlap_between_classes(model, detector):
    def most_overlap(found):
        return box_iou(*[torch.from_numpy(found.boxes)] * 2).triu(1).max()

    agnostic = Detector(model, threshold='all', class_agnostic=True)
    assert most_overlap(agnostic(picture(0))) <= 0.5 < most_overlap(detector(picture(0)))


def finds(monkeypatch, boxes, scores):
    found = Detections(np.float32(boxes), np.float32(scores), np.zeros(len(scores), np.int64))
    monkeypatch.setattr(TorchNetwork, '__call__', lambda *_: [found])


def test_soft_nms_lowers_an_overlapping_score(model, monkeypatch):
    finds(monkeypatch, [[0, 0, 10, 10], [0, 0, 10, 6]], [0.9, 0.8])
    image = picture(0, 96, 64)
    assert Detector(model, threshold=0.3)(image).scores == pytest.approx([0.9])
    assert Detector(model, threshold=0.3, soft_nms=True)(image).scores == pytest.approx([0.9, 0.32])
    assert Detector(model, threshold=0.4, soft_nms=True)(image).scores == pytest.approx([0.9])


def test_the_cap_warns_only_when_it_cuts_off_a_confident_box(model, monkeypatch):
    finds(monkeypatch, [[x, 0, x + 5, 5] for x in (0, 10, 20)], [0.9, 0.8, 0.1])
    with pytest.warns(UserWarning, match='cap of 1 '):
        assert Detector(model, threshold='all', max_detections=1)(picture(0)).capped
    with warnings.catch_warnings():
        warnings.simplefilter('error')
        assert len(Detector(model, threshold='all', max_detections=2)(picture(0))) == 2


def test_running_out_of_candidates_counts_as_capped_and_a_higher_cap_cures_it(tmp_path):
    few = stock_config({'model.test_cfg.nms_pre': 3})
    model = save_lively_model(tmp_path / 'model.pth', few)
    before, after = Detector(model, max_detections=100)(picture(0)), Detector(model)(picture(0))
    assert before.capped and not after.capped and len(before) < len(after) < 100


def test_tiles_find_each_object_once_in_the_images_pixels(model, monkeypatch):
    def bright_patches(network, images, decoding):
        for image in images:
            stats = cv2.connectedComponentsWithStats(np.uint8(image[..., 0] > 127))[2][1:]
            boxes = np.float32(np.c_[stats[:, :2], stats[:, :2] + stats[:, 2:4]])
            yield Detections(boxes, np.ones(len(boxes), np.float32), np.zeros(len(boxes), np.int64))

    monkeypatch.setattr(TorchNetwork, '__call__', bright_patches)
    image = np.zeros((700, 1000, 3), np.uint8)
    objects = [[x, y, x + 30, y + 24] for x in range(0, 970, 56) for y in range(0, 500, 52)]
    objects.append([100, 560, 900, 700])
    for x1, y1, x2, y2 in objects:
        image[y1:y2, x1:x2] = 255
    found = Detector(model, tile=128)(image)
    assert len(found) == len(objects) > 100 and not found.capped
    assert np.abs(np.array(objects)[:, None] - found.boxes).max(axis=2).min(axis=1).max() <= 2


def test_an_image_within_one_tile_gives_the_untiled_result(model, detector):
    tiled = Detector(model, threshold='all', tile=128)
    assert_same(tiled(picture(0)), detector(picture(0)))


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(threshold=50), '0 to 1'),
        (dict(threshold=float('nan')), '0 to 1'),
        (dict(class_thresholds={'Cow': 0.5}), 'Cow'),
        (dict(nms_iou=50), '0 to 1'),
        (dict(tile=8), 'from 32'),
        (dict(tile=100, overlap=100), 'overlap'),
        (dict(tile=100, overlap=0.25), 'in pixels'),
        (dict(overlap=10), 'tile size'),
        (dict(max_detections=10**9), '10,000'),
        (dict(batch_size=0), 'batch-size'),
        (dict(treshold=0.5), "Did you mean 'threshold'"),
        (dict(device='cuda:99'), 'cuda:99'),
    ],
)
def test_bad_options_are_refused(model, options, message):
    with pytest.raises(UserError, match=message):
        Detector(model, **options)


@pytest.mark.parametrize(
    ('step', 'message'),
    [
        (dict(type='RandomFlip', prob=0.5), 'RandomFlip'),
        (dict(type='Resize', scale_factor=1e6), 'scale_factor'),
        (dict(type='Resize', scale=(10**6, 10**6)), '16384'),
        (dict(type='LoadImageFromFile', color_type='grayscale'), 'color_type'),
    ],
)
def test_a_pipeline_that_would_not_be_followed_is_refused_by_name(tmp_path, step, message):
    cfg = stock_config()
    cfg.test_dataloader.dataset.pipeline[1] = step
    with pytest.raises(UserError, match=message):
        Detector(save_lively_model(tmp_path / 'model.pth', cfg))


@pytest.mark.parametrize('place', ['nms', 'neck', 'pipeline'])
def test_a_model_file_is_never_run_as_code(tmp_path, model, place):
    marker, content = tmp_path / 'ran', torch.load(model)
    config, call = content['config'], dict(type='os.mkdir', path=str(marker))
    if place == 'nms':
        config['model']['test_cfg']['nms']['type'] = f'__import__("os").mkdir({str(marker)!r})'
    elif place == 'neck':
        config['model']['neck'] = call
    else:
        config['test_pipeline'].insert(1, call)
    torch.save(content, tmp_path / 'model.pth')
    with pytest.raises(UserError):
        Detector(tmp_path / 'model.pth')(picture(0))
    assert not marker.exists()
