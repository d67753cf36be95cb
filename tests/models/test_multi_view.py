"""`MultiViewRetinaNet`."""

import numpy as np
import pytest
import torch
from helpers.deploy import assert_same, picture, save_lively_model, stock_config
from helpers.detectors import narrow
from helpers.engine import CLASSES, write_coco
from mmdet.structures import DetDataSample
from mmengine import load
from mmengine.structures import InstanceData

import retina_plugin as rp
from retina_plugin import Detections
from retina_plugin.config.catalog import load_config
from retina_plugin.errors import UserError
from retina_plugin.modelfile.file import load_model

pytestmark = pytest.mark.filterwarnings('ignore:The cap of')


def config(**settings):
    return stock_config({'model': dict(type='MultiViewRetinaNet', **settings)})


def build(tmp_path, cfg):
    return load_model(save_lively_model(tmp_path / 'model.pth', cfg)).build()


def sample(height, width, factors=(1, 1)):
    return DetDataSample(metainfo=dict(img_shape=(height, width), scale_factor=factors))


def bright_patch(features, samples, rescale):
    """A head that boxes the bright pixels, given them as its features."""
    found = []
    for image, one in zip(features, samples):
        assert image.shape[1] % 32 == image.shape[2] % 32 == 0
        places = (image[0] > 0.5).nonzero().flip(1)
        box = torch.cat([places.amin(0), places.amax(0) + 1])[None].float()
        box /= torch.tensor(one.scale_factor * 2) if rescale else 1
        found.append(InstanceData(bboxes=box, scores=torch.ones(1), labels=torch.zeros(1).long()))
    return found


@pytest.mark.parametrize('rescale', [True, False])
def test_every_view_finds_an_object_in_the_same_place(tmp_path, rescale):
    model = build(tmp_path, config(zooms=[0.5], mirrored_zooms=[1, 1.25, 2]))
    model.extract_feat, model.bbox_head.predict = lambda images: images, bright_patch
    images = torch.zeros(2, 3, 96, 128)
    images[0, :, 8:40, 16:36] = images[1, :, 24:48, 40:60] = 1
    samples = [sample(72, 104, (0.5, 0.25)), sample(88, 64)]
    first, second = (each.pred_instances for each in model.predict(images, samples, rescale))
    wanted = [32, 32, 72, 160] if rescale else [16, 8, 36, 40]
    assert first.bboxes.tolist() == [pytest.approx(wanted)] and first.scores.tolist() == [1]
    assert second.bboxes.tolist() == [pytest.approx([40, 24, 60, 48])]


def test_a_mirrored_image_gives_mirrored_boxes(tmp_path):
    model = save_lively_model(tmp_path / 'model.pth', config(mirrored_zooms=[1]))
    detector, image = rp.Detector(model, threshold=0.1), picture(0, 96, 64)
    found, mirrored = detector(image), detector(image[:, ::-1].copy())
    boxes = np.abs([96, 0, 96, 0] - mirrored.boxes[:, [2, 1, 0, 3]])
    assert len(found) > 3
    assert_same(found, Detections(boxes, mirrored.scores, mirrored.labels))


def test_with_no_other_view_it_is_stock(tmp_path):
    stock, ours = stock_config(), config(mirrored_zooms=[])
    for cfg in (stock, ours):
        cfg.model.test_cfg.update(nms_pre=100_000, nms=dict(type='nms', iou_threshold=0.6))
    found = [
        rp.Detector(save_lively_model(tmp_path / 'model.pth', cfg), threshold='all')(picture(1))
        for cfg in (ours, stock)
    ]
    assert len(found[0]) > 3
    assert_same(*found)


@pytest.mark.parametrize(
    'option', [dict(nms_iou=0.3), dict(class_agnostic=True), dict(max_detections=3)], ids=str
)
def test_the_users_nms_and_cap_change_no_joined_score(tmp_path, option):
    model = save_lively_model(tmp_path / 'model.pth', config())
    joined, kept = (
        rp.Detector(model, threshold=0.1, **each)(picture(0)) for each in (dict(nms_iou=1), option)
    )
    assert len(kept) >= 3 and kept.scores[0] == joined.scores[0]
    assert set(kept.scores) < set(joined.scores)


def test_other_views_than_the_thresholds_were_chosen_with_are_warned_of(tmp_path, recwarn):
    path = save_lively_model(tmp_path / 'model.pth', config(zooms=(2,)), thresholds={'cat': 0.5})
    load_model(path, config(zooms=[2]))
    assert not [each for each in recwarn if 'thresholds' in str(each.message)]
    for other in (stock_config(), config(zooms=[0.5])):
        with pytest.warns(UserWarning, match='chosen with .* several views'):
            load_model(path, other)


def test_predict_gives_the_boxes_that_test_scores(tmp_path):
    cfg = config()
    cfg.model.bbox_head.num_classes = len(CLASSES)
    model = save_lively_model(tmp_path / 'model.pth', cfg, list(CLASSES))
    out = tmp_path / 'all.pkl'
    rp.evaluate(model, data=write_coco(tmp_path / 'data'), work_dir=tmp_path, out=out, batch_size=2)
    detector = rp.Detector(model, threshold='all')
    scored = load(out)
    assert sum(len(image['pred_instances']['scores']) for image in scored) > 3
    for image in scored:
        instances = image['pred_instances']
        expected = Detections(*(instances[key].numpy() for key in ('bboxes', 'scores', 'labels')))
        found = detector(image['img_path'])
        # Where no image is crowded, `test` keeps only the 100 best boxes, as COCO does.
        within_cap = Detections(found.boxes[:100], found.scores[:100], found.labels[:100])
        assert_same(within_cap, expected)


def test_the_validation_loss_is_that_of_the_image_as_it_is(tmp_path, tiny_config):
    data, losses = write_coco(tmp_path / 'data'), []
    cfg = load_config(tiny_config)
    for kind in ('ChannelsLastRetinaNet', 'MultiViewRetinaNet'):
        cfg.model.type = kind
        cfg.dump(path := tmp_path / f'{kind}.py')
        run = rp.train(path, data=data, epochs=1, seed=0, work_dir=tmp_path / kind)
        losses.append(run.metrics['val_loss'])
    assert losses[0] == pytest.approx(losses[1])


def test_export_refuses_it(tmp_path):
    with pytest.raises(rp.UserError, match='several views.*--teacher'):
        rp.export(save_lively_model(tmp_path / 'model.pth', config()), tmp_path / 'model.onnx')
    assert not (tmp_path / 'model.onnx').exists()


@pytest.mark.parametrize('zooms', [1.25, [0], [100], ['big'], [float('nan')]], ids=str)
def test_a_bad_zoom_is_refused(tmp_path, zooms):
    with pytest.raises(rp.UserError, match='lists of numbers'):
        build(tmp_path, config(zooms=zooms))


def test_a_threshold_from_the_prior_is_refused_only_while_the_prior_is_uncounted():
    changes = {'model.type': 'MultiViewRetinaNet', 'model.test_cfg.score_thr': 'prior'}
    model, _ = narrow('retinanet_r50_fpn_focal', changes)
    assert model.bbox_head.test_cfg.score_thr == pytest.approx(80 * 0.01)
    with pytest.raises(UserError, match='needs a number'):
        narrow('retinanet_r50_fpn_focal', {**changes, 'model.bbox_head.prior_prob': 'data'})
