"""This pass fuses attention blocks, and says what became of each."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from onnx import NodeProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.prepare import inline_all
from mixq_onnx.graph.shapes.vectors import TYPES
from mixq_onnx.graph.walk import all_nodes, drop, is_op
from mixq_onnx.ops.builder import is_mixq
from mixq_onnx.passes.attention.axis_origins import Origins, analyse
from mixq_onnx.passes.attention.block import Block
from mixq_onnx.passes.attention.chains import Chain, chain_of
from mixq_onnx.passes.attention.lower import Lowered, Lowering
from mixq_onnx.passes.attention.masks import Mask
from mixq_onnx.passes.attention.match_decomposed import decomposed_block
from mixq_onnx.passes.attention.match_onnx_op import onnx_op_block
from mixq_onnx.passes.attention.options import AttentionOptions
from mixq_onnx.passes.attention.report import AttentionBlock
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.rule import Rule, key_of

_LARGEST_SETTING = 16  # elements of a shape or a list of axes


def fuse_blocks(editor: Editor, options: AttentionOptions) -> list[AttentionBlock]:
    return fuse_from(editor, editor.model, options, ())[0]


def inline_attention(model: Model) -> Model:
    """Return a copy with no attention hidden in a function.

    Stored shapes and axes stop being inputs too, since the proofs rest on their values.
    """
    hidden = any(is_op(node, "Attention", "Softmax") for body in model.proto.functions for node in all_nodes(body))
    model = inline_all(model) if hidden else model.copy()
    graph = model.proto.graph
    vectors = (tensor for tensor in graph.initializer if tensor.data_type in TYPES and len(tensor.dims) < 2)
    settings = {tensor.name for tensor in vectors if math.prod(tensor.dims) <= _LARGEST_SETTING}
    drop(graph.input, settings)
    return model


def fuse_from(
    editor: Editor, model: Model, options: AttentionOptions, padded: Collection[int]
) -> tuple[list[AttentionBlock], dict[int, Lowered]]:
    """Start again from `model` and fuse every block. Return what became of each, and the fused ones by index.

    Under --remove-padding, only the blocks whose index is in `padded` must stay right at padded positions.
    """
    rule = _FuseBlocks(editor, analyse(editor, model), options, padded)
    blocks = [AttentionBlock(match.key, match.op_type, match.reason) for match in rule]
    for index, lowered in rule.lowered.items():
        blocks[index] = replace(blocks[index], padding=lowered.mask.padding, window=lowered.mask.window)
    return blocks, rule.lowered


class _Candidate(NamedTuple):
    number: int
    node: NodeProto
    chain: Chain | None
    """The nodes around it, if it is a Softmax."""


class _FuseBlocks(Rule[_Candidate, tuple[Block, Mask]]):
    """Any number of scales, masks and reshapes may lie in a block, so it is found by a search and not by a pattern."""

    kind = "attention"
    checks_all_first = True  # Lowering renames values.

    def __init__(self, editor: Editor, origins: Origins, options: AttentionOptions, padded: Collection[int]) -> None:
        super().__init__(editor)
        self._origins, self._options, self._padded = origins, options, padded
        self._lowering = Lowering(editor, origins, options)
        self.lowered: dict[int, Lowered] = {}

    def find(self) -> Iterator[_Candidate]:
        numbers = count()
        for node in self.editor.nodes():
            chain = chain_of(self.editor, node) if is_op(node, "Softmax") else None
            if chain or "Attention" in node.op_type:
                yield _Candidate(next(numbers), node, chain)

    def keys(self, found: _Candidate) -> list[str]:
        return [key_of(found.node)]

    def check(self, found: _Candidate) -> tuple[Block, Mask]:
        number, node, chain = found
        if chain:
            block = decomposed_block(self.editor, self._origins, chain)
        elif is_op(node, "Attention"):
            block = onnx_op_block(self.editor, self._origins, node)
        else:
            raise Declined("already fused" if is_mixq(node.op_type) else f"it is an op of {node.domain}")
        loses_padding = self._options.remove_padding and bool(block.by_token) and number not in self._padded
        return block, self._lowering.mask(block, loses_padding=loses_padding)

    def replace(self, found: _Candidate, checked: tuple[Block, Mask]) -> str:
        self.lowered[found.number] = self._lowering.lower(*checked)
        return self.lowered[found.number].op.name
