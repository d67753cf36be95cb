"""Building the ONNX graph: the network and its decoding traced from PyTorch, then the rest."""

import json
import os
import tempfile
from typing import Any

import torch
import torch.nn.functional as F
from mmcv import ops
from mmdet.models import DetDataPreprocessor, RetinaHead, RetinaSepBNHead
from mmdet.models.task_modules import AnchorGenerator, DeltaXYWHBBoxCoder
from torch import Tensor, nn

from retina_plugin.errors import UserError
from retina_plugin.models import BatchedDetDataPreprocessor, MultiViewRetinaNet
from retina_plugin.models.extra.torchvision_anchors import TorchvisionAnchors
from retina_plugin.optional import require
from retina_plugin.runtime.onnx_network import OUTPUTS, PAD_COLOR, Shape
from retina_plugin.runtime.settings import Settings
from retina_plugin.toolkit.export.bundle import why_needed
from retina_plugin.toolkit.export.decode_graph import TOP_K, TopCandidates
from retina_plugin.toolkit.export.nms_graph import CANDIDATES, add_detections
from retina_plugin.toolkit.export.tracing import trace
from retina_plugin.toolkit.predict.torch_network import stops_before_nms

_COMPILED = (ops.DeformConv2d, ops.ModulatedDeformConv2d, ops.CARAFEPack)  # ONNX has none of them.


class _Traced(nn.Module):
    """(N, 3, H, W) RGB from 0 to 255 in, candidates out."""

    def __init__(self, model: Any, per_level: int) -> None:
        super().__init__()
        head = model.bbox_head
        coder = head.bbox_coder
        anchors = head.prior_generator
        self.model = model
        self.clip = coder.clip_border
        self.decode = TopCandidates(
            anchors.base_anchors,
            anchors.strides,
            coder.means,
            coder.stds,
            head.cls_out_channels,
            per_level,
            getattr(head, 'voting', False),
        )

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        prepare = self.model.data_preprocessor
        if not prepare._channel_conversion:  # The network takes the loader's BGR as it comes.
            images = images[:, [2, 1, 0]]
        if prepare._enable_normalize:
            images = (images - prepare.mean) / prepare.std
        height, width = images.shape[2:]
        step = prepare.pad_size_divisor
        right, below = ((side + step - 1) // step * step - side for side in (width, height))
        padded = F.pad(images, (0, right, 0, below), value=prepare.pad_value)
        logits, deltas = self.model.bbox_head(self.model.extract_feat(padded))
        anchors = self.model.bbox_head.prior_generator
        strides = None
        if isinstance(anchors, TorchvisionAnchors):
            strides = anchors.strides_at([level.shape[-2:] for level in logits])
        boxes, scores, labels = self.decode(logits, deltas, strides)
        if self.clip:
            sides: list[Any] = [width, height, width, height]  # While tracing, sizes are tensors.
            limits = torch.stack(sides).float()
            boxes = torch.minimum(boxes.clamp(min=0), limits)
        return boxes, scores, labels


def build_graph(model: Any, settings: Settings, shape: Shape | None = None) -> Any:
    """The `onnx.ModelProto` of a RetinaNet on the CPU, with `settings` as its metadata.

    With `shape` it takes one image of that height and width, and otherwise any batch.

    Raises:
        UserError: The graph can't do what some part or setting of the model does.
    """
    onnx = require('onnx', 'An ONNX file')
    _refuse_unsupported(model, settings)
    decoding = settings.decoding
    names = CANDIDATES if settings.has_nms else OUTPUTS
    traced = trace(_Traced(model, decoding.per_level).eval(), names, shape)
    proto = _with_sizes_folded(traced) if shape else onnx.load_from_string(traced)
    rows = decoding.per_level
    is_by_level = rows <= TOP_K
    if is_by_level:
        rows *= model.bbox_head.prior_generator.num_levels
    if settings.has_nms:
        rows = add_detections(proto.graph, settings, rows, is_sorted=not is_by_level)
    del proto.graph.output[:]
    proto.graph.output.extend(describe_outputs(OUTPUTS, rows, 1 if shape else 'batch'))
    metadata = settings.to_metadata()
    metadata['needs_bundle'] = json.dumps(why_needed(settings))
    if shape:
        metadata[PAD_COLOR] = json.dumps(_pad_color(model.data_preprocessor))
    onnx.helper.set_model_props(proto, metadata)
    onnx.checker.check_model(proto)
    return proto


def _with_sizes_folded(file: bytes) -> Any:
    """The graph with all that follows from its input's shape worked out, as constants."""
    runtime = require('onnxruntime', 'An ONNX file')
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = path = os.path.join(folder, 'model.onnx')
        runtime.InferenceSession(file, options, providers=['CPUExecutionProvider'])
        proto = require('onnx', 'An ONNX file').load(path)
    # At this level it writes only standard operators, but lists every domain that it knows.
    for unused in [opset for opset in proto.opset_import if opset.domain]:
        proto.opset_import.remove(unused)
    return proto


def describe_outputs(
    names: tuple[str, ...], rows: int | None, batch: int | str = 'batch'
) -> list[Any]:
    """The types and shapes of boxes, scores and labels that go by `names`."""
    onnx = require('onnx', 'An ONNX file')
    kinds = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
    shapes = [batch, rows, 4], [batch, rows], [batch, rows]
    return list(map(onnx.helper.make_tensor_value_info, names, kinds, shapes))


def _pad_color(prepare: Any) -> list[float]:
    """The RGB that normalising turns into the value that the model's batches were padded with."""
    color = torch.full((3,), float(prepare.pad_value))
    if prepare._enable_normalize:
        color = color * prepare.std.flatten() + prepare.mean.flatten()
    return (color if prepare._channel_conversion else color.flip(0)).tolist()


def _refuse_unsupported(model: Any, settings: Settings) -> None:
    head = getattr(model, 'bbox_head', model)
    decoding = settings.decoding
    if not isinstance(head, RetinaHead | RetinaSepBNHead):
        raise UserError(f'export serves RetinaNet heads, not {type(head).__name__}. Use MMDeploy.')
    if isinstance(model, MultiViewRetinaNet):
        raise UserError(
            'This model joins several views of an image, which an ONNX file does not. Give it to '
            "another recipe as train's --teacher, and export the model that it teaches."
        )
    if not stops_before_nms(model) or decoding.iou is None:
        raise UserError("export follows only a head that ends with MMDetection's own NMS step.")
    for part in model.modules():
        if isinstance(part, _COMPILED) or getattr(part, 'use_deform', False):
            raise UserError(f"export can't write mmcv's {type(part).__name__}. Use MMDeploy.")
    for part, kind in (
        (model.data_preprocessor, DetDataPreprocessor),
        (head.prior_generator, AnchorGenerator),
        (head.bbox_coder, DeltaXYWHBBoxCoder),
    ):
        if type(part) not in (kind, TorchvisionAnchors, BatchedDetDataPreprocessor):
            raise UserError(f'export follows {kind.__name__}, not {type(part).__name__}.')
    for name, used in (
        ('use_sigmoid=False', not head.use_sigmoid_cls),
        ('custom_cls_channels', getattr(head.loss_cls, 'custom_cls_channels', False)),
        ('add_ctr_clamp=True', head.bbox_coder.add_ctr_clamp),
    ):
        if used:
            raise UserError(f'export does not follow a head with {name}.')
    # The graph never sees the original image, in whose pixels min_bbox_size is given.
    for name, used in (('soft_nms', decoding.soft), ('min_bbox_size', decoding.min_size > 0)):
        if used and settings.has_nms:
            raise UserError(
                f"The graph's NMS can't follow test_cfg's {name}. Export with --no-nms: predict "
                'and test then apply it to the output.'
            )
