"""The quick checks before step 1."""

import logging
from collections.abc import Collection, Iterable, Sequence
from itertools import combinations

import numpy as np
from mmengine.logging import print_log

from retina_plugin.data.labels.cleaning import can_be_trusted
from retina_plugin.data.labels.findings import Findings, Severity
from retina_plugin.data.labels.records import Kind, real_paths
from retina_plugin.data.labels.splits import DataSet
from retina_plugin.errors import UserError

_LOST = ('missing_image', 'damaged_image')


def preflight(
    data: DataSet,
    splits: Iterable[str],
    unscored: Collection[str] = (),
    forgiving: Collection[str] = (),
) -> None:
    """Open the images of `splits` and log the findings. Call it before building datasets.

    Args:
        unscored: Splits that are only predicted on, as COCO's test-dev is, and need no boxes.
        forgiving: Splits whose loader passes over a damaged image, so a sample may do.

    Raises:
        UserError: Training or testing on these splits can't go ahead.
    """
    splits = list(splits)
    trusted = [
        name
        for name in forgiving
        if name in data.splits and can_be_trusted(data.splits[name], name)
    ]
    findings = examine(data, splits, unscored, trusted)
    log_findings(data, findings, splits)
    for finding in findings:
        if finding.severity is Severity.ERROR:
            raise UserError('\n'.join(finding.examples))


def examine(
    data: DataSet,
    splits: Sequence[str],
    unscored: Collection[str] = (),
    trusted: Collection[str] = (),
) -> Findings:
    """What loading found, and what stands in the way of using `splits`."""
    present = [name for name in splits if name in data.splits]
    data.open_images(name for name in present if name not in trusted)
    findings = Findings(data.findings)
    for problem in dict.fromkeys(obstacle(data, name, name not in unscored) for name in splits):
        if problem:
            findings.add('cannot_train', None, problem)
    if 'train' in present:
        boxes = data.splits['train'].boxes
        counts = np.bincount(boxes.label[boxes.kind == Kind.OBJECT], minlength=len(data.classes))
        unseen = [name for name, count in zip(data.classes, counts) if not count]
        findings.add_many('untrained_class', None, len(unseen), map(repr, unseen))
    files = {name: set(real_paths(split)) for name, split in data.given.items()}
    for first, second in combinations(files, 2):
        shared = sorted(files[first] & files[second])
        examples = (f'{path} is also in {first}' for path in shared)
        findings.add_many('shared_image', second, len(shared), examples)
    return findings


def obstacle(data: DataSet, name: str, needs_boxes: bool = True) -> str | None:
    """Why the split `name` can't be used, if it can't."""
    try:
        split = data.split(name)
    except UserError as error:
        return str(error)
    for part in data.parts:
        if problem := lost_images(part, part.given_name(name)):
            return problem
    if (split.boxes.kind == Kind.OBJECT).any() or (len(split) and not needs_boxes):
        return None
    if name == 'val' and all(part.seeded_from for part in data.parts):
        return (
            f'{data.path} has too few images with objects to hold any out for validation. '
            'Add some, or give --val-data. With --tile, one large image is split by area.'
        )
    given = data.given_name(name)
    return f'{data.path} has no usable boxes in its {given} split ({len(split):,} images).'


def lost_images(data: DataSet, given: str) -> str | None:
    """With most images lost, the folder is wrong or the download unfinished."""
    lost = [one for one in data.findings if one.kind in _LOST and one.split == given]
    count = sum(finding.count for finding in lost)
    kept = len(data.given.get(given, ()))
    if count <= kept:
        return None
    examples = '; '.join(example for finding in lost for example in finding.examples[:3])
    return (
        f'{count:,} of the {count + kept:,} images of {data.path} ({given}) are missing or '
        f'damaged, such as {examples}. If they are elsewhere, give their folder with --images.'
    )


def log_findings(data: DataSet, findings: Findings, splits: Sequence[str]) -> None:
    """Write what bears on `splits` to MMEngine's log. Errors are left to whoever raises them."""
    wanted = {None, *splits, *(part.given_name(name) for part in data.parts for name in splits)}
    data.logged.update(splits)
    for finding in findings:
        moot = finding.kind == 'seeded_split' and not {'train', 'val'}.intersection(splits)
        if finding.split in wanted and finding.severity is not Severity.ERROR and not moot:
            warning = finding.severity is Severity.WARNING
            text = finding.describe(10 if warning else 2)
            print_log(text, logger='current', level=logging.WARNING if warning else logging.INFO)
