"""This module lowers the neutral form of attention to a MixQ node."""

import math
from typing import NamedTuple

from mixq_onnx.graph.editor import Editor
from mixq_onnx.ops.attention import Attention
from mixq_onnx.ops.join import JoinStreams
from mixq_onnx.passes.attention.axis_origins import Origins
from mixq_onnx.passes.attention.block import Block
from mixq_onnx.passes.attention.expression_writer import ExpressionWriter
from mixq_onnx.passes.attention.expressions import Expression, step
from mixq_onnx.passes.attention.layouts import from_tokens
from mixq_onnx.passes.attention.mask_inputs import MaskInputs
from mixq_onnx.passes.attention.masks import Mask, lengths_of, mask_of
from mixq_onnx.passes.attention.options import AttentionOptions
from mixq_onnx.passes.attention.projections import Projections
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.rule import key_of


class Lowered(NamedTuple):
    op: Attention
    output: str
    mask: Mask


class Lowering:
    def __init__(self, editor: Editor, origins: Origins, options: AttentionOptions) -> None:
        self._options, self._writer, self._projections = options, ExpressionWriter(editor), Projections(editor)
        self._editor, self._inputs = editor, MaskInputs(editor, origins)

    def mask(self, block: Block, *, loses_padding: bool) -> Mask:
        """Return the block's mask, or decline it. If it `loses_padding`, its results for padding don't matter."""
        if not 0 < (scale := (block.by_token or block.by_head).scale) < math.inf:
            raise Declined(f"its scale is {scale:g}")
        if self._options.int8 and (block.softcap or block.sinks is not None):
            raise Declined("INT8 attention takes neither a soft cap nor sinks")
        sees_a_real_key = self._options.right_padded or loses_padding
        return mask_of(block, self._inputs, sees_a_real_key=sees_a_real_key, any_window=self._options.reports_windows)

    def lower(self, block: Block, mask: Mask) -> Lowered:
        """Put a node with this mask in the place of the block."""
        options, operands, extent = self._options, block.by_token or block.by_head, block.extent
        inputs = [self._projections.packed(list(map(str, operands.values)))] if block.by_token else [*operands.values]
        has_lengths = bool(block.by_token and mask.real and options.right_padded and not (mask.window or mask.shared))
        inputs += filter(None, [lengths_of(mask.real) if mask.real and has_lengths else mask.bias])
        sizes = {"heads": extent.heads, "kv_heads": operands.kv_heads, "head_size": extent.head_size}
        given = {
            **sizes,
            "scale": operands.scale,
            "causal": mask.causal,
            "softcap": block.softcap or 0,
            **(mask.window._asdict() if mask.window else {}),
        }
        if block.sinks is not None:
            inputs.append(self._editor.store(f"{key_of(block.node)}.sinks", block.sinks.astype(block.dtype)))
        norm, rope, second = operands.steps.norm, operands.steps.rope, operands.second
        norms = [each for each in (norm, second and second.norm) if each]
        for_heads: list[Expression] = [self._editor.store(f"{key_of(block.node)}.gamma", each.gamma) for each in norms]
        if norm:
            given["epsilon"] = norm.epsilon
        if rope:
            for_heads += [rope.cos, rope.sin]
            given |= {"rotary_size": rope.size, "interleaved": rope.interleaved}
        if second:  # The node that joins the two streams applies the norms and RoPE on the way.
            join, streams = JoinStreams(bool(norm), bool(rope)), (inputs[0], self._projections.packed(second.values))
            inputs[0] = step(join.name, *streams, *for_heads, **join.attributes(given, block.dtype))
            norm, rope, for_heads = None, None, []
        op = Attention(
            "packed" if block.by_token else "separate",
            "lengths" if has_lengths else "bias" if mask.bias else None,
            options.int8,
            windowed=bool(mask.window and block.by_token),
            capped=bool(block.softcap),
            sinks=block.sinks is not None,
            normed=bool(norm),
            rope=bool(rope),
        )
        settings = op.attributes(given, block.dtype)
        y = step(op.name, *inputs, *for_heads, **settings)
        values = {**block.caches, **{name: from_tokens(y, how, extent) for name, how in block.results.items()}}
        for name in values:
            self._editor.release(name)
        for name, value in values.items():
            self._writer.define(name, value, block.node)
        return Lowered(op, self._writer.write(y, block.node), mask)
