"""`retina export`: writing a checked ONNX file."""

from dataclasses import dataclass, replace
from pathlib import Path

from retina_plugin.annotations.options import DataOptions
from retina_plugin.commands.base import Command
from retina_plugin.config.options import Data, Options
from retina_plugin.errors import UserError
from retina_plugin.files import atomic_write
from retina_plugin.imaging.input import Input
from retina_plugin.imaging.resizing import ResizeRule
from retina_plugin.inference.cap import default_cap
from retina_plugin.onnx.check import check_graph
from retina_plugin.onnx.decode_graph import TOP_K
from retina_plugin.onnx.graph import build_graph
from retina_plugin.onnx.result import Exported, int8_warnings
from retina_plugin.onnx.trial import Trial
from retina_plugin.options import PATH, Kind, argument, as_in, number, only, option, switch
from retina_plugin.outputs import Outputs
from retina_plugin.predict.onnx_network import OnnxNetwork, Shape, require
from retina_plugin.predict.options import Detecting
from retina_plugin.predict.torch_network import TorchNetwork

_SIDES = range(32, 4097)  # Of a fixed shape. The check runs the network at that size.
_SHAPE = Kind(
    f'a height and a width from {_SIDES[0]} to {_SIDES[-1]}',
    lambda shape: only(tuple(map(int, shape)), [side in _SIDES for side in shape] == [True, True]),
    dict(type=number, nargs=2, metavar=('H', 'W')),
)


@dataclass(frozen=True)
class Export(Data, Command[Exported]):
    """Write a model as one ONNX graph, once ONNX Runtime has agreed with PyTorch."""

    words = ('checkpoint',)

    checkpoint: str = argument('A model.pth, or with a config any RetinaNet checkpoint.', PATH)
    out: str = argument('The file to write.', PATH, metavar='FILE.onnx')
    config: str | None = as_in(Options, 'config')
    no_nms: bool = switch('Give the candidates, for a runtime with its own NMS.')
    class_agnostic: bool = as_in(Detecting, 'class_agnostic')
    max_detections: int | None = as_in(Detecting, 'max_detections')
    shape: Shape | None = option(
        'Take only one image of this height and width, for runtimes that need fixed shapes.', _SHAPE
    )
    int8: bool = switch(
        "Write a smaller, faster file of 8-bit integers. The data's training images calibrate it, "
        'and its validation images score it against the float one.'
    )

    def run(self) -> Exported:
        """See the result's `warnings`. `out` is replaced only if it is an earlier export."""
        out, checkpoint, fixed = Path(self.out), self.checkpoint, self.shape
        if out.suffix.lower() != '.onnx':
            raise UserError(f'--out must be a file whose name ends in .onnx, not {out}.')
        if Path(checkpoint).suffix.lower() == '.onnx':
            raise UserError(f'{checkpoint} is already exported. Give the model.pth it came from.')
        if self.int8 and not self.data:
            raise UserError('--int8 needs --data PATH, to calibrate the file and to score it.')
        if self.data and not self.int8:
            raise UserError('Data is read only for --int8. To score a float file: retina test')
        for library in ('onnx', 'onnxruntime'):
            require(library)
        # An earlier export, even one copied here, stays in use until the new file is ready.
        names = [] if _is_export(out) else [out.name]
        with Outputs(out.parent, 'export', names, inputs=(checkpoint, self.config)) as outputs:
            network = TorchNetwork(checkpoint, self.config, 'cpu')
            own = network.settings.decoding
            cap = self.max_detections or default_cap(own.max_detections, TOP_K)
            decoding = own.changed(self.class_agnostic, cap)
            settings = replace(network.settings, decoding=decoding, has_nms=not self.no_nms)
            trial = Trial(list(self.data), self.given(DataOptions), settings) if self.data else None
            warnings = _shape_warnings(fixed, settings.input)
            if fixed:
                rule = replace(settings.input.resize or ResizeRule(), within=fixed[::-1])
                settings = replace(settings, input=settings.input.changed(resize=rule))
            graph = build_graph(network.model, settings, fixed).SerializeToString()
            agreement, before, after = check_graph(graph, network, settings), None, None
            if trial:
                graph, before, after = trial.run(graph)
                warnings += int8_warnings(before, after)
            with atomic_write(outputs.add(out.name)) as file:
                file.write(graph)
        return Exported(out, agreement, fixed, before, after, tuple(warnings))


def _shape_warnings(shape: Shape | None, given: Input) -> list[str]:
    """Say so if an image with the proportions of `shape` is not seen at the trained size."""
    rule, tile = given.resize, given.tile
    if shape is None or (rule is None and tile is None):
        return []
    width, height = (rule or ResizeRule()).size(*((tile, tile) if tile else shape[::-1]))
    scale = min(shape[0] / height, shape[1] / width)
    trained = f'The model works on images of {height} x {width}'
    if scale < 0.9:
        return [f'{trained}, so this shape shrinks them. Check its AP with `retina test`.']
    if scale > 1.25:
        return [f'{trained}, so the rest of this shape is padding, which only costs time.']
    return []


def _is_export(path: Path) -> bool:
    try:
        return bool(OnnxNetwork(path, 'cpu'))
    except UserError:
        return False
