"""Fault: torch >= 2.6 refuses MMEngine's checkpoints, which hold log buffers and numpy values.

Loading stays `weights_only`. The few inert types that those files need are allowed by name.
MMEngine unpickles whatever a URL holds, and torch ignores its files' checksums, so both are done
here.
"""

import os
import pickle
import re
import zipfile
from argparse import Namespace
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader

from retina_plugin.compat.omegaconf_pickles import stand_ins
from retina_plugin.compat.url_cache import SCHEMES, Damaged, read_url
from retina_plugin.errors import UserError

_STATISTICS = ('min', 'max', 'mean', 'current')


def _statistic(owner: object, name: str) -> Any:
    """Stands in for `getattr`, through which pickle finds a HistoryBuffer's four methods."""
    if owner is not HistoryBuffer or name not in _STATISTICS:
        raise pickle.UnpicklingError(f'Unsupported global: getattr of {name!r}')
    return vars(HistoryBuffer)[name]


def install() -> None:
    """Let `torch.load(weights_only=True)` open what MMEngine saves."""
    rebuilders: list[Any] = [np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    numbers = (np.float64, np.float32, np.int64, np.int32, np.uint8, np.bool_)
    allowed: list[Any] = [HistoryBuffer, np.ndarray, np.dtype, (_statistic, 'builtins.getattr')]
    allowed += [(_statistic, '__builtin__.getattr'), *(type(np.dtype(kind)) for kind in numbers)]
    allowed.append(Namespace)  # torchvision's training scripts save their flags.
    # The model zoo was saved under numpy 1, where these lived in another module.
    for module in ('numpy.core.multiarray', 'numpy._core.multiarray'):
        allowed += [(function, f'{module}.{function.__name__}') for function in rebuilders]
    torch.serialization.add_safe_globals(allowed)


def own_downloads(otherwise: str = '') -> AbstractContextManager:
    """Within the block, MMEngine's URLs and names such as `open-mmlab://` use `load_checkpoint`.

    Args:
        otherwise: What the user can do if that fails.
    """

    def load_url(url: str, **settings: Any) -> dict[str, Any]:
        try:
            return load_checkpoint(url)
        except UserError as error:
            raise UserError(f'{error}\n{otherwise}'.rstrip()) from error

    return patch('mmengine.runner.checkpoint.load_url', load_url)


def _load_pickle(path: str) -> Any:
    with open(path, 'rb') as file:
        if file.read(2) != b'PK':  # From before torch 1.6, with no checksums.
            return torch.load(path, 'cpu', weights_only=True)
        with zipfile.ZipFile(file) as archive:
            # torch can be told to skip the checksums, and then writes zeros.
            has_checksums = any(record.CRC for record in archive.infolist())
            if has_checksums and (spoilt := archive.testzip()):
                raise Damaged(
                    f'{path} is damaged: the checksum of {spoilt} in it is wrong. Copy or download '
                    'it again.'
                )
    with torch.serialization.safe_globals(stand_ins(path)):
        return torch.load(path, 'cpu', weights_only=True)


def load_checkpoint(source: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a checkpoint from a path or URL onto the CPU, running no code from it.

    Raises:
        UserError: It is missing or damaged, or holds objects other than data.
    """
    source = os.fspath(source)
    if source.lower().endswith('.onnx'):
        raise UserError(
            f'{source} is an exported file, which only predict and test take. Give the model.pth '
            'that it came from.'
        )
    if source.startswith(SCHEMES):
        return read_url(source, load_checkpoint)
    try:
        if re.match(r'[\w-]{2,}://', source) or source.endswith('.safetensors'):
            with own_downloads():
                checkpoint = CheckpointLoader.load_checkpoint(source, map_location='cpu')
        else:
            checkpoint = _load_pickle(os.path.expanduser(source))
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f'There is no checkpoint at {source}.') from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        if refused := re.search(
            r'(?:Unsupported global:|unsupported) (?:GLOBAL )?(\S+)', str(error)
        ):
            raise UserError(
                f'{source} holds an object that is not plain data ({refused[1]}). Opening it could '
                'run code, so it is refused. Ask its author for a file with only the state_dict.'
            ) from error
        if isinstance(error, OSError) and not os.path.isfile(source):
            raise UserError(f'Could not read {source}: {error}. Give a local file.') from error
        raise Damaged(
            f'{source} is damaged or is not a checkpoint ({type(error).__name__}).'
        ) from error
    if not isinstance(checkpoint, dict):
        raise UserError(f'{source} is not a checkpoint: it holds a {type(checkpoint).__name__}.')
    return checkpoint


install()
