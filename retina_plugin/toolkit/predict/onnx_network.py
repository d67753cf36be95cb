"""An exported file, run by ONNX Runtime."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from retina_plugin.errors import UserError
from retina_plugin.files import StrPath
from retina_plugin.optional import require
from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.decoding import Decoding
from retina_plugin.toolkit.predict.settings import Settings

INPUT = 'images'
OUTPUTS = ('boxes', 'scores', 'labels')
PAD_COLOR = 'pad_color'  # The metadata key that a file of fixed shape adds.
CUT_SHORT = -2  # The label of the spare rows, in place of -1, if NMS ran out of candidates.
Shape = tuple[int, int]  # Height and width.


def open_session(model: bytes, device: str | None = None) -> Any:
    """An ONNX Runtime session, on CUDA if `device` allows it and the runtime has it."""
    runtime = require('onnxruntime', 'An ONNX file')
    providers: list[Any] = ['CPUExecutionProvider']
    kind, _, number = (device or 'cuda').partition(':')
    if kind == 'cuda' and 'CUDAExecutionProvider' in runtime.get_available_providers():
        providers.insert(0, ('CUDAExecutionProvider', dict(device_id=number or '0')))
    elif device not in (None, 'cpu'):
        raise UserError(f'This ONNX Runtime has no device {device}. CUDA needs onnxruntime-gpu.')
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # So OMP_NUM_THREADS holds for both.
    return runtime.InferenceSession(model, options, providers=providers)


def as_batch(images: Sequence[np.ndarray]) -> np.ndarray:
    """The graph's input, from (H, W, 3) RGB images of one size."""
    return np.stack(images).transpose(0, 3, 1, 2).astype(np.float32, order='C')


def run_session(
    session: Any, images: Sequence[np.ndarray], outputs: Sequence[str] = OUTPUTS
) -> list[Boxes]:
    """Feed (H, W, 3) RGB images of one size, and leave out the rows that are only padding."""
    found = map(Boxes, *session.run(list(outputs), {INPUT: as_batch(images)}))
    return [
        replace(each.select(each.labels >= 0), capped=CUT_SHORT in each.labels) for each in found
    ]


class OnnxNetwork:
    """A file from `retina export`, or the `content` that it is to have.

    Raises:
        UserError: It is missing or damaged, or another program wrote it.
    """

    def __init__(self, path: StrPath, device: str | None = None, content: bytes = b'') -> None:
        path = Path(path).expanduser()
        if not content and not path.is_file():
            raise UserError(f'There is no model at {path}.')
        try:
            self.session = open_session(content or path.read_bytes(), device)
        except (UserError, OSError):
            raise
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise UserError(f'{path} is damaged or is not an ONNX model: {error}') from error
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.settings = Settings.from_metadata(metadata, str(path))
        self.can_grow = not self.settings.has_nms  # Past the cap that it was exported with.
        height, width = self.session.get_inputs()[0].shape[2:]
        self.shape = (height, width) if isinstance(height, int) else None  # If it takes only one.
        try:
            self._pad_color = self.shape and np.reshape(json.loads(metadata[PAD_COLOR]), 3) + 0.0
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f'{path} has a fixed shape but no {PAD_COLOR}. Export it again with --shape.'
            ) from error

    def __call__(self, images: Sequence[np.ndarray], decoding: Decoding) -> list[Boxes]:
        """Candidates, or detections if the file has NMS, in each image's own pixels."""
        found = (
            list(map(self._run_fixed, images)) if self.shape else run_session(self.session, images)
        )
        if any(each.labels.max(initial=0) >= len(self.settings.classes) for each in found):
            raise UserError("The ONNX file's metadata names too few classes. Export it again.")
        return [each.select(each.scores > decoding.min_score) for each in found]

    def padded(self, image: np.ndarray) -> np.ndarray:
        """A resized image, filled out to the file's shape on the right and below if it has one."""
        if self.shape is None:
            return image
        canvas = np.full((*self.shape, 3), self._pad_color, np.float32)
        canvas[: image.shape[0], : image.shape[1]] = image
        return canvas

    def _run_fixed(self, image: np.ndarray) -> Boxes:
        (found,) = run_session(self.session, [self.padded(image)])
        return found.cut_to(image.shape[1::-1])
