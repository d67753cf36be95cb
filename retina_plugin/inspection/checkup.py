"""Everything that `retina check` finds out, as one value."""

from dataclasses import dataclass

import numpy as np
from mmengine import Config

from retina_plugin.data import DataSet, Severity, Split
from retina_plugin.data.checks import examine
from retina_plugin.data.findings import Findings
from retina_plugin.inspection import audit
from retina_plugin.inspection.anchor_fit import AnchorShapes, fit_anchors
from retina_plugin.inspection.coverage import Coverage, Matcher, Reach

GOOD_COVERAGE = 0.9  # Below this share of matched boxes, other anchors are looked for.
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


@dataclass(frozen=True)
class Checkup:
    """`anchors` is None if there are no training boxes."""

    data: DataSet
    config: str
    findings: Findings
    anchors: AnchorStudy | None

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
            'findings': [finding.as_dict() for finding in self.findings],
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
            'states': coverage.anchors,
            'implied_prior': coverage.prior(len(self.data.classes)),
        }


def check_data(data: DataSet, cfg: Config, config_name: str, sample: int) -> Checkup:
    """Run every check.

    Args:
        data: All of its images are opened.
        cfg: Gives the anchors, the assigner, the input size and `max_per_img`.
        config_name: What to call it.
        sample: At most this many training images, picked by seed, are matched to anchors.

    Raises:
        UserError: `cfg` has no anchors, or an image is past the limit on pixels.
    """
    matcher = Matcher(cfg)
    data.open_images(list(data.given))
    findings = examine(data, ['train', 'val'])
    max_per_img = (cfg.model.get('test_cfg') or {}).get('max_per_img', 0)
    for name, split in data.given.items():
        audit.note_repeated_boxes(split, name, data.classes, findings)
        if max_per_img > 0:
            audit.note_crowded_images(split, name, max_per_img, findings)
    audit.note_copied_images(data, findings)
    study = _study(data, cfg, matcher, sample)
    if study:
        _note_coverage(study, findings)
    return Checkup(data, config_name, findings, study)


def _study(data: DataSet, cfg: Config, matcher: Matcher, sample: int) -> AnchorStudy | None:
    name = data.given_name('train')
    split = data.given.get(name)
    if not split:
        return None
    images = np.sort(np.random.default_rng(0).permutation(len(split))[:sample])
    before = matcher.measure(split, images)
    if not len(before.rows):
        return None
    if before.share(Reach.MATCHED) < GOOD_COVERAGE:
        better = fit_anchors(before.boxes, matcher.generator, matcher.threshold)
        after = Matcher(cfg, better.as_config()).measure(split, images)
        if after.share(Reach.MATCHED) >= before.share(Reach.MATCHED) + WORTHWHILE_GAIN:
            return AnchorStudy(name, split, matcher, before, better, after)
    return AnchorStudy(name, split, matcher, before)


def _note_coverage(study: AnchorStudy, findings: Findings) -> None:
    rows = study.coverage.rows[study.coverage.reach == Reach.NONE]
    findings.add_many('unreached_box', study.name, len(rows), map(study.split.describe_box, rows))
    matched = study.coverage.share(Reach.MATCHED)
    if matched < GOOD_COVERAGE:
        remedies = ['Try the suggested anchors.'] if study.better else []
        if (study.coverage_after or study.coverage).share(Reach.MATCHED) < GOOD_COVERAGE:
            remedies.append('Boxes smaller than the finest stride need a larger --image-size.')
        findings.add('poor_coverage', None, ' '.join([f'{matched:.1%} have one.', *remedies]))


def _counts(split: Split, classes: list[str]) -> dict:
    by_class = np.bincount(split.boxes.label, minlength=len(classes)).tolist()
    return {
        'images': len(split),
        'boxes': len(split.boxes.label),
        'dropped': split.dropped,
        'by_class': dict(zip(classes, by_class)),
    }
