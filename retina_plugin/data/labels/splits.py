"""A checked data set and its splits, with a seeded validation split where it has none."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from retina_plugin.data.labels import cleaning
from retina_plugin.data.labels.findings import Findings
from retina_plugin.data.labels.holding_out import hold_out
from retina_plugin.data.labels.layout import ALL, split_named, words
from retina_plugin.data.labels.records import Split
from retina_plugin.errors import UserError

ORDER = (ALL, 'train', 'val', 'test')


@dataclass(eq=False)
class DataSet:
    """Checked annotations.

    Attributes:
        given: The splits as the files have them. Data with none has the one split 'all'.
        splits: Those, and where there is no 'val', a 'train' and 'val' that were made by seed.
            An 'all' that is named like `instances_val.json` or `test/` is also the 'test' split.
        category_ids: Each split's COCO ids by class label, where its file has them.
        model_labelled: `retina predict` wrote it.
        whole: An 'all' split is only used whole, so none is made from it.
        hold_out: Without this no validation split is made, and 'train' has all the images.
    """

    path: str
    format: str
    classes: list[str]
    given: dict[str, Split]
    findings: Findings
    category_ids: dict[str, dict[int, Any]]
    splits: dict[str, Split] = field(init=False)
    logged: set[str] = field(default_factory=set)  # Splits whose findings have been shown.
    model_labelled: bool = False
    whole: bool = False
    hold_out: bool = True

    def __post_init__(self) -> None:
        self._make_splits()

    @property
    def parts(self) -> list['DataSet']:
        """The data sets that were read to make this one."""
        return [self]

    @property
    def seeded_from(self) -> str | None:
        """The given split that validation images are taken out of, if any."""
        if 'val' in self.given or not self.hold_out:
            return None
        if ALL in self.given:
            return None if self.whole else ALL
        return 'train' if 'train' in self.given else None

    def given_name(self, split: str) -> str:
        """The given split that holds the images of `split`."""
        if split in self.given:
            return split
        if split == 'train' and ALL in self.given and not self.hold_out:
            return ALL
        return self.seeded_from or split

    def split(self, name: str) -> Split:
        """Raises UserError, listing the splits, if there is none called `name`."""
        if name not in self.splits:
            names = ', '.join(self.splits)
            hint = ' To train on one, give its file or folder.' if name == 'train' else ''
            raise UserError(f'{self.path} has no {name} split. It has: {names}.{hint}')
        return self.splits[name]

    def labelled(self, split: str) -> frozenset[int]:
        """The classes whose objects can be trusted to have boxes in the images of `split`.

        Those are the classes with a box there or in the training images. Being listed is not
        enough, as tools list a project's every class, unless the data has no boxes at all.
        """
        names = {self.given_name(split), self.given_name('train')} & set(self.given)
        boxed = {label for name in names for label in np.unique(self.given[name].boxes.label)}
        return frozenset(map(int, boxed or range(len(self.classes))))

    def open_images(self, splits: Iterable[str]) -> None:
        """Check every image of `splits` that has not been, and leave out the unreadable."""
        for name in dict.fromkeys(map(self.given_name, splits)):
            checked = cleaning.open_the_rest(self.given[name], name, self.findings)
            if checked is not self.given[name]:
                self.given[name] = checked
                self._make_splits()

    def _make_splits(self) -> None:
        self.splits = dict(self.given)
        if self.seeded_from:
            pool = self.given[self.seeded_from]
            held_out = hold_out(pool, self.classes)
            for name, keep in (('train', ~held_out), ('val', held_out)):
                self.splits[name] = replace(pool.keep_images(keep), dropped=0)
        elif self.given_name('train') == ALL:
            self.splits['train'] = self.given[ALL]
        if ALL in self.given and _is_named_for_scoring(Path(self.path)):
            self.splits['test'] = self.given[ALL]
        self.splits = {name: self.splits[name] for name in ORDER if name in self.splits}


def _is_named_for_scoring(path: Path) -> bool:
    folder, stem = (path.name, '') if path.is_dir() else (path.parent.name, path.stem)
    # People keep all their work in a folder called dev.
    folder = folder if len(words(folder)) == 1 and words(folder) != ['dev'] else ''
    return split_named(folder, stem) in ('val', 'test')
