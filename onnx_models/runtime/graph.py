"""Build an ONNX graph with method calls, from numpy weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from cleanplate.onnx_models.arrays import Array

Value = str  # the name of a tensor in the graph
Operand = Value | Array | Sequence[int] | float
Layer = tuple[Array, Array]  # weights and bias; a linear layer's are (inputs, outputs)

CONTRIB = "com.microsoft"  # the domain of ONNX Runtime's fused operators


class Graph:
    """An ONNX graph under construction. Each `add_` method returns its output tensor's name.

    With `quantized`, linear layers marked `quantize` get int8 weights.
    """

    def __init__(self, quantized: bool = False) -> None:
        self._quantized = quantized
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._weights: list[onnx.TensorProto] = []

    def add_input(self, name: str, *shape: int | str, dtype: DTypeLike = np.float32) -> Value:
        """Add an input. A str in `shape` names a dynamic dimension."""
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def add_op(self, op_type: str, *operands: Operand, **attributes: Any) -> Value:
        """Add an operator with one output. Operands that are not tensor names become constants."""
        output = f"{op_type}{len(self._nodes)}.0"
        inputs = [self._resolve_operand(operand) for operand in operands]
        self._nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def add_sum(self, first: Operand, second: Operand) -> Value:
        """Add `first + second`, with broadcasting."""
        return self.add_op("Add", first, second)

    def add_linear(
        self, x: Value, layer: Layer, activation: str = "", quantize: bool = False
    ) -> Value:
        """Add `x @ weights + bias`, followed by the operator `activation`, if it is given.

        `quantize` marks a layer that tolerates int8 weights.
        """
        weights, bias = layer
        if quantize and self._quantized:
            scale = np.maximum(np.abs(weights).max(axis=0), 1e-12) / 127
            int8_weights = np.rint(weights / scale).astype(np.int8)
            operands = x, int8_weights, scale, "", bias
            x = self.add_op("DynamicQuantizeMatMul", *operands, domain=CONTRIB)
        else:
            x = self.add_sum(self.add_op("MatMul", x, weights), bias)
        return self.add_op(activation, x) if activation else x

    def add_layer_norm(self, x: Value, layer: Layer, epsilon: float = 1e-5) -> Value:
        """Add layer normalisation over the last axis; `layer` is the scale and the bias."""
        return self.add_op("LayerNormalization", x, *layer, epsilon=epsilon)

    def add_attention(self, query: Value, key: Value, value: Value, head_count: int) -> Value:
        """Add multi-head attention. Each tensor is (batch, tokens, channels)."""
        return self.add_op(
            "MultiHeadAttention", query, key, value, num_heads=head_count, domain=CONTRIB
        )

    def add_reshape(self, x: Value, *parts: Value | int) -> Value:
        """Reshape `x` to `concat_shape(*parts)`; 0 copies a dimension and -1 infers one."""
        return self.add_op("Reshape", x, self.concat_shape(*parts))

    def concat_shape(self, *parts: Value | int) -> Value:
        """Add the concatenation of integers and 1-D shape tensors."""
        return self.add_op("Concat", *([p] if isinstance(p, int) else p for p in parts), axis=0)

    def slice_shape(self, x: Value, start: int, end: int) -> Value:
        """Add `x.shape[start:end]`."""
        return self.add_op("Shape", x, start=start, end=end)

    def add_transpose(self, x: Value, *order: int) -> Value:
        """Add a permutation of the axes of `x`."""
        return self.add_op("Transpose", x, perm=order)

    def serialize_model(self, outputs: Mapping[str, Value]) -> bytes:
        """Return the ONNX file. `outputs` maps each float output's name to its tensor, in order."""
        nodes = [helper.make_node("Identity", [value], [name]) for name, value in outputs.items()]
        results = [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in outputs]
        graph = helper.make_graph(
            self._nodes + nodes, "cleanplate", self._inputs, results, self._weights
        )
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid(CONTRIB, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
        return bytes(model.SerializeToString())

    def _resolve_operand(self, operand: Operand) -> Value:
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand)
        if array.dtype.kind == "f":
            array = array.astype(np.float32)
        self._weights.append(numpy_helper.from_array(array, f"weight{len(self._weights)}"))
        return str(self._weights[-1].name)


def compose_layers(first: Layer, second: Layer) -> Layer:
    """Return the linear layer that equals `first` followed by `second`."""
    return first[0] @ second[0], first[1] @ second[0] + second[1]
