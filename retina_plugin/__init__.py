"""RetinaNet and focal loss for MMDetection. Importing this package registers every part.

It loads no library by itself. Each part is imported when a registry is first asked for one, and
each name of `__init__.pyi` when it is first used.
"""

import lazy_loader

from retina_plugin import compat, registries
from retina_plugin.about import VERSION as __version__  # noqa: F401

compat.install()
registries.install()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
