"""What a capture does when CUDA lets it down, with a stand-in for `torch.cuda`."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from retina_plugin.ops.fast.recording import Capture, CudaMemory, Recording

WEIGHT, SLOPE, INPUTS = torch.ones(3, requires_grad=True), torch.ones(3), [torch.arange(1.0, 4)]


@pytest.fixture
def recording():
    return Recording(lambda given: (WEIGHT * given[0], given[0] + 1), [WEIGHT], SLOPE, INPUTS)


@pytest.fixture
def cuda(recording, monkeypatch):
    """The current device, stream and debug mode. Its graphs run nothing."""
    now = SimpleNamespace(device='other', stream='usual', mode=0, fails=False, captured=[])

    def setting(name):
        @contextmanager
        def within(value):
            before = getattr(now, name)
            setattr(now, name, value)
            try:
                yield
            finally:
                setattr(now, name, before)

        return within

    @contextmanager
    def graph(_, stream, **settings):
        before, now.stream = now.stream, stream
        now.captured.append(now.device)
        with mock.patch('torch._foreach_copy_'), mock.patch.object(torch.Tensor, 'copy_'):
            yield
        if now.fails:  # Torch's own raises here too, before it puts the stream back.
            raise RuntimeError('The capture was invalidated.')
        now.stream = before

    parts = dict(graph=graph, device=setting('device'), stream=setting('stream'))
    parts.update(get_sync_debug_mode=lambda: now.mode)
    parts.update(set_sync_debug_mode=lambda mode: setattr(now, 'mode', mode))
    for name in ('graph_pool_handle', 'Stream', 'CUDAGraph', 'current_stream'):
        parts[name] = mock.Mock()
    for name, part in parts.items():
        monkeypatch.setattr(torch.cuda, name, part)
    return now


def test_it_is_made_on_the_models_device_and_an_empty_one_shows(recording, cuda):
    capture = Capture(recording, SLOPE, INPUTS, CudaMemory('mine'))
    assert cuda.captured == ['mine', 'mine'] and cuda.device == 'other'
    assert not any(each.any() for each in (*capture.forward(INPUTS), capture.backward(SLOPE)))


def test_a_failed_capture_leaves_the_usual_stream_current(recording, cuda):
    cuda.fails = True
    with pytest.raises(RuntimeError, match='invalidated'):
        Capture(recording, SLOPE, INPUTS, CudaMemory('mine'))
    assert (cuda.stream, cuda.device) == ('usual', 'other')


def test_a_step_that_waits_is_refused_before_any_capture(recording, cuda):
    def waiting(slope, real=recording.backward):
        if cuda.mode == 'error':
            raise RuntimeError('called a synchronizing CUDA operation')
        return real(slope)

    recording.backward = waiting
    with pytest.raises(RuntimeError, match='synchronizing'):
        Capture(recording, SLOPE, INPUTS, CudaMemory('mine'))
    assert (cuda.captured, cuda.mode, cuda.stream) == ([], 0, 'usual')
