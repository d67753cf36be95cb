"""Adding operators to an ONNX graph as plain calls, for the steps that PyTorch can't trace."""

from typing import Any

import numpy as np

from retina_plugin.optional import require

Value = str  # The name of a tensor in the graph.
_TYPES = dict(b=np.bool_, i=np.int64, f=np.float32)  # By NumPy's letter for the kind.


class Nodes:
    """Appends to a graph. `nodes('Add', a, 1.0)` gives the name of the sum."""

    def __init__(self, graph: Any) -> None:
        self._onnx = require('onnx', 'An ONNX file')
        self._graph = graph

    def __call__(self, operator: str, *inputs: Any, name: str = '', **attributes: Any) -> Value:
        """One operator with one output. An input that is not a `Value` becomes a constant."""
        output = name or self._new_name(operator)
        self._add(operator, inputs, [output], attributes)
        return output

    def pair(self, operator: str, *inputs: Any, **attributes: Any) -> tuple[Value, Value]:
        """One operator with two outputs."""
        name = self._new_name(operator)
        outputs = f'{name}_first', f'{name}_second'
        self._add(operator, inputs, list(outputs), attributes)
        return outputs

    def constant(self, values: Any, name: str = '') -> Value:
        """Whole numbers become int64, and other numbers float32."""
        array = np.asarray(values)
        array = array.astype(_TYPES[array.dtype.kind])
        name = name or f'detections/constant_{len(self._graph.initializer)}'
        self._graph.initializer.append(self._onnx.numpy_helper.from_array(array, name))
        return name

    def _add(self, operator: str, inputs: tuple, outputs: list[Value], attributes: dict) -> None:
        names = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        name = self._new_name(operator)
        node = self._onnx.helper.make_node(operator, names, outputs, name, **attributes)
        self._graph.node.append(node)

    def _new_name(self, operator: str) -> str:
        return f'detections/{operator}_{len(self._graph.node)}'
