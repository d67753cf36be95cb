"""Everything that `retina check` finds out, as one value."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from mmengine import Config

from retina_plugin.config.extra_views import fit_views
from retina_plugin.config.input import input_of, settle_for_training
from retina_plugin.config.sizing import fit_window
from retina_plugin.config.tiling import choose_tile
from retina_plugin.data.images.depth import survey
from retina_plugin.data.labels.checks import examine
from retina_plugin.data.labels.findings import Findings, Severity
from retina_plugin.data.labels.joining import JoinedData
from retina_plugin.data.labels.loading import DataSet
from retina_plugin.data.labels.records import Split
from retina_plugin.data.samples.windows import images_to_split
from retina_plugin.errors import UserError
from retina_plugin.runtime.cap import default_cap
from retina_plugin.runtime.images.input import Input
from retina_plugin.toolkit.check import audit
from retina_plugin.toolkit.check.anchor_fit import AnchorShapes, fit_anchors
from retina_plugin.toolkit.check.coverage import Coverage, Matcher, Reach
from retina_plugin.toolkit.check.sizes import SizeStudy
from retina_plugin.toolkit.check.wording import describe

GOOD_COVERAGE = 0.9  # Below this share of matched boxes, other anchors are looked for.
GOOD_CLASS_COVERAGE = 0.5  # The same for any one class, as AP weighs a rare class like the rest.
WORTHWHILE_GAIN = 0.02


@dataclass(frozen=True)
class AnchorStudy:
    """How the training boxes are matched, and how they would be with `better` anchors."""

    name: str
    split: Split
    matcher: Matcher
    coverage: Coverage
    better: AnchorShapes | None = None
    coverage_after: Coverage | None = None


@dataclass(frozen=True, repr=False)
class Checkup:
    """What `check` found. It prints as the command's text.

    Attributes:
        findings: From the most to the least severe.
        anchors: None if there are no training boxes, or the config has no anchors to try.
        report, sheet: The files that were written, if any.
        reading: The input that training would use.
        sizes: None if there are no training images.
    """

    data: DataSet
    config: str
    findings: Findings
    anchors: AnchorStudy | None
    report: Path | None = None
    sheet: Path | None = None
    reading: Input = Input()
    sizes: SizeStudy | None = None

    def __repr__(self) -> str:
        return describe(self.as_dict(), self.findings)

    @property
    def classes(self) -> list[str]:
        return self.data.classes

    @property
    def can_train(self) -> bool:
        return all(finding.severity is not Severity.ERROR for finding in self.findings)

    def as_dict(self) -> dict:
        """What `--json` prints, and what the text and the page are made from."""
        data = self.data
        return {
            'path': data.path,
            'format': data.format,
            'classes': data.classes,
            'splits': {name: _counts(split, data.classes) for name, split in data.given.items()},
            'sets': _sets(data),
            'findings': [finding.as_dict() for finding in self.findings],
            'sizes': self.sizes.as_dict() if self.sizes else None,
            'anchors': self._anchors(self.anchors) if self.anchors else None,
            'can_train': self.can_train,
        }

    def _anchors(self, study: AnchorStudy) -> dict:
        suggestion = None
        if study.better and study.coverage_after:
            suggestion = {
                **vars(study.better),
                'config': study.better.as_lines(),
                **self._outcome(study.coverage_after),
            }
        return {
            'config': self.config,
            'input_size': study.matcher.input_size,
            'positive_iou': study.matcher.threshold,
            'split': study.name,
            'images': study.coverage.images,
            'boxes': len(study.coverage.rows),
            **self._outcome(study.coverage),
            'suggestion': suggestion,
        }

    def _outcome(self, coverage: Coverage) -> dict:
        return {
            'coverage': {reach.name.lower(): coverage.share(reach) for reach in Reach},
            'matched_by_class': {
                self.data.classes[label]: share
                for label, share in coverage.matched_by_label().items()
            },
            'states': coverage.anchors,
            'implied_prior': coverage.prior(len(self.data.classes)),
        }


def check_data(data: DataSet, cfg: Config, config_name: str, sample: int) -> Checkup:
    """Run every check.

    Args:
        data: All of its images are opened.
        cfg: Gives the anchors, the assigner, the input size and `max_per_img`. It is given the
            tiles, the window and the views that training would choose.
        config_name: What to call it.
        sample: At most this many training images, picked by seed, are matched to anchors.

    Raises:
        UserError: An image is past the limit on pixels.
    """
    data.open_images(list(data.given))
    choice = choose_tile(cfg, Input(), [(data, 'train')])
    reading = settle_for_training(cfg, Input(choice.tile)) if choice.tile else input_of(cfg)
    by_area = images_to_split(data) if reading.tile else []
    trained_on = data.given_name('train')
    findings = examine(data, [trained_on] if by_area else ['train', 'val'])
    if by_area:
        findings = Findings(one for one in findings if one.kind != 'seeded_split')
        findings.add_many('area_split', None, len(by_area), by_area)
    if choice.said:
        findings.add('chosen_tile' if choice.tile else 'shrunken_box', None, choice.said)
    training = data.given.get(trained_on)
    sizes = None
    if training:
        _fit_sizes(cfg, data.splits.get('train', training), reading, findings)
        reading = input_of(cfg)
        sizes = SizeStudy(cfg, training, data.classes)
        sizes.note(trained_on, findings)
    if training and not reading.scaling:
        with suppress(UserError):  # Decoding the images names those whose bands are unsettled.
            reading = reading.changed(scaling=survey(training.images.path, reading.bands))
    max_per_img = default_cap((cfg.model.get('test_cfg') or {}).get('max_per_img', 0))
    for name, split in data.given.items():
        audit.note_repeated_boxes(split, name, data.classes, findings)
        if max_per_img > 0 and not reading.tile:
            audit.note_crowded_images(split, name, max_per_img, findings)
    audit.note_copied_images(data, findings, reading)
    study = None
    try:
        matcher = Matcher(cfg)
    except UserError as error:  # Such a model can still be trained.
        findings.add('no_anchor_study', None, str(error))
    else:
        study = _study(training, trained_on, cfg, matcher, sample) if training else None
        if study:
            _note_coverage(study, data.classes, findings)
    return Checkup(data, config_name, findings, study, reading=reading, sizes=sizes)


def _fit_sizes(cfg: Config, split: Split, reading: Input, findings: Findings) -> None:
    """Choose the window and the views as training does, and note them."""
    sized = fit_window(cfg, [split], reading, overrides={})
    if sized:
        findings.add('chosen_size', None, sized)
    for reason in fit_views(cfg, [split], keep_whole=bool(reading.size)):
        findings.add('extra_view', None, reason)


def _study(split: Split, name: str, cfg: Config, matcher: Matcher, most: int) -> AnchorStudy | None:
    images = np.sort(np.random.default_rng(0).permutation(len(split))[:most])
    before = matcher.measure(split, images)
    if not len(before.rows):
        return None
    if matcher.threshold is not None and _is_poor(before):
        better = fit_anchors(before.boxes, before.labels, matcher.generator, matcher.threshold)
        after = Matcher(cfg, better.as_config()).measure(split, images)
        if _merit(after) >= _merit(before) + WORTHWHILE_GAIN:
            return AnchorStudy(name, split, matcher, before, better, after)
    return AnchorStudy(name, split, matcher, before)


def _merit(coverage: Coverage) -> float:
    """Halfway between counting every box alike and counting every class alike."""
    by_class = np.mean(list(coverage.matched_by_label().values()))
    return float(coverage.share(Reach.MATCHED) + by_class) / 2


def _neglected(coverage: Coverage) -> dict[int, float]:
    """The matched share of each poorly covered class that has enough boxes to tell."""
    counts = np.bincount(coverage.labels)
    shares = coverage.matched_by_label()
    return {
        label: share
        for label, share in shares.items()
        if share < GOOD_CLASS_COVERAGE and counts[label] >= 10
    }


def _is_poor(coverage: Coverage) -> bool:
    return coverage.share(Reach.MATCHED) < GOOD_COVERAGE or bool(_neglected(coverage))


def _note_coverage(study: AnchorStudy, classes: list[str], findings: Findings) -> None:
    coverage = study.coverage
    rows = coverage.rows[coverage.reach == Reach.NONE]
    findings.add_many('unreached_box', study.name, len(rows), map(study.split.describe_box, rows))
    if study.matcher.threshold is None:  # No other anchors would do better.
        return
    if _is_poor(coverage):
        text = f'{coverage.share(Reach.MATCHED):.1%} of all boxes have one.'
        if study.better:
            text += ' Try the suggested anchors.'
        if _is_poor(study.coverage_after or coverage):
            text += ' Boxes near the finest stride in size need a larger --image-size.'
        findings.add('poor_coverage', None, text)
    for label, share in _neglected(coverage).items():
        findings.add(
            'poor_coverage', None, f'{share:.1%} of the {classes[label]!r} boxes have one.'
        )


def _counts(split: Split, classes: list[str]) -> dict:
    by_class = np.bincount(split.boxes.label, minlength=len(classes)).tolist()
    return {
        'images': len(split),
        'boxes': len(split.boxes.label),
        'dropped': split.dropped,
        'by_class': dict(zip(classes, by_class)),
    }


def _sets(data: DataSet) -> list[dict]:
    if isinstance(data, JoinedData) and len(data.parts) > 1:
        return [_contribution(data, part) for part in data.parts]
    return []


def _contribution(data: JoinedData, part: DataSet) -> dict:
    """What one of the data sets gives. `training_boxes` has only the classes that it labels."""
    shares = {name: split for name in data.given if (split := data.share_of(part, name))}
    labels = data.lookups[part][shares['train'].boxes.label] if 'train' in shares else []
    counts = Counter(np.asarray(labels).tolist())
    labelled = data.labelled_by(part, 'train')
    return {
        'path': part.path,
        'format': part.format,
        'model_labelled': part.model_labelled,
        'images': {name: len(split) for name, split in shares.items()},
        'training_boxes': {
            name: counts[label]
            for label, name in enumerate(data.classes)
            if data.options.fully_labelled or label in labelled
        },
    }
