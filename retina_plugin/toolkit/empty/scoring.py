"""`retina test --empty`: what `predict` would draw on images with nothing in them."""

from collections.abc import Iterable, Sequence

from retina_plugin.data.images.fingerprints import remember
from retina_plugin.data.labels.findings import printable
from retina_plugin.data.labels.records import Split
from retina_plugin.data.labels.seen import Seen
from retina_plugin.errors import UserError
from retina_plugin.evaluation.false_alarms import FalseAlarms
from retina_plugin.evaluation.instances import as_instances
from retina_plugin.evaluation.records import result_of
from retina_plugin.progress import progress
from retina_plugin.toolkit.empty.folders import read_empty, without_labelled
from retina_plugin.toolkit.predict.detector import Detector

_CLASSES_SHOWN = 20


def unseen_empty(
    folders: Sequence[str], seen: Seen, boxed: Iterable[Split]
) -> tuple[Split, list[str]]:
    """The images that the model did not train on, and sentences on what that changed.

    Args:
        boxed: Labelled images that have boxes, and so are not empty.

    Raises:
        UserError: None is left.
    """
    remember(seen.fingerprints)
    empty, unread = read_empty(folders)
    empty, clashes = without_labelled(empty, boxed)
    trained = seen.trained(empty)
    said = unread + clashes
    if (trained > 0).all():
        raise UserError(
            f'The model trained on every image of {" and ".join(folders)}, so a count of false '
            'alarms there would flatter it. Give --empty other images.'
        )
    if count := (trained > 0).sum():
        said.append(
            f'Left out {count:,} of the {len(empty):,} empty images, as the model trained on them.'
        )
    if count := (trained == 0).sum():
        said.append(f'Its thresholds were chosen with {count:,} of those that count.')
    return empty.keep_images(trained <= 0), said


def false_alarms_in(empty: Split, detector: Detector) -> FalseAlarms:
    """Every box that the detector gives."""
    paths = empty.images.path
    results = []
    found = detector.stream(progress('Empty images', paths))
    for row, (boxes, size) in enumerate(zip(found, empty.images.size.tolist(), strict=True)):
        sample = dict(img_id=row, img_path=paths[row], ori_shape=size[::-1], capped=boxes.capped)
        results.append(
            result_of(sample | dict(pred_instances=as_instances(boxes)), needs_truth=False)
        )
    return FalseAlarms(detector.classes, results, detector.input)


def summary_of(alarms: FalseAlarms) -> list[str]:
    """The count, and the classes with the most."""
    images = len(alarms.results)
    most = sorted(alarms.by_class.items(), key=lambda item: -item[1])[:_CLASSES_SHOWN]
    lines = [
        f'False alarms: {alarms.per_image:.3f} an image ({alarms.count:,} in '
        f'{alarms.images_with_any:,} of {images:,} empty images)',
        *(f'  {count / images:.3f}  {printable(name)}' for name, count in most if count),
    ]
    capped = sum(result.capped for result in alarms.results)
    if capped:
        lines.append(f'The cap on detections cut some off in {capped:,} of them.')
    return lines
