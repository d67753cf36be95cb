"""The registered metric."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric, Evaluator
from mmengine.logging import print_log

from retina_plugin.errors import UserError
from retina_plugin.evaluation.budget import lifts_cap
from retina_plugin.evaluation.outcome import Evaluation
from retina_plugin.evaluation.records import ImageResult, result_of
from retina_plugin.evaluation.report import report
from retina_plugin.evaluation.scoring import COCO_IOUS, Limits, score
from retina_plugin.files import write_json
from retina_plugin.runtime.boxes import Boxes, to_xywh
from retina_plugin.runtime.cap import COCO_CAP
from retina_plugin.runtime.images.input import Input
from retina_plugin.runtime.merging import same_object
from retina_plugin.runtime.path import DEFAULT_THRESHOLD

CAP_LIFTED_FOR = 'cap_lifted_for'  # The most objects in an image, if that lifted COCO's cap.
_ITEMS = ('mAP', 'mAP_50', 'mAP_75', 'mAP_s', 'mAP_m', 'mAP_l', 'AR')
_PROPOSAL_NUMS = (100, 300, 1000)  # CocoMetric's.
_AT_THRESHOLD = ('threshold', 'precision', 'recall', 'f1')


@METRICS.register_module()
class RetinaMetric(BaseMetric):
    """COCO's box AP and AR, equal to `CocoMetric`'s, with each class's AP and best threshold.

    The labels are those that each sample carries, so they are the ones that the data set read,
    in any format. That leaves `ann_file`, `backend_args` and `sort_categories` nothing to do.
    `classwise` is always on, and `use_mp_eval` and `collect_device` change no result.

    Args:
        report_dir: Where to draw the PR curves and the confusion matrix. With it, a table by
            class is logged, and precision, recall, F1 and counts are returned too, at the
            thresholds that `predict` uses.
        proposal_nums: How many detections of a class count in an image, as in `CocoMetric`. By
            default its limits hold, unless an image has over 100 objects. Then all count.
        iou_thrs: The IoUs that AP is averaged over.
        format_only: Write the detections and score nothing.
        outfile_prefix: Write the detections to `<outfile_prefix>.bbox.json`.

    Attributes:
        stored_thresholds, nms: Set them to the model's, to keep the boxes that `predict` does.
        order: The data set's index of each image in turn, if they don't come in its order.
        evaluation: The latest scores as a typed result, on the main process.

    Raises:
        UserError: A value asks for something other than box AP.
    """

    default_prefix = 'coco'

    def __init__(
        self,
        report_dir: str | None = None,
        ann_file: str | None = None,
        metric: str | Sequence[str] = 'bbox',
        classwise: bool = True,
        proposal_nums: Sequence[int] | None = None,
        iou_thrs: float | Sequence[float] | None = None,
        metric_items: Sequence[str] | None = None,
        format_only: bool = False,
        outfile_prefix: str | None = None,
        backend_args: dict[str, Any] | None = None,
        collect_device: str = 'cpu',
        prefix: str | None = None,
        sort_categories: bool = False,
        use_mp_eval: bool = False,
    ) -> None:
        # 'gpu' is MMEngine's name for gathering through the process group, on any device. Its 'cpu'
        # goes through files in the working folder, which nodes may not share.
        super().__init__(collect_device='gpu', prefix=prefix)
        if ([metric] if isinstance(metric, str) else list(metric)) != ['bbox']:
            raise UserError(f"RetinaMetric scores metric='bbox', not {metric!r}. Use CocoMetric.")
        self.limits = Limits.of_coco(proposal_nums or _PROPOSAL_NUMS)
        known = (*_ITEMS, *self.limits.recall_names)
        unknown = [item for item in metric_items or () if item not in known]
        if unknown:
            raise UserError(f'RetinaMetric has no metric_items {unknown}. Use CocoMetric.')
        if format_only and not outfile_prefix:
            raise UserError('format_only needs outfile_prefix, to say where the detections go.')
        ious = COCO_IOUS if iou_thrs is None else iou_thrs
        self.ious = [ious] if isinstance(ious, int | float) else list(ious)
        if not self.ious or not all(0 < iou <= 1 for iou in self.ious):
            raise UserError(f'iou_thrs must be above 0 and at most 1, not {iou_thrs}.')
        self.report_dir = report_dir
        self.max_detections = max(proposal_nums) if proposal_nums else None
        self.items = tuple(metric_items or known)
        self.format_only = format_only
        self.outfile_prefix = outfile_prefix
        self.stored_thresholds: dict[str, float] = {}
        self.nms: dict[str, Any] = {}
        self.order: Sequence[int] | None = None
        self.evaluation: Evaluation | None = None

    @property
    def lowest_threshold(self) -> float:
        """The score under which `predict` draws no box of any class."""
        classes = self.dataset_meta['classes']
        return min(self.stored_thresholds.get(name, DEFAULT_THRESHOLD) for name in classes)

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        """Keep a batch's labels and detections, both in the original images' pixels."""
        for sample in data_samples:
            self.results.append(result_of(sample, needs_truth=not self.format_only))

    def add_uncapped(self, uncapped: Sequence[Boxes | None]) -> None:
        """Keep all that `predict` may draw in the last batch's images, where the cap cut that.

        AP goes by the cap. Precision, recall, counts and mistakes are of what `predict` gives.
        """
        for place, found in enumerate(uncapped, -len(uncapped)):
            if found is not None:
                self.results[place] = replace(self.results[place], uncapped=found)

    def compute_metrics(self, results: list[ImageResult]) -> dict[str, float]:
        """Score every image. As in COCO, an AP or AR is -1 where there was nothing to find.

        A class with no labelled box has no AP, and one that was never found has no threshold.
        """
        if self.order is not None:
            results = [results[place] for place in np.argsort(self.order)]
        classes = list(self.dataset_meta['classes'])
        _check_labels(results, len(classes))
        if self.outfile_prefix:
            self._write_detections(results, len(classes))
        if self.format_only:
            return {}
        if not results:
            raise UserError('There are no images to score.')

        most_objects = max(int((~result.truth.ignored).sum()) for result in results)
        limits = self.limits
        if lifts_cap(most_objects) and self.max_detections is None:
            limits = replace(limits, main=math.inf, others=math.inf)
        self.evaluation = Evaluation(
            classes,
            list(results),
            score(results, len(classes), self.ious, limits),
            self.stored_thresholds,
            self.max_detections,
            Input(**self.dataset_meta.get('reading', {})),
            same_object(self.nms),
        )
        _warn_of_gaps(self.evaluation)
        metrics = {f'bbox_{item}': self.evaluation.summary[item] for item in self.items}
        if lifts_cap(most_objects) and limits.others > COCO_CAP:
            metrics[CAP_LIFTED_FOR] = most_objects
        metrics |= self._by_class(self.evaluation)
        if self.report_dir:
            report(self.evaluation, Path(self.report_dir))
        return metrics

    def _by_class(self, evaluation: Evaluation) -> dict[str, float]:
        metrics = {f'bbox_AP/{name}': own.ap for name, own in evaluation.by_class.items()}
        tuned = 'best_threshold' if self.report_dir else 'threshold'
        metrics |= {f'{tuned}/{name}': value for name, value in evaluation.thresholds.items()}
        if self.report_dir:
            for name, point in evaluation.points.items():
                metrics |= {f'{key}/{name}': getattr(point, key) for key in _AT_THRESHOLD}
            for name, count in evaluation.counts.items():
                metrics |= {f'counted/{name}': count.counted, f'count_error/{name}': count.error}
        return metrics

    def _write_detections(self, results: list[ImageResult], num_classes: int) -> None:
        ids = self.dataset_meta.get('category_ids') or range(num_classes)
        detections = [
            dict(image_id=result.image_id, bbox=box, score=value, category_id=ids[label])
            for result in results
            for box, value, label in zip(
                to_xywh(result.boxes).tolist(), result.scores.tolist(), result.labels.tolist()
            )
        ]
        write_json(f'{self.outfile_prefix}.bbox.json', detections)


def retina_metrics(evaluator: Evaluator | None) -> list[RetinaMetric]:
    """Those of an evaluator's metrics that are ours."""
    metrics = getattr(evaluator, 'metrics', ())
    return [metric for metric in metrics if isinstance(metric, RetinaMetric)]


def evaluation_of(evaluator: Evaluator | None) -> Evaluation | None:
    """The latest scores. None off the main process, with `format_only`, or with stock metrics."""
    evaluations = (metric.evaluation for metric in retina_metrics(evaluator))
    return next(filter(None, evaluations), None)


def _warn_of_gaps(evaluation: Evaluation) -> None:
    if not evaluation.scores.classes:
        message = 'These images have no labelled boxes, so AP is undefined (-1).'
        print_log(message, 'current', logging.WARNING)
    uncapped = (result.without_cap() for result in evaluation.results)
    capped = [result for result in uncapped if result.capped]
    if capped:
        print_log(
            f'A limit on detections cut some off in {len(capped):,} of {len(evaluation.results):,} '
            f'images, such as {capped[0].path or capped[0].image_id}, which has '
            f'{len(capped[0]):,}. That is usual for a model that has hardly trained. If they '
            'are real objects, raise the limit with `test --max-detections`, or use tiles.',
            'current',
            logging.WARNING,
        )


def _check_labels(results: list[ImageResult], num_classes: int) -> None:
    for result in results:
        for source, labels in (('model', result.labels), ('data', result.truth.labels)):
            if labels.max(initial=0) >= num_classes:
                raise UserError(
                    f'The {source} has at least {labels.max() + 1} classes, but the data set names '
                    f'{num_classes}. Make num_classes and metainfo.classes agree.'
                )
