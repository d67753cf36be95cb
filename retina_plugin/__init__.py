"""RetinaNet and focal loss for MMDetection. Importing this package registers every part."""

from typing import TYPE_CHECKING, Any

from retina_plugin import compat  # isort: skip  (mmdet can't be imported before this)
from retina_plugin import data, engine, evaluation, models
from retina_plugin.catalog import config_path

if TYPE_CHECKING:
    from retina_plugin.deploy import Detector

__all__ = ['Detector', 'compat', 'config_path', 'data', 'engine', 'evaluation', 'models']


def __getattr__(name: str) -> Any:
    if name == 'Detector':
        from retina_plugin.deploy import Detector

        return Detector
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
