"""The registered metric."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric, Evaluator
from mmengine.logging import print_log

from retina_plugin.errors import UserError
from retina_plugin.evaluation.outcome import Evaluation
from retina_plugin.evaluation.records import ImageResult, result_of, to_xywh
from retina_plugin.evaluation.report import report
from retina_plugin.evaluation.scoring import COCO_IOUS, score
from retina_plugin.files import write_json
from retina_plugin.runtime.images.input import Input
from retina_plugin.runtime.merging import same_object

CAP_LIFTED_FOR = 'cap_lifted_for'  # The most objects in an image, if that lifted COCO's cap.
_ITEMS = ('mAP', 'mAP_50', 'mAP_75', 'mAP_s', 'mAP_m', 'mAP_l')
_AT_THRESHOLD = ('threshold', 'precision', 'recall', 'f1')


@METRICS.register_module()
class RetinaMetric(BaseMetric):
    """COCO's box AP, with each class's AP and its best-F1 score threshold.

    The labels are those that each sample carries, so they are the ones that the data set read,
    in any format. That leaves `ann_file`, `backend_args` and `sort_categories` nothing to do.
    `classwise` is always on, and `use_mp_eval` and `collect_device` change no result.

    Args:
        report_dir: Where to draw the PR curves and the confusion matrix. With it, a table by
            class is logged, and precision, recall, F1 and counts are returned too, at the
            thresholds that `predict` uses.
        proposal_nums: The largest is how many detections of a class count in an image. By
            default all do.
        iou_thrs: The IoUs that AP is averaged over.
        format_only: Write the detections and score nothing.
        outfile_prefix: Write the detections to `<outfile_prefix>.bbox.json`.

    Attributes:
        stored_thresholds, nms: Set them to the model's, to keep the boxes that `predict` does.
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
        if unknown := [item for item in metric_items or () if item not in _ITEMS]:
            raise UserError(f'RetinaMetric has no metric_items {unknown}. Use CocoMetric.')
        if format_only and not outfile_prefix:
            raise UserError('format_only needs outfile_prefix, to say where the detections go.')
        ious = COCO_IOUS if iou_thrs is None else iou_thrs
        self.ious = [ious] if isinstance(ious, int | float) else list(ious)
        if not self.ious or not all(0 < iou <= 1 for iou in self.ious):
            raise UserError(f'iou_thrs must be above 0 and at most 1, not {iou_thrs}.')
        self.report_dir = report_dir
        self.max_detections = max(proposal_nums) if proposal_nums else None
        self.items = tuple(metric_items or _ITEMS)
        self.format_only = format_only
        self.outfile_prefix = outfile_prefix
        self.stored_thresholds: dict[str, float] = {}
        self.nms: dict[str, Any] = {}
        self.evaluation: Evaluation | None = None

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        """Keep a batch's labels and detections, both in the original images' pixels."""
        self.results += [result_of(each, needs_truth=not self.format_only) for each in data_samples]

    def compute_metrics(self, results: list[ImageResult]) -> dict[str, float]:
        """Score every image. As in COCO, an AP is -1 where there was nothing to find.

        A class with no labelled box has no AP, and one that was never found has no threshold.
        """
        classes = list(self.dataset_meta['classes'])
        _check_labels(results, len(classes))
        if self.outfile_prefix:
            self._write_detections(results, len(classes))
        if self.format_only:
            return {}
        if not results:
            raise UserError('There are no images to score.')
        scores = score(results, len(classes), self.ious, self.max_detections)
        reading = Input(**self.dataset_meta.get('reading', {}))
        self.evaluation = evaluation = Evaluation(
            classes,
            list(results),
            scores,
            self.stored_thresholds,
            self.max_detections,
            reading,
            same_object(self.nms),
        )
        if not scores.classes:
            message = 'These images have no labelled boxes, so AP is undefined (-1).'
            print_log(message, 'current', logging.WARNING)
        if capped := [each for each in results if each.capped]:
            print_log(
                f'A limit on detections cut some off in {len(capped):,} of {len(results):,} '
                f'images, such as {capped[0].path or capped[0].image_id}, which has '
                f'{len(capped[0]):,}. That is usual for a model that has hardly trained. If they '
                'are real objects, raise the limit with `test --max-detections`, or use tiles.',
                'current',
                logging.WARNING,
            )
        metrics = {f'bbox_{item}': scores.summary[item] for item in self.items}
        metrics |= {f'bbox_AP/{name}': each.ap for name, each in evaluation.by_class.items()}
        tuned = 'best_threshold' if self.report_dir else 'threshold'
        metrics |= {f'{tuned}/{name}': value for name, value in evaluation.thresholds.items()}
        if self.report_dir:
            for name, point in evaluation.points.items():
                metrics |= {f'{key}/{name}': getattr(point, key) for key in _AT_THRESHOLD}
            for name, count in evaluation.counts.items():
                metrics |= {f'counted/{name}': count.counted, f'count_error/{name}': count.error}
            report(evaluation, Path(self.report_dir))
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
    return [each for each in getattr(evaluator, 'metrics', ()) if isinstance(each, RetinaMetric)]


def evaluation_of(evaluator: Evaluator | None) -> Evaluation | None:
    """The latest scores. None off the main process, with `format_only`, or with stock metrics."""
    return next((each.evaluation for each in retina_metrics(evaluator) if each.evaluation), None)


def _check_labels(results: list[ImageResult], num_classes: int) -> None:
    for result in results:
        for source, labels in (('model', result.labels), ('data', result.truth.labels)):
            if labels.max(initial=0) >= num_classes:
                raise UserError(
                    f'The {source} has at least {labels.max() + 1} classes, but the data set names '
                    f'{num_classes}. Make num_classes and metainfo.classes agree.'
                )
