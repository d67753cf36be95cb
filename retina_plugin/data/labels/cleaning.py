"""From what the files say to what is trained on. Every change leaves a finding."""

from dataclasses import replace

import numpy as np

from retina_plugin.data.images.reading import ImageFile, read_all
from retina_plugin.data.labels.findings import Findings
from retina_plugin.data.labels.records import Kind, Split
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.decoders import read_header
from retina_plugin.runtime.images.values import DamagedImage, Size

# A larger split trusts its declared sizes until `preflight` opens the rest of its images, so
# that loading it costs no more than its annotations.
OPEN_AT_ONCE = 2000
_OPEN_BEFORE_TRAINING = 10_000  # Images. Of more, a sound sample of `OPEN_AT_ONCE` will do.
THIN = 0.99  # Pixels. Just under 1, to allow for rounding in relative coordinates.


def clean(split: Split, name: str, relative: bool, findings: Findings) -> Split:
    """Drop boxes and images that can't be used.

    Args:
        split: As read.
        name: What findings are filed under.
        relative: Its coordinates are shares of each image's size, and are turned into pixels.
        findings: Added to.

    Raises:
        UserError: Coordinates are in 0..1 where pixels are due, or a score is not.
    """
    with np.errstate(invalid='ignore', over='ignore'):
        xyxy = split.boxes.xyxy
        valid = np.isfinite(xyxy.astype(np.float32)).all(1) & (xyxy[:, 2:] > xyxy[:, :2]).all(1)
    split = _drop(split, np.asarray(~valid), 'invalid_box', name, findings)
    _refuse_bad_scores(split)
    if not relative:
        split = _drop(split, _in_unit_square(split), 'unit_box', name, findings)
    doubtful = (split.images.size == 0).any(1) | (split.count_by_image(_outside(split)) > 0)
    split = _open(split, doubtful | (len(split) <= OPEN_AT_ONCE), name, findings)
    if relative:
        scale = np.tile(split.images.size[split.boxes.image], 2)
        split = replace(split, boxes=replace(split.boxes, xyxy=split.boxes.xyxy * scale))
    placeholder = (np.abs(split.boxes.xyxy - (0, 0, 1, 1)) < 1 - THIN).all(1)
    split = _drop(split, placeholder, 'placeholder_box', name, findings)
    split = _drop(split, _outside(split), 'outside_box', name, findings)
    _note_what_is_kept(split, name, findings)
    return split


def open_the_rest(split: Split, name: str, findings: Findings) -> Split:
    """Check the images that `clean` took on trust."""
    if split.images.opened.all():
        return split
    split = _open(split, ~split.images.opened, name, findings)
    return _drop(split, _outside(split), 'outside_box', name, findings)


def can_be_trusted(split: Split, name: str) -> bool:
    """Whether it is very large, and a sample of its images are all as the annotations say."""
    if len(split) <= _OPEN_BEFORE_TRAINING:
        return False
    files = split.files(np.linspace(0, len(split) - 1, OPEN_AT_ONCE).astype(int))
    looks = read_all(f'Opening {name} images', _look_at, files)
    return all(tuple(size) == file.size for file, (size, _) in zip(files, looks))


def note_boxes(split: Split, which: np.ndarray, kind: str, name: str, findings: Findings) -> None:
    """File a finding about the boxes that the mask `which` picks."""
    rows = np.flatnonzero(which)
    findings.add_many(kind, name, len(rows), map(split.describe_box, rows))


def _drop(split: Split, which: np.ndarray, kind: str, name: str, findings: Findings) -> Split:
    note_boxes(split, which, kind, name, findings)
    return split.keep_boxes(~which)


def _outside(split: Split) -> np.ndarray:
    xyxy = split.boxes.xyxy
    size = split.images.size[split.boxes.image]
    return ((xyxy[:, :2] >= size) | (xyxy[:, 2:] <= 0)).any(1)


def _refuse_bad_scores(split: Split) -> None:
    bad = np.flatnonzero(~((split.boxes.score >= 0) & (split.boxes.score <= 1)))
    if len(bad):
        raise UserError(
            f'{split.describe_box(bad[0])} has the score {split.boxes.score[bad[0]]:g}. A score '
            'is a soft target from 0 to 1: divide percentages by 100, or remove the scores.'
        )


def _in_unit_square(split: Split) -> np.ndarray:
    """Stray boxes in 0..1. Raises UserError if an image has no other kind."""
    xyxy = split.boxes.xyxy
    sides = xyxy[:, 2:] - xyxy[:, :2]
    # Up to 2, since a centre and a size read as a corner and a size reach past 1.
    unit = (np.abs(xyxy) < 2).all(1) & (sides <= 1.1).all(1) & (sides < 1).any(1)
    hopeless = np.flatnonzero(unit & (split.count_by_image(~unit) == 0)[split.boxes.image])
    if len(hopeless):
        raise UserError(
            f'{split.describe_box(hopeless[0])} has normalised coordinates (0..1), but this '
            f'format is in pixels. {len(hopeless):,} of {len(unit):,} boxes are like it. '
            "Multiply them by the image's width and height, or export as YOLO."
        )
    return unit


def _open(split: Split, which: np.ndarray, name: str, findings: Findings) -> Split:
    """Give the chosen images their files' sizes, and leave out those that can't be read."""
    images = split.images
    size = images.size.copy()
    keep = np.ones(len(split), bool)
    rows = np.flatnonzero(which)
    looks = read_all(f'Opening {name} images', _look_at, split.files(rows))
    for (real, notes), row in zip(looks, rows.tolist()):
        size[row] = real
        keep[row] = any(real)
        for kind, example in notes:
            findings.add(kind, name, example)
    images = replace(images, size=size, opened=images.opened | which)
    return replace(split, images=images).keep_images(keep)


def _look_at(file: ImageFile) -> tuple[Size, list[tuple[str, str]]]:
    """The image's size, or zeros, and findings."""
    path, declared = file
    try:
        header = read_header(path)
    except DamagedImage as error:
        missing = isinstance(error.__cause__, FileNotFoundError)
        return (0, 0), [('missing_image', path) if missing else ('damaged_image', str(error))]
    except UserError:
        raise
    except ValueError:  # No file's name can hold a NUL.
        return (0, 0), [('missing_image', path)]
    notes = [('deep_image', path)] if header.deep else []
    notes += [('first_frame', path)] if header.has_frames else []
    size = header.size_for(declared)
    if header.orientation != 1:
        turned = header.orientation_for(declared) != 1
        notes.append(('exif_applied' if turned else 'exif_ignored', path))
    if any(declared) and size != declared:
        sizes = 'is {} x {}, declared {} x {}'.format(*size, *declared)
        notes.append(('size_mismatch', f'{path} {sizes}'))
    return size, notes


def _note_what_is_kept(split: Split, name: str, findings: Findings) -> None:
    boxes = split.boxes
    low = boxes.xyxy[:, :2]
    high = boxes.xyxy[:, 2:]
    size = split.images.size[boxes.image]
    for kind, which in (
        ('thin_box', (high - low < THIN).any(1)),
        ('overhanging_box', ((low < -1.5) | (high > size + 1.5)).any(1)),
        ('ignored_box', boxes.kind != Kind.OBJECT),
        ('scored_box', boxes.score < 1),
        ('unsure_box', boxes.score <= 0.5),
    ):
        note_boxes(split, which, kind, name, findings)
    empty = split.images.path[np.diff(split.starts) == 0]
    findings.add_many('background_image', name, len(empty), empty)
    seen: set[str] = set()
    for path in split.images.path:
        if path in seen:
            findings.add('repeated_image', name, path)
        seen.add(path)
