"""Folders of images with no labels, which a teacher labels for a run to train on."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from retina_plugin.commands.records.predict import Predict
from retina_plugin.commands.records.train import Train
from retina_plugin.data.labels.classes import match_names
from retina_plugin.data.labels.layout import Source
from retina_plugin.data.labels.loading import load_data
from retina_plugin.data.labels.options import DataOptions
from retina_plugin.data.labels.readers import holds_only_images
from retina_plugin.errors import UserError
from retina_plugin.locks import locked
from retina_plugin.modelfile.file import load_model
from retina_plugin.toolkit.predict.file_names import COCO_FILE
from retina_plugin.toolkit.predict.inputs import find_inputs
from retina_plugin.toolkit.teacher.hook import teachers_labels


def with_labelled_data(options: Train) -> Train:
    """These options, less the data that is for the teacher to label."""
    if not options.teacher or not options.data:
        return options
    labelled = [path for path in options.data if not _has_only_images(path)]
    if not labelled:
        raise UserError(
            f'{options.data[0]} has no labels, so there is nothing to score the model on. Give a '
            'labelled data set as --data too.'
        )
    return replace(options, data=tuple(labelled))


def with_teachers_labels(options: Train, work_dir: str) -> Train:
    """These options, with a file of the teacher's labels in place of the folders that have none."""
    labelled = with_labelled_data(options).data or ()
    folders = [path for path in options.data or () if path not in labelled]
    if not folders or not options.teacher:
        return options
    classes = load_data(labelled, **options.given(DataOptions)).classes
    teachers_labels(load_model(options.teacher), options.teacher, classes)  # Before the slow part.
    _refuse_edits(classes, options)
    labels = _label(folders, options.teacher, work_dir, options.device)
    return replace(options, data=(*labelled, labels))


def _has_only_images(path: str) -> bool:
    return holds_only_images(Source(Path(path).expanduser()))


def _refuse_edits(classes: Sequence[str], options: DataOptions) -> None:
    """The teacher's labels have the final names already, and every data set's names are edited."""
    renamed = [entry.rpartition('=')[::2] for entry in options.rename or ()]
    for old, new in (*renamed, *((name, '') for name in options.leave_out or ())):
        before, after = (match_names([name.strip()], classes)[0] for name in (old, new))
        if 0 <= before != after:
            raise UserError(
                f'{old!r} is both a class of the teacher and one that --rename or --leave-out '
                "changes, which would change the teacher's labels too. Edit the label files "
                'instead, or leave out the unlabelled images.'
            )


def _label(folders: Sequence[str], teacher: str, work_dir: str, device: str | None) -> str:
    """A file with the teacher's labels. It is made once, for every rank and for a resumed run."""
    digest = hashlib.sha256(Path(teacher).read_bytes())
    for image in find_inputs(folders):
        status = os.stat(image.path)
        digest.update(repr((image.path, status.st_size, status.st_mtime_ns)).encode())
    out = Path(work_dir, f'model_labelled_{digest.hexdigest()[:8]}')
    with locked(Path(work_dir, '.retina-labelling'), wait=True):
        if not (out / COCO_FILE).exists():
            print(f'The teacher labels the images in {", ".join(folders)}, which have no labels.')
            wanted: dict[str, Any] = dict(coco=True, no_pictures=True)
            Predict(
                checkpoint=teacher, inputs=tuple(folders), out=str(out), device=device, **wanted
            ).call()
    return str(out / COCO_FILE)
