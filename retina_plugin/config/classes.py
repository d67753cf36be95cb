"""One list of classes for all of a config's data sets."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from mmdet.registry import DATASETS

from retina_plugin.config.lookup import inner_datasets, type_name
from retina_plugin.data.labels.classes import join_names
from retina_plugin.data.labels.findings import Findings
from retina_plugin.data.samples.dataset import RetinaDataset
from retina_plugin.errors import UserError
from retina_plugin.models import PriorRetinaHead


def share_classes(loaders: Sequence[Any]) -> None:
    """Have each `RetinaDataset` in these loaders' configs number its classes as the first does.

    The data sets of a `ConcatDataset` are joined by name, as those of `--data` are. Loaders that
    are None or already built are skipped.
    """
    groups = [inner_datasets(one['dataset']) for one in loaders if _is_config(one)]
    for group in groups:
        ours = [one for one in group if type_name(one) == 'RetinaDataset']
        if len(group) > 1 and ours:
            named = all(map(_named, group))
            classes = _joined(group if named else groups[0])
            for one in ours:
                metainfo = {**(one.get('metainfo') or {}), 'classes': classes}
                one.update(metainfo=metainfo, one_of_several=True)
        elif ours and group is not groups[0] and not _named(ours[0]):
            ours[0]['training_classes'] = _joined(groups[0])


def require_support(dataset: Any, model: Any) -> None:
    """Raise a UserError if `model` would train classes that `dataset` leaves out as background."""
    head = getattr(model, 'bbox_head', model)
    if not isinstance(head, PriorRetinaHead) and any(any(one.unlabelled) for one in _ours(dataset)):
        raise UserError(
            f'Some of the data sets have no box of some classes, and {type(head).__name__} would '
            'learn those objects as background. Use a config with PriorRetinaHead or, if those '
            'sets hold no such objects, add --fully-labelled (in a config, fully_labelled=True).'
        )


def _is_config(loader: Any) -> bool:
    return isinstance(loader, Mapping) and isinstance(loader.get('dataset'), Mapping)


def _named(dataset: Any) -> list[str]:
    names = (dataset.get('metainfo') or {}).get('classes') or []
    return [names] if isinstance(names, str) else [str(name) for name in names]


def _joined(group: Iterable[Any]) -> list[str]:
    # The order of a stock data set's classes can't be changed, so those come first.
    ordered = sorted(group, key=lambda one: type_name(one) == 'RetinaDataset')
    return join_names([_named(one) or _read_classes(one) for one in ordered], Findings())


def _read_classes(config: Any) -> list[str]:
    dataset = DATASETS.build({**config, 'lazy_init': True, 'pipeline': []})
    if isinstance(dataset, RetinaDataset):
        return dataset.read()[0].classes
    return list(dataset.metainfo.get('classes') or ())


def _ours(dataset: Any) -> Iterator[RetinaDataset]:
    """The built `RetinaDataset`s inside any wrappers."""
    if isinstance(dataset, RetinaDataset):
        yield dataset
    elif hasattr(dataset, 'dataset'):
        yield from _ours(dataset.dataset)
    else:
        for part in getattr(dataset, 'datasets', ()):
            yield from _ours(part)
