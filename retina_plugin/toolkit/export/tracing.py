"""Recording a PyTorch module as an ONNX graph.

This uses PyTorch's deprecated TorchScript exporter. Three things stop a move to the one that is
built on `torch.export`, as tried with torch 2.14 and onnxscript 0.7:

- Its graph is only declared valid for batches of 2 or more and sides of 129 pixels or more, since
  it treats a dimension of 1, such as the top pyramid level of a small image, as a separate case.
- It divides integers in float32, which picks the wrong anchor once a level has 2**24 scores.
  `aten.div.Tensor_mode` would need an entry in `custom_translation_table`.
- It takes 11 times as long on the small config, and no less for the tiny models of the tests.
"""

import inspect
import io
import warnings
from collections.abc import Sequence

import torch
from torch import nn

from retina_plugin.errors import UserError
from retina_plugin.runtime.onnx_network import INPUT, Shape

OPSET = 17
_ANY_SHAPE = (97, 130)  # Not square and no multiple of a stride, so no shortcut gets recorded.


def trace(module: nn.Module, outputs: Sequence[str], shape: Shape | None = None) -> bytes:
    """The graph for one image of `shape`, or with None for any batch of any size.

    Raises:
        UserError: PyTorch can't export the module, or no longer has the exporter.
    """
    # The first goes when the exporter's own API does, and the second when only one is left.
    if not hasattr(torch.onnx, 'register_custom_op_symbolic') or (
        'dynamo' not in inspect.signature(torch.onnx.export).parameters
    ):
        raise UserError(
            f'PyTorch {torch.__version__} no longer has the TorchScript ONNX exporter. Upgrade '
            'retina-plugin, or export in an environment with `pip install "torch<2.15"`.'
        )
    file = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter('ignore')  # The check afterwards shows whether the trace holds.
        try:
            torch.onnx.export(
                module,
                (torch.zeros(1, 3, *(shape or _ANY_SHAPE)),),
                file,  # type: ignore[arg-type]
                dynamo=False,
                opset_version=OPSET,
                input_names=[INPUT],
                output_names=list(outputs),
                dynamic_axes=None if shape else {INPUT: {0: 'batch', 2: 'height', 3: 'width'}},
            )
        except RuntimeError as error:
            reason = str(error).splitlines()[0]
            raise UserError(f'PyTorch could not export this network: {reason}') from error
    return file.getvalue()
