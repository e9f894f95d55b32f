"""This pass writes a convolution that turns a picture's patches into tokens as a linear layer.

    pictures [B, C, H, W] -> [B, C, h, kh, w, kw] -> [B, h * w, C * kh * kw] -> MatMul -> tokens [B, h * w, N]

The same goes for one axis or three, as in sound and video. The patches are written once, where the Reshape and the
Transpose after the convolution wrote the tokens a second time.

The layer stays float. A patch's pixels are so alike that rounding them, or the filters that cancel them, can cost more
accuracy than rounding all other layers does.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from mixq_onnx.graph.model import FLOATS
from mixq_onnx.graph.walk import attributes, is_op
from mixq_onnx.ops.builder import Builder
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.linear.find import PATCHES
from mixq_onnx.passes.patterns import View, node
from mixq_onnx.passes.rule import Rule, key_of

_GRID = node("Conv", ...).named("grid")
_FLAT = node("Reshape", _GRID | node("Cast", _GRID), ...).named("flat")
_TOKENS = node("Transpose", _FLAT, perm=[0, 2, 1])

_Size = list[int] | str
"""A vector of one size: fixed, or the name of a value."""


class _Site(NamedTuple):
    conv: NodeProto
    reshape: NodeProto
    transpose: NodeProto


class RewritePatches(Rule[_Site, tuple[int, ...]]):
    kind = "convolution"

    def find(self) -> Iterator[_Site]:
        for transpose in self.editor.nodes("Transpose"):
            view = View(self.editor, transpose)
            if attributes(transpose).get("perm") and (found := view.match(_TOKENS, transpose.output[0])):
                yield _Site(view.producer(found["grid"]), view.producer(found["flat"]), transpose)

    def keys(self, site: _Site) -> list[str]:
        return [key_of(site.conv)]

    def check(self, site: _Site) -> tuple[int, ...]:
        """Return the weight's shape, [N, C, ...]."""
        editor, (conv, reshape, transpose), options = self.editor, site, attributes(site.conv)
        given = [name for name in conv.input[1:] if name]
        if any(name not in editor.constants or editor.may_be_overridden(name) for name in given):
            raise Declined("its weight or bias is not a constant")
        shape, _ = editor.constants.describe(conv.input[1])
        kernel = list(shape[2:])
        if editor.element_type(conv.input[1]) not in FLOATS or 0 in shape:
            raise Declined("its weight is empty, or not in fp32, fp16 or bf16")
        if set(kernel) == {1}:
            raise Declined("its patches are single pixels, so it is one product already")
        if options.get("strides", [1] * len(kernel)) != kernel or set(options.get("dilations", [1])) != {1}:
            raise Declined("its patches overlap or leave gaps")
        if any(options.get("pads", ())) or options.get("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID"):
            raise Declined("it pads its input")
        if options.get("group", 1) != 1:
            raise Declined("it has groups")
        chain = [conv, editor.flow.producer[reshape.input[0]], reshape, transpose]  # The second may be a Cast.
        if any(editor.is_needed(each.output[0], chain) for each in chain[:-1]):
            raise Declined("other nodes need its output with the channels first")
        if not self._joins_patches(site, shape[0]):
            raise Declined("the graph doesn't prove that the Reshape after it only joins the patches' axes")
        return shape

    def _joins_patches(self, site: _Site, n: int) -> bool:
        shapes, grid, flat = self.editor.shapes, site.conv.output[0], site.reshape.output[0]
        if not shapes.rank(grid) or shapes.rank(flat) != 3:
            return False
        (batch, _, *counts), (first, second, third) = shapes[grid].dims, shapes[flat].dims
        return second == n and (first == batch or third == shapes.sizes.product(counts))

    def replace(self, site: _Site, shape: tuple[int, ...]) -> str:
        editor, (conv, reshape, transpose), (n, channels, *kernel) = self.editor, site, shape
        x, weight, bias = [*conv.input, ""][:3]
        b, k = editor.builder(key_of(conv)), math.prod(shape[1:])
        sizes = editor.shapes[x].dims[2:] if editor.shapes.rank(x) else [None] * len(kernel)
        counts: list[_Size] = [
            [size // step] if isinstance(size, int) else b("Div", b("Gather", b("Shape", x), [axis]), [step])
            for axis, (size, step) in enumerate(zip(sizes, kernel, strict=True), 2)
        ]
        batch, tokens = b("Gather", b("Shape", x), [0]), _product(b, counts)
        if not all(isinstance(size, int) and size % step == 0 for size, step in zip(sizes, kernel, strict=True)):
            # A convolution ignores what lies past the last whole patch.
            ends = _joined(b, [_product(b, [count, [step]]) for count, step in zip(counts, kernel, strict=True)])
            x = b("Slice", x, [0] * len(kernel), ends, list(range(2, len(shape))))
        split = [size for count, step in zip(counts, kernel, strict=True) for size in (count, [step])]
        x = b("Reshape", x, _joined(b, [batch, [channels], *split]))
        x = b("Transpose", x, perm=[0, *range(2, 2 + len(split), 2), *range(1, 2 + len(split), 2)])
        x = b("Reshape", x, _joined(b, [batch, tokens, [k]]))
        matrix = b("Transpose", b("Reshape", weight, [n, k]), perm=[1, 0])
        y = b("MatMul", x, matrix, name=key_of(conv))
        b.nodes[-1].doc_string = PATCHES
        if bias:
            y = b("Add", y, bias)
        if cast := editor.made_by(reshape.input[0], conv, "Cast"):  # Before opset 22, no Conv computes in bf16.
            b("Cast", y, **attributes(cast))
        b.nodes[-1].output[0] = transpose.output[0]
        editor.replace(conv, b.nodes)
        for grid in dict.fromkeys([conv.output[0], reshape.input[0]]):
            self._answer_shapes(grid, [batch, [n], *counts])
        self._answer_shapes(reshape.output[0], [batch, [n], tokens])
        return "MatMul"

    def _answer_shapes(self, name: str, sizes: Sequence[_Size]) -> None:
        """Give the nodes that ask for the shape of a value their answer without it."""
        for reader in filter(lambda each: is_op(each, "Shape"), self.editor.flow.readers[name]):
            b, options = self.editor.builder(key_of(reader)), attributes(reader)
            asked = sizes[options.get("start") : options.get("end")]
            b("Concat", *asked or (np.zeros(0, np.int64),), axis=0, outputs=reader.output[:])
            self.editor.replace(reader, b.nodes)


def _product(b: Builder, sizes: Sequence[_Size]) -> _Size:
    result = sizes[0]
    for size in sizes[1:]:
        result = b("Mul", result, size) if isinstance(result, str) or isinstance(size, str) else [result[0] * size[0]]
    return result


def _joined(b: Builder, sizes: Sequence[_Size]) -> _Size:
    """Return the sizes as one vector, which is a constant if they all are."""
    fixed = [size[0] for size in sizes if isinstance(size, list)]
    return fixed if len(fixed) == len(sizes) else b("Concat", *sizes, axis=0)
