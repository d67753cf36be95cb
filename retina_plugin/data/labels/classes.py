"""Matching classes by name: between splits, data sets, configs and trained weights."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from retina_plugin.data.labels.drafts import Draft
from retina_plugin.data.labels.findings import Findings
from retina_plugin.data.labels.text import tidy_name
from retina_plugin.errors import UserError

_BETWEEN_WORDS = re.compile(r'(?<=\w)[-\u2010-\u2015 ]+(?=\w)')  # Hyphens, dashes and spaces.


def match_names(names: Sequence[str], known: Sequence[str], alone: bool = False) -> np.ndarray:
    """The position of each of `names` in `known`, or -1.

    Letter case and width, a final full stop and an underscore for a space are overlooked, where
    that leaves one candidate. A name of `known` that one of `names` has exactly is no candidate
    for the others, unless each is matched `alone`.
    """
    exact = {str(name): position for position, name in enumerate(known)}
    given = set() if alone else set(names)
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
    listed = [
        names if draft.declares_classes else sorted(set(spelling.values()))
        for draft, names in zip(drafts, own_names)
    ]
    classes = join_names(listed, findings)
    return classes, [match_names(names, classes) for names in own_names]


def join_names(lists: Iterable[Sequence[str]], findings: Findings) -> list[str]:
    """Every class of `lists` once, in the order and the spelling of its first mention."""
    classes: list[str] = []
    for names in lists:
        for name, position in zip(names, match_names(names, classes)):
            if position < 0:
                classes.append(name)
            elif classes[position] != name:
                findings.add('merged_class', None, f'{name!r} as {classes[position]!r}')
    _note_similar(classes, findings)
    return classes


def _note_similar(classes: Sequence[str], findings: Findings) -> None:
    """Names such as 'red-disc' and 'red_disc' are likely one class. Only the user can say."""
    by_letters = defaultdict(list)
    for name in classes:
        if len(name) > 2:
            by_letters[_BETWEEN_WORDS.sub('', _fold(name))].append(name)
    for names in by_letters.values():
        if len(names) > 1:
            findings.add('similar_class', None, ' and '.join(map(repr, names)))


def edit_names(
    classes: Sequence[str], rename: Sequence[str], leave_out: Sequence[str]
) -> tuple[list[str], np.ndarray]:
    """The classes that are left, and the position among them of each of `classes`, or -1.

    Args:
        rename: Each is 'OLD=NEW'. Classes that end with one name are merged.

    Raises:
        UserError: An entry is malformed, names no class, or contradicts another.
    """
    edits: list[tuple[str, str | None]] = [(name, None) for name in leave_out]
    for entry in rename:
        old, _, name = map(tidy_name, entry.rpartition('='))
        if not old or not name:
            raise UserError(f'--rename takes OLD=NEW, such as puppy=dog, not {entry!r}.')
        edits.append((old, name))
    fates: dict[int, str | None] = {}
    for old, new in edits:
        [label] = match_names([old], classes).tolist()
        if label < 0:
            raise UserError(
                f'{"--rename" if new else "--leave-out"} names the class {old!r}, which the data '
                f'lacks. Its classes are {list(classes[:40])}. Repeat the option for each class.'
            )
        if fates.setdefault(label, new) != new:
            raise UserError(f'--rename and --leave-out give the class {old!r} two different ends.')
    untouched = [name for label, name in enumerate(classes) if label not in fates]
    names = [fates.get(label, name) for label, name in enumerate(classes)]
    for label, new in fates.items():
        if new and (at := match_names([new], untouched)[0]) >= 0:
            names[label] = untouched[at]
    kept = list(dict.fromkeys(filter(None, names)))
    if classes and not kept:
        raise UserError('--leave-out names every class, so nothing is left to find.')
    labels = {name: label for label, name in enumerate(kept)}
    return kept, np.array([labels[name] if name else -1 for name in names], np.int64)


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
