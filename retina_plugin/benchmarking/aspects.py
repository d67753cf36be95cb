"""What a table's rows have in common, read from the configs that were run."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmengine import Config

from retina_plugin.benchmarking.recipe import for_any_class_layer, last_stage
from retina_plugin.config.lookup import datasets_of, dicts_in, type_name

_PRECISION = ('type', 'dtype', 'loss_scale')


def compare(configs: Mapping[str, Config]) -> tuple[list[str], dict[str, list[str]]]:
    """The aspects that are equal in all rows, and for each other the rows unlike the first."""
    found = {name: _aspects(cfg) for name, cfg in configs.items()}
    first = next(iter(found.values()))
    unlike = {
        aspect: [name for name, row in found.items() if row[aspect] != value]
        for aspect, value in first.items()
    }
    equal = [aspect for aspect, names in unlike.items() if not names]
    return equal, {aspect: names for aspect, names in unlike.items() if names}


def _less(part: Any, keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in (part or {}).items() if key not in keys}


def _aspects(cfg: Config) -> dict[str, Any]:
    model, wrapper, loader = cfg.model, cfg.get('optim_wrapper') or {}, cfg.train_dataloader
    backbone, by_layer = model.get('backbone') or {}, wrapper.get('paramwise_cfg') or {}
    loaders = [cfg.get(f'{stage}_dataloader') for stage in ('train', 'val', 'test')]
    return {
        'data': [_less(each, ['pipeline']) for each in datasets_of(cfg, 'train', 'val', 'test')],
        'pipelines': [part['pipeline'] for part in dicts_in(loaders) if 'pipeline' in part],
        'preprocessor': model.get('data_preprocessor'),
        'batch size': (loader.get('batch_size', 1), wrapper.get('accumulative_counts', 1)),
        # Ours gives stock's results, and a neck may pick other stages.
        'backbone': (
            type_name(backbone).replace('FoldedResNet', 'ResNet'),
            _less(backbone, ['type', 'init_cfg', 'out_indices']),
        ),
        'starting weights': (backbone.get('init_cfg'), cfg.get('load_from')),
        'optimiser': (
            _less(wrapper, [*_PRECISION, 'paramwise_cfg']),
            _less(by_layer, ['custom_keys']),
            for_any_class_layer(by_layer.get('custom_keys') or {}),
            cfg.get('auto_scale_lr'),
        ),
        'schedule': (
            cfg.get('param_scheduler'),
            _less(cfg.get('train_cfg'), ['type']),
            cfg.get('fit_warmup'),
            [part['times'] for part in dicts_in(loader) if 'times' in part],
        ),
        'precision': ('Amp' in type_name(wrapper), wrapper.get('dtype')),
        'hooks': cfg.get('custom_hooks') or None,
        'cap on detections': last_stage(model).get('max_per_img'),
        'score floor': last_stage(model).get('score_thr'),
    }
