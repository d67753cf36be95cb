"""The layers of a detector that have rows for each class, and how those rows are laid out."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

# Within a head, by the layer's name.
_DENSE_SCORES = re.compile(r'\w*_cls(\..*)?')  # As in RetinaNet, FCOS, RTMDet and YOLOX.
_SSD_SCORES = re.compile(r'cls_convs\.\d+\.\d+')
_ONE_ROW_A_CLASS = re.compile(r'fc_cls|cls_branches\.\d+|conv_logits|fc_mask_iou|heatmap_head\.2')


@dataclass(frozen=True)
class ClassLayer:
    """A layer whose rows run over anchors, then over classes, then over each class's values.

    Attributes:
        background: How many more "classes" follow the real ones, as in a softmax.
        values: The rows that one class has, such as the 4 of a box.
    """

    name: str
    anchors: int = 1
    background: int = 0
    values: int = 1

    def rows_for(self, classes: int) -> int:
        return self.anchors * (classes + self.background) * self.values

    def by_name(self, trained: Tensor, fresh: Tensor, places: Sequence[int]) -> Tensor:
        """A copy of `fresh`, with class i's rows from class `places[i]` of `trained` unless -1."""
        layout = (self.anchors, -1, self.values)
        source = trained.unflatten(0, layout)
        rows = fresh.cpu().clone().unflatten(0, layout)
        for label, place in enumerate(places):
            if place >= 0:
                rows[:, label] = source[:, place]
        if self.background:
            rows[:, -self.background :] = source[:, -self.background :]
        return rows.flatten(0, 2)


def class_layers(model: nn.Module, classes: int) -> list[ClassLayer]:
    """Those of every head that tells these classes apart, in one-stage and two-stage detectors."""
    layers: dict[str, ClassLayer] = {}
    for prefix, head in model.named_modules():
        is_of_classes = classes and getattr(head, 'num_classes', None) == classes
        if is_of_classes and prefix.startswith(('bbox_head', 'roi_head.', 'mask_head')):
            layers |= {layer.name: layer for layer in _layers_of(head, prefix, classes)}
    return list(layers.values())


def _layers_of(head: Any, prefix: str, classes: int) -> Iterator[ClassLayer]:
    scores = getattr(head, 'cls_out_channels', None)  # For each anchor of a dense head.
    # Layers that share their weights are saved under each name.
    for name, layer in head.named_modules(remove_duplicate=False):
        if not isinstance(layer, nn.Conv2d | nn.Linear):
            continue
        rows = len(layer.weight)
        full_name = f'{prefix}.{name}'
        is_dense = isinstance(layer, nn.Conv2d) and _DENSE_SCORES.fullmatch(name)
        is_ssd = scores == classes + 1 and _is_last_of_ssd(head, name)
        if (is_dense or is_ssd) and scores in (classes, classes + 1) and rows % scores == 0:
            yield ClassLayer(full_name, anchors=rows // scores, background=scores - classes)
        elif _ONE_ROW_A_CLASS.fullmatch(name) and classes <= rows <= classes + 2:
            yield ClassLayer(full_name, background=rows - classes)
        elif name == 'fc_reg' and not getattr(head, 'reg_class_agnostic', True):
            yield ClassLayer(full_name, values=rows // classes)


def _is_last_of_ssd(head: nn.Module, name: str) -> bool:
    if not _SSD_SCORES.fullmatch(name):
        return False
    level: Any = head.get_submodule(name.rpartition('.')[0])
    return head.get_submodule(name) is level[-1]
