"""RetinaNet and focal loss for MMDetection. Importing this package registers every part."""

import inspect
from types import ModuleType

from retina_plugin import compat  # isort: skip  (mmdet can't be imported before this)
from retina_plugin import aliases, api, data, engine, evaluation, export, models
from retina_plugin.about import VERSION as __version__
from retina_plugin.api import check, evaluate, import_weights, save_predictions, train
from retina_plugin.config.catalog import config_path
from retina_plugin.errors import UserError
from retina_plugin.predict import Detections, Detector

__all__ = [
    'Detections',
    'Detector',
    'UserError',
    '__version__',
    'check',
    'compat',
    'config_path',
    'data',
    'engine',
    'evaluate',
    'evaluation',
    'export',
    'import_weights',
    'models',
    'save_predictions',
    'train',
]


class _CallablePackage(ModuleType):
    """`retina_plugin.export` names a subpackage as well as a call, so the one object is both."""

    __call__ = staticmethod(api.export)
    __signature__ = inspect.signature(api.export)


export.__class__, export.__doc__ = _CallablePackage, str(api.export.__doc__)
aliases.install()
