"""Choosing ONNX Runtime's device, with a stand-in for a GPU build, and NMS without PyTorch."""

from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest
import torch
from mmcv.ops import batched_nms

from retina_plugin.errors import UserError
from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.decoding import Decoding
from retina_plugin.runtime.nms import suppress
from retina_plugin.runtime.onnx_network import open_session

CPU, CUDA = 'CPUExecutionProvider', 'CUDAExecutionProvider'


def gpu_build(monkeypatch, started):
    """It lists CUDA whether or not that loads, and its sessions use the providers that did."""
    opener = Mock()
    opener.return_value.get_providers.return_value = started
    monkeypatch.setattr(onnxruntime, 'get_available_providers', lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, 'InferenceSession', opener)
    return opener


@pytest.mark.filterwarnings('error')
@pytest.mark.parametrize(('device', 'number'), [(None, '0'), ('cuda', '0'), ('cuda:1', '1')])
def test_cuda_is_used_where_it_starts(monkeypatch, device, number):
    opener = gpu_build(monkeypatch, [CUDA, CPU])
    open_session(b'', device).disable_fallback.assert_called_once()
    assert opener.call_args.kwargs['providers'] == [(CUDA, dict(device_id=number)), CPU]


def test_cuda_that_does_not_start_is_never_silent(monkeypatch):
    gpu_build(monkeypatch, [CPU])
    with pytest.raises(UserError, match='could not start CUDA.*--device cpu'):
        open_session(b'', 'cuda')
    with pytest.warns(UserWarning, match='could not start CUDA.*runs on the CPU'):
        open_session(b'')


def test_a_cpu_build_refuses_cuda(monkeypatch):
    monkeypatch.setattr(onnxruntime, 'get_available_providers', lambda: [CPU])
    with pytest.raises(UserError, match='onnxruntime-gpu'):
        open_session(b'', 'cuda')


@pytest.mark.parametrize('soft', [None, 'naive', 'linear', 'gaussian'])
@pytest.mark.parametrize('class_agnostic', [False, True])
def test_nms_keeps_what_mmcvs_keeps(soft, class_agnostic):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 60, (400, 2))
    boxes = np.c_[corners, corners + rng.uniform(8, 20, (400, 2))].astype(np.float32)
    given = Boxes(boxes, rng.random(400, np.float32), rng.integers(0, 3, 400))
    decoding = Decoding(iou=0.4, max_detections=400, class_agnostic=class_agnostic, soft=soft)
    tensors = map(torch.from_numpy, (given.boxes, given.scores, given.labels))
    scored, rows = batched_nms(*tensors, decoding.nms)
    found = suppress(given, decoding)
    np.testing.assert_array_equal(found.boxes, boxes[rows])
    np.testing.assert_allclose(found.scores, scored[:, 4], atol=1e-4)
