"""A forward and backward pass, traced once as one graph, and run again on other inputs."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

# From tensors to the losses, and to figures that have no gradient.
Pass = Callable[[Sequence[Tensor]], tuple[Tensor, Tensor]]


def _no_autocast(like: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(like.device.type, enabled=False)


def _memory_order(weight: Tensor) -> list[int]:
    return sorted(range(weight.dim()), key=weight.stride, reverse=True)


def whole_pass(
    function: Pass, weights: Sequence[Tensor], slope: Tensor, inputs: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs of `function`, and the gradients of `slope` times its losses, end to end."""
    losses, figures = function(inputs)
    with _no_autocast(slope):
        grads = torch.autograd.grad(losses, weights, slope)
    flat = [grad.permute(_memory_order(weight)).flatten() for grad, weight in zip(grads, weights)]
    return losses.detach(), figures, torch.cat(flat)


def as_gradients(flat: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """Views of what `whole_pass` laid end to end, each with its weight's shape and strides."""
    pieces = flat.split([weight.numel() for weight in weights])
    return [piece.as_strided(like.shape, like.stride()) for piece, like in zip(pieces, weights)]


class Recording:
    """`whole_pass` as a list of operations, with no Python of the model's own.

    Tracing fails on anything that reads a value back. The weights are read as they are at each run.
    The graph is run in two halves, as the slope is known only once the loss has been scaled.
    """

    def __init__(
        self, function: Pass, weights: Sequence[Tensor], slope: Tensor, inputs: Sequence[Tensor]
    ) -> None:
        def traced(slope: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            return whole_pass(function, weights, slope, inputs)

        self.graph = make_fx(traced)(slope, *inputs)
        self._first_half, self._second_half = _halves(self.graph)
        self._saved: list[Any] = []

    @torch.no_grad()
    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The losses and the figures."""
        with _no_autocast(inputs[0]):
            losses, figures, saved = self._first_half(*inputs)
        self._saved = list(saved)
        return losses, figures

    @torch.no_grad()
    def backward(self, slope: Tensor) -> Tensor:
        """The gradients for the last `forward`, end to end. It can be called once."""
        with _no_autocast(slope):
            return self._second_half(slope, self._saved)


def _halves(whole: fx.GraphModule) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The operations before the slope is first used, and the rest."""
    slope, *nodes, output = whole.graph.nodes
    cut = min(map(nodes.index, slope.users))
    losses, figures, gradients = output.args[0]
    # The outputs are made ready at the very end, by views of what the first half computed.
    early = [*nodes[:cut], *(node for node in (losses, figures) if node in nodes[cut:])]
    is_early = set(early)
    late = [node for node in nodes if node not in is_early]
    saved = [node for node in early if any(user not in is_early for user in node.users)]

    first, second = fx.Graph(), fx.Graph()
    known: dict[fx.Node, Any] = {}
    for node in early:
        known[node] = first.node_copy(node, known.__getitem__)
    first.output((known[losses], known[figures], [known[node] for node in saved]))
    known = {slope: second.placeholder('slope')}
    handed = second.placeholder('saved')
    for node in reversed(saved):  # Taken out of the list, so that each is freed after its last use.
        known[node] = second.call_method('pop', (handed,))
    for node in late:
        known[node] = second.node_copy(node, known.__getitem__)
    second.output(known[gradients])
    return fx.GraphModule(whole, first), fx.GraphModule(whole, second)


class CudaMemory:
    """What all of a model's captures share. Only one of them runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self._device = device
        self._buffers: dict[Any, Tensor] = {}

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        """Work on the captures' device and stream, in order with the work before and after.

        `torch.cuda.graph` alone would take the current device, whichever the model is on, and
        would leave its stream current after a failure.
        """
        usual = torch.cuda.current_stream(self._device)
        self.stream.wait_stream(usual)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self.stream):
                yield
        finally:
            usual.wait_stream(self.stream)

    def holding(self, name: Any, value: Tensor) -> Tensor:
        """The buffer for that name and shape, at a fixed address, filled with `value`."""
        key = name, value.shape, value.dtype
        if key not in self._buffers:
            self._buffers[key] = torch.empty_like(value)
        return self._buffers[key].copy_(value)


@contextmanager
def _waiting_raises() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', 'Synchronization debug mode is a prototype')
        torch.cuda.set_sync_debug_mode('error')
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class Capture:
    """A `Recording` as two CUDA graphs, each of which is one launch. It has the same methods."""

    def __init__(
        self, recording: Recording, slope: Tensor, inputs: Sequence[Tensor], memory: CudaMemory
    ) -> None:
        self._recording = recording  # It holds the constants that the graphs read.
        self._inputs = [memory.holding(*each) for each in enumerate(inputs)]
        self._slope = memory.holding('slope', slope)
        with memory.own_stream():
            self._run()  # Libraries choose algorithms and allocate, which can't be captured.
            with _waiting_raises():  # A wait within a capture would leave CUDA's state damaged.
                results = self._run()
        # Zeros, so that a graph which holds nothing does not seem to give the right results.
        *self._outputs, self._gradients = map(
            memory.holding, ('losses', 'figures', 'flat'), map(torch.zeros_like, results)
        )

        # The data loader's thread goes on pinning memory meanwhile.
        settings: Any = dict(
            pool=memory.pool, stream=memory.stream, capture_error_mode='thread_local'
        )
        with memory.own_stream():
            self._first, self._second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._first, **settings):
                torch._foreach_copy_(self._outputs, recording.forward(self._inputs))
            with torch.cuda.graph(self._second, **settings):
                self._gradients.copy_(recording.backward(self._slope))

    def _run(self) -> tuple[Tensor, ...]:
        return *self._recording.forward(self._inputs), self._recording.backward(self._slope)

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The losses and the figures."""
        for buffer, value in zip(self._inputs, inputs):
            buffer.copy_(value)
        self._first.replay()
        return self._outputs[0].clone(), self._outputs[1].clone()

    def backward(self, slope: Tensor) -> Tensor:
        """The gradients for the last `forward`, end to end. It can be called once."""
        self._slope.copy_(slope)
        self._second.replay()
        return self._gradients.clone()
