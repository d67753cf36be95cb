"""What a table's rows have in common, read from the configs that were run."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mmengine import Config

from retina_plugin.benchmarking.recipe import for_any_class_layer, last_stage
from retina_plugin.config.input import input_of
from retina_plugin.config.lookup import datasets_of, dicts_in, type_name
from retina_plugin.messages import counted

_PRECISION = ('type', 'dtype', 'loss_scale')


def compare(configs: Mapping[str, Config]) -> tuple[list[str], dict[str, list[str]]]:
    """The aspects that are equal in all rows, and for every other the rows unlike the first."""
    found = {name: _aspects(cfg) for name, cfg in configs.items()}
    first = next(iter(found.values()))
    unlike = {
        aspect: [name for name, row in found.items() if row[aspect] != value]
        for aspect, value in first.items()
    }
    equal = [aspect for aspect, names in unlike.items() if not names]
    return equal, {aspect: names for aspect, names in unlike.items() if names}


def in_words(describe: Callable[[Config], str], configs: Mapping[str, Config]) -> str:
    """What `describe` says of the rows. Where they differ, each answer names its rows."""
    rows_by_answer: dict[str, list[str]] = {}
    for name, cfg in configs.items():
        rows_by_answer.setdefault(describe(cfg), []).append(name)
    usual = max(rows_by_answer, key=lambda answer: len(rows_by_answer[answer]))
    exceptions = [
        f'{answer} for {"; ".join(names)}'
        for answer, names in rows_by_answer.items()
        if answer != usual
    ]
    return f'{usual} (but {", and ".join(exceptions)})' if exceptions else usual


def backbone_of(cfg: Config) -> str:
    """Such as 'ResNet-50', or a timm model's name."""
    backbone = cfg.model.get('backbone') or {}
    kind = backbone.get('name') or _backbone_type(backbone) or 'none'
    variant = backbone.get('depth') or backbone.get('arch')
    return f'{kind}-{variant}' if isinstance(variant, int | str) else kind


def length_of(cfg: Config) -> str:
    """How long it trains, such as '12 epochs'."""
    if 'max_epochs' in cfg.train_cfg:
        return counted(cfg.train_cfg.max_epochs, 'epoch')
    return counted(cfg.train_cfg.max_iters, 'step')


def chooses_an_epoch(cfg: Config) -> bool:
    """Whether it validates before its end too, so that `model.pth` may hold earlier weights."""
    loop = cfg.train_cfg
    length = loop.get('max_epochs') or loop.max_iters
    return loop.get('val_interval', 1) < length or bool(loop.get('dynamic_intervals'))


def data_of(cfg: Config, stage: str) -> str:
    """The data that a stage reads, such as 'the val split of aquarium'."""
    return ' and '.join(map(_name_of_dataset, datasets_of(cfg, stage)))


def _name_of_dataset(dataset: Mapping[str, Any]) -> str:
    if dataset.get('ann_file'):
        return os.path.basename(dataset['ann_file'])
    roots = dataset.get('data_root') or type_name(dataset)
    paths = roots if isinstance(roots, list | tuple) else [roots]
    names = ' and '.join(os.path.basename(os.path.abspath(path)) for path in paths)
    return f'the {dataset["split"]} split of {names}' if dataset.get('split') else names


def _backbone_type(backbone: Any) -> str:
    return type_name(backbone).replace('FoldedResNet', 'ResNet')  # Ours gives stock's results.


def _without(part: Any, keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in (part or {}).items() if key not in keys}


def _aspects(cfg: Config) -> dict[str, Any]:
    model = cfg.model
    backbone = model.get('backbone') or {}
    wrapper = cfg.get('optim_wrapper') or {}
    by_layer = wrapper.get('paramwise_cfg') or {}
    train_loader = cfg.train_dataloader
    loaders = [cfg.get(f'{stage}_dataloader') for stage in ('train', 'val', 'test')]
    datasets = datasets_of(cfg, 'train', 'val', 'test')
    return {
        'data': [_without(dataset, ['pipeline']) for dataset in datasets],
        'pipelines': [part['pipeline'] for part in dicts_in(loaders) if 'pipeline' in part],
        'preprocessor': model.get('data_preprocessor'),
        'batch size': (
            train_loader.get('batch_size', 1),
            wrapper.get('accumulative_counts', 1),
            cfg.get('auto_batch') or None,
        ),
        # A neck may pick other stages.
        'backbone': (
            _backbone_type(backbone),
            _without(backbone, ['type', 'init_cfg', 'out_indices']),
        ),
        'starting weights': (backbone.get('init_cfg'), cfg.get('load_from')),
        'optimiser': (
            _without(wrapper, [*_PRECISION, 'paramwise_cfg']),
            _without(by_layer, ['custom_keys']),
            for_any_class_layer(by_layer.get('custom_keys') or {}),
            cfg.get('auto_scale_lr'),
        ),
        'schedule': (
            cfg.get('param_scheduler'),
            _without(cfg.get('train_cfg'), ['type']),
            cfg.get('fit_warmup'),
            [part['times'] for part in dicts_in(train_loader) if 'times' in part],
        ),
        'precision': ('Amp' in type_name(wrapper), wrapper.get('dtype'), bool(cfg.get('auto_amp'))),
        'hooks': cfg.get('custom_hooks') or None,
        'cap on detections': last_stage(model).get('max_per_img'),
        'score floor': last_stage(model).get('score_thr'),
        'box voting': any(part.get('voting') for part in dicts_in(model)),
        'views of each image': (
            type_name(model) == 'MultiViewRetinaNet',
            model.get('zooms'),
            model.get('mirrored_zooms'),
            input_of(cfg).views,
        ),
    }
