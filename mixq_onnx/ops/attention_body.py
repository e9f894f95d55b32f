"""The attention ops in standard ONNX ops, computed in fp32."""

from typing import Any

import numpy as np
from onnx import TensorProto

from mixq_onnx.ops.activations import INT8_ROWS, SMALLEST_PEAK
from mixq_onnx.ops.builder import Builder, Ref
from mixq_onnx.ops.heads import transform_nodes
from mixq_onnx.ops.op import Op
from mixq_onnx.ops.window import window_nodes

KEY_BLOCK = 64  # keys that share an INT8 scale; the first block also gives the mean
REPLACING_BIAS = float(np.finfo(np.float16).min)

_LOWEST = float(np.finfo(np.float32).min)
_HEADS_FIRST = [0, 2, 1, 3]


class AttentionBody(Builder):
    """Each public method adds the nodes of one layout and gives y. A size is a tensor of shape [1].

    Any size may be 0. So no Reshape has a -1 beside such a size, and each keeps that size on the same axis, because
    Reshape reads a 0 as "copy this axis".
    """

    def __init__(self, opset: int, op: Op, *, int8: bool, replacing: bool = False) -> None:
        """The op's inputs and attributes tell which steps it has."""
        super().__init__(opset)
        self._int8, self._replacing, self._has = int8, replacing, {*op.inputs, *op.options}
        self._bias = self.fp32("bias") if "bias" in self._has else None
        self._heads, self._kv_heads, self._head_size = map(self._option, ("heads", "kv_heads", "head_size"))

    def separate(self) -> str:
        return self._attend(self.fp32("q"), self.fp32("k"), self.fp32("v"), None)

    def packed(self) -> str:
        lengths = self("Cast", "lengths", to=TensorProto.INT64) if "lengths" in self._has else None
        return self._attend(*self._split(self._qkv()), lengths)

    def varlen(self) -> str:
        """Pads the sequences to the longest, since one [T,T] matrix of scores would grow with the batch squared."""
        offsets = self("Cast", "offsets", to=TensorProto.INT64)
        starts = self("Slice", offsets, [0], [-1])
        lengths = self("Sub", self("Slice", offsets, [1], self("Shape", offsets)), starts)
        positions = self._range(self("Max", self.reduce("ReduceMax", lengths, 0), 1))
        real = self("Less", positions, self("Unsqueeze", lengths, [1]))
        rows = self("Where", real, self("Add", self("Unsqueeze", starts, [1]), positions), 0)
        qkv = self("Pad", self._qkv(), [0, 0, 1, 0])  # so that there is a row 0 even with no token at all
        if self._bias:
            has_one_row = self("Equal", self._size(self._bias, 2), 1)
            spare = self("Pad", self._bias, [0] * 6 + [1, 1])
            by_query = self("Gather", spare, self("Where", has_one_row, 0, positions), axis=2)
            self._bias = self("Gather", by_query, positions, axis=3)
        y = self._attend(*self._split(self("Gather", qkv, rows)), lengths)
        y = self("Compress", self("Flatten", y, axis=2), self("Reshape", real, [-1]), axis=0)
        spare_rows = self("Sub", self._size("qkv", 0), self._size(y, 0))
        return self("Pad", y, self._shape([0, 0], spare_rows, [0]))

    def joined(self) -> str:
        """This is the op of join.py, in which each token gets the gamma of its stream."""
        qkv, gamma = self("Concat", self.fp32("first"), self.fp32("second"), axis=1), "gamma"
        if "gamma" in self._has:
            is_second = self("GreaterOrEqual", self._range(self._size(qkv, 1)), self._size("first", 1))
            both = [self("Unsqueeze", self.fp32(name), [0]) for name in ("gamma", "second_gamma")]
            gamma = self("Gather", self("Concat", *both, axis=0), self("Cast", is_second, to=TensorProto.INT64))
        return self._qkv(qkv, gamma)

    def _qkv(self, qkv: str = "qkv", gamma: str = "gamma") -> str:
        """Return qkv after any norm and RoPE."""
        if not self._has & {"gamma", "cos"}:
            return self.fp32(qkv)
        return transform_nodes(self, qkv, gamma if "gamma" in self._has else None, rope="cos" in self._has)

    def _split(self, qkv: str) -> tuple[str, str, str]:
        counts = self._shape(self._heads, self._kv_heads, self._kv_heads)
        by_head = self("Reshape", qkv, self._shape([0, 0], self("ReduceSum", counts), self._head_size))
        q, k, v = self.several(3, "Split", self("Transpose", by_head, perm=_HEADS_FIRST), counts, axis=1)
        return q, k, v

    def _attend(self, q: str, k: str, v: str, lengths: str | None) -> str:
        queries, keys = self._size(q, 2), self._size(k, 2)
        # The query heads that share a KV head become more rows, so that K and V are not repeated.
        rows = self("Mul", self("Div", self._heads, self._kv_heads), queries)
        q = self("Reshape", q, self._shape([0], self._kv_heads, rows, self._head_size))
        product = self._int8_product(q, k, keys) if self._int8 else self._product(q, k)
        scores = self("Reshape", product, self._shape([0], self._heads, queries, keys))
        scores = self("Mul", scores, self("Constant", value_float=Ref("scale", float)))
        if "softcap" in self._has:
            cap = self("Constant", value_float=Ref("softcap", float))
            scores = self("Mul", self("Tanh", self("Div", scores, cap)), cap)
        if bias := window_nodes(self, self._range(keys), self._bias or 0.0) if "left" in self._has else self._bias:
            if self._replacing:
                scores = self("Where", self("LessOrEqual", bias, REPLACING_BIAS), 0.0, scores)
            scores = self("Add", scores, bias)
        scores = self("Where", self._visible(queries, keys, lengths), scores, -np.inf)
        sinks = [self("Reshape", self.fp32("sinks"), [-1, 1, 1])] if "sinks" in self._has else []
        peak = self("Max", self.reduce("ReduceMax", scores, -1), _LOWEST, *sinks)
        weights = self("Exp", self("Sub", scores, peak))
        total = self("ReduceSum", weights, [-1])
        if sinks:
            total = self("Add", total, self("Exp", self("Sub", *sinks, peak)))
        total = self("Max", total, 1.0)  # under 1 only where no key is visible
        y = self("MatMul", self("Reshape", weights, self("Shape", product)), v)
        y = self("Div", self("Reshape", y, self._shape([0], self._heads, queries, self._head_size)), total)
        width = self("Mul", self._heads, self._head_size)
        return self("Reshape", self("Transpose", y, perm=_HEADS_FIRST), self._shape([0, 0], width))

    def _visible(self, queries: str, keys: str, lengths: str | None) -> str:
        ahead = self("Sub", keys, self("Mul", self._option("causal"), queries))
        positions = self._range(keys)
        visible = self("LessOrEqual", positions, self("Unsqueeze", self("Add", self._range(queries), ahead), [1]))
        if lengths is None:
            return visible
        return self("And", visible, self("Less", positions, self("Reshape", lengths, [-1, 1, 1, 1])))

    def _product(self, q: str, k: str) -> str:
        return self("MatMul", q, self("Transpose", k, perm=[0, 1, 3, 2]))

    def _int8_product(self, q: str, k: str, keys: str) -> str:
        """The codes stay fp32, in which sums of up to 256 products of INT8 values are exact."""
        k = self("Sub", k, self.reduce("ReduceMean", self("Slice", k, [0], [KEY_BLOCK], [2]), 2))
        spare = self("Mod", self("Neg", keys), [KEY_BLOCK])
        peaks = self("Pad", self._peaks(k), self._shape([0] * 6, spare, [0]))
        blocks = self("Reshape", peaks, self._shape([0, 0], self("Div", self._size(peaks, 2), KEY_BLOCK), [KEY_BLOCK]))
        block_of_key = self("Div", self._range(keys), KEY_BLOCK)
        q, q_scale = self._quantize(q, self._peaks(q))
        k, k_scale = self._quantize(k, self("Gather", self.reduce("ReduceMax", blocks, -1), block_of_key, axis=2))
        return self("Mul", self("Mul", self._product(q, k), q_scale), self("Transpose", k_scale, perm=[0, 1, 3, 2]))

    def _peaks(self, x: str) -> str:
        return self("Max", self.reduce("ReduceMax", self("Abs", x), -1), SMALLEST_PEAK)

    def _quantize(self, x: str, peak: str) -> tuple[str, str]:
        codes = self("Round", self("Mul", x, self("Div", INT8_ROWS.limit, peak)))
        return codes, self("Div", peak, INT8_ROWS.limit)

    def _option(self, name: str) -> str:
        return self("Unsqueeze", self("Constant", value_int=Ref(name, int)), [0])

    def _size(self, x: str, axis: int) -> str:
        return self("Gather", self("Shape", x), [axis])

    def _shape(self, *sizes: Any) -> str:
        # Max changes no size. It keeps ONNX Runtime from writing -1 for the only size that isn't a constant.
        return self("Max", self("Concat", *sizes, axis=0), 0)

    def _range(self, size: str) -> str:
        return self("Range", 0, self("Squeeze", size, [0]), 1)
