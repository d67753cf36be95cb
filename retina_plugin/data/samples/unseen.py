"""Keeping the pictures that a model trains on out of those that it is scored on.

Each dataset's config is given the images that it is to serve, so pass a copy that is not saved.
The functions give sentences on what they changed, to be shown beside the score.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from retina_plugin.data.images.fingerprints import remember
from retina_plugin.data.labels.copies import (
    all_copies,
    evident_copies,
    leaks,
    mask_of,
    roboflow_source,
)
from retina_plugin.data.labels.records import Split, plain_split
from retina_plugin.data.labels.seen import NEW, Seen
from retina_plugin.data.labels.sides import splits_for
from retina_plugin.data.samples.measures import read_behind
from retina_plugin.data.samples.tiled import TiledDataset
from retina_plugin.errors import UserError
from retina_plugin.messages import counted

_ADVICE_TO_SCORE = 'Score it on other images, or add --split train to see how it does on its own.'
_ADVICE_TO_TRAIN = 'Add images that it has not seen, or give some as --val-data.'


def for_scoring(dataset: Any, seen: Seen) -> list[str]:
    """Leave what was trained on out of a dataset's config, unless it is a training split.

    Raises:
        UserError: Nothing is left.
    """
    remember(seen.fingerprints)
    parts = _parts_of(dataset, seen, training=False)
    return [sentence for part in parts for sentence in part.score(_ADVICE_TO_SCORE)]


def for_training(train: Any, val: Any, seen: Seen) -> list[str]:
    """The same for a run's validation data. Evident copies of those images are not trained on."""
    remember(seen.fingerprints)
    scored = _parts_of(val, seen, training=True)
    said = [sentence for part in scored for sentence in part.score(_ADVICE_TO_TRAIN)]
    held = [part.records for part in scored if not part.area]
    for part in _parts_of(train, seen, training=True):
        if part.area:
            said += part.train_without_other_files()
            part.keep_cuts(seen.trained(part.records))
        elif held:
            said += part.train_without(held)
    return said


def late_copies(val: Any, trained: Sequence[Split]) -> list[str]:
    """The paths of a settled config's images that are trained on. Every image is decoded."""
    paths: set[str] = set()
    for config in _scored_whole(val):
        for split in trained:
            paths.update(config['records'].images.path[leaks(config['records'], split)[:, 0]])
    return sorted(paths)


def without_late_copies(val: Any, paths: Collection[str]) -> str:
    """Leave those out of the config. Raises UserError if nothing would be left to score."""
    wanted = set(paths)
    for config in _scored_whole(val):
        split = config['records']
        keep = np.array([path not in wanted for path in split.images.path], bool)
        config['records'] = split.keep_images(keep)
        if split.has_objects.any() and not config['records'].has_objects.any():
            raise UserError(
                'Every labelled validation image is a copy of a training image, such as '
                f'{min(paths)}, so a score would flatter the model. {_ADVICE_TO_TRAIN}'
            )
    return (
        f'Left {counted(len(paths), "image")} out of validation, as training has the same '
        f'pictures, such as {min(paths)}'
    )


def _configs_in(config: Any, outer: Any = None) -> Iterator[tuple[Any, Any]]:
    """Each dataset's config, with that of the TiledDataset around it or else an empty one."""
    for inner in [config['dataset']] if 'dataset' in config else config.get('datasets', ()):
        yield from _configs_in(inner, config)
    is_tiled = outer and outer.get('type') in ('TiledDataset', TiledDataset)
    yield config, outer if is_tiled else {}


def _scored_whole(val: Any) -> list[Any]:
    """The settled configs whose images are not split by area."""
    return [
        config
        for config, tiled in _configs_in(val)
        if 'records' in config and not tiled.get('part')
    ]


def _parts_of(dataset: Any, seen: Seen, training: bool) -> list['_Part']:
    parts = []
    for config, tiled in _configs_in(dataset):
        read = read_behind(config)
        if read and read[1] in read[0].splits:
            parts.append(_Part(config, tiled, read, seen, training))
    return parts


class _Part:
    """The config of one RetinaDataset, and that of the TiledDataset around it, if any."""

    def __init__(self, config: Any, tiled: Any, read: Any, seen: Seen, training: bool) -> None:
        self.config = config
        self.tiled = tiled
        self.data, self.name = read
        self.seen = seen
        self.area = tiled.get('part')  # 'train' or 'val', where a large image is cut in two.
        splits = self.data.splits
        if self.name in ('train', 'val') and not self.area:
            splits = splits_for(self.data, seen, training, bool(config.get('val_data')))
        config['records'] = splits[self.name]

    @property
    def records(self) -> Split:
        return self.config['records']

    def keep_cuts(self, trained: np.ndarray) -> np.ndarray:
        """Have a large image cut where it was before. Gives a mask of those that are."""
        cut = (trained > 0) & (trained < 1) & bool(self.tiled)
        if cut.any():
            self.tiled['cuts'] = dict(zip(self.records.images.path[cut], trained[cut].tolist()))
        return cut

    def score(self, advice: str) -> list[str]:
        """Serve only what the model has not trained on, unless this is a training split."""
        if self.area == 'train':
            self.keep_cuts(self.seen.trained(self.records))
        if (self.area or self.name) == 'train':
            return []
        before = self.records
        usual = self.data.splits[self.name]
        trained = self._trained()
        cut = self.keep_cuts(trained)
        self.config['records'] = before.keep_images(cut | (trained <= 0))
        lost_objects = usual.has_objects.any() and not self.records.has_objects.any()
        if lost_objects or (len(usual) and not len(self.records)):
            raise UserError(
                f'The model trains on every labelled image of {self.data.path} ({self.name}), so a '
                f'score there would flatter it. {advice}'
            )
        if self.area:
            return []
        said = []
        if cut.any():
            said.append('Of a large image, only the part that was not trained on is scored.')
        if before is not usual and set(before.images.path) != set(usual.images.path):
            said.append(
                f'Validation has the {counted(len(self.records), "image")} of {self.data.path} '
                'that are held out for this model. Those that it trains on are left out.'
            )
        if len(self.records) < len(before):
            said.append(
                f'Left out {len(before) - len(self.records):,} of the {len(before):,} images of '
                f'{self.data.path} ({self.name}), as the model trained on them.'
            )
        return said

    def _trained(self) -> np.ndarray:
        """`Seen.trained`. Where the data also holds the trained file, pixels find its copies."""
        trained = self.seen.trained(self.records)
        rows = np.flatnonzero(trained == NEW)
        if not len(self.seen) or not len(rows):
            return trained
        new = self.records.keep_images(trained == NEW)
        for split in self.data.given.values():
            others = split if split.is_small else _namesakes(split, new)
            learned = others.keep_images(self.seen.trained(others) >= 1)
            trained[rows[leaks(new, learned)[:, 0]]] = 1
        return trained

    def train_without_other_files(self) -> list[str]:
        """Another file of an image that is split by area would hold its scored part too."""
        split = self.records
        is_cut = np.isin(split.images.path, list(self.tiled.get('images') or ()))
        if is_cut.all():
            return []
        pairs = all_copies(split, split.keep_images(is_cut))
        return self._leave_out(mask_of(pairs[:, 0], split) & ~is_cut)

    def train_without(self, held: list[Split]) -> list[str]:
        rows = [evident_copies(self.records, split)[:, 0] for split in held]
        return self._leave_out(mask_of(np.concatenate(rows), self.records))

    def _leave_out(self, copies: np.ndarray) -> list[str]:
        split = self.records
        if not copies.any():
            return []
        if not (split.has_objects & ~copies).any():
            raise UserError(
                f'Every labelled training image of {self.data.path} is a validation image too, '
                'which would flatter the score. Validate on other images.'
            )
        self.config['records'] = split.keep_images(~copies)
        return [
            f'Left {counted(int(copies.sum()), "image")} out of training, as validation has the '
            f'same pictures, such as {split.images.path[copies][0]}'
        ]


def _namesakes(split: Split, others: Split) -> Split:
    """The images of `split` that Roboflow has given the name of one of `others`."""
    names = set(map(roboflow_source, others.images.path)) - {None}
    return split.keep_images(np.array([roboflow_source(p) in names for p in split.images.path]))


def pictures_in(dataset: Any) -> Iterator[tuple[Split, np.ndarray]]:
    """For each part of a built dataset, its images and how much of each one it serves."""
    if hasattr(dataset, 'shares'):  # Not by class, as a training loop puts a stand-in around it.
        served = dataset.shares()
        split = images_of(dataset.dataset)
        yield split, np.array([served.get(row, 0) for row in range(len(split))], float)
    elif hasattr(dataset, 'dataset') or hasattr(dataset, 'datasets'):
        for part in getattr(dataset, 'datasets', None) or [dataset.dataset]:
            yield from pictures_in(part)
    elif hasattr(dataset, 'records'):
        yield dataset.records, np.ones(len(dataset.records))
    elif hasattr(dataset, 'get_data_info'):
        yield images_of(dataset), np.ones(len(dataset))


def images_of(dataset: Any) -> Split:
    """The images of any built dataset, with their declared sizes and their boxes' places."""
    paths = []
    sizes = []
    boxes = []
    for index in range(len(dataset)):
        info = dataset.get_data_info(index)
        paths.append(info.get('img_path') or '')
        sizes.append((info.get('width') or 0, info.get('height') or 0))
        boxes.append([instance['bbox'] for instance in info.get('instances') or ()])
    return plain_split(paths, sizes, boxes)
