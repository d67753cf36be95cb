"""Which side each image is on, training or validation, for a model that has seen some of them."""

from dataclasses import replace

import numpy as np

from retina_plugin.data.labels.copies import evident_copies, mask_of
from retina_plugin.data.labels.holding_out import hold_out, hold_out_by_name, scenes_of
from retina_plugin.data.labels.records import Split, followed_by, real_paths
from retina_plugin.data.labels.seen import LATE_COPY, NEW, Seen
from retina_plugin.data.labels.splits import DataSet


def splits_for(data: DataSet, seen: Seen, training: bool, has_val_data: bool) -> dict[str, Split]:
    """The splits of `data`, for a model that has `seen` these pictures.

    A split that the user gave stands, unless validation only repeats training. Where we choose
    it, each known picture keeps its side, its look-alikes join it, and a fifth of the rest is
    held out.
    """
    if not {'train', 'val'} <= data.splits.keys():
        return data.splits
    train = data.splits['train']
    val = data.splits['val']
    pools = [] if has_val_data else _pools(data)
    if not pools and len(train) <= len(val) and (training or (seen.trained(val) > 0).any()):
        val = _without_all_of(train, val)
        if val is not data.splits['val'] and not val.has_objects.any():
            pools = [train]
            val = val.keep_images(np.zeros(len(val), bool))
    if pools and (not len(val) or _knows_some(seen, train, val)):
        train, val = _divided(train, val, pools, seen, data.classes)
    return data.splits | dict(train=train, val=val)


def _pools(data: DataSet) -> list[Split]:
    """The splits that we took validation images out of."""
    return [
        part.given[part.seeded_from]
        for part in data.parts
        if part.seeded_from and not (part.model_labelled and len(data.parts) > 1)
    ]


def _without_all_of(train: Split, val: Split) -> Split:
    """If `val` has every labelled training picture, they leave it, and not training."""
    pairs = evident_copies(train, val)
    if len(pairs) and mask_of(pairs[:, 0], train)[train.has_objects].all():
        return val.keep_images(~mask_of(pairs[:, 1], val))
    return val


def _knows_some(seen: Seen, train: Split, val: Split) -> bool:
    """Of large data only the validation images are asked about, so that no step waits."""
    if seen.by_name or (seen.trained(val) != NEW).any():
        return True
    return train.is_small and bool((seen.trained(train) != NEW).any())


def _divided(
    train: Split, val: Split, pools: list[Split], seen: Seen, classes: list[str]
) -> tuple[Split, Split]:
    """`train` and `val`, with the images of `pools` dealt out again."""
    every = followed_by(val, train)
    paths = real_paths(every)
    held = np.arange(len(every)) < len(val)
    movable = _among(paths, pools)
    if seen.by_name:
        named = [pool.keep_images(hold_out_by_name(pool)) for pool in pools]
        held[movable] = _among(paths, named)[movable]
    else:
        pool = every.keep_images(movable)
        held[movable] = _held_for(seen, pool, held[movable], classes)
    return (
        replace(every.keep_images(~held), dropped=0),
        replace(every.keep_images(held), dropped=0),
    )


def _held_for(seen: Seen, pool: Split, was_held: np.ndarray, classes: list[str]) -> np.ndarray:
    trained = seen.trained(pool)
    if (trained == NEW).all():
        return was_held if was_held.any() else hold_out(pool, classes)
    if (trained == NEW).any():
        scenes = scenes_of(pool)
        of_scene = np.full(scenes.max() + 1, float(NEW))
        np.maximum.at(of_scene, scenes, trained)
        trained = np.where(trained == NEW, of_scene[scenes], trained)
    held = trained == 0
    # A blank picture is new every time. It, and a copy that is left out anyway, stay where they
    # are, so that a resumed run has the same training images.
    stays = (pool.fingerprints['digest'] == 0) | (trained == LATE_COPY)
    joining = held & ~was_held
    copies = evident_copies(pool.keep_images(joining), pool.keep_images(held & was_held))
    stays[np.flatnonzero(joining)[copies[:, 0]]] = True
    held[stays] = was_held[stays]
    fresh = (trained == NEW) & ~stays
    held[fresh] = hold_out(pool.keep_images(fresh), classes)
    if not (held & pool.has_objects).any():
        held[np.flatnonzero(fresh & pool.has_objects)[:1]] = True
    return held


def _among(paths: list[str], splits: list[Split]) -> np.ndarray:
    files = {path for split in splits for path in real_paths(split)}
    return np.array([path in files for path in paths], bool)
