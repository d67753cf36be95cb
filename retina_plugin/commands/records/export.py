"""The options of `retina export`."""

from dataclasses import dataclass

from retina_plugin.commands.records.base import Command
from retina_plugin.config.options import Data, Options
from retina_plugin.errors import UserError
from retina_plugin.options import PATH, Kind, argument, as_in, number, only, option, switch
from retina_plugin.toolkit.predict.options import Detecting

_SIDES = range(32, 4097)  # Of a fixed shape. The check runs the network at that size.
_SHAPE = Kind(
    f'a height and a width from {_SIDES[0]} to {_SIDES[-1]}',
    lambda shape: only(tuple(map(int, shape)), [side in _SIDES for side in shape] == [True, True]),
    dict(type=number, nargs=2, metavar=('H', 'W')),
)


@dataclass(frozen=True)
class Export(Data, Command):
    """Write a model as one ONNX graph, once ONNX Runtime has agreed with PyTorch.

    See the result's `warnings`. `out` is replaced only if it is an earlier export.
    """

    module = 'export'
    words = ('checkpoint',)

    checkpoint: str = argument('A model.pth, or with a config any RetinaNet checkpoint.', PATH)
    out: str | None = option('The file to write.', PATH, metavar='FILE.onnx', positional=True)
    bundle: str | None = option(
        'In place of --out, a folder for the file, with a predict.py that needs no PyTorch.',
        PATH,
        metavar='DIR',
    )
    config: str | None = as_in(Options, 'config')
    no_nms: bool = switch('Give the candidates, for a runtime with its own NMS.')
    class_agnostic: bool = as_in(Detecting, 'class_agnostic')
    max_detections: int | None = as_in(Detecting, 'max_detections')
    shape: tuple[int, int] | None = option(
        'Take only one image of this height and width, for runtimes that need fixed shapes.', _SHAPE
    )
    int8: bool = switch(
        "Write a smaller, faster file of 8-bit integers. The data's training images calibrate it, "
        'and its validation images score it against the float one.'
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.out) == bool(self.bundle):
            raise UserError('Give either --out FILE.onnx or --bundle DIR.')
        if self.out and not self.out.lower().endswith('.onnx'):
            raise UserError(f'--out must be a file whose name ends in .onnx, not {self.out}.')
        if self.checkpoint.lower().endswith('.onnx'):
            raise UserError(
                f'{self.checkpoint} is already exported. Give the model.pth it came from.'
            )
        if self.int8 and not self.data:
            raise UserError('--int8 needs --data PATH, to calibrate the file and to score it.')
        if self.data and not self.int8:
            raise UserError('Data is read only for --int8. To score a float file: retina test')
