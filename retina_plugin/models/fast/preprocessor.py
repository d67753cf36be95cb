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
    """The half that moves, normalises and pads. `DetDataPreprocessor` calls it first."""

    def forward(self, data: dict, training: bool = False) -> Any:
        covered = not is_traced() and _is_plain(data, self.device)
        changes = overrides(self, 'cast_data'), overrides_in_bases(self, _WholeBatch, 'forward')
        if not covered or falls_back(self, 'Moving a batch whole', chain(*changes)):
            return super().forward(data, training)
        images = data['inputs']
        samples = data.get('data_samples')
        sizes = np.array([image.shape[1:] for image in images])
        pixels = self._normalised(images, sizes)
        if not takes_gpu_path(self.device):
            for image, (height, width) in zip(pixels, sizes):
                image[:, height:] = self.pad_value
                image[:, :, width:] = self.pad_value
            return {'inputs': pixels, 'data_samples': self.cast_data(samples)}

        padding = _padding_of(sizes, pixels.shape[2:])
        moved = _all_sent([*padding, *_tensors(samples or [])], self.device)
        if padding:
            rows, columns = (moved[id(mask)] for mask in padding)
            pixels.masked_fill_(rows[:, None, :, None] | columns[:, None, None], self.pad_value)
        if samples:
            samples = [_rebuilt(sample, moved, self.device) for sample in samples]
        return {'inputs': pixels, 'data_samples': samples}

    def _normalised(self, images: list[Tensor], sizes: np.ndarray) -> Tensor:
        """The (B, 3, H, W) batch on the device. Its padding may hold any values."""
        multiples = np.ceil(sizes.max(axis=0) / self.pad_size_divisor).astype(int)
        padded_size = (multiples * self.pad_size_divisor).tolist()
        staged = _staging((len(images), 3, *padded_size), images[0].dtype, self.device)
        for place, image in zip(staged, images):
            place[:, : image.shape[1], : image.shape[2]].copy_(image)
        pixels = _sent(staged, self.device)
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
    """


def _is_plain(data: dict, device: torch.device) -> bool:
    images = data['inputs']
    return (
        data.keys() <= {'inputs', 'data_samples'}
        and isinstance(data.get('data_samples') or [], list)
        and isinstance(images, list)
        and all(_is_on_host(image) and image.dim() == 3 and len(image) == 3 for image in images)
        and len({image.dtype for image in images}) == 1
        # Stock's batch takes the images' layout, which decides how a CPU's convolutions round.
        and (takes_gpu_path(device) or all(image.is_contiguous() for image in images))
    )


def _padding_of(sizes: np.ndarray, padded_size: Sequence[int]) -> list[Tensor]:
    """Masks of each image's rows and columns that are padding. None if no image has any."""
    if (sizes == padded_size).all():
        return []
    sides = zip(padded_size, sizes.T)
    return [torch.from_numpy(np.arange(padded) >= own[:, None]) for padded, own in sides]


def _is_on_host(value: Any) -> bool:
    dense = type(value) is Tensor and value.layout == torch.strided
    return dense and value.is_cpu and not value.requires_grad


def _moves_like(value: Any, kind: Any) -> bool:
    return isinstance(value, kind) and type(value).to is kind.to


def _staging(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    # Torch keeps freed pinned memory, and hands it out again only once its copies have ended.
    return torch.empty(shape, dtype=dtype, device='cpu', pin_memory=device.type == 'cuda')


def _sent(staged: Tensor, device: torch.device) -> Tensor:
    return staged.to(device, non_blocking=device.type == 'cuda')


def _all_sent(tensors: list[Tensor], device: torch.device) -> dict[int, Tensor]:
    """Each tensor on the device, by the original's id, in one copy for each dtype."""
    moved = {}
    by_dtype = defaultdict(list)
    for tensor in tensors:
        by_dtype[tensor.dtype].append(tensor)
    for dtype, group in by_dtype.items():
        lengths = [tensor.numel() for tensor in group]
        staged = _staging([sum(lengths)], dtype, device)
        torch.cat([tensor.flatten() for tensor in group], out=staged)
        # `data` gives each piece a version of its own, so that it can be changed in place.
        for tensor, piece in zip(group, _sent(staged, device).split(lengths)):
            moved[id(tensor)] = piece.view(tensor.shape).data
    return moved


def _tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if _moves_like(value, BaseDataElement):
            yield from _tensors(value.values())
        elif _moves_like(value, BaseBoxes):
            yield from _tensors([value.tensor])
        elif _is_on_host(value):
            yield value


def _rebuilt(value: Any, moved: dict[int, Tensor], device: torch.device) -> Any:
    """What `value.to(device)` would give, from tensors that have been moved already."""
    if _moves_like(value, BaseDataElement):
        copy = value.new()
        copy.set_data({key: _rebuilt(part, moved, device) for key, part in value.items()})
        return copy
    if _moves_like(value, BaseBoxes):
        return type(value)(_rebuilt(value.tensor, moved, device), clone=False)
    if id(value) in moved:
        return moved[id(value)]
    return value.to(device) if hasattr(value, 'to') else value
