"""What an export reports."""

from dataclasses import dataclass
from pathlib import Path

from retina_plugin.runtime.onnx_network import Shape
from retina_plugin.toolkit.export.check import Agreement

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
    """

    path: Path
    agreement: Agreement
    shape: Shape | None = None
    float32: Measured | None = None
    int8: Measured | None = None
    warnings: tuple[str, ...] = ()

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        gaps = self.agreement
        lines = [
            f'The float graph agrees with PyTorch on {gaps.boxes:,} boxes, to {gaps.pixels:.1g} '
            f'pixels and {gaps.score:.1g} in score.'
        ]
        if self.float32 and self.int8:
            lines.append(f'{"":8}{"validation AP":>14}{"image to boxes":>16}{"size":>11}')
            lines += [
                f'{name:8}{one.ap:14.2f}{one.milliseconds:13.1f} ms{one.size / 1e6:8.1f} MB'
                for name, one in (('float32', self.float32), ('INT8', self.int8))
            ]
            lines.append(
                f'INT8 changes AP by {self.int8.ap - self.float32.ap:+.2f}, and runs at '
                f'{self.float32.milliseconds / self.int8.milliseconds:.2f}x the speed on this CPU.'
            )
        fixed = ', for one image {} high and {} wide'.format(*self.shape) if self.shape else ''
        lines.append(f'Wrote {self.path}{" in INT8" if self.int8 else ""}{fixed}')
        return '\n'.join([*lines, *(f'WARNING: {text}' for text in self.warnings)])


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
