"""Fault: in `_base_`, MMEngine resolves `package::file` only for packages in its own table.

Adds `retina_plugin::`. It also finds `mmdet::` files directly, where MMEngine first parses the
whole model index, which takes seconds for each base. A pure-Python config may inherit only from
others of its kind, so ours are handed to its `read_base()` already loaded.
"""

from importlib.util import find_spec
from pathlib import Path

from mmengine import Config, ConfigDict
from mmengine.config import config as stock

from retina_plugin.errors import UserError

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package, and a checkout has them beside it.
CONFIG_DIR = (_PACKAGE if (_PACKAGE / 'configs').is_dir() else _PACKAGE.parent) / 'configs'
_MMDET = Path(find_spec('mmdet').origin).parent  # type: ignore[union-attr, arg-type]
_FOLDERS = {'retina_plugin': CONFIG_DIR, 'mmdet': _MMDET / '.mim' / 'configs'}
_stock_resolve, _stock_parse = Config._get_cfg_path, Config._parse_lazy_import
_stock_locate = stock.get_installed_path


def resolve_base(base: str, parent: str) -> tuple[str, str | None]:
    """The file and registry scope of the `base` that the config file `parent` names."""
    package, separator, name = base.partition('::')
    if not separator or package not in _FOLDERS or not _FOLDERS[package].is_dir():
        return _stock_resolve(base, parent)
    path = _FOLDERS[package] / (name.removesuffix('.py') + '.py')
    if not path.is_file():
        raise UserError(f'There is no config {base}: {path} does not exist.')
    return str(path), 'mmdet' if package == 'mmdet' else None


def _locate(package: str) -> str:
    """The folder that has a package's `configs`. MMEngine can't find an editable install's."""
    return str(CONFIG_DIR.parent) if package == 'retina_plugin' else _stock_locate(package)


def _parse(filename: str) -> tuple[ConfigDict, set[str]]:
    """A pure-Python config's settings, and the names that it imported."""
    if Path(filename).resolve().is_relative_to(CONFIG_DIR) and not Config._is_lazy_import(filename):
        return Config.fromfile(filename)._cfg_dict, set()
    return _stock_parse(filename)


def install() -> None:
    """Have every config find its bases through these."""
    Config._get_cfg_path = staticmethod(resolve_base)  # type: ignore[method-assign, assignment]
    Config._parse_lazy_import = staticmethod(_parse)  # type: ignore[method-assign, assignment]
    stock.get_installed_path = _locate


install()
