"""Building the ONNX graph: the network and its decoding traced from PyTorch, then NMS."""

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
from retina_plugin.runtime.onnx_network import CUT_SHORT, OUTPUTS, PAD_COLOR, Shape
from retina_plugin.runtime.settings import Settings
from retina_plugin.toolkit.export.decode_graph import NO_LABEL, TOP_K, TopCandidates, in_rounds
from retina_plugin.toolkit.export.tracing import trace
from retina_plugin.toolkit.predict.torch_network import stops_before_nms

CANDIDATES = tuple(f'candidate_{name}' for name in OUTPUTS)
_COMPILED = (ops.DeformConv2d, ops.ModulatedDeformConv2d, ops.CARAFEPack)  # ONNX has none of them.
MIN_SCORE = 'min_score'  # The constant in the graph that detections must score above.

# NonMaxSuppression wants a row of scores for each class, and lists (image, class, box) triples.
# Marking those boxes and taking the best of them gives every image the same number of rows.
_NMS = """
nms (float[batch, n, 4] candidate_boxes, float[batch, n] candidate_scores,
     int64[batch, n] candidate_labels) => (float[] boxes, float[] scores, int64[] labels)
<float[1] min_score = {{{min_score}}}, float[1] iou = {{{iou}}}, float min_size = {{{min_size}}},
 int64[1] limit = {{{limit}}}, int64[1, {groups}, 1] groups = {{{group_ids}}},
 int64 group_step = {{{group_step}}}, int64 no_label = {{{no_label}}},
 int64 cut_short = {{{cut_short}}}, int64 per_level = {{{per_level}}}, {counts},
 float zero = {{0.0}}, float dropped = {{-1.0}}, int64[1] one = {{1}}, int64[1] two = {{2}},
 int64[2] image_and_box = {{0, 2}}>
{{
    top_left, bottom_right = Split <axis = 2> (candidate_boxes)
    sides = Sub (bottom_right, top_left)
    shorter = ReduceMin <axes = [2], keepdims = 0> (sides)
    big_enough = Greater (shorter, min_size)
    usable = Where (big_enough, candidate_scores, dropped)
    usable_row = Unsqueeze (usable, one)
    group = Mul (candidate_labels, group_step)
    group_row = Unsqueeze (group, one)
    in_group = Equal (group_row, groups)
    by_group = Where (in_group, usable_row, dropped)
    triples = NonMaxSuppression (candidate_boxes, by_group, limit, iou, min_score)
    pairs = Gather <axis = 1> (triples, image_and_box)
    kept_scores = GatherND (candidate_scores, pairs)
    blank = Mul (candidate_scores, zero)
    marked0 = ScatterND (blank, pairs, kept_scores)
    {best_of_marked}
    real = Greater (scores, zero)
    any_labels = GatherElements <axis = 1> (candidate_labels, rows)
    passing = Greater (candidate_scores, min_score)
    passing_ones = Cast <to = 7> (passing)
    passed = ReduceSum (passing_ones, one)
    had_room = Less (passed, per_level)
    spare = Where (had_room, no_label, cut_short)
    labels = Where (real, any_labels, spare)
    row_column = Unsqueeze (rows, two)
    any_boxes = GatherND <batch_dims = 1> (candidate_boxes, row_column)
    real_column = Unsqueeze (real, two)
    boxes = Where (real_column, any_boxes, zero)
}}
"""
_ROUND = """
    scores{n}, rows{n} = TopK <axis = 1> (marked{n}, count{n})
    zeros{n} = Mul (scores{n}, zero)
    marked{next} = ScatterElements <axis = 1> (marked{n}, rows{n}, zeros{n})
"""


class _Traced(nn.Module):
    """(N, 3, H, W) RGB from 0 to 255 in, candidates out."""

    def __init__(self, model: Any, per_level: int) -> None:
        super().__init__()
        head, coder = model.bbox_head, model.bbox_head.bbox_coder
        anchors = head.prior_generator
        self.model, self.clip = model, coder.clip_border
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
        height, width, step = images.shape[2], images.shape[3], prepare.pad_size_divisor
        right, below = ((side + step - 1) // step * step - side for side in (width, height))
        padded = F.pad(images, (0, right, 0, below), value=prepare.pad_value)
        logits, deltas = self.model.bbox_head(self.model.extract_feat(padded))
        anchors, strides = self.model.bbox_head.prior_generator, None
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
    rows *= 1 if rows > TOP_K else model.bbox_head.prior_generator.num_levels
    if settings.has_nms:
        rows = min(rows, decoding.max_detections)
        nms = onnx.parser.parse_graph(_nms_text(settings, rows))
        proto.graph.node.extend(nms.node)
        proto.graph.initializer.extend(nms.initializer)
    del proto.graph.output[:]
    proto.graph.output.extend(describe_outputs(OUTPUTS, rows, 1 if shape else 'batch'))
    padding = {PAD_COLOR: json.dumps(_pad_color(model.data_preprocessor))} if shape else {}
    onnx.helper.set_model_props(proto, settings.to_metadata() | padding)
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
    for unused in [each for each in proto.opset_import if each.domain]:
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


def _nms_text(settings: Settings, rows: int) -> str:
    decoding = settings.decoding
    groups = 1 if decoding.class_agnostic else len(settings.classes)
    counts = dict(enumerate(in_rounds(rows)))
    rounds = ''.join(_ROUND.format(n=n, next=n + 1) for n in counts)
    steps = rounds.strip().splitlines()[:-2]  # Nothing follows the last round.
    for name in ('scores', 'rows'):
        steps.append(f'{name} = Concat <axis = 1> ({", ".join(f"{name}{n}" for n in counts)})')
    return _NMS.format(
        counts=', '.join(f'int64[1] count{n} = {{{count}}}' for n, count in counts.items()),
        best_of_marked='\n'.join(steps),
        cut_short=CUT_SHORT,
        per_level=decoding.per_level,
        min_score=float(max(decoding.min_score, 0)),
        iou=float(decoding.iou or 0),
        min_size=float(decoding.min_size),
        limit=rows,
        groups=groups,
        group_ids=', '.join(map(str, range(groups))),
        group_step=int(not decoding.class_agnostic),
        no_label=NO_LABEL,
    )


def _refuse_unsupported(model: Any, settings: Settings) -> None:
    head, decoding = getattr(model, 'bbox_head', model), settings.decoding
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
