"""What is checked about the data before the first step."""

import os
from collections.abc import Sequence
from typing import Any

from mmdet.registry import DATASETS
from mmengine import Config

from retina_plugin.config.lookup import class_counts, datasets_of, dicts_in, type_name
from retina_plugin.data.labels import checks
from retina_plugin.errors import UserError


def require_data(cfg: Config, stages: Sequence[str]) -> None:
    """Raise a UserError that shows the `--data` choices, if the config's files aren't there."""
    for dataset in datasets_of(cfg, *stages):
        if not isinstance(dataset.get('ann_file'), str) or dataset.get('backend_args'):
            continue
        path = os.path.join(dataset.get('data_root') or '', dataset['ann_file'])
        if dataset['ann_file'] and '://' not in path and not os.path.exists(path):
            raise UserError(
                f'The config reads {path}, which does not exist. Put the data there, or add one '
                'of:\n'
                '  --data PATH    your own data set, as your labelling tool exported it\n'
                '  --data demo    a small data set drawn on the spot'
            )


def preflight(cfg: Config, stages: Sequence[str]) -> None:
    """Run the data package's quick checks on the splits that these stages read."""
    wanted: dict[int, tuple[Any, list[str], list[str]]] = {}
    forgiving = []
    for stage in stages:
        evaluators = dicts_in(cfg.get(f'{stage}_evaluator'))
        only_predicts = any(evaluator.get('format_only') for evaluator in evaluators)
        for dataset in datasets_of(cfg, stage):
            if type_name(dataset) != 'RetinaDataset':
                continue
            data, split = DATASETS.build({**dataset, 'lazy_init': True}).read()
            _, splits, unscored = wanted.setdefault(id(data), (data, [], []))
            splits.append(split)
            if only_predicts:
                unscored.append(split)
            if stage == 'train' and type_name(cfg.train_dataloader.dataset) == 'RetinaDataset':
                forgiving = [(data, split)]  # Tiles and other wrappers need every image sound.
    for data, splits, unscored in wanted.values():
        own = [split for source, split in forgiving if source is data and splits.count(split) == 1]
        checks.preflight(data, splits, unscored, own)


def classes_of(dataset: Any) -> list[str]:
    """A built data set's class names, in label order."""
    metainfo = getattr(dataset, 'metainfo', {})
    if isinstance(metainfo, list):  # A ConcatDataset whose parts differ.
        if any(part.get('classes') != metainfo[0].get('classes') for part in metainfo):
            raise UserError(
                'The parts of the ConcatDataset have different classes. Give each the same '
                'metainfo.classes, or repeat --data, which joins classes by name.'
            )
        metainfo = metainfo[0]
    return list(metainfo.get('classes') or ())


def require_class_count(model: Any, classes: Sequence[str]) -> None:
    """Raise a UserError if the model's config and the data disagree on the number of classes."""
    counts = class_counts(model)
    if classes and counts and len(classes) not in counts:
        names = ', '.join(classes[:8]) + (', ...' if len(classes) > 8 else '')
        raise UserError(
            f'The model has num_classes={max(counts)}, but the data has {len(classes)} classes '
            f'({names}). Set num_classes={len(classes)}, or let --data PATH set it.'
        )
