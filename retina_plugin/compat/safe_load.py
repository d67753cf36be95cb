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
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader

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


def download(url: str) -> str:
    """The path of a file in torch's own cache, fetched first if it isn't there.

    Raises:
        UserError: It could not be fetched. The message says where to put it.
    """
    path = Path(torch.hub.get_dir(), 'checkpoints', Path(urlparse(url).path).name)
    if not path.is_file():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path))
        except (HTTPException, OSError, ValueError) as error:
            raise UserError(
                f'Could not download the weights ({error}). Fetch\n  {url}\n'
                f'on a machine with a network, and save it here as\n  {path}'
            ) from error
    return str(path)


def _verify(path: str) -> None:
    """Check each record against its checksum. Files from before torch 1.6 have none."""
    with open(path, 'rb') as file:
        if file.read(2) != b'PK':
            return
        with zipfile.ZipFile(file) as archive:
            # torch can be told to skip the checksums, and then writes zeros.
            has_checksums = any(record.CRC for record in archive.infolist())
            if has_checksums and (spoilt := archive.testzip()):
                raise UserError(
                    f'{path} is damaged: the checksum of {spoilt} in it is wrong. Copy or download '
                    'it again.'
                )


def load_checkpoint(source: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a checkpoint from a path or URL onto the CPU, running no code from it.

    Raises:
        UserError: It is missing or damaged, or holds objects other than data.
    """
    source = os.fspath(source)
    if source.startswith(('http://', 'https://')):
        source = download(source)
    try:
        if re.match(r'[\w-]{2,}://', source) or source.endswith('.safetensors'):
            checkpoint = CheckpointLoader.load_checkpoint(source, map_location='cpu')
        else:
            _verify(os.path.expanduser(source))
            checkpoint = torch.load(os.path.expanduser(source), 'cpu', weights_only=True)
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
        raise UserError(
            f'{source} is damaged or is not a checkpoint ({type(error).__name__}).'
        ) from error
    if not isinstance(checkpoint, dict):
        raise UserError(f'{source} is not a checkpoint: it holds a {type(checkpoint).__name__}.')
    return checkpoint
