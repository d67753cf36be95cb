"""Taking a batch to a GPU in a few copies, none of which makes the host wait."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from mmdet.models import DetDataPreprocessor
from mmdet.registry import MODELS
from mmdet.structures.bbox import BaseBoxes
from mmengine.model import ImgDataPreprocessor
from mmengine.structures import BaseDataElement
from torch import Tensor

from retina_plugin.models.fast.fallback import (
    falls_back,
    is_traced,
    overrides,
    overrides_in_bases,
    record_methods,
)
from retina_plugin.ops.fast.paths import takes_gpu_path


class _WholeBatch(ImgDataPreprocessor):
    """MMEngine's moving, normalising and padding of images, done for a whole batch at once."""

    def forward(self, data: dict, training: bool = False) -> Any:
        can_batch = not is_traced() and _is_list_of_cpu_images(data, self.device)
        obstacles = chain(
            overrides(self, 'cast_data'), overrides_in_bases(self, _WholeBatch, 'forward')
        )
        if not can_batch or falls_back(self, 'Moving a batch whole', obstacles):
            return super().forward(data, training)
        images = data['inputs']
        samples = data.get('data_samples')
        sizes = np.array([image.shape[1:] for image in images])  # (B, 2) heights and widths.
        pixels = self._normalised(images, sizes)
        if not takes_gpu_path(self.device):
            for image, (height, width) in zip(pixels, sizes):
                image[:, height:] = self.pad_value
                image[:, :, width:] = self.pad_value
            return {'inputs': pixels, 'data_samples': self.cast_data(samples)}

        padding_masks = _padding_masks(sizes, pixels.shape[2:])
        sample_tensors = list(_cpu_tensors_in(samples or []))
        moved = _move_together(padding_masks + sample_tensors, self.device)
        if padding_masks:
            padded_rows, padded_columns = padding_masks
            rows = moved[id(padded_rows)][:, None, :, None]  # (B, 1, H, 1)
            columns = moved[id(padded_columns)][:, None, None, :]  # (B, 1, 1, W)
            pixels.masked_fill_(rows | columns, self.pad_value)
        if samples:
            samples = [_with_moved_tensors(sample, moved, self.device) for sample in samples]
        return {'inputs': pixels, 'data_samples': samples}

    def _normalised(self, images: list[Tensor], sizes: np.ndarray) -> Tensor:
        """The (B, 3, H, W) batch on the device. Its padding may hold any values."""
        multiples = np.ceil(sizes.max(axis=0) / self.pad_size_divisor).astype(int)
        padded_height, padded_width = (multiples * self.pad_size_divisor).tolist()
        batch_shape = (len(images), 3, padded_height, padded_width)
        staged = _staging_buffer(batch_shape, images[0].dtype, self.device)
        _copy_on_host(images, staged)
        pixels = _move(staged, self.device)
        if self._channel_conversion:
            pixels = pixels.flip(1)
        pixels = pixels.float()
        if self._enable_normalize:
            pixels.sub_(self.mean).div_(self.std)
        return pixels


@MODELS.register_module()
@record_methods
class BatchedDetDataPreprocessor(DetDataPreprocessor, _WholeBatch):
    """`DetDataPreprocessor`, with its keys and results.

    It gathers a batch and normalises it whole, in place. On a GPU it does so through pinned memory,
    so the loader needs no `pin_memory`. Only a list of three-channel images is taken this way.

    The order of the bases does the work. `DetDataPreprocessor.forward` calls `super().forward`,
    which here reaches `_WholeBatch.forward` instead of `ImgDataPreprocessor.forward`.
    """


def _is_list_of_cpu_images(data: dict, device: torch.device) -> bool:
    """Whether the batch holds only samples and (3, H, W) CPU tensors that share a dtype."""
    images = data['inputs']
    samples = data.get('data_samples') or []
    has_other_keys = bool(data.keys() - {'inputs', 'data_samples'})
    if has_other_keys or not isinstance(images, list) or not isinstance(samples, list):
        return False
    if not all(_is_cpu_image(image) for image in images):
        return False
    dtypes = {image.dtype for image in images}
    if len(dtypes) != 1 or torch.bfloat16 in dtypes:  # NumPy has no bfloat16.
        return False
    # Our batch is always contiguous, and a CPU's convs round differently in another memory layout.
    # So on a CPU, other layouts are left to MMEngine, which keeps results bit-identical.
    return takes_gpu_path(device) or all(image.is_contiguous() for image in images)


def _is_cpu_image(value: Any) -> bool:
    return _is_plain_cpu_tensor(value) and value.dim() == 3 and value.shape[0] == 3


def _padding_masks(sizes: np.ndarray, padded_size: Sequence[int]) -> list[Tensor]:
    """The (B, H) mask of padded rows and the (B, W) mask of padded columns.

    The list is empty if no image is padded.
    """
    if (sizes == padded_size).all():
        return []
    heights, widths = sizes.T
    padded_height, padded_width = padded_size
    padded_rows = np.arange(padded_height)[None, :] >= heights[:, None]
    padded_columns = np.arange(padded_width)[None, :] >= widths[:, None]
    return [torch.from_numpy(padded_rows), torch.from_numpy(padded_columns)]


def _is_plain_cpu_tensor(value: Any) -> bool:
    dense = type(value) is Tensor and value.layout == torch.strided
    return dense and value.is_cpu and not value.requires_grad


def _has_stock_to(value: Any, kind: Any) -> bool:
    """Whether `value` is an instance of `kind` whose class has not overridden the method `to`."""
    return isinstance(value, kind) and type(value).to is kind.to


def _staging_buffer(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An empty CPU tensor from which data can be copied to `device` with no wait."""
    # It is safe to free while a copy runs: torch reuses pinned memory only after its copies end.
    return torch.empty(shape, dtype=dtype, device='cpu', pin_memory=device.type == 'cuda')


def _copy_on_host(images: list[Tensor], staged: Tensor) -> None:
    """Put each (3, h, w) image in the top left corner of its place in the (B, 3, H, W) batch.

    NumPy copies on one thread. Torch would use one for each core, and wait for any that a loader's
    worker holds up, which can take longer than the rest of a step.
    """
    for staged_image, image in zip(staged.numpy(), images):
        _, height, width = image.shape
        staged_image[:, :height, :width] = image.numpy()


def _move(staged: Tensor, device: torch.device) -> Tensor:
    return staged.to(device, non_blocking=device.type == 'cuda')


def _move_together(tensors: list[Tensor], device: torch.device) -> dict[int, Tensor]:
    """Move the tensors in one copy for each dtype. The result's keys are the originals' ids."""
    moved = {}
    by_dtype = defaultdict(list)
    for tensor in tensors:
        by_dtype[tensor.dtype].append(tensor)
    for dtype, group in by_dtype.items():
        lengths = [tensor.numel() for tensor in group]
        staged = _staging_buffer([sum(lengths)], dtype, device)
        torch.cat([tensor.flatten() for tensor in group], out=staged)
        pieces = _move(staged, device).split(lengths)
        for tensor, piece in zip(group, pieces):
            # The pieces are views that share one autograd version counter. `Tensor.data` gives
            # each its own counter, so an in-place edit of one does not invalidate the others.
            moved[id(tensor)] = piece.view(tensor.shape).data
    return moved


def _cpu_tensors_in(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if _has_stock_to(value, BaseDataElement):
            yield from _cpu_tensors_in(value.values())
        elif _has_stock_to(value, BaseBoxes):
            yield from _cpu_tensors_in([value.tensor])
        elif _is_plain_cpu_tensor(value):
            yield value


def _with_moved_tensors(value: Any, moved: dict[int, Tensor], device: torch.device) -> Any:
    """What `value.to(device)` would give, built from the tensors that are in `moved` already."""
    if _has_stock_to(value, BaseDataElement):
        parts = {key: _with_moved_tensors(part, moved, device) for key, part in value.items()}
        copy = value.new()
        copy.set_data(parts)
        return copy
    if _has_stock_to(value, BaseBoxes):
        box_class = type(value)
        return box_class(_with_moved_tensors(value.tensor, moved, device), clone=False)
    if id(value) in moved:
        return moved[id(value)]
    return value.to(device) if hasattr(value, 'to') else value
