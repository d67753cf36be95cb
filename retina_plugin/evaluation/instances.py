"""Between MMDetection's `InstanceData` and our `Boxes`."""

from typing import Any

import numpy as np
import torch
from mmengine.structures import InstanceData

from retina_plugin.runtime.boxes import Boxes


def boxes_of(instances: Any) -> Boxes:
    """From MMDetection's `pred_instances`, or a dict of its fields."""
    return Boxes(
        boxes=as_array(instances['bboxes']).reshape(-1, 4),
        scores=as_array(instances['scores']),
        labels=as_array(instances['labels']).astype(np.int64),
    )


def as_instances(found: Boxes) -> InstanceData:
    """Tensors that share the boxes' memory."""
    return InstanceData(
        bboxes=torch.from_numpy(found.boxes),
        scores=torch.from_numpy(found.scores),
        labels=torch.from_numpy(found.labels),
    )


def as_array(values: Any) -> np.ndarray:
    """A tensor, or MMDetection's `HorizontalBoxes`, in float32, as NumPy has no bfloat16."""
    values = getattr(values, 'tensor', values)
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().float()
    return np.asarray(values)
