"""Fault: MMEngine can't load weights from the Hugging Face Hub, or from a safetensors file.

Adds `hf://OWNER/MODEL` and `*.safetensors` as checkpoint names.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlparse

from mmengine.runner import CheckpointLoader
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from retina_plugin.compat.url_cache import SCHEMES, Damaged, read_url
from retina_plugin.errors import UserError

_WEIGHTS = 'model.safetensors'
OTHER_WEIGHTS = (
    'To use a local file, add:\n'
    '  --cfg-options model.backbone.init_cfg.checkpoint=FILE   (.safetensors or .pth)\n'
    'To start from scratch, name a ResNet config such as retinanet_r18_fpn_focal_photo, and add:\n'
    '  --cfg-options model.backbone.init_cfg=None model.backbone.frozen_stages=-1 '
    'model.backbone.norm_eval=False'
)


def load_from_safetensors(filename: str, map_location: Any = None) -> dict[str, Tensor]:
    """Read a local safetensors file."""
    try:
        return load_file(os.path.expanduser(filename))
    except (OSError, SafetensorError) as error:
        raise Damaged(f'Could not read the weights {filename}: {error}') from error


def load_from_hub(filename: str, map_location: Any = None) -> dict[str, Tensor]:
    """Read an ImageNet model's weights, without its classifier, through the Hub's cache."""
    import huggingface_hub

    repository = filename.removeprefix('hf://')
    try:
        path = huggingface_hub.hf_hub_download(repository, _WEIGHTS)
    except Exception as error:  # The client's errors share no base class.
        raise UserError(
            f'Could not download the weights {repository} ({type(error).__name__}). Fetch '
            f'{huggingface_hub.constants.ENDPOINT}/{repository}/resolve/main/{_WEIGHTS} on another '
            f'machine, and copy it here.\n{OTHER_WEIGHTS}'
        ) from error
    weights = load_from_safetensors(path)
    return {name: value for name, value in weights.items() if not name.startswith('fc.')}


def settings_beside(source: str) -> dict[str, Any]:
    """The `config.json` that the Hub's models keep beside their weights, or nothing."""
    import huggingface_hub

    def read(path: str | Path) -> dict[str, Any]:
        return dict(json.loads(Path(path).expanduser().read_bytes()))

    with suppress(Exception):  # As above. A caller that is told nothing asks the user.
        if source.startswith('hf://'):
            return read(huggingface_hub.hf_hub_download(source[len('hf://') :], 'config.json'))
        if source.startswith(SCHEMES) and urlparse(source).path.endswith('.safetensors'):
            return read_url(urljoin(source, 'config.json'), read)
        if source.endswith('.safetensors'):
            return read(Path(source).with_name('config.json'))
    return {}


def install() -> None:
    """Register both loaders. MMEngine matches a scheme as a regular expression."""
    CheckpointLoader.register_scheme('hf://', load_from_hub, force=True)
    CheckpointLoader.register_scheme(r'.*\.safetensors$', load_from_safetensors, force=True)


install()
