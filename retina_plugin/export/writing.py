"""Writing a checked ONNX file."""

from dataclasses import replace
from pathlib import Path

from retina_plugin.errors import UserError
from retina_plugin.export.check import Agreement, check_graph
from retina_plugin.export.graph import build_graph
from retina_plugin.files import atomic_write
from retina_plugin.predict.onnx_network import require
from retina_plugin.predict.torch_network import PathLike, TorchNetwork


def export_onnx(
    checkpoint: PathLike,
    out: PathLike,
    *,
    config: PathLike | None = None,
    nms: bool = True,
    class_agnostic: bool = False,
    max_detections: int | None = None,
) -> Agreement:
    """Export a model, and write it to `out` only once ONNX Runtime has agreed with PyTorch.

    Raises:
        UserError: The model can't be opened or exported, or the two disagree.
    """
    if Path(out).suffix.lower() != '.onnx':
        raise UserError(f'--out must be a file whose name ends in .onnx, not {out}.')
    if Path(checkpoint).suffix.lower() == '.onnx':
        raise UserError(f'{checkpoint} is already exported. Give the model.pth that it came from.')
    for library in ('onnx', 'onnxruntime'):
        require(library)
    network = TorchNetwork(checkpoint, config, 'cpu')
    decoding = network.settings.decoding.changed(class_agnostic, max_detections)
    settings = replace(network.settings, decoding=decoding, has_nms=nms)
    graph = build_graph(network.model, settings).SerializeToString()
    agreement = check_graph(graph, network, settings)
    with atomic_write(out) as file:
        file.write(graph)
    return agreement
