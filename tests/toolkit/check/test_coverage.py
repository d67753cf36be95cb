import numpy as np
import pytest
import torch
from helpers.datasets import write_coco
from mmdet.models.task_modules import AnchorGenerator, MaxIoUAssigner
from mmengine.structures import InstanceData
from torchvision.ops import box_iou

from retina_plugin.config.catalog import load_config
from retina_plugin.config.resizing import apply_image_size
from retina_plugin.data.labels.loading import load_data
from retina_plugin.errors import UserError
from retina_plugin.toolkit.check.anchor_fit import best_overlaps
from retina_plugin.toolkit.check.coverage import Matcher, Reach

STRIDES = [8, 16, 32, 64, 128]
GENERATOR = AnchorGenerator(STRIDES, [0.5, 1, 2], octave_base_scale=4, scales_per_octave=3)


def anchors_for(height, width):
    grids = [(-(-height // stride), -(-width // stride)) for stride in STRIDES]
    return torch.cat(GENERATOR.grid_priors(grids, device='cpu'))


def test_coverage_is_what_stock_assigns_at_the_input_size(tmp_path):
    # The last box to claim an anchor gets it, so the first of the two small ones has none.
    boxes = [(8, 8, 24, 24), (50, 40, 53, 43), (50, 40, 53, 43)]
    data = load_data(write_coco(tmp_path, {'train': {'a': [('cat', *box) for box in boxes]}}))
    cfg = load_config('mmdet::retinanet/retinanet_r50_fpn_1x_coco.py')
    apply_image_size(cfg, 267)  # Up to 267 x 160, so 80 x 64 becomes 200 x 160, padded to 224.
    coverage = Matcher(cfg).measure(data.given['train'], np.arange(1))
    truth = torch.tensor(boxes) * 2.5
    np.testing.assert_allclose(coverage.boxes, truth)
    assert coverage.reach.tolist() == [Reach.MATCHED, Reach.NONE, Reach.FALLBACK]
    owners = (
        MaxIoUAssigner(0.5, 0.4, min_pos_iou=0)
        .assign(
            InstanceData(priors=anchors_for(160, 224)),
            InstanceData(bboxes=truth, labels=torch.zeros(3, dtype=torch.int64)),
        )
        .gt_inds
    )
    objects, ignore, background = (int(one.sum()) for one in (owners > 0, owners < 0, owners == 0))
    assert coverage.anchors == {'object': objects, 'ignore': ignore, 'background': background}
    assert coverage.prior(2) == pytest.approx(objects / (objects + background) / 2)


def test_the_searchs_shortcut_equals_iou_with_every_anchor():
    rng = np.random.default_rng(0)
    centres, sides = rng.uniform(128, 384, (200, 2)), np.exp(rng.uniform(1, 5.5, (200, 2)))
    boxes = np.hstack([centres - sides / 2, centres + sides / 2])
    expected = box_iou(torch.tensor(boxes), anchors_for(512, 512).double()).amax(1)
    got = best_overlaps(boxes, GENERATOR, GENERATOR.scales.numpy(), GENERATOR.ratios.numpy())
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_a_config_without_anchors_is_refused():
    with pytest.raises(UserError, match='single-stage detector with anchors'):
        Matcher(load_config('mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py'))
