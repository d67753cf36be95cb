"""What is checked about the data before the first step."""

import os
from collections.abc import Sequence
from typing import Any

from mmdet.registry import DATASETS
from mmengine import Config

from retina_plugin import data as datasets
from retina_plugin.config.lookup import class_counts, inner_datasets, type_name
from retina_plugin.errors import UserError


def _configured(cfg: Config, stages: Sequence[str]) -> list[Any]:
    loaders = (cfg.get(f'{stage}_dataloader') for stage in stages)
    return [part for loader in loaders if loader for part in inner_datasets(loader['dataset'])]


def require_data(cfg: Config, stages: Sequence[str]) -> None:
    """Raise a UserError that shows the `--data` choices, if the config's files aren't there."""
    for dataset in _configured(cfg, stages):
        if not isinstance(dataset.get('ann_file'), str) or dataset.get('backend_args'):
            continue
        path = os.path.join(dataset.get('data_root') or '', dataset['ann_file'])
        if dataset['ann_file'] and '://' not in path and not os.path.exists(path):
            raise UserError(
                f'The config reads {path}, which does not exist. Put the data there, or add one '
                'of:\n'
                '  --data PATH    your own data set: COCO, Pascal VOC, CSV or YOLO\n'
                '  --data demo    a small data set drawn on the spot'
            )


def preflight(cfg: Config, stages: Sequence[str]) -> None:
    """Run the data package's quick checks on the splits that these stages read."""
    wanted: dict[tuple[Any, ...], list[str]] = {}
    for dataset in _configured(cfg, stages):
        if type_name(dataset) == 'RetinaDataset' and dataset.get('split'):
            source = tuple(map(dataset.get, ('data_root', 'format', 'images', 'val_data')))
            wanted.setdefault(source, []).append(dataset['split'])
        elif type_name(dataset) == 'RetinaDataset':
            DATASETS.build({**dataset, 'lazy_init': True}).preflight()
    for (path, format, images, val_data), splits in wanted.items():
        data = datasets.load_data(path, format=format, images=images, val_data=val_data)
        datasets.preflight(data, splits)


def classes_of(dataset: Any) -> list[str]:
    """A built data set's class names, in label order."""
    return list(getattr(dataset, 'metainfo', {}).get('classes') or ())


def require_class_count(model: Any, classes: Sequence[str]) -> None:
    """Raise a UserError if the model's config and the data disagree on the number of classes."""
    counts = class_counts(model)
    if classes and counts and len(classes) not in counts:
        names = ', '.join(classes[:8]) + (', ...' if len(classes) > 8 else '')
        raise UserError(
            f'The model has num_classes={max(counts)}, but the data has {len(classes)} classes '
            f'({names}). Set num_classes={len(classes)}, or let --data PATH set it.'
        )
