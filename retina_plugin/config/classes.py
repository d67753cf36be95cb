"""One list of classes for all of a config's data sets, and whether a model can train on them."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from mmdet.registry import DATASETS
from mmengine.logging import print_log

from retina_plugin.compat import coco_scores
from retina_plugin.config.lookup import inner_datasets, type_name
from retina_plugin.data.labels.classes import join_names
from retina_plugin.data.labels.findings import Findings
from retina_plugin.data.labels.records import Kind
from retina_plugin.data.samples.dataset import RetinaDataset
from retina_plugin.errors import UserError
from retina_plugin.models import CutoffFocalLoss, PriorRetinaHead


def share_classes(loaders: Sequence[Any]) -> None:
    """Have each `RetinaDataset` in these loaders' configs number its classes as the first does.

    The data sets of a `ConcatDataset` are joined by name, as those of `--data` are. Loaders that
    are None or already built are skipped.
    """
    groups = [inner_datasets(loader['dataset']) for loader in loaders if _is_config(loader)]
    for group in groups:
        ours = [dataset for dataset in group if type_name(dataset) == 'RetinaDataset']
        if len(group) > 1 and ours:
            all_name_classes = all(_named_classes(dataset) for dataset in group)
            classes = _joined_classes(group if all_name_classes else groups[0])
            for dataset in ours:
                metainfo = {**(dataset.get('metainfo') or {}), 'classes': classes}
                dataset.update(metainfo=metainfo, one_of_several=True)
        elif ours and group is not groups[0] and not _named_classes(ours[0]):
            ours[0]['training_classes'] = _joined_classes(groups[0])


def require_support(dataset: Any, model: Any) -> None:
    """Raise a UserError if `model` would drop the data's scores, or its unlabelled classes."""
    head = getattr(model, 'bbox_head', model)
    parts = list(_unwrapped(dataset))
    lowest_score = min((_lowest_score(part) for part in parts), default=1.0)
    if isinstance(head, PriorRetinaHead):
        _warn_of_scores_under_cutoff(head.loss_cls, lowest_score)
        return
    if any(isinstance(part, RetinaDataset) and any(part.unlabelled) for part in parts):
        raise UserError(
            f'Some of the data sets have no box of some classes, and {type(head).__name__} would '
            'learn those objects as background. Use a config with PriorRetinaHead or, if those '
            'sets hold no such objects, add --fully-labelled (in a config, fully_labelled=True).'
        )
    if lowest_score < 1:
        raise UserError(
            f'Some training boxes have a score, as low as {lowest_score:.2g}, and '
            f'{type(head).__name__} would train on them as sure. Use a config with '
            'PriorRetinaHead, or remove the scores from the labels.'
        )


def _warn_of_scores_under_cutoff(loss: Any, lowest_score: float) -> None:
    if isinstance(loss, CutoffFocalLoss) and loss.quality is False and lowest_score <= loss.cutoff:
        print_log(
            f"With loss_cls.quality=False, keras-retinanet's rule trains a box whose score is "
            f'{loss.cutoff} or less as background, and the lowest here is {lowest_score:.2g}. '
            'Set quality=None to have each box learn its score.',
            'current',
            logging.WARNING,
        )


def _lowest_score(dataset: Any) -> float:
    if not isinstance(dataset, RetinaDataset):
        return coco_scores.lowest_score(dataset)
    boxes = dataset.records.boxes
    return float(boxes.score[boxes.kind == Kind.OBJECT].min(initial=1))


def _unwrapped(dataset: Any) -> Iterator[Any]:
    """The built data sets inside any wrappers."""
    if hasattr(dataset, 'datasets'):
        for part in dataset.datasets:
            yield from _unwrapped(part)
    elif hasattr(dataset, 'dataset'):
        yield from _unwrapped(dataset.dataset)
    else:
        yield dataset


def _is_config(loader: Any) -> bool:
    return isinstance(loader, Mapping) and isinstance(loader.get('dataset'), Mapping)


def _named_classes(config: Any) -> list[str]:
    names = (config.get('metainfo') or {}).get('classes') or []
    return [names] if isinstance(names, str) else [str(name) for name in names]


def _joined_classes(configs: Iterable[Any]) -> list[str]:
    # The order of a stock data set's classes can't be changed, so those come first.
    ordered = sorted(configs, key=lambda config: type_name(config) == 'RetinaDataset')
    names = [_named_classes(config) or _read_classes(config) for config in ordered]
    return join_names(names, Findings())


def _read_classes(config: Any) -> list[str]:
    dataset = DATASETS.build({**config, 'lazy_init': True, 'pipeline': []})
    if isinstance(dataset, RetinaDataset):
        data, _ = dataset.read()
        return data.classes
    return list(dataset.metainfo.get('classes') or ())
