"""Import paths of earlier releases, which lead to where their contents are now."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ROOT = 'retina_plugin.'
# With one new home, the old path gives that very module. With several, each is asked in turn.
MOVED = {
    'catalog': 'config.catalog',
    'deploy': 'predict export',
    'deploy.batch_job': 'predict.batch_job',
    'deploy.detections': 'predict.detections',
    'deploy.detector': 'predict.detector',
    'deploy.drawing': 'predict.drawing',
    'deploy.inputs': 'predict.inputs',
    'deploy.onnx_check': 'export.check',
    'deploy.onnx_export': 'export.writing',
    'deploy.onnx_graph': 'export.graph',
    'deploy.onnx_network': 'predict.onnx_network',
    'deploy.onnx_score': 'predict.onnx_score',
    'deploy.pixels': 'predict.pixels',
    'deploy.resizing': 'config.resizing',
    'deploy.settings': 'predict.settings',
    'deploy.suppression': 'predict.suppression',
    'deploy.tiles': 'predict.tiles',
    'deploy.torch_network': 'predict.torch_network',
    'deploy.writers': 'predict.writers',
    'engine.best_model': 'engine.hooks.best_model',
    'engine.checkpoint_folder': 'engine.checkpoints.folder',
    'engine.checkpoint_hook': 'engine.checkpoints.hook',
    'engine.curves': 'engine.hooks.curves',
    'engine.divergence': 'engine.hooks.divergence',
    'engine.flags': 'config.flags',
    'engine.interrupt': 'engine.hooks.interrupt',
    'engine.lookup': 'config.lookup engine.parts',
    'engine.model_file': 'modelfile.file',
    'engine.resume': 'engine.checkpoints.resume',
    'engine.schedule': 'config.schedule',
    'engine.stored_config': 'modelfile.stored_config',
    'engine.val_loss': 'engine.hooks.val_loss',
    'engine.weights': 'modelfile.weights',
}


class _Forwarder:
    """An import finder and loader for the paths in `MOVED`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.startswith(_ROOT) and name.removeprefix(_ROOT) in MOVED:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix(_ROOT)
        homes = [importlib.import_module(_ROOT + new) for new in MOVED[old].split()]
        if len(homes) == 1:
            sys.modules[module.__name__] = homes[0]
            return

        def look_up(name: str) -> Any:
            if f'{old}.{name}' in MOVED:
                return importlib.import_module(f'{module.__name__}.{name}')
            return getattr(next((home for home in homes if hasattr(home, name)), homes[0]), name)

        vars(module)['__getattr__'] = look_up


def install() -> None:
    """Have the old paths import."""
    sys.meta_path.append(_Forwarder())
