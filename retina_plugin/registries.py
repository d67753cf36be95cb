"""Where each registry finds our parts. It imports them when it is first asked for any name."""

from types import ModuleType

from wrapt import register_post_import_hook

from retina_plugin.compat.registry_locations import add_locations

# The modules that register parts, by the registry's name.
_IN_MMDETECTION = {
    'MODELS': ['models'],
    'TASK_UTILS': ['models'],
    'WEIGHT_INITIALIZERS': ['models'],
    'DATASETS': ['data.samples.dataset', 'data.samples.extra_views', 'data.samples.tiled'],
    'DATA_SAMPLERS': ['data.samples.rare_classes', 'data.samples.tiled'],
    'TRANSFORMS': ['data.samples.augment', 'data.samples.transforms'],
    'METRICS': ['evaluation.metric'],
    'LOOPS': ['engine.loops', 'evaluation.loops'],
    'OPTIMIZERS': ['engine.muon'],
    'OPTIM_WRAPPERS': ['engine.optim'],
    'OPTIM_WRAPPER_CONSTRUCTORS': ['engine.param_groups'],
    'RUNNERS': ['engine.runner'],
    'HOOKS': [
        'engine.checkpoints.hook',
        'engine.checkpoints.plateau',
        'engine.hooks.best_model',
        'engine.hooks.buffers',
        'engine.hooks.counted_prior',
        'engine.hooks.curves',
        'engine.hooks.divergence',
        'engine.hooks.ema',
        'engine.hooks.interrupt',
        'engine.hooks.progress',
        'engine.hooks.val_loss',
        'toolkit.empty.hook',
        'toolkit.teacher.hook',
    ],
}
# Runners, norm layers and initialisers are also looked up in MMEngine's own registries.
_IN_MMENGINE = {
    'MODELS': ['models'],
    'WEIGHT_INITIALIZERS': ['models'],
    'RUNNERS': ['engine.runner'],
}


def install() -> None:
    """Tell each library's registries of our parts, now or as soon as that library is imported."""
    register_post_import_hook(lambda owner: _join(owner, _IN_MMENGINE), 'mmengine.registry')
    register_post_import_hook(lambda owner: _join(owner, _IN_MMDETECTION), 'mmdet.registry')


def _join(owner: ModuleType, modules_by_registry: dict[str, list[str]]) -> None:
    for name, modules in modules_by_registry.items():
        add_locations(getattr(owner, name), [f'retina_plugin.{module}' for module in modules])
