"""Matching classes by name: between splits, and between the data and a config."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from retina_plugin.data.findings import Findings
from retina_plugin.data.records import Draft
from retina_plugin.data.text import tidy_name


def match_names(names: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """The position of each of `names` in `known`, or -1.

    Letter case and width, a final full stop and an underscore for a space are overlooked, where
    that leaves one candidate.
    """
    exact = {str(name): position for position, name in enumerate(known)}
    given = set(names)
    free = {name: position for name, position in exact.items() if name not in given}
    rivals = Counter(map(_fold, free))
    loose = {_fold(name): position for name, position in free.items() if rivals[_fold(name)] == 1}
    return np.array([exact.get(name, loose.get(_fold(name), -1)) for name in names], np.int64)


def unite(drafts: Sequence[Draft], findings: Findings) -> tuple[list[str], list[np.ndarray]]:
    """One list of classes, and for each draft the array that turns its labels into that list's.

    Declared classes keep the order of the first draft to have them. Others are sorted.
    """
    spelling = _usual_spellings([d for d in drafts if not d.declares_classes], findings)
    own_names = [
        [name if draft.declares_classes else spelling[name] for name in draft.classes]
        for draft in drafts
    ]
    classes: list[str] = []
    for draft, names in zip(drafts, own_names):
        listed = names if draft.declares_classes else sorted(set(spelling.values()))
        for name, position in zip(listed, match_names(listed, classes)):
            if position < 0:
                classes.append(name)
            elif classes[position] != name:
                findings.add('merged_class', None, f'{name!r} as {classes[position]!r}')
    return classes, [match_names(names, classes) for names in own_names]


def _usual_spellings(drafts: Sequence[Draft], findings: Findings) -> dict[str, str]:
    """Where names are typed box by box, 'Car' among many 'car' is a slip. 'A' and 'a' are not."""
    counts: Counter[str] = Counter()
    for draft in drafts:
        counts.update(dict(zip(draft.classes, draft.label_counts())))
    usual: dict[str, str] = {}
    spelling = {}
    for name in sorted(
        counts, key=lambda name: (-counts[name], len(name.encode()), name.swapcase())
    ):
        spelling[name] = usual.setdefault(_fold(name) if len(name) > 2 else name, name)
        if spelling[name] != name:
            findings.add('merged_class', None, f'{name!r} as {spelling[name]!r}')
    return spelling


def _fold(name: str) -> str:
    return tidy_name(unicodedata.normalize('NFKC', name).replace('_', ' ')).rstrip('.').casefold()
