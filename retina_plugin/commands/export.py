"""`retina export`: writing a checked ONNX file, alone or in a bundle."""

from dataclasses import replace
from pathlib import Path

from retina_plugin.commands.records.export import Export
from retina_plugin.data.labels.options import DataOptions
from retina_plugin.errors import UserError
from retina_plugin.files import atomic_write
from retina_plugin.optional import require
from retina_plugin.outputs import Outputs
from retina_plugin.runtime.cap import default_cap
from retina_plugin.runtime.images.resizing import ResizeRule
from retina_plugin.runtime.onnx_network import OnnxNetwork
from retina_plugin.runtime.settings import Settings
from retina_plugin.toolkit.export import bundle
from retina_plugin.toolkit.export.check import check_graph
from retina_plugin.toolkit.export.decode_graph import TOP_K
from retina_plugin.toolkit.export.graph import build_graph
from retina_plugin.toolkit.export.result import Exported, int8_warnings, size_warnings
from retina_plugin.toolkit.export.trial import Trial
from retina_plugin.toolkit.predict.torch_network import TorchNetwork


def run(options: Export) -> Exported:
    require('onnx', 'Export')
    require('onnxruntime', 'Export')
    path = Path(options.bundle, bundle.MODEL) if options.bundle else Path(str(options.out))
    files = bundle.bundled_code() if options.bundle else {}
    names = [*files, bundle.REQUIREMENTS] if options.bundle else []
    if not _is_export(path):  # One that is, even if copied here, is replaced once the new is ready.
        names.append(path.name)
    inputs = options.checkpoint, options.config
    with Outputs(path.parent, 'export', names, inputs=inputs) as outputs:
        network = TorchNetwork(options.checkpoint, options.config, 'cpu')
        if options.bundle:
            files[bundle.REQUIREMENTS] = bundle.requirements(network.settings.input)
        # Last, as a later failure could not put the earlier model back.
        files[path.name], exported = _checked_graph(network, options, path)
        for name, content in files.items():
            with atomic_write(outputs.add(name)) as file:
                file.write(content)
    return exported


def _checked_graph(network: TorchNetwork, options: Export, path: Path) -> tuple[bytes, Exported]:
    """The file's content, and what to report of it."""
    settings = _settings(network.settings, options)
    trial = None
    if options.data:  # First, as a fault in the data should not wait for the graph.
        trial = Trial(list(options.data), options.given(DataOptions), network.settings)
    graph = build_graph(network.model, settings, options.shape).SerializeToString()
    exported = Exported(
        path,
        check_graph(graph, network, settings),
        options.shape,
        bundle=path.parent if options.bundle else None,
        needs_bundle=bundle.why_needed(settings),
        warnings=size_warnings(options.shape, network.settings.input, settings),
    )
    if trial is None:
        return graph, exported
    graph, before, after = trial.run(graph)
    warnings = (*exported.warnings, *int8_warnings(before, after))
    return graph, replace(exported, float32=before, int8=after, warnings=warnings)


def _settings(own: Settings, options: Export) -> Settings:
    cap = options.max_detections or default_cap(own.decoding.max_detections, TOP_K)
    decoding = own.decoding.changed(options.class_agnostic, cap)
    given = own.input
    if options.shape:
        rule = replace(given.resize or ResizeRule(), within=options.shape[::-1])
        given = given.changed(resize=rule)
    return replace(own, input=given, decoding=decoding, has_nms=not options.no_nms)


def _is_export(path: Path) -> bool:
    try:
        return bool(OnnxNetwork(path, 'cpu'))
    except UserError:
        return False
