"""Fault: in `_base_`, MMEngine resolves `package::file` only for packages in its own table.

Adds `retina_plugin::`. It also finds `mmdet::` files directly, where MMEngine first parses the
whole model index, which takes seconds for each base.
"""

from pathlib import Path

import mmdet
from mmengine import Config

from retina_plugin.errors import UserError

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package, and a checkout has them beside it.
CONFIG_DIR = (_PACKAGE if (_PACKAGE / 'configs').is_dir() else _PACKAGE.parent) / 'configs'
_FOLDERS = {'retina_plugin': CONFIG_DIR, 'mmdet': Path(mmdet.__file__).parent / '.mim' / 'configs'}
_stock_resolve = Config._get_cfg_path


def resolve_base(base: str, parent: str) -> tuple[str, str | None]:
    """The file and registry scope of the `base` that the config file `parent` names."""
    package, separator, name = base.partition('::')
    if not separator or package not in _FOLDERS or not _FOLDERS[package].is_dir():
        return _stock_resolve(base, parent)
    path = _FOLDERS[package] / (name.removesuffix('.py') + '.py')
    if not path.is_file():
        raise UserError(f'There is no config {base}: {path} does not exist.')
    return str(path), 'mmdet' if package == 'mmdet' else None


def install() -> None:
    """Have every config resolve its bases through `resolve_base`."""
    Config._get_cfg_path = staticmethod(resolve_base)  # type: ignore[method-assign, assignment]
