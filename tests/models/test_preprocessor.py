import numpy as np
import pytest
import torch
from helpers.waiting import reads
from mmdet.models import DetDataPreprocessor
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.structures.mask import BitmapMasks
from mmengine.structures import BaseDataElement, InstanceData, PixelData

from retina_plugin.benchmarking.operations import operations_of
from retina_plugin.models import BatchedDetDataPreprocessor
from retina_plugin.ops.fast.paths import gpu_path

USUAL = dict(mean=[124, 116, 104], std=[58.4, 57.1, 57.4], bgr_to_rgb=True, pad_size_divisor=32)
SETTINGS = [
    USUAL,
    {},
    dict(mean=[100.0], std=[3.0], pad_value=114, boxtype2tensor=False),
    dict(USUAL, pad_mask=True, pad_seg=True),
    dict(USUAL, batch_augments=[dict(type='BatchFixedSizePad', size=(96, 96))]),
]


def batch(sizes=((40, 64), (33, 20), (7, 50)), dtype=torch.uint8):
    samples = []
    for count, size in enumerate(sizes):
        sample = DetDataSample(metainfo=dict(img_shape=size))
        sample.gt_instances = InstanceData(
            bboxes=HorizontalBoxes(torch.rand(count, 4)),
            labels=torch.arange(count),
            masks=BitmapMasks(np.ones((count, *size), np.uint8), *size),
        )
        sample.ignored_instances = InstanceData(bboxes=torch.rand(4, 2).T)
        sample.gt_sem_seg = PixelData(sem_seg=torch.randint(9, (1, *size)).byte())
        samples.append(sample)
    images = [torch.randint(256, (*size, 3)).to(dtype).permute(2, 0, 1) for size in sizes]
    return dict(inputs=images, data_samples=samples)


def described(value):
    if isinstance(value, dict | BaseDataElement):
        items = value.items() if isinstance(value, dict) else value.all_items()
        return type(value), {key: described(part) for key, part in items}
    if isinstance(value, list):
        return [*map(described, value)]
    if isinstance(value, HorizontalBoxes | BitmapMasks):
        return type(value), described(vars(value))
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.dtype, value.device, value.shape, value.tolist()
    return value


def assert_stocks(settings, data, device='cpu'):
    before = described(data)
    wanted = DetDataPreprocessor(**settings).to(device)(data, True)
    on_cpu = DetDataPreprocessor(**settings)(data, True)
    with gpu_path():
        found = BatchedDetDataPreprocessor(**settings).to(device)(data, True)
    assert described(found) == described(wanted)
    assert described(BatchedDetDataPreprocessor(**settings)(data, True)) == described(on_cpu)
    assert described(data) == before


@pytest.mark.parametrize('device', ['cpu', pytest.param('cuda', marks=pytest.mark.gpu)])
@pytest.mark.parametrize('settings', SETTINGS)
def test_it_gives_stocks_batch_to_the_bit(settings, device):
    for data in (batch(), batch(dtype=torch.float32), batch([(32, 64)] * 2)):
        assert_stocks(settings, data, device)
        data['inputs'] = [image.contiguous() for image in data['inputs']]
        assert_stocks(settings, data, device)


def test_what_it_does_not_cover_goes_stocks_way():
    data = batch([(8, 8)] * 2)
    first, second = data['inputs']
    for inputs in (torch.stack([first, second]), [first, second / 7], [first[:1], second[:1]]):
        assert_stocks(dict(pad_size_divisor=5), {**data, 'inputs': inputs})
    assert_stocks(USUAL, dict(inputs=[first]))


def test_an_override_is_called_and_a_gradient_reaches_the_pixels():
    class Blank(BatchedDetDataPreprocessor):
        def cast_data(self, data):
            return data * 0 if torch.is_tensor(data) else super().cast_data(data)

    pixels = torch.ones(3, 4, 4, requires_grad=True)
    with gpu_path():
        assert not Blank()(batch())['inputs'].any()
        BatchedDetDataPreprocessor()(dict(inputs=[pixels]))['inputs'].sum().backward()
    assert pixels.grad.all()


def test_an_image_adds_no_copy_to_the_device_and_nothing_is_read():
    prepare = BatchedDetDataPreprocessor(**USUAL).to('meta')
    few, many = (batch([(20, 30), (30, 20)] * pairs) for pairs in (1, 8))
    with reads() as found:
        assert prepare(many, True)['data_samples'][3].gt_instances.labels.is_meta
    assert not found
    few, many = (operations_of(lambda data=data: prepare(data, True)) for data in (few, many))
    assert few['_to_copy'] == many['_to_copy'] == 6  # The pixels, four dtypes and a cast.
