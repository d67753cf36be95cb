"""Several data sets as one, with classes joined by name, renamed and left out."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from retina_plugin.data.labels.classes import edit_names, join_names, match_names
from retina_plugin.data.labels.cleaning import note_boxes
from retina_plugin.data.labels.corrections import corrected
from retina_plugin.data.labels.findings import Findings
from retina_plugin.data.labels.layout import ALL
from retina_plugin.data.labels.options import DataOptions
from retina_plugin.data.labels.records import Boxes, Images, Split, real_paths, stacked
from retina_plugin.data.labels.splits import ORDER, DataSet


@dataclass(frozen=True, kw_only=True)
class JoinedImages(Images):
    """The images of several data sets."""

    labelled: np.ndarray  # frozensets: the classes that the image's data sets label


@dataclass(frozen=True)
class _Piece:
    """What one data set gives to one split, in the joined labels."""

    part: DataSet
    split: Split
    labelled: frozenset[int]

    def only(self, keep: np.ndarray) -> '_Piece':
        return replace(self, split=replace(self.split.keep_images(keep), dropped=0))

    def among(self, paths: set[str]) -> np.ndarray:
        return np.array([path in paths for path in real_paths(self.split)], bool)


class JoinedData(DataSet):
    """Each set is split as it would be alone and with all its classes; then the splits are joined.

    So an image that was trained on is not scored later because a set or an option was left out.
    A model-labelled set is only trained on. `given` has the joined train, val and test splits.
    """

    def __init__(
        self, parts: Sequence[DataSet], options: DataOptions, corrections: Sequence[DataSet] = ()
    ) -> None:
        self.options = options
        self._notes = Findings()
        names = join_names([one.classes for one in (*parts, *corrections)], self._notes)
        classes, edited = edit_names(names, options.rename, options.leave_out)
        # For each part, the array that turns its labels into ours, or into -1.
        self.lookups = {part: edited[match_names(part.classes, names)] for part in parts}
        self._corrections = {one: edited[match_names(one.classes, names)] for one in corrections}
        mentions = Counter(name for part in parts for name in part.classes if name.isdecimal())
        numbers = [repr(name) for name, count in mentions.items() if count > 1]
        self._notes.add_many('numbered_class', None, len(numbers), numbers)
        path = ' + '.join(part.path for part in parts)
        format = ' + '.join(dict.fromkeys(part.format for part in parts))
        super().__init__(path, format, classes, {}, Findings(), {})

    @property
    def parts(self) -> list[DataSet]:
        return list(self.lookups)

    @property
    def seeded_from(self) -> None:
        return None

    def labelled(self, split: str) -> frozenset[int]:
        return frozenset().union(*(self.labelled_by(part, split) for part in self.parts))

    def labelled_by(self, part: DataSet, split: str) -> frozenset[int]:
        """`part.labelled`, in our labels."""
        return frozenset(self.lookups[part][list(part.labelled(split))].tolist()) - {-1}

    def share_of(self, part: DataSet, name: str) -> Split | None:
        """The images of `part` that are meant for our split `name`, in its own labels."""
        model_labelled = part.model_labelled and len(self.parts) > 1
        if name == 'train' and (model_labelled or self.options.val_data):
            return part.given.get(part.given_name(name))
        if name == 'val' and (model_labelled or self.options.val_data):
            return part.given.get(name) if self.options.val_data else None
        return None if model_labelled else part.splits.get(name)

    def open_images(self, splits: Iterable[str]) -> None:
        splits = list(splits)
        changed = False
        for part in self.parts:
            before = part.splits
            part.open_images(name for name in splits if name in before)
            changed |= part.splits is not before
        if changed:
            self._make_splits()

    def _make_splits(self) -> None:
        found = [finding for part in self.parts for finding in part.findings]
        # The splits of corrections are not ours, so what was found in them bears on every one.
        for corrections in self._corrections:
            found += (replace(finding, split=None) for finding in corrections.findings)
        self.findings = Findings([*found, *self._notes])
        pieces = {name: self._pieces(name) for name in ORDER}
        if len(pieces[ALL]) < sum(not part.model_labelled for part in self.parts):
            pieces[ALL] = []
        has_test = any('test' in part.given for part in self.parts)
        if len(self.parts) > 1:
            self._keep_apart(pieces, ['test', 'val'] if has_test else ['val'])
            self._note_gaps(pieces)
        self.splits = {
            name: _join(some, name, self.findings) for name, some in pieces.items() if some
        }
        for corrections, lookup in self._corrections.items():
            self._correct(corrections, lookup)
        names = ('train', 'val', 'test') if has_test else ('train', 'val')
        self.given = {name: self.splits[name] for name in names if name in self.splits}
        for name, [first, *others] in ((name, pieces[name]) for name in self.splits):
            ids = {} if others else first.part.category_ids[first.part.given_name(name)]
            labels = self.lookups[first.part][list(ids)].tolist()
            self.category_ids[name] = {at: id for at, id in zip(labels, ids.values()) if at >= 0}

    def _correct(self, corrections: DataSet, lookup: np.ndarray) -> None:
        """This comes after the splits are made, so that it moves no image between them."""
        every = frozenset(range(len(self.classes)))
        given = (_in_labels(split, lookup) for split in corrections.given.values())
        pieces = [_Piece(corrections, split, every) for split in given]
        self.splits = corrected(self.splits, _join(pieces, ALL, self.findings), self.findings)

    def _pieces(self, name: str) -> list[_Piece]:
        pieces = []
        for part, lookup in self.lookups.items():
            if (split := self.share_of(part, name)) is None:
                continue
            dropped = (
                part.given[part.given_name(name)].dropped if name == 'train' else split.dropped
            )
            split = _in_labels(replace(split, dropped=dropped), lookup)
            pieces.append(_Piece(part, split, self.labelled_by(part, name)))
        return pieces

    def _keep_apart(self, pieces: dict[str, list[_Piece]], held_out: list[str]) -> None:
        """Train on no file that another set holds out, and prefer any labels to a model's."""
        given = [one for some in pieces.values() for one in some if not one.part.model_labelled]
        for at, piece in enumerate(pieces['train']):
            if piece.part.model_labelled:
                taken = piece.among(_files(given))
                paths = piece.split.images.path[taken]
                self.findings.add_many('relabelled_image', 'train', len(paths), paths)
                pieces['train'][at] = piece.only(~taken) if taken.any() else piece
                continue
            for name in held_out:
                own = _files(one for one in pieces[name] if one.part is piece.part)
                taken = piece.among(_files(pieces[name]) - own)
                if taken.any():
                    paths = [f'{path} to {name}' for path in piece.split.images.path[taken]]
                    self.findings.add_many('moved_image', 'train', len(paths), paths)
                    pieces[name].append(piece.only(taken))
                    piece = pieces['train'][at] = piece.only(~taken)
        for some in pieces.values():
            some.sort(key=lambda piece: self.parts.index(piece.part))

    def _note_gaps(self, pieces: dict[str, list[_Piece]]) -> None:
        for part in self.parts:
            tested = any(piece.part is part for piece in pieces['test'])
            if pieces['test'] and not tested and not part.model_labelled:
                self.findings.add('partial_split', 'test', part.path)
            labelled = self.labelled_by(part, 'train')
            rest = [name for label, name in enumerate(self.classes) if label not in labelled]
            if rest and not self.options.fully_labelled:
                kind = 'partial_set' if labelled else 'idle_set'
                self.findings.add(kind, None, f'{part.path} has no box of {rest[:20]}')


def _in_labels(split: Split, lookup: np.ndarray) -> Split:
    boxes = replace(split.boxes, label=lookup[split.boxes.label])
    return replace(split, boxes=boxes).keep_boxes(boxes.label >= 0)


def _files(pieces: Iterable[_Piece]) -> set[str]:
    return {path for piece in pieces for path in real_paths(piece.split)}


def _join(pieces: list[_Piece], name: str, findings: Findings) -> Split:
    """A file that several pieces hold gets one row, and each class from the first to label it."""
    findings = Findings() if name == ALL else findings  # It repeats the other splits.
    row_of: dict[str, int] = {}
    labelled: list[frozenset[int]] = []
    images = []
    boxes = []
    dropped = 0
    for piece in pieces:
        split = piece.split
        paths = real_paths(split)
        rows = np.array([row_of.get(path, -1) for path in paths], np.int64)
        new = rows < 0
        overruled = np.zeros(len(split.boxes.label), bool)
        for image in np.flatnonzero(~new).tolist():
            own = split.rows_of(image)
            earlier = labelled[rows[image]]
            overruled[own] = [label in earlier for label in split.boxes.label[own].tolist()]
            labelled[rows[image]] = earlier | piece.labelled
        note_boxes(split, overruled, 'overruled_box', name, findings)
        findings.add_many('joined_image', name, int((~new).sum()), split.images.path[~new])
        rows[new] = len(labelled) + np.arange(new.sum())
        row_of.update(zip(paths, rows.tolist()))
        labelled += [piece.labelled] * int(new.sum())
        split = split.keep_boxes(~overruled)
        place = split.boxes.place.copy()
        guests = ~new[split.boxes.image]
        homes = split.images.source[split.boxes.image[guests]]
        place[guests] = [f'{at} of {home}' for at, home in zip(place[guests], homes)]
        images.append(split.keep_images(new).images)
        boxes.append(replace(split.boxes, image=rows[split.boxes.image], place=place))
        dropped += split.dropped
    columns = stacked(images)
    box_columns = stacked(boxes)
    if len(pieces) > 1 and len(set(columns['id'].tolist())) < len(labelled):
        columns['id'] = np.arange(len(labelled))
    order = np.argsort(box_columns['image'], kind='stable')
    return Split(
        JoinedImages(**columns, labelled=np.fromiter(labelled, object, len(labelled))),
        Boxes(**{key: column[order] for key, column in box_columns.items()}),
        ' or '.join(dict.fromkeys(piece.split.place_name for piece in pieces)),
        dropped,
    )
