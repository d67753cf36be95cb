"""A folder that gives `retina predict`'s boxes with no PyTorch: the model and our own runtime."""

from pathlib import Path

import retina_plugin
from retina_plugin.about import VERSION
from retina_plugin.runtime.images.input import Input
from retina_plugin.runtime.settings import Settings

MODEL = 'model.onnx'
SCRIPT = 'predict.py'
REQUIREMENTS = 'requirements.txt'

_PACKAGE = Path(retina_plugin.__file__).parent
# Not at the top, where it would stand in for the installed package in anyone's own script.
_SOURCE = 'source/retina_plugin'
_SHARED = ('errors', 'files', 'limits', 'messages', 'optional', 'outputs')  # The runtime's imports.


def bundled_code() -> dict[str, bytes]:
    """The content of each Python file in a bundle, by its name there."""
    paths = [_PACKAGE / f'{module}.py' for module in _SHARED]
    paths += sorted(_PACKAGE.glob('runtime/**/*.py'))
    files = {
        f'{_SOURCE}/{path.relative_to(_PACKAGE).as_posix()}': path.read_bytes() for path in paths
    }
    files[f'{_SOURCE}/__init__.py'] = f'"""The runtime of retina-plugin {VERSION}."""\n'.encode()
    files[SCRIPT] = Path(__file__).with_name('bundled_predict.py').read_bytes()
    return files


def requirements(given: Input) -> bytes:
    """requirements.txt, for a model with this input."""
    lines = [
        '# For Python 3.10 or later.',
        'numpy',
        'onnxruntime>=1.17',
        'opencv-python-headless>=4.11',  # Older ones fill a JPEG that is cut short with grey.
    ]
    if given.bands or given.scaling:  # Its images are likely to be TIFFs that only GDAL reads.
        lines += ['rasterio>=1.4', 'tifffile']
    if given.resize and given.resize.backend == 'pillow':
        lines.append('pillow')
    return '\n'.join([*lines, '']).encode()


def why_needed(settings: Settings) -> str | None:
    """What `predict` does for this model beyond the manual's resize and one run of the graph."""
    given = settings.input
    if given.tile:
        return f'it reads images by tiles of {given.tile} px'
    if given.views:
        return 'it looks at each image at more than one scale'
    if given.bands or given.scaling:
        return 'it chooses or scales the bands of an image'
    if given.resize is None or not given.resize.only_fits:
        return 'it does not simply resize an image to fit its scale'
    if not settings.has_nms:
        return 'it was exported with --no-nms'
    return None
