"""The options of `retina export`."""

from dataclasses import dataclass

from retina_plugin.commands.records.base import Command
from retina_plugin.config.options import Data, Options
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
    out: str = argument('The file to write.', PATH, metavar='FILE.onnx')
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
