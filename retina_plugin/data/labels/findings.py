"""What was noticed in a data set, grouped by kind and split."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice

MAX_EXAMPLES = 200


class Severity(str, Enum):
    """Only an error stops training."""

    ERROR = 'error'
    WARNING = 'warning'
    NOTE = 'note'


_E, _W, _N = Severity

KINDS: dict[str, tuple[Severity, str]] = {
    'refused': (_E, 'The data could not be read'),
    'cannot_train': (_E, 'Training cannot go ahead'),
    'invalid_box': (_W, 'Dropped boxes that have no area, are inverted or are not numbers'),
    'outside_box': (_W, 'Dropped boxes that lie wholly outside their image'),
    'unit_box': (_W, 'Dropped boxes with coordinates in 0..1 among boxes in pixels'),
    'placeholder_box': (
        _W,
        'Dropped 1 x 1 boxes at the origin. Write an image with no objects as `a.jpg,,,,,` in '
        'CSV, and with no box in other formats',
    ),
    'orphan_box': (_W, 'Dropped boxes whose image is not listed'),
    'boxless_object': (_W, 'Dropped objects that have no box'),
    'thin_box': (_W, 'Boxes thinner than a pixel are scored but not trained on'),
    'overhanging_box': (_N, 'Boxes reach past the edge of their image and are kept'),
    'ignored_box': (_N, 'Crowd and difficult boxes are ignored in training and in scoring'),
    'scored_box': (_N, 'Boxes have a score below 1, which is their soft target'),
    'unsure_box': (_W, 'Boxes score 0.5 or less, which a loss with cutoff=0.5 calls background'),
    'polygon': (_N, 'Polygons are read as the boxes around them'),
    'rotated_box': (_W, 'Rotated boxes are read as the upright boxes around them'),
    'missing_image': (_W, 'Left out images that were not found'),
    'damaged_image': (_W, 'Left out images that are empty, truncated or not images'),
    'renamed_image': (_N, 'Images were found under another folder, letter case or extension'),
    'rival_images': (_W, 'Two folders hold images of the same name; check that the first is meant'),
    'outside_images': (_W, 'The missing images may be in a folder that only --images can name'),
    'image_folder': (
        _W,
        'Images are read from a folder that was not given; --images names another',
    ),
    'size_mismatch': (_W, "Declared sizes differ from the file's; boxes are read in its pixels"),
    'exif_applied': (_N, 'Images are turned as their EXIF tag says'),
    'exif_ignored': (_N, 'EXIF rotation is ignored where the declared size fits the stored pixels'),
    'deep_image': (_N, 'Images are 16-bit or float; training works out one scaling for them'),
    'first_frame': (_W, 'Labels are taken to be of the first frame or page; the others are unused'),
    'background_image': (_N, 'Images with no objects are kept as background'),
    'repeated_image': (_W, 'Images are listed more than once'),
    'shared_image': (_W, 'Images are in two splits'),
    'unlabelled_image': (_W, 'Left out images that have no annotation file'),
    'unlabelled_task': (_W, 'Left out images that nobody has submitted an annotation for'),
    'rival_annotations': (_W, 'Of several annotations, the ground truth or else the last is used'),
    'missing_annotation': (_W, 'Left out listed images that have no annotation file'),
    'unused_file': (_W, 'Files were not read, as they belong to no split or no image'),
    'unread_data': (_W, 'Not read, though it may be part of the data'),
    'unread': (_N, 'Not read'),
    'no_labels': (_W, 'Folders of images have no label files, so their images count as empty'),
    'shared_label': (_W, 'Two images have the same stem, so both get the boxes of one label file'),
    'class_file': (_N, 'Where the class names come from'),
    'named_by_id': (_W, "Numbers in the annotations are read as a class file's ids"),
    'skipped_row': (_N, 'Skipped rows that are not annotations'),
    'missing_split': (_W, 'Splits are named but were not found'),
    'super_category': (_N, 'Left out unused categories that only group the others'),
    'merged_class': (_W, 'Class names were read as one class'),
    'similar_class': (
        _W,
        'Class names differ only in hyphens, spaces or letter case; --rename joins them',
    ),
    'track_id': (_N, 'A last column of whole numbers is read as track ids, which are not used'),
    'cvat_mask': (_N, 'CVAT marks every mask as a crowd, so its masks are read as objects'),
    'untrained_class': (_W, 'Classes have no training boxes'),
    'seeded_split': (_N, 'There is no validation split, so a seeded one was made'),
    'partial_set': (_N, 'Sets leave classes unlabelled, so are not trained or scored on those'),
    'idle_set': (_W, 'Sets label no class; if they show only background, add --fully-labelled'),
    'numbered_class': (_W, 'Sets are joined by class numbers; check that these mean the same'),
    'partial_split': (_N, 'Sets have no part in this split'),
    'joined_image': (_N, 'Images are in several sets, and are used once with the labels of each'),
    'moved_image': (_N, 'Training images are held out in another set, so their labels go there'),
    'overruled_box': (_W, 'Dropped boxes of a class that an earlier set labels in the same image'),
    'relabelled_image': (_N, 'Left out model-labelled images that another set holds'),
    'corrected_image': (_N, 'Images have the labels of --corrections in place of their own'),
    'added_image': (_N, 'Images of --corrections are new, and are added to training'),
    'area_split': (_N, 'The part of an image with its last fifth of objects is for validation'),
    'chosen_tile': (_N, 'Images are cut into tiles, and keep their resolution'),
    'chosen_size': (_N, 'Images and windows are sized to suit the larger objects'),
    'extra_view': (_N, 'Objects far larger or smaller than the rest are seen at their own scale'),
    'oversized_box': (_W, 'Objects are larger than any window that training shows'),
    'shrunken_box': (_W, 'Objects shrink too far at the input size to be found well'),
    'conflicting_box': (_W, 'The same box is given under two classes'),
    'duplicate_box': (_W, 'The same box is given twice'),
    'crowded_image': (_W, 'Images have more boxes than the cap on detections. Use --tile'),
    'unreached_box': (_W, 'Boxes get no anchor, so nothing is trained to find them'),
    'no_anchor_study': (_N, 'Anchor coverage was not measured'),
    'poor_coverage': (_W, 'Many boxes have no anchor at the positive threshold'),
}


@dataclass
class Finding:
    """`count` cases of one kind, with up to `MAX_EXAMPLES` of them named."""

    kind: str
    split: str | None
    count: int = 0
    examples: list[str] = field(default_factory=list)

    @property
    def severity(self) -> Severity:
        return KINDS[self.kind][0]

    @property
    def message(self) -> str:
        return KINDS[self.kind][1]

    def describe(self, examples: int = 5) -> str:
        """A heading, then an indented line for each of the first `examples`."""
        scope = f' ({self.count:,} in {self.split})' if self.split else ''
        lines = [f'{self.message}{scope}:', *self.examples[:examples]]
        if self.count > len(lines) - 1:
            lines.append(f'and {self.count - len(lines) + 1:,} more')
        return '\n    '.join(printable(line) for line in lines)

    def as_dict(self) -> dict:
        return {'severity': self.severity.value, 'message': self.message, **vars(self)}


class Findings:
    """A growing collection that iterates from the most to the least severe."""

    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        self._groups: dict[tuple[str, str | None], Finding] = {}
        for finding in findings:
            self.add_many(finding.kind, finding.split, finding.count, finding.examples)

    def add(self, kind: str, split: str | None, example: str) -> None:
        self.add_many(kind, split, 1, [example])

    def add_many(self, kind: str, split: str | None, count: int, examples: Iterable[str]) -> None:
        """Add `count` cases. Only as many of `examples` as are kept are evaluated."""
        if count:
            finding = self._groups.setdefault((kind, split), Finding(kind, split))
            finding.count += int(count)
            finding.examples.extend(islice(examples, MAX_EXAMPLES - len(finding.examples)))

    def __iter__(self) -> Iterator[Finding]:
        order = list(Severity)
        return iter(sorted(self._groups.values(), key=lambda one: order.index(one.severity)))

    def __len__(self) -> int:
        return len(self._groups)


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name can't drive a terminal."""
    return ''.join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
