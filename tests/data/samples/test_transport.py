import sys

import numpy as np
import pytest
import torch
from mmdet.datasets.transforms import PackDetInputs
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import HorizontalBoxes
from mmengine.dataset import pseudo_collate
from mmengine.structures import InstanceData
from torch.utils.data import DataLoader

from retina_plugin.compat import thin_images
from retina_plugin.data.samples import transport
from retina_plugin.data.samples.transforms import PackPlanes
from retina_plugin.data.samples.transport import SlotLoader

pytestmark = [
    pytest.mark.skipif(sys.platform != 'linux', reason='Elsewhere, torch sends the batches.'),
    pytest.mark.filterwarnings('ignore:This DataLoader will create'),
]


class Images:
    """Each is filled with its index, and has as many boxes."""

    def __init__(self, count, size=(160, 160)):
        self.count = count
        self.size = size

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        boxes = HorizontalBoxes(torch.ones(index, 4))
        labelled = InstanceData(bboxes=boxes, labels=torch.arange(index))
        sample = DetDataSample(gt_instances=labelled, metainfo=dict(img_id=index))
        pixels = torch.full((3, *self.size), index, dtype=torch.uint8)
        return dict(inputs=pixels, data_samples=sample)


def loader_of(dataset, batch_size=2, **settings):
    usual = dict(num_workers=1, collate_fn=pseudo_collate, multiprocessing_context='fork')
    stock = DataLoader(dataset, batch_size, **usual | settings)
    return SlotLoader.like(stock, dataset, batch_sampler=stock.batch_sampler)


def assert_whole(batches, count):
    images = [image for batch in batches for image in batch['inputs']]
    samples = [sample for batch in batches for sample in batch['data_samples']]
    assert [sample.img_id for sample in samples] == list(range(count))
    for index, (image, sample) in enumerate(zip(images, samples, strict=True)):
        assert image.min() == image.max() == index
        assert sample.gt_instances.labels.tolist() == list(range(index))
        assert sample.gt_instances.bboxes.tensor.shape == (index, 4)


@pytest.fixture
def no_dev_shm(monkeypatch):
    """A stand-in for a full /dev/shm, which forked workers inherit."""

    def refuse(*args, **kwargs):
        raise OSError('No space left on device')

    for name in ('_share_fd_cpu_', '_share_filename_cpu_', '_new_shared'):
        monkeypatch.setattr(torch.UntypedStorage, name, refuse)


@pytest.mark.parametrize('persistent', [False, True])
def test_batches_that_a_hook_keeps_are_never_written_over(persistent, no_dev_shm):
    loader = loader_of(Images(40), num_workers=2, persistent_workers=persistent)
    first_epoch = list(loader)
    assert_whole(list(loader), 40)
    assert_whole(first_epoch, 40)


def test_a_slot_is_used_again_once_its_batch_has_gone():
    addresses = {batch['inputs'][0].data_ptr() for batch in loader_of(Images(60))}
    assert len(addresses) <= 4
    assert all(address % 4096 == 64 for address in addresses)  # Where a slot's first array lies.


def test_a_view_keeps_its_slot_and_labels_do_not():
    views = [batch['inputs'][1][0, 0].numpy() for batch in loader_of(Images(20))]
    assert [set(view) for view in views] == [{index} for index in range(1, 20, 2)]
    kept = [(b['data_samples'], b['inputs'][0].data_ptr()) for b in loader_of(Images(20))]
    assert all(address % 4096 == 64 for _, address in kept)


def test_a_batch_of_16_large_images_needs_no_dev_shm(no_dev_shm):
    assert_whole(list(loader_of(Images(32, (800, 1333)), 16, timeout=120)), 32)


def test_what_overflows_a_slot_arrives_whole(monkeypatch, no_dev_shm):
    monkeypatch.setattr(transport, '_ROOM_FOR_A_SAMPLE', 50_000)  # One of two images fits.
    assert_whole(list(loader_of(Images(8), timeout=120)), 8)


def test_workers_that_are_not_forked_send_whole_batches(monkeypatch, no_dev_shm):
    loader = loader_of(Images(8), timeout=120)
    monkeypatch.setattr(loader.multiprocessing_context, 'get_start_method', lambda: 'spawn')
    assert_whole(list(loader), 8)


def test_a_hook_may_read_the_loader_during_an_epoch():
    loader = loader_of(Images(12))
    for step, batch in enumerate(loader):
        if step == 2:
            assert_whole(list(loader), 12)
        assert batch['inputs'][0].max() == 2 * step


def test_a_collate_function_of_ones_own_may_give_any_tensor():
    def odd_values(samples=None):
        values = torch.arange(60_000.0).view(3, 100, 200)
        return dict(
            stacked=torch.stack([values, values]),
            turned=values.permute(2, 0, 1),
            part=values[1:, 5:9, ::3],
            repeated=torch.ones(1).expand(4, 4),
            narrow=values.bfloat16(),
            flags=values > 7,
            scalar=torch.tensor(3),
            empty=torch.zeros(0, 4),
            learnable=torch.ones(2, requires_grad=True),
            conjugate=torch.tensor([1 + 2j]).conj(),
            array=values.numpy().T,
        )

    (batch,) = loader_of(Images(2), collate_fn=odd_values)
    torch.testing.assert_close(batch, odd_values(), rtol=0, atol=0, check_stride=True)
    assert batch['learnable'].requires_grad
    assert batch['stacked'].add_(1)[0, 0, 0, 0] == 1


@pytest.mark.parametrize('shape', [(5, 7, 3), (1, 7, 3), (5, 1, 3), (1, 1, 3), (5, 7), (5, 7, 4)])
def test_packing_gives_stocks_tensor_for_any_view(shape):
    thin_images.install()
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    flips = [np.flip(image, axes) for axes in (0, 1, (0, 1), -1)]
    for view in (image, *flips, image[::2, ::2], image.swapaxes(0, 1), image.astype(np.float32)):
        before = view.copy()
        packed = PackPlanes()(dict(img=view))['inputs']
        wanted = PackDetInputs()(dict(img=view))['inputs']
        torch.testing.assert_close(packed, wanted, rtol=0, atol=0)
        assert packed.is_contiguous()
        assert (view == before).all()
