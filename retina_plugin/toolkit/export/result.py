"""What an export reports."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from retina_plugin.runtime.images.input import Input
from retina_plugin.runtime.images.resizing import ResizeRule
from retina_plugin.runtime.onnx_network import Shape
from retina_plugin.runtime.settings import Settings
from retina_plugin.toolkit.export.bundle import REQUIREMENTS, SCRIPT
from retina_plugin.toolkit.export.check import Agreement
from retina_plugin.toolkit.export.decode_graph import TOP_K
from retina_plugin.toolkit.export.nms_graph import NMS_BOXES

MAX_AP_LOST = 1.0


@dataclass(frozen=True)
class Measured:
    """One file on the validation images.

    Attributes:
        ap: COCO's box AP, from 0 to 100.
        milliseconds: The median time from an image file to its boxes, on this CPU.
        size: The file's bytes.
    """

    ap: float
    milliseconds: float
    size: int


@dataclass(frozen=True, repr=False)
class Exported:
    """A written ONNX file. It can stand for its path, as in `Detector(exported)`.

    Attributes:
        agreement: How close the float graph came to PyTorch.
        shape: The height and width of its input, if they are fixed.
        float32, int8: With `int8`, the graph before and after quantising. The second was written.
        warnings: What the user should know before using the file.
        bundle: The folder, if the file was written in a bundle.
        needs_bundle: Why one run of the graph does not give `predict`'s boxes, if it does not.
    """

    path: Path
    agreement: Agreement
    shape: Shape | None = None
    float32: Measured | None = None
    int8: Measured | None = None
    warnings: tuple[str, ...] = ()
    bundle: Path | None = None
    needs_bundle: str | None = None

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        gaps = self.agreement
        lines = [
            f'The float graph agrees with PyTorch on {gaps.boxes:,} boxes, to {gaps.pixels:.1g} '
            f'pixels and {gaps.score:.1g} in score.'
        ]
        if self.float32 and self.int8:
            lines += _comparison(self.float32, self.int8)
        if self.needs_bundle and not self.bundle:
            lines.append(
                f"The graph alone does not give `retina predict`'s boxes, as {self.needs_bundle}. "
                'To get those with no PyTorch, export with --bundle DIR.'
            )
        wrote = f'Wrote {self.path}'
        if self.int8:
            wrote += ' in INT8'
        if self.shape:
            wrote += ', for one image {} high and {} wide'.format(*self.shape)
        lines.append(wrote)
        if self.bundle:
            lines += [
                f'Copy the folder {self.bundle} to where it is to run, and there:',
                f'  pip install -r {shlex.quote(f"{self.bundle}/{REQUIREMENTS}")}',
                f'  python {shlex.quote(f"{self.bundle}/{SCRIPT}")} IMAGES --out found',
            ]
        lines += [f'WARNING: {text}' for text in self.warnings]
        return '\n'.join(lines)


def _comparison(float32: Measured, int8: Measured) -> list[str]:
    lines = [f'{"":8}{"validation AP":>14}{"image to boxes":>16}{"size":>11}']
    for name, file in (('float32', float32), ('INT8', int8)):
        lines.append(
            f'{name:8}{file.ap:14.1f}{file.milliseconds:13.1f} ms{file.size / 1e6:8.1f} MB'
        )
    lines += [
        f'INT8 changes AP by {int8.ap - float32.ap:+.1f}, and runs at '
        f'{float32.milliseconds / int8.milliseconds:.2f}x the speed on this CPU.',
        'This file is for a CPU. TensorRT refuses its zero points, so give that a float file.',
    ]
    return lines


def size_warnings(shape: Shape | None, trained: Input, settings: Settings) -> tuple[str, ...]:
    """What a fixed `shape`, or the number of rows, costs a model with this input."""
    texts = _shape_warnings(shape, trained) if shape else []
    if settings.has_nms and settings.decoding.max_detections > TOP_K:
        texts.append(
            f'With over {TOP_K:,} detections the graph runs NMS in one pass, in which TensorRT '
            f'would look at only the best {NMS_BOXES:,} candidates.'
        )
    return tuple(texts)


def _shape_warnings(shape: Shape, trained: Input) -> list[str]:
    """Say so if an image with the proportions of `shape` is not seen at the trained size."""
    if trained.resize is None and trained.tile is None:
        return []
    given = (trained.tile, trained.tile) if trained.tile else shape[::-1]
    width, height = (trained.resize or ResizeRule()).size(*given)
    scale = min(shape[0] / height, shape[1] / width)
    start = f'The model works on images of {height} x {width}'
    if scale < 0.9:
        return [f'{start}, so this shape shrinks them. Check its AP with `retina test`.']
    if scale > 1.25:
        return [f'{start}, so the rest of this shape is padding, which only costs time.']
    return []


def int8_warnings(before: Measured, after: Measured) -> list[str]:
    """Why the INT8 file may be the worse choice, if it may."""
    texts = []
    if after.milliseconds >= before.milliseconds:
        texts.append('The INT8 file was no faster than the float file on this CPU.')
    if before.ap - after.ap > MAX_AP_LOST:
        texts.append(
            f'THE INT8 FILE LOSES {before.ap - after.ap:.1f} AP, from {before.ap:.1f} to '
            f'{after.ap:.1f}. Export without --int8, unless the speed is worth that.'
        )
    return texts
