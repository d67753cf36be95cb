"""RetinaNet and focal loss for MMDetection. Importing this package registers every part."""

from typing import TYPE_CHECKING, Any

from retina_plugin import compat  # isort: skip  (mmdet can't be imported before this)
from retina_plugin import aliases, data, engine, evaluation, models
from retina_plugin.config.catalog import config_path

if TYPE_CHECKING:
    from retina_plugin.predict import Detector

aliases.install()

__all__ = ['Detector', 'compat', 'config_path', 'data', 'engine', 'evaluation', 'models']


def __getattr__(name: str) -> Any:
    if name == 'Detector':
        from retina_plugin.predict import Detector

        return Detector
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
