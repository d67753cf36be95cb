"""Libraries that only some features need."""

from importlib import import_module
from types import ModuleType

from retina_plugin.errors import UserError

# What pip installs to get each. The last few are always there, except where a bundle runs.
_REQUIREMENTS = {
    'av': "'retina-plugin[video]'",
    'onnx': "'retina-plugin[onnx]'",
    'onnxruntime': 'onnxruntime',
    'pyogrio': "'retina-plugin[geo]'",
    'supervision': "'retina-plugin[track]'",
    'tensorboard': "'retina-plugin[tensorboard]'",
    'trackers': "'retina-plugin[track]'",
    'PIL': 'pillow',
    'pi_heif': 'pi-heif',
    'rasterio': 'rasterio tifffile',
}


def require(library: str, feature: str) -> ModuleType:
    """Import a library for a feature, such as 'Tracking'.

    Raises:
        UserError: It is not installed. The message says how to get it.
    """
    try:
        return import_module(library)
    except ImportError as error:
        raise missing(library.partition('.')[0], feature) from error


def missing(library: str, feature: str) -> UserError:
    """The error for a library that is not installed."""
    return UserError(f'{feature} needs {library}. Run `pip install {_REQUIREMENTS[library]}`.')
