"""This pass turns fused attention whose cache grows by a Concat into GroupQueryAttention, which can update it in place.

The two agree only for a caller who pads on the right, and whose positions count each sequence's real tokens.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from mixq_onnx.data.roles import Role, role_of
from mixq_onnx.graph.model import dtype_of
from mixq_onnx.graph.walk import attributes
from mixq_onnx.ops import Attention
from mixq_onnx.ops.builder import MICROSOFT
from mixq_onnx.ops.cached_attention import GROUPED, in_order
from mixq_onnx.ops.heads import pairing
from mixq_onnx.ops.rope_table import RopeTable
from mixq_onnx.ops.window import UNLIMITED, Window
from mixq_onnx.passes.attention.block import Rope, Stream
from mixq_onnx.passes.attention.expressions import Expression, Step
from mixq_onnx.passes.attention.heads import projections_behind
from mixq_onnx.passes.attention.layouts import AXES, Layout
from mixq_onnx.passes.attention.rule import AttentionRule
from mixq_onnx.passes.attention.values import dims_of
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.generation.long_rope import Switch
from mixq_onnx.passes.generation.steps import Tokens
from mixq_onnx.passes.patterns import View
from mixq_onnx.passes.rule import key_of
from mixq_onnx.support.scratch import Scratch

_OTHER_POSITIONS = "RoPE's tables are not fixed frequencies times the input position_ids"


class _Cache(NamedTuple):
    """These name the keys or the values: the graph's input, this step's heads, and the graph's output."""

    past: str
    new: str
    present: str


class _Plan(NamedTuple):
    caches: list[_Cache]
    stream: Stream
    rope: Rope | None


@dataclass
class UpdateCachesInPlace(AttentionRule[_Plan]):
    tokens: Tokens
    """Every block hides the padding of their mask."""
    most_tokens: int
    windows: Mapping[str, Window | None]
    """What each node lacks, by its output."""
    switch: Switch | None
    _tables: dict[Rope, list[np.ndarray]] = field(default_factory=dict, init=False)
    """The cosines and the sines for each position and pair of columns. Most blocks have the same RoPE."""
    _scratch: Scratch = field(default_factory=lambda: Scratch(None), init=False)

    kind = "attention"

    def find(self) -> Iterator[NodeProto]:
        return (node for node in self.editor.nodes() if Attention.named(node.op_type))

    def check(self, node: NodeProto) -> _Plan:
        op, options = Attention.named(node.op_type), attributes(node)
        if not op or op.layout != "separate":
            raise Declined("it has no cache")
        if not (window.right == 0 if (window := self.windows[node.output[0]]) else options["causal"]):
            raise Declined("it is not causal")
        view = View(self.editor, node, options["dtype"], options["head_size"])
        caches = [self._cache(view, name) for name in node.input[1:3]]
        heads = [node.input[0], *(cache.new for cache in caches)]
        if len({dims_of(self.editor, name)[::2] for name in heads}) > 1:
            raise Declined("its queries and its new keys may differ in number")
        layouts = [(name, Layout.of(AXES["heads"], dims_of(self.editor, name))) for name in heads]
        (stream, *others), rope = projections_behind(view, layouts)
        if others:
            raise Declined("it joins two streams of tokens")
        if rope and rope not in self._tables:
            self._tables[rope] = [self._pairs(rope, table) for table in (rope.cos, rope.sin)]
        return _Plan(caches, stream, rope)

    def replace(self, node: NodeProto, plan: _Plan) -> str:
        editor, given, key = self.editor, attributes(node), key_of(node)
        op, names, norm, b = Attention.named(node.op_type), plan.stream.values, plan.stream.norm, editor.builder(key)
        assert op

        def stored(array: np.ndarray) -> str:
            return editor.store_weight("attention.constant", array.astype(dtype_of(given["dtype"])), self._scratch)

        def write(value: Expression) -> str:
            return self._writer.write(value, node)

        options = {"num_heads": given["heads"], "kv_num_heads": given["kv_heads"], "scale": given["scale"]}
        options |= {"softcap": given["softcap"]} if op.capped else {}
        options |= {"do_rotary": 1, "rotary_interleaved": int(plan.rope.interleaved)} if plan.rope else {}
        if (window := self.windows[node.output[0]]) and window.left != UNLIMITED:
            options["local_window_size"] = window.left + 1
        inputs = {"past_key": plan.caches[0].past, "past_value": plan.caches[1].past}
        inputs["last_positions"] = write(self.tokens.last_positions(editor))
        inputs["total_length"] = write(self.tokens.total_length)
        if norm:  # GenAI's builder too gives Q, K and V apart to a node with norms.
            widths = [given[count] * given["head_size"] for count in ("heads", "kv_heads", "kv_heads")]
            qkv = list(names) if len(names) == 3 else b.several(3, "Split", names[0], widths, axis=-1)
            inputs |= zip(("qkv", "keys", "values"), qkv, strict=True)
            inputs |= {"query_gamma": stored(norm.gamma[0]), "key_gamma": stored(norm.gamma[-1])}
            options["qk_norm_epsilon"] = norm.epsilon
        else:
            inputs["qkv"] = write(self._projections.packed(names))
        if plan.rope:
            inputs |= zip(("cos", "sin"), map(stored, self._tables[plan.rope]), strict=True)
        if plan.rope and self.switch:
            inputs["position_ids"] = write(self.tokens.switched_positions(editor, self.switch.limit))
        if op.sinks:
            inputs["sinks"] = node.input[-1]
        outputs = [node.output[0], *(cache.present for cache in plan.caches)]
        for name in outputs:
            editor.release(name)
        b.node(GROUPED, *in_order(GROUPED, inputs), name=key, outputs=outputs, domain=MICROSOFT, **options)
        editor.insert(node, b.nodes)
        for value in (*editor.graph.input, *editor.graph.output):
            if any(value.name in cache for cache in plan.caches):
                value.type.tensor_type.elem_type = given["dtype"]
        return GROUPED

    def _cache(self, view: View, name: str) -> _Cache:
        editor, joined = self.editor, view.node(name, "Concat")
        if not joined or len(joined.input) != 2 or attributes(joined)["axis"] % 4 != 2:
            raise Declined("its keys and values are not a cache with the new ones after it")
        past, outputs = view.origin(joined.input[0]), editor.flow.graph_outputs
        present = [output for output in outputs if view.origin(output) == joined.output[0]]
        if past not in (value.name for value in editor.graph.input) or len(present) != 1:
            raise Declined("its cache is not one of the graph's inputs and one of its outputs")
        return _Cache(past, joined.input[1], present[0])

    def _pairs(self, rope: Rope, table: Expression) -> np.ndarray:
        """Return a table with one column for each pair that RoPE turns."""
        rows, (partners, _) = self._rows(table), pairing(rope.size, rope.interleaved)
        if not np.array_equal(rows, rows[:, partners]):
            raise Declined("RoPE turns the two values of a pair by different angles")
        return rows[:, ::2] if rope.interleaved else rows[:, : rope.size // 2]

    def _rows(self, table: Expression) -> np.ndarray:
        """Return a table's row for each position."""
        editor = self.editor
        if isinstance(table, Step) and table.op in ("Cast", "Gather"):
            rows = self._rows(table.inputs[0])
            if table.op == "Cast" or isinstance(table.inputs[1], tuple):
                return rows if table.op == "Cast" else rows[:, np.array(table.inputs[1])]
        node = editor.flow.producer.get(table) if isinstance(table, str) else None
        if not node or not (op := RopeTable.named(node.op_type)):
            raise Declined(_OTHER_POSITIONS)
        positions = node.input[0]
        while maker := editor.made_by(positions, node, "Squeeze", "Unsqueeze", "Identity"):
            positions = maker.input[0]
        if positions in editor.flow.producer or role_of(positions) is not Role.POSITIONS:
            raise Declined(_OTHER_POSITIONS)
        stored = {role: editor.constants[name].read() for role, name in zip(op.stored, node.input[1:], strict=True)}
        parts = [stored | {"positions": np.arange(self.most_tokens)[None]}]
        if switch := self.switch:
            short, long = (np.resize(each, stored["frequencies"].shape) for each in (switch.short, switch.long))
            if not np.array_equal(stored["frequencies"], long):
                raise Declined("only some of RoPE's frequencies change with the length")
            parts.insert(0, stored | {"positions": np.arange(switch.limit)[None], "frequencies": short})
        return np.concatenate([next(iter(op.reference(part).values()))[0] for part in parts])
