"""Distilling a trained model into the one that is training."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.runner import Runner
from torch import Tensor

from retina_plugin.config.input import input_of
from retina_plugin.data.labels.classes import match_names
from retina_plugin.data.labels.findings import printable
from retina_plugin.data.labels.seen import Seen
from retina_plugin.engine.data_checks import classes_of
from retina_plugin.engine.extension import RunExtension
from retina_plugin.engine.parts import bare_model
from retina_plugin.errors import UserError
from retina_plugin.modelfile.file import ModelFile, load_model
from retina_plugin.models.extra import distillation

_NAMES_SHOWN = 20


def teachers_labels(teacher: ModelFile, source: str, classes: Sequence[str]) -> list[int]:
    """The teacher's label for each of `classes`. Raises UserError unless it has just those."""
    labels = match_names(classes, teacher.classes).tolist()
    differences = {
        'It lacks': [name for name, label in zip(classes, labels) if label < 0],
        'The data lacks': [name for at, name in enumerate(teacher.classes) if at not in labels],
    }
    said = ''.join(
        f' {start} {", ".join(map(printable, names[:_NAMES_SHOWN]))}'
        + ('.' if len(names) <= _NAMES_SHOWN else ' and more.')
        for start, names in differences.items()
        if names
    )
    if said:
        raise UserError(
            f'The teacher {source} has other classes.{said} Train it on this data first, or make '
            'the data agree with --rename or --leave-out.'
        )
    return labels


@HOOKS.register_module()
class TeacherHook(RunExtension):
    """Shows each training batch to a teacher too, and adds losses for differing from it.

    The teacher is no part of the model, so it is in no file that the run saves.

    Args:
        checkpoint: The teacher's `model.pth`.
        features: The weight of the loss on each level of the neck. 0 leaves it out.
        outputs: The weight of the losses on scores and boxes, which need anchors that are alike.

    Raises:
        UserError: The teacher can't be read, has other classes or bands, or has nothing to teach.
    """

    flag = '--teacher'

    def __init__(self, checkpoint: str, features: float = 2.0, outputs: float = 1.0) -> None:
        for weight in (features, outputs):
            if not (isinstance(weight, int | float) and 0 <= weight < math.inf):
                raise UserError("TeacherHook's features and outputs must be numbers from 0 up.")
        self.checkpoint = checkpoint
        self.features = features
        self.outputs = outputs
        self._attached = ExitStack()
        self._kept: dict[Any, Any] = {}  # What parts of the student gave in this pass.

    @cached_property
    def file(self) -> ModelFile:
        return load_model(self.checkpoint)

    def widen_seen(self, runner: Any, seen: Seen) -> Seen:
        """What the teacher has trained on, its student learns from too."""
        if self.file.seen is None and runner.resumed_from:
            return seen  # An older teacher's split, by names, is in the run's own record by now.
        return seen.joined(Seen.of_text(self.file.seen))

    def check(self, runner: Any) -> None:
        """Refuse a teacher that does not suit, before the run has changed any file."""
        own = Path(runner.work_dir, 'model.pth')
        if own.exists() and own.samefile(self.checkpoint):
            raise UserError(f'This run would replace its teacher {own}. Give another --work-dir.')
        classes = classes_of(runner.train_dataloader.dataset)
        labels = teachers_labels(self.file, self.checkpoint, classes)
        ours = input_of(runner.cfg)
        theirs = input_of(self.file.config)
        if ours.bands != theirs.bands:
            raise UserError(
                f'The teacher {self.checkpoint} reads other bands. Give the same --bands.\n'
                f'  Teacher: {theirs.describe()}\n  This run: {ours.describe()}'
            )
        if bool(ours.tile) != bool(theirs.tile) or ours.scaling != theirs.scaling:
            runner.logger.warning(
                'The teacher read its images in another way, so it may misjudge those of this run.'
                f'\n  Teacher: {theirs.describe()}\n  This run: {ours.describe()}'
            )
        student = bare_model(runner)
        device = next(student.parameters()).device
        self._teacher: Any = self.file.build().requires_grad_(False).to(device)
        self._labels = torch.tensor(labels, device=device)
        self._neck = getattr(student, 'neck', None) or getattr(student, 'backbone', None)
        heads = (getattr(model, 'bbox_head', None) for model in (student, self._teacher))
        self._by_outputs = bool(self.outputs) and distillation.share_anchors(*heads)
        self._by_features = bool(self.features) and self._neck is not None
        if not self._by_outputs and not self._by_features:
            raise UserError(
                f'There is nothing to learn from the teacher {self.checkpoint}. Its features need '
                'a weight above 0, and its outputs need that and anchors like ours.'
            )

    def before_train(self, runner: Runner) -> None:
        if not hasattr(self, '_teacher'):  # Under MMEngine's own runner.
            self.check(runner)
        used = {'features': self._by_features, 'scores and boxes': self._by_outputs}
        ways = [way for way, is_used in used.items() if is_used]
        runner.logger.info(f'Learning from the teacher {self.checkpoint}: its {", ".join(ways)}.')

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        # Only for the step, so that validation and copies of the model meet no hook.
        self._attached.close()
        student = bare_model(runner)
        attach = self._attached.enter_context
        attach(student.register_forward_hook(self._add_losses, with_kwargs=True))
        if self._by_features:
            attach(self._neck.register_forward_hook(self._keep))  # type: ignore[union-attr]
        if self._by_outputs:
            attach(student.bbox_head.register_forward_hook(self._keep))

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._attached.close()

    def _keep(self, part: Any, given: Any, result: Any) -> None:
        self._kept[part] = result

    def _add_losses(self, student: Any, args: Any, named: dict[str, Any], losses: Any) -> Any:
        if not isinstance(losses, dict):  # Another hook has the model predict.
            return losses
        images: Tensor = args[0] if args else named['inputs']
        teacher = self._teacher
        kept = self._kept
        self._kept = {}
        with torch.no_grad():
            preprocessors = teacher.data_preprocessor, student.data_preprocessor
            shown = distillation.renormalise_for_teacher(*preprocessors, images)
            theirs = teacher.extract_feat(shown)
        if self._by_features:
            pairs = distillation.paired_maps(
                kept[self._neck], theirs, images.shape[2], shown.shape[2]
            )
            if not pairs:
                raise UserError(f'No map of the teacher {self.checkpoint} has the stride of ours.')
            losses['loss_teacher_features'] = self.features * distillation.feature_loss(pairs)
        if self._by_outputs:
            head = student.bbox_head
            other = teacher.bbox_head
            on_scores, on_boxes = distillation.output_losses(
                head, kept[head], other, other(theirs), self._labels
            )
            losses['loss_teacher_cls'] = self.outputs * on_scores
            losses['loss_teacher_bbox'] = self.outputs * on_boxes
        return losses
