"""Causal attention that also adds its keys and values to a cache.

It computes ONNX Runtime's GroupQueryAttention:

qkv [B,S,(H+2*Hkv)*D]                y [B,S,H*D]
past_key, past_value [B,Hkv,P,D]     present_key, present_value [B,Hkv,max(P,total_length),D]

Sequence b has last_positions[b] + 1 tokens afterwards, of which the S new ones come last. A sequence with fewer than S
is a prompt with padding on its right. Results for padding, and rows of a cache past a sequence's tokens, may hold
anything. A present tensor may lie in the memory of its past one, and then only the rows that change are written.

The paged form computes PagedAttention. Its sequences lie end to end, and its cache is a pool of pages of R rows:

qkv [N,(H+2*Hkv)*D]                  y [N,H*D]
past_key, past_value [pages,R,Hkv,D] present_key, present_value likewise

Sequence b has the rows of qkv from offsets[b] to offsets[b + 1], after past_lengths[b] earlier tokens. Its token t lies
in page page_table[b, t // R]. The first number of `most_tokens` is 1 only if no sequence has more new tokens than that.

Each head of Q and K first gets any RMSNorm, and then any RoPE, at its position. RoPE pairs value i of a head with value
i + rotary_size / 2, or where `interleaved` is set, each even value with the next.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from onnx import FunctionProto, NodeProto, TensorProto

from mixq_onnx.ops.attention import Attention, head_sizes, split_heads
from mixq_onnx.ops.builder import MICROSOFT, Builder, Ref
from mixq_onnx.ops.heads import ROPE_ATTRIBUTES, apply_rope
from mixq_onnx.ops.op import Op, Spellings, switch
from mixq_onnx.ops.prologues import rms_normalized
from mixq_onnx.ops.schema import FLOAT_TYPE, SECOND_VERSION, THIRD_VERSION, Schema, Tensor

GROUPED, PAGED = "GroupQueryAttention", "PagedAttention"
PARTS = "key", "value"
_QKV = "qkv", "keys", "values", "past_key", "past_value"
OPERANDS = {
    GROUPED: (
        *(*_QKV, "last_positions", "total_length", "cos", "sin", "position_ids", "bias", "sinks"),
        *("key_scale", "value_scale", "query_gamma", "key_gamma", "real_tokens"),
    ),
    PAGED: (
        *(*_QKV, "offsets", "past_lengths", "page_table", "cos", "sin", "slots", "sinks"),
        *("query_gamma", "key_gamma", "key_scale", "value_scale", "most_tokens"),
    ),
}
"""The inputs of ONNX Runtime's two ops, by our names for them. `qkv` is Q alone where `keys` and `values` are given."""

_INT32 = TensorProto.INT32
_ATTRIBUTES = ("heads", int), ("kv_heads", int), ("head_size", int), ("scale", float)
_OPTIONAL = {
    "rotary": Schema(tuple(Tensor(name, ("positions", "angles")) for name in ("cos", "sin")), (), ROPE_ATTRIBUTES),
    "positioned": Schema((Tensor("position_ids", ("B", "Sq"), TensorProto.INT64),)),
    "normed": Schema(
        (Tensor("query_gamma", ("D",)), Tensor("key_gamma", ("D",))),
        attributes=(("query_epsilon", float), ("key_epsilon", float)),
    ),
    "window": Schema(attributes=(("window", int),)),
    "capped": Schema(attributes=(("softcap", float),)),
    "sinks": Schema((Tensor("sinks", ("H",)),)),
    "chunked": Schema((Tensor("real_tokens", ("B",), _INT32),)),
    "int8": Schema(tuple(Tensor(f"{part}_scale", ("Hkv", 1, "D"), TensorProto.FLOAT) for part in PARTS)),
}


class _Sequence(NamedTuple):
    qkv: np.ndarray
    """Its real new tokens."""
    start: int
    """The number of its earlier tokens."""
    positions: np.ndarray
    """Those of the new tokens, for RoPE."""


@dataclass(frozen=True)
class CachedAttention(Op):
    rotary: bool
    _: KW_ONLY
    paged: bool = False
    positioned: bool = False
    """Whether RoPE takes `position_ids`. A first prompt, whose total_length is S, counts on from the first of them."""
    normed: bool = False
    window: Literal["mask", "cache"] | None = None
    """Whether a query sees only the last `window` keys, its own included. With "cache", only those are kept: the cache
    has up to `window` rows, and when it is full they move toward its start."""
    capped: bool = False
    sinks: bool = False
    chunked: bool = False
    """Whether `real_tokens` counts each sequence's new tokens, so that any chunk may have padding on its right."""
    int8: bool = False
    """Whether the cache holds codes: round(value / scale), with a scale for each column of each head."""

    prefix: ClassVar[str] = "MixQAttentionCached"
    spellings: ClassVar[Spellings] = {
        "paged": switch("Paged"),
        "rotary": switch("Rotary"),
        "positioned": switch("Positioned"),
        "normed": switch("Normed"),
        "window": {None: "", "mask": "Windowed", "cache": "Sliding"},
        "capped": switch("Capped"),
        "sinks": switch("Sinks"),
        "chunked": switch("Chunked"),
        "int8": switch("Int8"),
    }
    is_plugin: ClassVar[bool] = False
    min_opset: ClassVar[int] = 13

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.positioned and not self.rotary:
            raise ValueError("only RoPE reads positions")
        if self.paged and (self.positioned or self.chunked or self.slides):
            raise ValueError("a paged cache takes neither positions nor padding, and doesn't slide")

    @property
    def slides(self) -> bool:
        return self.window == "cache"

    @property
    def version(self) -> str:
        return SECOND_VERSION if self.name in (self.prefix, f"{self.prefix}Rotary") else THIRD_VERSION

    @property
    def schema(self) -> Schema:
        kind = TensorProto.INT8 if self.int8 else FLOAT_TYPE
        if self.paged:
            tokens, past, present = ("Sq",), ("pages", "R", "Hkv", "D"), ("pages", "R", "Hkv", "D")
            sizes = [Tensor("offsets", ("B+1",), _INT32), Tensor("past_lengths", ("B",), _INT32)]
            sizes.append(Tensor("page_table", ("B", "columns"), _INT32))
        else:
            tokens, past, present = ("B", "Sq"), ("B", "Hkv", "P", "D"), ("B", "Hkv", "Sk", "D")  # type: ignore[assignment]
            sizes = [Tensor("last_positions", ("B",), _INT32)]
        length = Tensor("most_tokens" if self.paged else "total_length", ("T",), _INT32, is_length=True)
        caches = (Tensor(f"past_{part}", past, kind) for part in PARTS)
        inputs = Tensor("qkv", (*tokens, "(H+2*Hkv)*D")), length, *caches, *sizes
        outputs = Tensor("y", (*tokens, "H*D")), *(Tensor(f"present_{part}", present, kind) for part in PARTS)
        optional = (schema for option, schema in _OPTIONAL.items() if getattr(self, option))
        return sum(optional, Schema(inputs, outputs, _ATTRIBUTES))

    def fixed_sizes(self, options: Mapping[str, Any]) -> dict[str, int]:
        return head_sizes(options)

    def function(self, opset: int) -> FunctionProto:
        b = Builder(opset)
        self.lower(b, self.inputs)
        b.nodes[-1].output[:] = self.outputs
        return self._function_with(b, self.outputs, MICROSOFT)

    def lower(self, b: Builder, inputs: Sequence[str]) -> Sequence[str]:
        theirs = {"heads": "num_heads", "kv_heads": "kv_num_heads", "scale": "scale", "softcap": "softcap"}
        theirs |= {"interleaved": "rotary_interleaved", "window": "local_window_size"}
        theirs |= {"query_epsilon": "qk_norm_epsilon"} | ({} if self.paged else {"key_epsilon": "k_norm_epsilon"})
        options = {theirs[name]: Ref(name, kind) for name, kind in self.options.items() if name in theirs}
        options |= ({"do_rotary": 1} if self.rotary else {}) | ({"sliding_window_cache": 1} if self.slides else {})
        op_type = PAGED if self.paged else GROUPED
        options |= int8_cache_attributes(op_type) if self.int8 else {}
        operands = in_order(op_type, dict(zip(self.inputs, inputs, strict=True)))
        return b.several(len(self.outputs), op_type, *operands, domain=MICROSOFT, **options)

    def reference(self, inputs: Mapping[str, np.ndarray], options: Mapping[str, float]) -> dict[str, np.ndarray]:
        """Return every output, with zeros for padding. Q and K are rounded to the node's type, and no more is."""
        caches = {part: self._with_room(inputs[f"past_{part}"], inputs, options) for part in PARTS}
        y = np.zeros((*inputs["qkv"].shape[:-1], int(options["heads"] * options["head_size"])))
        for number, (qkv, start, positions) in enumerate(self._sequences(inputs)):
            q, k, v = (heads[0] for heads in split_heads(qkv[None], options))
            q, k = (self._transformed(*each, positions, inputs, options) for each in ((q, "query"), (k, "key")))
            k = self._appended(caches["key"], "key", k, number, start, inputs)
            v = self._appended(caches["value"], "value", v, number, start, inputs)
            rows = y[inputs["offsets"][number] :] if self.paged else y[number]
            rows[: len(qkv)] = self._attend(q, k, v, inputs, options)
        return {"y": y} | {f"present_{part}": cache for part, cache in caches.items()}

    def _sequences(self, inputs: Mapping[str, np.ndarray]) -> Iterator[_Sequence]:
        qkv = inputs["qkv"]
        for number, length in enumerate(inputs["past_lengths" if self.paged else "last_positions"].tolist()):
            if self.paged:
                own, start = qkv[slice(*inputs["offsets"][number : number + 2])], length
            else:
                own = qkv[number, : min(inputs["real_tokens"][number] if self.chunked else length + 1, length + 1)]
                start = length + 1 - len(own)
            positions = start + np.arange(len(own))
            if self.positioned:
                given, counts_on = inputs["position_ids"], inputs["total_length"].item() == qkv.shape[1]
                positions = given[0, 0] + positions if counts_on and not self.chunked else given[number, : len(own)]
            yield _Sequence(own, start, positions)

    def _with_room(
        self, past: np.ndarray, inputs: Mapping[str, np.ndarray], options: Mapping[str, float]
    ) -> np.ndarray:
        rows = 0 if self.paged else min(inputs["total_length"].item(), options["window"] if self.slides else np.inf)
        return np.pad(past, [(0, 0), (0, 0), (0, max(int(rows) - past.shape[2], 0)), (0, 0)])

    def _transformed(
        self,
        heads: np.ndarray,
        part: str,
        positions: np.ndarray,
        inputs: Mapping[str, Any],
        options: Mapping[str, float],
    ) -> np.ndarray:
        result = heads.astype(np.float64)
        if self.normed:
            result = rms_normalized(result, options[f"{part}_epsilon"]) * inputs[f"{part}_gamma"].astype(np.float64)
        if self.rotary:
            interleaved, tables = bool(options["interleaved"]), [inputs[name][positions] for name in ("cos", "sin")]
            cos, sin = (table.repeat(2, -1) if interleaved else np.tile(table, 2) for table in tables)
            result = apply_rope(result, cos, sin, interleaved)
        return result.astype(heads.dtype)

    def _appended(
        self, cache: np.ndarray, part: str, new: np.ndarray, sequence: int, start: int, inputs: Mapping[str, Any]
    ) -> np.ndarray:
        """Write a sequence's new rows [Hkv,count,D] to a cache, and return those that were there, and then these."""
        scale = inputs[f"{part}_scale"] if self.int8 else 1
        stored = np.rint(new.astype(np.float32) / scale).clip(-128, 127).astype(np.int8) if self.int8 else new
        if self.paged:
            columns, rows = np.divmod(np.arange(start + new.shape[1]), cache.shape[1])
            pages = inputs["page_table"][sequence, columns]
            joined = np.concatenate([cache[pages[:start], rows[:start]].swapaxes(0, 1), stored], axis=1)
            cache[pages[start:], rows[start:]] = stored.swapaxes(0, 1)
        else:
            joined = np.concatenate([cache[sequence, :, :start], stored], axis=1)
            cache[sequence, :, : joined.shape[1]] = joined[:, -cache.shape[2] :]
        return np.asarray(joined.astype(np.float64) * scale)

    def _attend(
        self,
        q: np.ndarray,
        k: np.ndarray,
        v: np.ndarray,
        inputs: Mapping[str, np.ndarray],
        options: Mapping[str, float],
    ) -> np.ndarray:
        behind = np.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - np.arange(k.shape[1])
        bias = np.where(behind < (options["window"] if self.window else np.inf), 0, -np.inf)
        plain = Attention("separate", "bias", capped=self.capped, sinks=self.sinks)
        heads = {"q": q[None], "k": k[None], "v": v[None], "bias": bias}
        return np.asarray(plain.reference({**inputs, **heads}, {**options, "causal": 1})[0])


def operands_of(node: NodeProto) -> dict[str, str]:
    """Return the inputs of one of ONNX Runtime's two ops by name, with "" for those that it leaves out."""
    return dict.fromkeys(OPERANDS[node.op_type], "") | dict(zip(OPERANDS[node.op_type], node.input, strict=False))


def in_order(op_type: str, operands: Mapping[str, str]) -> list[str]:
    """Return the inputs of one of ONNX Runtime's two ops, from some of them by name."""
    inputs = [operands.get(name, "") for name in OPERANDS[op_type]]
    while not inputs[-1]:
        inputs.pop()
    return inputs


def int8_cache_attributes(op_type: str) -> dict[str, Any]:
    """Return the attributes that tell one of those ops that its cache is INT8, with a scale for each column."""
    kinds = dict.fromkeys(("k_quant_type", "v_quant_type"), "PER_CHANNEL")
    return kinds if op_type == PAGED else kinds | {"kv_cache_bit_width": 8}


def code_nodes(b: Builder, heads: str, scale: Any) -> str:
    """Add the nodes that give the codes of an INT8 cache, in fp32."""
    return b("Clip", b("Round", b("Div", b.fp32(heads), scale)), -128.0, 127.0)
