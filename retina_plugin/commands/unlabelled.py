"""Folders of images with no labels, which a teacher labels for a run to train on."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from retina_plugin.annotations.layout import Source
from retina_plugin.annotations.readers import holds_only_images
from retina_plugin.commands.predict import COCO_FILE, Predict
from retina_plugin.predict.inputs import find_inputs


def unlabelled_among(data: Sequence[str]) -> list[str]:
    """Those of the paths that are folders with images, and with nothing that might be labels."""
    return [path for path in data if holds_only_images(Source(Path(path).expanduser()))]


def label(folders: Sequence[str], teacher: str, work_dir: str, device: str | None) -> str:
    """A file with the teacher's labels. It is made once, for every rank and for a resumed run."""
    digest = hashlib.sha256(Path(teacher).read_bytes())
    for image in find_inputs(folders):
        status = os.stat(image.path)
        digest.update(repr((image.path, status.st_size, status.st_mtime_ns)).encode())
    out = Path(work_dir, f'model_labelled_{digest.hexdigest()[:8]}')
    with FileLock(Path(work_dir, '.retina-labelling')):
        if not (out / COCO_FILE).exists():
            print(f'The teacher labels the images in {", ".join(folders)}, which have no labels.')
            wanted: dict[str, Any] = dict(coco=True, no_pictures=True)
            Predict(
                checkpoint=teacher, inputs=tuple(folders), out=str(out), device=device, **wanted
            ).call()
    return str(out / COCO_FILE)
