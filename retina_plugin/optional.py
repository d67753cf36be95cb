"""Libraries that only some features need."""

from importlib import import_module
from types import ModuleType

from retina_plugin.errors import UserError

# The extra of setup.cfg that installs each.
_EXTRAS = {
    'av': 'video',
    'onnx': 'onnx',
    'onnxruntime': 'onnx',
    'pyogrio': 'geo',
    'supervision': 'track',
    'tensorboard': 'tensorboard',
    'trackers': 'track',
}


def require(library: str, feature: str) -> ModuleType:
    """Import a library for a feature, such as 'Tracking'.

    Raises:
        UserError: It is not installed. The message says how to get it.
    """
    try:
        return import_module(library)
    except ImportError as error:
        name = library.partition('.')[0]
        install = f"pip install 'retina-plugin[{_EXTRAS[name]}]'"
        raise UserError(f'{feature} needs {name}. Run `{install}`.') from error
