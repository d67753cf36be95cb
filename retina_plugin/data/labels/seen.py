"""The pictures that a model has trained and been validated on, and the splits that follow."""

import base64
from dataclasses import dataclass, field, replace

import numpy as np

from retina_plugin.data.images.sketches import LENGTH, keys_of, twins
from retina_plugin.data.labels.holding_out import hold_out, hold_out_by_name, photos_of
from retina_plugin.data.labels.records import Split, followed_by
from retina_plugin.data.labels.splits import DataSet, real_paths
from retina_plugin.errors import UserError

# `trained` is 1, or 0 for a validation image, or where a large image was cut, as a share of its
# longer side. `original` is false for a picture that is listed already, in another encoding.
_ROW = np.dtype([('sketch', '<f2', LENGTH), ('trained', '<f4'), ('original', '?')])
NEW = -1


@dataclass(frozen=True, eq=False)
class Seen:
    """What a model and its ancestors have seen. It holds no names.

    Attributes:
        by_name: The model is from before this was kept, when file names decided the split.
    """

    rows: np.ndarray = field(default_factory=lambda: np.empty(0, _ROW))
    by_name: bool = False

    @classmethod
    def of_text(cls, text: str | None) -> 'Seen':
        """Undo `as_text`. None stands for an older model. Raises UserError if it is damaged."""
        if text is None:
            return cls(by_name=True)
        try:
            return cls(np.frombuffer(base64.b64decode(text, validate=True), _ROW))
        except (TypeError, ValueError):
            raise UserError("The model's record of its training images is damaged.") from None

    def as_text(self) -> str | None:
        return None if self.by_name else base64.b64encode(self.rows.tobytes()).decode()

    def find(self, sketches: np.ndarray) -> np.ndarray:
        """(N,) each picture's row here, or -1."""
        return twins(sketches, self.rows['sketch'], self.rows['original'])

    def trained(self, split: Split) -> np.ndarray:
        """(N,) how much of each image was trained on, or `NEW`."""
        if not len(self.rows):
            return np.full(len(split), float(NEW))
        return np.r_[self.rows['trained'], NEW][self.find(split.sketches)]

    def after(self, sketches: np.ndarray, trained: np.ndarray) -> 'Seen':
        """This, with more pictures and how much of each is trained on."""
        readable = np.isfinite(sketches).all(axis=1)
        more = np.empty(readable.sum(), _ROW)
        more['sketch'], more['trained'] = sketches[readable], trained[readable]
        found, rows = self.find(more['sketch']), self.rows.copy()
        known = found >= 0
        np.maximum.at(rows['trained'], found[known], more['trained'][known])
        more['trained'][known], more['original'] = rows['trained'][found[known]], ~known
        rows = np.concatenate([rows, more])
        _, first, back = np.unique(keys_of(rows['sketch']), return_index=True, return_inverse=True)
        kept = rows[first]
        np.maximum.at(kept['trained'], back, rows['trained'])
        return Seen(kept)

    def with_teacher(self, teacher: 'Seen') -> 'Seen':
        """What a teacher has trained on, its student has learned from too."""
        rows = teacher.rows
        both = self.after(rows['sketch'], rows['trained']) if len(self.rows) else teacher
        return Seen(both.rows, self.by_name or teacher.by_name)


def splits_for(data: DataSet, seen: Seen, training: bool, has_val_data: bool) -> dict[str, Split]:
    """The splits of `data`, with train and val as they must be for a model that has `seen` this.

    Where we chose the validation images, or an export has dealt the pictures out afresh, each goes
    back to where it was, and a fifth of the new ones is held out.
    """
    if not {'train', 'val'} <= data.splits.keys():
        return data.splits
    train, val = data.splits['train'], data.splits['val']
    pools = [
        part.given[part.seeded_from]
        for part in data.parts
        if part.seeded_from and not (has_val_data or (part.model_labelled and len(data.parts) > 1))
    ]
    spoilt = (seen.trained(val) > 0).any()
    if (training or spoilt) and _repeats(val, train):
        val = val.keep_images(twins(val.sketches, train.sketches) < 0)
        if not val.has_objects.any():  # Such a split is as good as none.
            pools, val = [train], val.keep_images(np.zeros(len(val), bool))
    elif not spoilt and not (pools and (seen.by_name or len(seen.rows))):
        return data.splits
    every = followed_by(val, train)
    was_held, paths = np.arange(len(every)) < len(val), real_paths(every)
    held, ours = was_held.copy(), _among(paths, pools)
    if seen.by_name:
        named = [pool.keep_images(hold_out_by_name(pool)) for pool in pools]
        held[ours] = _among(paths, named)[ours]
    else:
        trained, photos = seen.trained(every), photos_of(every)
        of_photo = np.full(len(every), float(NEW))
        np.maximum.at(of_photo, photos, trained)
        trained = np.where(ours, of_photo[photos], trained)
        fresh = ours & (trained == NEW)
        if not len(val):
            held[fresh] = hold_out(every.keep_images(fresh), data.classes)
        elif (fresh != ours).any():
            fresh &= np.isfinite(every.sketches[:, 0])  # A blank is new every time.
            held[fresh] = hold_out(every.keep_images(fresh), data.classes)
        held[(trained == 0) & (ours | (spoilt and not has_val_data))] = True
        held[trained > 0] = False
        if seen.rows.size and not (held & every.has_objects).any():
            held[np.flatnonzero(fresh & every.has_objects)[:1]] = True
    keys, result = keys_of(every.sketches), {}
    for name, wanted in (('train', ~held), ('val', held)):
        stays = wanted & (held == was_held)
        # No picture joins a split that has it already, and none of --val-data is trained on.
        joins = wanted & (not has_val_data or not len(val))
        joins &= ~np.isin(keys, keys[stays]) | np.isnan(every.sketches[:, 0])
        result[name] = replace(every.keep_images(stays | joins), dropped=0)
    return data.splits | result


def _repeats(val: Split, train: Split) -> bool:
    """Whether `val` has every training picture, so that leaving those out would leave none."""
    return 0 < len(train) <= len(val) and bool((twins(train.sketches, val.sketches) >= 0).all())


def _among(paths: list[str], splits: list[Split]) -> np.ndarray:
    files = {path for split in splits for path in real_paths(split)}
    return np.array([path in files for path in paths], bool)
