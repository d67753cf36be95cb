"""Keeping the pictures that a model trains on out of those that it is scored on.

Each dataset's config is given the images that it is to serve, so pass a copy that is not saved.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from retina_plugin.data.images.sketches import keys_of, sketches_of, twins
from retina_plugin.data.labels.holding_out import roboflow_source
from retina_plugin.data.labels.records import Split
from retina_plugin.data.labels.seen import Seen, splits_for
from retina_plugin.data.samples.measures import read_behind
from retina_plugin.data.samples.tiled import TiledDataset
from retina_plugin.errors import UserError


def for_scoring(dataset: Any, seen: Seen) -> list[str]:
    """Leave what was trained on out of a dataset's config, unless it is a training split.

    Gives sentences on what that changed.

    Raises:
        UserError: Nothing is left.
    """
    advice = 'Score it on other images, or add --split train to see how it does on its own.'
    return [said for one in _Part.within(dataset, seen, False) for said in one.score(seen, advice)]


def for_training(train: Any, val: Any, seen: Seen) -> list[str]:
    """The same for a run's validation data. A picture that is in both is not trained on."""
    advice = 'Add images that it has not seen, or give some as --val-data.'
    scored = list(_Part.within(val, seen, True))
    said = [sentence for part in scored for sentence in part.score(seen, advice)]
    held = [part.records for part in scored if not part.tiled.get('part')]
    for part in _Part.within(train, seen, True):
        if part.tiled.get('part'):
            said += part.train_without_copies()
            part.keep_cuts(seen.trained(part.records))
        elif held:
            said += part.train_without(held)
    return said


class _Part:
    """The config of one RetinaDataset, and that of the TiledDataset around it, if any."""

    def __init__(self, config: Any, tiled: Any, seen: Seen, training: bool, read: Any) -> None:
        self.config, self.tiled, (self.data, self.name) = config, tiled, read
        splits = self.data.splits
        if self.name in ('train', 'val') and not tiled.get('part'):
            splits = splits_for(self.data, seen, training, bool(config.get('val_data')))
        config['records'] = splits[self.name]

    @classmethod
    def within(
        cls, config: Any, seen: Seen, training: bool, outer: Any = None
    ) -> Iterator['_Part']:
        for inner in [config['dataset']] if 'dataset' in config else config.get('datasets', ()):
            yield from cls.within(inner, seen, training, config)
        if (read := read_behind(config)) and read[1] in read[0].splits:
            is_tiled = outer and outer.get('type') in ('TiledDataset', TiledDataset)
            yield cls(config, outer if is_tiled else {}, seen, training, read)

    @property
    def records(self) -> Split:
        return self.config['records']

    def keep_cuts(self, trained: np.ndarray) -> np.ndarray:
        """Have a large image cut where it was before. Gives a mask of those that are."""
        cut = (trained > 0) & (trained < 1) & bool(self.tiled)
        if cut.any():
            self.tiled['cuts'] = dict(zip(self.records.images.path[cut], trained[cut].tolist()))
        return cut

    def _trained(self, split: Split, seen: Seen) -> np.ndarray:
        """`Seen.trained`, which for Roboflow's copies of a photo is that of any in the data."""
        trained, photos = seen.trained(split), list(map(roboflow_source, split.images.path))
        wanted = set(photos) - {None}
        learned: set[str | None] = set()
        for other in self.data.given.values() if wanted else ():
            kin = np.array([roboflow_source(path) in wanted for path in other.images.path], bool)
            if kin.any():
                copies = other.keep_images(kin)
                learned.update(map(roboflow_source, copies.images.path[seen.trained(copies) > 0]))
        is_copy = np.array([one in learned for one in photos], bool)
        return np.where(is_copy & (trained <= 0), 1, trained)

    def score(self, seen: Seen, advice: str) -> list[str]:
        trained, usual = self._trained(self.records, seen), self.data.splits[self.name]
        if (self.tiled.get('part') or self.name) == 'train':
            if self.tiled.get('part'):
                self.keep_cuts(trained)
            return []
        cut = self.keep_cuts(trained)
        self.config['records'] = self.records.keep_images(cut | (trained <= 0))
        if (
            usual.has_objects.any()
            and not self.records.has_objects.any()
            or (len(usual) and not len(self.records))
        ):
            raise UserError(
                f'The model trains on every labelled image of {self.data.path} ({self.name}), so a '
                f'score there would flatter it. {advice}'
            )
        if self.tiled.get('part'):
            return []
        kept, before = set(self.records.images.path), set(usual.images.path)
        gone = set(usual.images.path[self._trained(usual, seen) > 0]) - kept
        said = ['Of a large image, only the part that was not trained on is scored.'] * int(
            cut.any()
        )
        if kept != before - gone:
            said.append(
                f'Validation has the {len(kept):,} images of {self.data.path} that are held out '
                'for this model. Those that it trains on are left out.'
            )
        elif gone:
            said.append(
                f'Left out {len(gone):,} of the {len(before):,} images of {self.data.path} '
                f'({self.name}), as the model trained on them.'
            )
        return said

    def train_without_copies(self) -> list[str]:
        """Another file of an image that is split by area would hold its scored part too."""
        split = self.records
        is_split = np.isin(split.images.path, list(self.tiled.get('images') or ()))
        copies = ~is_split & (twins(split.sketches, split.sketches[is_split]) >= 0)
        return self._leave_out(copies)

    def train_without(self, held: list[Split]) -> list[str]:
        split = self.records
        found = twins(np.concatenate([one.sketches for one in held]), split.sketches)
        copies = np.isin(keys_of(split.sketches), keys_of(split.sketches[found[found >= 0]]))
        photos = {roboflow_source(path) for one in held for path in one.images.path} - {None}
        copies |= np.array([roboflow_source(path) in photos for path in split.images.path], bool)
        return self._leave_out(copies)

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
            f'Left {copies.sum():,} images out of training, as validation has the same pictures, '
            f'such as {split.images.path[copies][0]}'
        ]


def pictures_in(dataset: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each part of a built dataset, its sketches and how much of each image it serves."""
    if hasattr(dataset, 'shares'):  # Not by class, as a training loop puts a stand-in around it.
        served = dataset.shares()
        paths, sizes = files_of(dataset.dataset)
        yield sketches_of(paths, sizes), np.array([served.get(row, 0) for row in range(len(paths))])
    elif hasattr(dataset, 'dataset') or hasattr(dataset, 'datasets'):
        for part in getattr(dataset, 'datasets', None) or [dataset.dataset]:
            yield from pictures_in(part)
    elif hasattr(dataset, 'records'):
        yield dataset.records.sketches, np.ones(len(dataset.records))
    elif hasattr(dataset, 'get_data_info'):
        yield sketches_of(*files_of(dataset)), np.ones(len(dataset))


def files_of(dataset: Any) -> tuple[list[str], np.ndarray]:
    """The paths of any built dataset's images, and their (N, 2) declared sizes."""
    infos = map(dataset.get_data_info, range(len(dataset)))
    rows = [(one.get('img_path') or '', one.get('width', 0), one.get('height', 0)) for one in infos]
    return [row[0] for row in rows], np.array([row[1:] for row in rows], int).reshape(-1, 2)
