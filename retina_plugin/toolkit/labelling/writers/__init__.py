"""One writer a format, for labels that a model made. Each is what its reader takes back.

A writer has `IMAGES`, the subfolder in which the images must be, and `write`, which describes them
in the order given.
"""

from importlib import import_module

from retina_plugin.choices import LABEL_FORMATS

WRITERS = {name: import_module(f'{__name__}.{name.replace("-", "_")}') for name in LABEL_FORMATS}
