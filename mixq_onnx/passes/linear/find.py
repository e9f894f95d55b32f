"""This module finds every matrix product of a prepared model: as a layer, or with the reason why it isn't one."""

import math
import re
from dataclasses import replace

import numpy as np
from onnx import NodeProto, helper

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.experts import FLOAT_EXPERTS, float_mixtures, is_float_experts
from mixq_onnx.graph.model import FLOATS, Model, dtype_of
from mixq_onnx.graph.types import rank
from mixq_onnx.graph.walk import RESHAPES, attributes, is_op
from mixq_onnx.ops import Attention, Experts, Linear, op_of
from mixq_onnx.ops.builder import MICROSOFT, Names
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.linear.experts import ROUTER, expert_layers, router_products
from mixq_onnx.passes.linear.head import Heads
from mixq_onnx.passes.linear.layer import Layer, Permutation, Skipped, module_names

ALREADY_QUANTIZED = "already quantized"
PART_OF_A_LAYER = "a float part of a quantized layer"
"""The doc string of the side products in a native export, and the reason why they are skipped."""
PATCHES = "a convolution over patches, which is sensitive to rounding"
"""The same for the product that has taken such a convolution's place."""
FUSED_ATTENTION = "fused attention"
NO_WEIGHT = "neither input is a constant weight"

_QUANTIZED_OP = re.compile(
    r"^MixQ|MatMul(Integer|NBits|Bnb4|FpQ4)|^(QLinear|DynamicQuantize)MatMul|^QGemm|Float8|^QAtt|^QMoE"
)
_OTHER_PRODUCT = re.compile(r"MatMul|Gemm")
_MIXTURE = re.compile(rf"^(Q?MoE$|{FLOAT_EXPERTS}$|{Experts.prefix})")
_MOVING = ("Identity", "Cast", *RESHAPES, "Transpose", "Expand", "Tile", "Concat", "Split", "Slice", "Gather")


def find_layers(model: Model) -> list[Layer | Skipped]:
    """List the layers and the skipped products in the order of the graph."""
    editor = Editor(model)
    finder, nodes = _Finder(editor), list(editor.nodes())
    names = Names(node.name for node in nodes)

    def key(node: NodeProto) -> str:
        return node.name or names.fresh(finder.weight_name(node) or node.output[0])

    found: list[Layer | Skipped] = []
    mixtures = {mixture.key: mixture for mixture in float_mixtures(model)}
    for node in nodes:
        if is_float_experts(node):
            found += expert_layers(mixtures[node.name], model)
        elif Attention.named(node.op_type):
            found.append(Skipped(key(node), node.op_type, FUSED_ATTENTION))
        elif (op := op_of(node.op_type)) and not isinstance(op, Linear | Experts):
            continue  # Our other ops hold no layer.
        elif _QUANTIZED_OP.search(node.op_type):
            found.append(Skipped(key(node), node.op_type, ALREADY_QUANTIZED))
        elif is_op(node, "MatMul", "Gemm"):
            name = key(node)
            try:
                found.append(finder.layer(node, name))
            except Declined as reason:
                found.append(Skipped(name, node.op_type, str(reason)))
        elif _OTHER_PRODUCT.search(node.op_type) or finder.hides_a_layer(node):
            found.append(Skipped(key(node), node.op_type, "not a standard MatMul or Gemm"))
    return found


class _Finder:
    def __init__(self, editor: Editor) -> None:
        self.types, self.constants, self.flow, self.heads = editor.types, editor.constants, editor.flow, Heads(editor)
        mixtures = (node for node in editor.nodes() if _MIXTURE.search(node.op_type) and len(node.input) > 1)
        self.routers = {name for node in mixtures for name in router_products(node, self.flow)}

    def hides_a_layer(self, node: NodeProto) -> bool:
        """Return whether a node is an Einsum with a weight, or ONNX Runtime's attention with its projections."""
        candidate = is_op(node, "Einsum") or (node.domain, node.op_type) == (MICROSOFT, "Attention")
        return candidate and any(name in self.constants for name in node.input[:2])

    def weight_name(self, node: NodeProto) -> str | None:
        for name in reversed(node.input[:2]):
            if name in self.constants:
                constant = self.constants[name]
                return constant.tensors[0].name if constant.tensors else name
        return None

    def layer(self, node: NodeProto, key: str) -> Layer:
        left, right = node.input[:2]
        if node.doc_string in (PART_OF_A_LAYER, PATCHES):
            raise Declined(node.doc_string)
        if self._is_dequantized(left) or self._is_dequantized(right):
            raise Declined(ALREADY_QUANTIZED)
        if left not in self.constants and right not in self.constants:
            raise Declined(NO_WEIGHT)
        if node.output[0] in self.routers:
            raise Declined(ROUTER)
        on_right = right in self.constants
        x, weight = (left, right) if on_right else (right, left)
        (rows, columns), dtype = self._matrix(weight, x)
        options = attributes(node)
        flip_left, flip_right = bool(options.get("transA")), bool(options.get("transB"))
        input_perm: Permutation
        if on_right:
            stored_transposed, input_perm, output_perm = not flip_right, (1, 0) if flip_left else None, None
        else:  # W @ x is (x.T @ W.T).T
            output_perm = (1, 0) if is_op(node, "Gemm") else self._swap_last_axes(x)
            stored_transposed, input_perm = flip_left, None if flip_right else output_perm
        layer = Layer(
            key=key,
            aliases=(self.weight_name(node) or weight, *module_names(node)),
            op_type=node.op_type,
            product=node.output[0],
            input=x,
            output=node.output[0],
            n=columns if stored_transposed else rows,
            k=rows if stored_transposed else columns,
            dtype=dtype,
            weight=self.constants[weight],
            stored_transposed=stored_transposed,
            alpha=options.get("alpha", 1.0),
            input_perm=input_perm,
            output_perm=output_perm,
        )
        makes_angles = layer.k == 1 and self._is_angle(layer.product)
        return replace(self._with_bias(layer, node), is_head=layer in self.heads, makes_angles=makes_angles)

    def _is_angle(self, name: str) -> bool:
        """Return whether a value reaches Sin or Cos with nothing but moving, scaling and shifting in between."""
        reached = [name]
        for value in reached:
            for reader in self.flow.readers[value]:
                if is_op(reader, "Sin", "Cos"):
                    return True
                if is_op(reader, *_MOVING, "Add", "Sub", "Mul", "Div"):
                    reached += [output for output in reader.output if output not in reached]
        return False

    def _matrix(self, weight: str, x: str) -> tuple[tuple[int, ...], np.dtype]:
        shape, dtype = self.constants.describe(weight)
        if helper.np_dtype_to_tensor_dtype(dtype) not in FLOATS:
            raise Declined(f"its weight is {dtype.name}")
        if len(shape) < 2 or math.prod(shape[:-2]) != 1:
            raise Declined("its weight is not one matrix")
        if 0 in shape:
            raise Declined("its weight is empty")
        if len(shape) > 2 and (rank(self.types.get(x)) or 0) < len(shape):
            raise Declined("its weight's leading axes may add to the result's rank")
        stored = self.constants[weight].tensors
        if any(dtype_of(t.data_type).itemsize == 1 and math.prod(t.dims) * 2 >= math.prod(shape) > 4 for t in stored):
            raise Declined(ALREADY_QUANTIZED)
        return shape[-2:], dtype

    def _is_dequantized(self, name: str) -> bool:
        while node := self.flow.producer.get(name):
            if "DequantizeLinear" in node.op_type:
                return True
            if not is_op(node, "Transpose", "Cast", "Identity", "Reshape"):
                break
            name = node.input[0]
        return False

    def _swap_last_axes(self, x: str) -> tuple[int, ...] | None:
        axes = rank(self.types.get(x))
        if axes is None:
            raise Declined("its weight is on the left and its input's rank is unknown")
        return (*range(axes - 2), axes - 1, axes - 2) if axes > 1 else None

    def _with_bias(self, layer: Layer, node: NodeProto) -> Layer:
        beta = attributes(node).get("beta", 1.0)
        if len(node.input) > 2 and node.input[2] and beta:
            if self._is_bias(node.input[2], layer, 2):
                return replace(layer, bias=self.constants[node.input[2]], beta=beta)
            return replace(layer, addend=node.input[2], beta=beta)
        add = self.flow.only_reader(layer.product)
        if add and is_op(add, "Add"):
            other = add.input[1 if add.input[0] == layer.product else 0]
            if self._is_bias(other, layer, 2 if is_op(node, "Gemm") else rank(self.types.get(layer.input)) or 1):
                return replace(layer, bias=self.constants[other], output=add.output[0])
        return layer

    def _is_bias(self, name: str, layer: Layer, product_rank: int) -> bool:
        """Return whether a value is a constant that varies only by output channel, and keeps the product's shape."""
        if name not in self.constants:
            return False
        shape, _ = self.constants.describe(name)
        channels = shape[-2:-1] if layer.output_perm else shape[-1:]
        return len(shape) <= product_rank and math.prod(shape) == math.prod(channels) in (1, layer.n)
