"""An exported file, run by ONNX Runtime."""

import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from retina_plugin.errors import UserError
from retina_plugin.files import StrPath
from retina_plugin.optional import require
from retina_plugin.runtime import nms
from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.decoding import Decoding
from retina_plugin.runtime.settings import Settings

INPUT = 'images'
OUTPUTS = ('boxes', 'scores', 'labels')
PAD_COLOR = 'pad_color'  # The metadata key that a file of fixed shape adds.
Shape = tuple[int, int]  # Height and width.

# A row with a score over 0 is a detection. A box that is under its threshold, or of an object's
# second-best class, has its score negated. Spare rows have a score and a box of 0, and this label:
NO_LABEL = -1
CUT_SHORT = -2  # If NMS ran out of candidates.

_CPU = 'CPUExecutionProvider'
_CUDA = 'CUDAExecutionProvider'
_NO_CUDA = (
    'ONNX Runtime could not start CUDA. Its own message above gives the cause, which is often that '
    'onnxruntime-gpu was built for another version of CUDA or cuDNN.'
)


def open_session(model: bytes, device: str | None = None) -> Any:
    """An ONNX Runtime session. With no `device`, it is on CUDA if the runtime has that.

    Raises:
        UserError: The device is not there, or does not start.
    """
    runtime = require('onnxruntime', 'An ONNX file')
    kind, _, number = (device or 'cuda').partition(':')
    wants_cuda = kind == 'cuda' and _CUDA in runtime.get_available_providers()
    if not wants_cuda and device not in (None, 'cpu'):
        raise UserError(f'This ONNX Runtime has no device {device}. CUDA needs onnxruntime-gpu.')
    providers = [(_CUDA, dict(device_id=number or '0')), _CPU] if wants_cuda else [_CPU]
    options = runtime.SessionOptions()
    options.intra_op_num_threads = _threads()
    session = runtime.InferenceSession(model, options, providers=providers)
    session.disable_fallback()  # Or a run that fails on CUDA moves the session to the CPU.
    if wants_cuda and _CUDA not in session.get_providers():
        if device:
            raise UserError(f'{_NO_CUDA} Give --device cpu to go on without it.')
        warnings.warn(f'{_NO_CUDA} The model runs on the CPU.', stacklevel=1)
    return session


def _threads() -> int:
    """0 gives one for each core of the machine, even to a container that may use only a few."""
    chosen = os.environ.get('OMP_NUM_THREADS', '')  # As PyTorch follows it.
    if chosen.isdecimal():
        return int(chosen)
    allowed = cv2.getNumberOfCPUs()
    return 0 if allowed == os.cpu_count() else allowed


def as_batch(images: Sequence[np.ndarray]) -> np.ndarray:
    """The graph's input, from (H, W, 3) RGB images of one size."""
    return np.stack(images).transpose(0, 3, 1, 2).astype(np.float32, order='C')


def run_session(session: Any, images: Sequence[np.ndarray]) -> list[Boxes]:
    """The graph's rows for each of several (H, W, 3) RGB images of one size."""
    outputs = session.run(list(OUTPUTS), {INPUT: as_batch(images)})
    return list(map(Boxes, *outputs))


def every_box(rows: Boxes) -> Boxes:
    """All but the spare rows, best first by their own scores. Options may want any of them."""
    found = Boxes(rows.boxes, np.abs(rows.scores), rows.labels, capped=CUT_SHORT in rows.labels)
    return found.select(rows.labels >= 0).best_first()


class OnnxNetwork:
    """A file from `retina export`, or the `content` that it is to have, as a `Network`.

    Attributes:
        shape: The height and width of its input, if it takes only one.

    Raises:
        UserError: It is missing or damaged, or another program wrote it.
    """

    is_exported = True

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
        self.can_grow = not self.settings.has_nms
        height, width = self.session.get_inputs()[0].shape[2:]
        self.shape = (height, width) if isinstance(height, int) else None
        try:
            self._pad_color = self.shape and np.reshape(json.loads(metadata[PAD_COLOR]), 3) + 0.0
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f'{path} has a fixed shape but no {PAD_COLOR}. Export it again with --shape.'
            ) from error

    def __call__(self, images: Sequence[np.ndarray], decoding: Decoding) -> list[Boxes]:
        if self.shape:
            results = [self._run_fixed(image) for image in images]
        else:
            results = [every_box(rows) for rows in run_session(self.session, images)]
        if any(found.labels.max(initial=0) >= len(self.settings.classes) for found in results):
            raise UserError("The ONNX file's metadata names too few classes. Export it again.")
        return [found.select(found.scores > decoding.min_score) for found in results]

    def suppress(self, candidates: Boxes, decoding: Decoding) -> Boxes:
        return nms.suppress(candidates, decoding)

    def padded(self, image: np.ndarray) -> np.ndarray:
        """A resized image, filled out to the file's shape on the right and below if it has one."""
        if self.shape is None:
            return image
        canvas = np.full((*self.shape, 3), self._pad_color, np.float32)
        canvas[: image.shape[0], : image.shape[1]] = image
        return canvas

    def _run_fixed(self, image: np.ndarray) -> Boxes:
        (rows,) = run_session(self.session, [self.padded(image)])
        return every_box(rows).cut_to(image.shape[1::-1])
