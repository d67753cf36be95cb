import pytest

from retina_plugin.evaluation.headline import headline

COCO = {'coco/bbox_mAP': 0.3114, 'coco/bbox_mAP_50': 0.5, 'coco/bbox_AR': 0.42}


@pytest.mark.parametrize(
    ('metrics', 'line'),
    [
        (COCO | {'val_loss': 0.25}, 'AP 31.1  AP50 50.0  AR 42.0  validation loss 0.250'),
        (
            COCO | {'coco/cap_lifted_for': 1521.0},
            "AP 31.1  AP50 50.0  AR 42.0  (COCO's cap of 100 boxes is lifted: an image has 1,521 "
            'objects)',
        ),
        (
            {'coco/bbox_mAP': 0.069, 'r/bbox_mAP': 1, 'r/bbox_AR': 1, 'r/cap_lifted_for': 101},
            "AP 6.9  r/bbox_mAP 100.0  (COCO's cap of 100 boxes is lifted: an image has 101 "
            'objects)',
        ),
        ({'coco/bbox_mAP': -1}, 'AP undefined'),
        ({'voc/mAP': 0.7, 'own/MAPE': 0.7, 'epoch': 3}, 'voc/mAP 70.0  own/MAPE 0.700'),
    ],
)
def test_ap_and_ar_are_out_of_100_and_a_lifted_cap_is_named(metrics, line):
    assert headline(metrics) == line
