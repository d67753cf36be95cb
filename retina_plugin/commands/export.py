"""`retina export`: writing a checked ONNX file."""

from dataclasses import replace
from pathlib import Path

from retina_plugin.commands.records.export import Export
from retina_plugin.data.labels.options import DataOptions
from retina_plugin.errors import UserError
from retina_plugin.files import atomic_write
from retina_plugin.optional import require
from retina_plugin.outputs import Outputs
from retina_plugin.runtime.cap import default_cap
from retina_plugin.runtime.images.input import Input
from retina_plugin.runtime.images.resizing import ResizeRule
from retina_plugin.runtime.onnx_network import OnnxNetwork, Shape
from retina_plugin.toolkit.export.check import check_graph
from retina_plugin.toolkit.export.decode_graph import TOP_K
from retina_plugin.toolkit.export.graph import build_graph
from retina_plugin.toolkit.export.result import Exported, int8_warnings
from retina_plugin.toolkit.export.trial import Trial
from retina_plugin.toolkit.predict.torch_network import TorchNetwork

_SIDES = range(32, 4097)  # Of a fixed shape. The check runs the network at that size.


def run(options: Export) -> Exported:
    out, checkpoint, fixed = Path(options.out), options.checkpoint, options.shape
    if out.suffix.lower() != '.onnx':
        raise UserError(f'--out must be a file whose name ends in .onnx, not {out}.')
    if Path(checkpoint).suffix.lower() == '.onnx':
        raise UserError(f'{checkpoint} is already exported. Give the model.pth it came from.')
    if options.int8 and not options.data:
        raise UserError('--int8 needs --data PATH, to calibrate the file and to score it.')
    if options.data and not options.int8:
        raise UserError('Data is read only for --int8. To score a float file: retina test')
    for library in ('onnx', 'onnxruntime'):
        require(library, 'Export')
    # An earlier export, even one copied here, stays in use until the new file is ready.
    names = [] if _is_export(out) else [out.name]
    with Outputs(out.parent, 'export', names, inputs=(checkpoint, options.config)) as outputs:
        network = TorchNetwork(checkpoint, options.config, 'cpu')
        own = network.settings.decoding
        cap = options.max_detections or default_cap(own.max_detections, TOP_K)
        decoding = own.changed(options.class_agnostic, cap)
        settings = replace(network.settings, decoding=decoding, has_nms=not options.no_nms)
        trial = (
            Trial(list(options.data), options.given(DataOptions), settings)
            if options.data
            else None
        )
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
