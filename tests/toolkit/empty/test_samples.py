import numpy as np
import pytest
from PIL import Image

from retina_plugin.toolkit.empty.folders import read_empty
from retina_plugin.toolkit.empty.samples import EmptyDataset, Pick, Views


@pytest.mark.parametrize(
    ('window', 'place'), [(None, (400, 20, 416, 36)), ([256, 0, 512, 256], (144, 20, 160, 36))]
)
def test_a_crop_holds_the_place_of_the_false_alarm(tmp_path, window, place):
    pixels = np.zeros((256, 512, 3), np.uint8)
    pixels[20:36, 400:416] = 255
    Image.fromarray(pixels).save(tmp_path / 'spot.png')
    steps = [
        dict(type='LoadOrientedImage', tile=window and 256),
        dict(type='LoadAnnotations', with_bbox=True),
        dict(type='RandomView', scale=None, crop_size=32, augment='none'),
        dict(type='PackDetInputs'),
    ]
    records, _ = read_empty([tmp_path])
    dataset = EmptyDataset(records=records, pipeline=steps, metainfo=dict(classes=['cat']))
    views = Views(dataset, [[window]])
    np.random.seed(0)
    for sample in (views[Pick(0, place)] for _ in range(5)):
        assert (sample['inputs'][0] == 255).sum() == 16 * 16
        assert not len(sample['data_samples'].gt_instances)
