"""Turning a float graph into one that computes with 8-bit integers."""

import copy
import tempfile
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from retina_plugin.optional import require
from retina_plugin.runtime.onnx_network import INPUT, as_batch

# These give the scores and the box deltas, which 256 steps would round into ties and loose boxes.
_FLOAT_CONVS = ('/retina_cls', '/retina_reg')
# How many leading inputs of each operator must already be integers for it to work on them.
# ReLU6 is a Clip. Left out, it would have its input rounded over a range far wider than its own.
_FOLLOWERS = {'Relu': 1, 'Clip': 1, 'MaxPool': 1, 'Resize': 1, 'Add': 2}
# An x86 processor without VNNI adds pairs of uint8 x int8 products in 16 bits, and clips the sum.
# Weights within +-64 keep it under 2 * 255 * 64, so every processor gives the same answer.
_WEIGHTS: dict[str, Any] = dict(per_channel=True, reduce_range=True)
_STEPS = 64
# A matrix product stays in float if rounding changes its input by more than this share of its size.
# DINOv2-S's layers are under 0.15. Two of DINOv2-B's are over 0.35, from a few huge values.
_MOST_ROUNDING_ERROR = 0.25
_IMAGES_FOR_ERRORS = 3


def quantise(file: bytes, images: Iterable[np.ndarray]) -> bytes:
    """The INT8 graph. Each feature map's range is the widest that it has on the (H, W, 3) images.

    It keeps the float graph's inputs, outputs and metadata.
    """
    onnx = require('onnx', 'An ONNX file')
    tools = require('onnxruntime.quantization', 'An ONNX file')
    proto = onnx.load_from_string(file)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    _inline_copies(proto.graph)
    images = iter(images)
    first_images = list(islice(images, _IMAGES_FOR_ERRORS))
    float_products = _products_with_outliers(proto, first_images)
    integer_nodes = _integer_nodes(proto.graph)
    _round_kernels(proto.graph, integer_nodes)
    # The exporter has folded the batch norms already. Unmarked, the graph would draw a warning.
    tools.quant_utils.add_pre_process_metadata(proto)
    feeds = ({INPUT: as_batch([image])} for image in chain(first_images, images))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, 'model.onnx')
        onnx.save(proto, path)
        tools.quantize_static(
            path,
            path,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=['Conv', *_FOLLOWERS],
            nodes_to_quantize=integer_nodes,
            activation_type=tools.QuantType.QUInt8,
            **_WEIGHTS,
        )
        if any(node.op_type == 'MatMul' for node in proto.graph.node):
            # A transformer's tokens have rare huge values, so their range is found at each run.
            tools.quantize_dynamic(
                path,
                path,
                op_types_to_quantize=['MatMul'],
                nodes_to_exclude=float_products,
                **_WEIGHTS,
            )
        proto = onnx.load(path)
    _drop_unused_constants(proto.graph)
    onnx.helper.set_model_props(proto, metadata)
    return proto.SerializeToString()


def rounded(weight: np.ndarray) -> np.ndarray:
    """An (out, in, H, W) weight on the quantiser's steps, with each H x W kernel's sum kept.

    Neighbouring cells are much alike, so an error in the sum costs far more than one in a value.
    """
    kernels = weight.reshape(*weight.shape[:2], -1).astype(np.float64)
    step = np.abs(kernels).max(axis=(1, 2), keepdims=True).clip(min=1e-30) / _STEPS
    whole, rest = np.divmod(kernels / step, 1)
    goes_up = (-rest).argsort().argsort() < rest.sum(axis=2, keepdims=True).round()
    return ((whole + goes_up) * step).reshape(weight.shape).astype(weight.dtype)


def _products_with_outliers(proto: Any, images: list[np.ndarray]) -> list[str]:
    """The names of the linear layers whose input, on any of the images, 8 bits can't hold."""
    onnx = require('onnx', 'An ONNX file')
    runtime = require('onnxruntime', 'An ONNX file')
    weights = {weight.name for weight in proto.graph.initializer}
    input_by_name = {
        node.name: node.input[0]
        for node in proto.graph.node
        if node.op_type == 'MatMul' and node.input[1] in weights
    }
    if not input_by_name:
        return []
    inputs = list(dict.fromkeys(input_by_name.values()))
    probe = copy.deepcopy(proto)
    probe.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inputs))
    session = runtime.InferenceSession(
        probe.SerializeToString(), providers=['CPUExecutionProvider']
    )

    coarse_inputs = set()
    for image in images:
        for name, values in zip(inputs, session.run(inputs, {INPUT: as_batch([image])})):
            if _rounding_error(values) > _MOST_ROUNDING_ERROR:
                coarse_inputs.add(name)
    return [name for name, given in input_by_name.items() if given in coarse_inputs]


def _rounding_error(values: np.ndarray) -> float:
    """What 256 even steps over their range lose of the values, as a share of their size.

    Sizes are summed, and not squared, or one huge value would hide the loss of all the others.
    """
    step = np.ptp(values) / 255
    if step == 0:
        return 0.0
    error = (values / step).round() * step - values
    return float(np.abs(error).sum() / np.abs(values).sum())


def _round_kernels(graph: Any, nodes: list[str]) -> None:
    arrays = require('onnx', 'An ONNX file').numpy_helper
    names = {node.input[1] for node in graph.node if node.op_type == 'Conv' and node.name in nodes}
    for weight in graph.initializer:
        if weight.name in names:
            weight.CopyFrom(arrays.from_array(rounded(arrays.to_array(weight)), weight.name))


def _inline_copies(graph: Any) -> None:
    """The exporter stores equal weights once, and the quantiser would skip the layers that copy."""
    weights = {weight.name for weight in graph.initializer}
    copies = [
        node for node in graph.node if node.op_type == 'Identity' and node.input[0] in weights
    ]
    source = {node.output[0]: node.input[0] for node in copies}
    for node in copies:
        graph.node.remove(node)
    for node in graph.node:
        node.input[:] = [source.get(name, name) for name in node.input]


def _drop_unused_constants(graph: Any) -> None:
    """The quantiser leaves the limits of each Clip that it removes, and a runtime warns of each."""
    used = {name for node in graph.node for name in node.input}
    for node in list(graph.node):
        if node.op_type == 'Constant' and node.output[0] not in used:
            graph.node.remove(node)


def _integer_nodes(graph: Any) -> list[str]:
    """The convolutions and the simple steps between them. Norms and decoding stay float."""
    names = []
    integers: set[str] = set()
    for node in graph.node:
        is_conv = node.op_type == 'Conv' and not any(part in node.name for part in _FLOAT_CONVS)
        needed = node.input[: _FOLLOWERS.get(node.op_type, 0)]
        if is_conv or (needed and integers.issuperset(needed)):
            names.append(node.name)
            integers.update(node.output)
    return names
