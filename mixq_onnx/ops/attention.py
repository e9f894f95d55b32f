"""Attention, for three layouts of Q, K and V:

y = softmax(scale * q.k + bias, over the visible keys) @ v        zeros where no key is visible

separate   q [B,H,Sq,D], k and v [B,Hkv,Sk,D]                     y [B,Sq,H*D]
packed     qkv [B,S,(H+2*Hkv)*D]: all Q heads, then K, then V     y [B,S,H*D]
varlen     qkv [T,(H+2*Hkv)*D], offsets [B+1] from 0 to at most T y [T,H*D]

bias is [B|1,H|1,Sq|1,Sk]. Query head h reads KV head h // (H/Hkv). Keys at or past a sequence's length are hidden,
and so, where `causal` is set, are the keys after i + Sk - Sq from query i. Rows past the last offset may hold
anything, in qkv and in y. With varlen, the bias is [B|1,H|1,L|1,L], where L is at least the longest length, and a
sequence has its first rows and columns.

In the last two layouts, Q and K can first go through the norm and the RoPE of heads.py, and the window of window.py
can take the place of `causal`. The bias then has one row for all heads and queries.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, ClassVar, Literal, Self

import numpy as np
from onnx import FunctionProto, TensorProto

from mixq_onnx.ops.activations import INT8_ROWS
from mixq_onnx.ops.attention_body import KEY_BLOCK, REPLACING_BIAS, AttentionBody
from mixq_onnx.ops.heads import NORM_SCHEMA, rope_schema, transform_heads
from mixq_onnx.ops.op import Op, Spellings, switch
from mixq_onnx.ops.schema import FORMAT_VERSION, THIRD_VERSION, Schema, Tensor
from mixq_onnx.ops.window import WINDOW_SCHEMA, Window

LARGEST_HEAD = 256

Layout = Literal["separate", "packed", "varlen"]
Mask = Literal["bias", "lengths"] | None

_Y = Tensor("y", ("B", "Sq", "H*D"))
_KEYS = ("B", "Hkv", "Sk", "D")
_SCHEMAS = {
    "separate": Schema((Tensor("q", ("B", "H", "Sq", "D")), Tensor("k", _KEYS), Tensor("v", _KEYS)), (_Y,)),
    "packed": Schema((Tensor("qkv", ("B", "Sq", "(H+2*Hkv)*D")),), (_Y,)),
    "varlen": Schema(
        (Tensor("qkv", ("Sq", "(H+2*Hkv)*D")), Tensor("offsets", ("B+1",), TensorProto.INT32)),
        (Tensor("y", ("Sq", "H*D")),),
    ),
}
_MASK_INPUTS = {
    "bias": Tensor("bias", ("B|1", "H|1", "Sq|1", "Sk")),
    "lengths": Tensor("lengths", ("B",), TensorProto.INT32),
}
_BIAS_OF_KEYS = Tensor("bias", ("B|1", 1, 1, "Sk"))
_VARLEN_BIAS = Tensor("bias", ("B|1", "H|1", "L|1", "L"))
_VARLEN_BIAS_OF_KEYS = Tensor("bias", ("B|1", 1, 1, "L"))
_CAP = Schema(attributes=(("softcap", float),))
_SINKS = Schema((Tensor("sinks", ("H",)),))
_ATTRIBUTES = ("heads", int), ("kv_heads", int), ("head_size", int), ("scale", float), ("causal", int)


@dataclass(frozen=True)
class Attention(Op):
    layout: Layout
    mask: Mask = None
    int8: bool = False
    """q.k in INT8, with a scale for each query, and one for each block of keys after their mean is taken off."""
    replacing: bool = field(default=False, kw_only=True)
    """Whether a bias of fp16's lowest number, or less, takes the place of its score. It is too small to swallow one."""
    windowed: bool = field(default=False, kw_only=True)
    capped: bool = field(default=False, kw_only=True)
    """Whether a score s becomes softcap * tanh(s / softcap) before it gets its bias."""
    sinks: bool = field(default=False, kw_only=True)
    """Whether each head's softmax has one more score, whose weight goes to no value."""
    normed: bool = field(default=False, kw_only=True)
    """Whether each head of Q and K gets an RMSNorm."""
    rope: bool = field(default=False, kw_only=True)
    min_opset: ClassVar[int] = 13

    prefix: ClassVar[str] = "MixQAttention"
    spellings: ClassVar[Spellings] = {
        "layout": {"separate": "", "packed": "Packed", "varlen": "Varlen"},
        "mask": {None: "", "bias": "Bias", "lengths": "Lengths"},
        "replacing": switch("Replacing"),
        "windowed": switch("Windowed"),
        "capped": switch("Capped"),
        "sinks": switch("Sinks"),
        "normed": switch("Normed"),
        "rope": switch("Rope"),
        "int8": switch("Int8"),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.int8 and (self.layout == "varlen" or self.capped or self.sinks):
            raise ValueError("INT8 takes neither sequences that lie end to end, nor a soft cap, nor sinks")
        if self.mask == "lengths" and self.layout != "packed":
            raise ValueError("only the packed layout takes lengths")
        if self.layout == "separate" and (self.transforms_heads or self.windowed):
            raise ValueError("only a layout with Q, K and V side by side takes a norm, RoPE or a window")
        others = self.int8, self.windowed, self.capped, self.sinks, self.transforms_heads
        if self.replacing and ((self.layout, self.mask) != ("packed", "bias") or any(others)):
            raise ValueError("only the packed layout with a bias, and no other option, lets that replace scores")
        if self.mask == "lengths" and self.windowed:
            raise ValueError("a window takes padding as a bias")

    @property
    def transforms_heads(self) -> bool:
        return self.normed or self.rope

    @property
    def version(self) -> str:
        later = self.transforms_heads, self.windowed, self.capped, self.sinks, self.layout == "varlen" and self.mask
        return THIRD_VERSION if self.replacing or any(later) else FORMAT_VERSION

    def with_count(self) -> Self | None:
        return self if self.layout == "varlen" else None  # Its offsets say where the tokens end.

    def fixed_sizes(self, options: Mapping[str, Any]) -> dict[str, int]:
        return head_sizes(options)

    @property
    def schema(self) -> Schema:
        special: Tensor | None
        if self.layout == "varlen":
            special, rope = _VARLEN_BIAS_OF_KEYS if self.windowed else _VARLEN_BIAS, rope_schema("Sq")
        else:
            special, rope = _BIAS_OF_KEYS if self.windowed else None, rope_schema("B or 1", "Sq")
        masks = (special or _MASK_INPUTS[self.mask],) if self.mask else ()
        return (
            _SCHEMAS[self.layout]
            + Schema(masks, attributes=_ATTRIBUTES)
            + (WINDOW_SCHEMA if self.windowed else Schema())
            + (_CAP if self.capped else Schema())
            + (_SINKS if self.sinks else Schema())
            + (NORM_SCHEMA if self.normed else Schema())
            + (rope if self.rope else Schema())
        )

    def reference(self, inputs: dict[str, np.ndarray], options: Mapping[str, float]) -> np.ndarray:
        """In float64, but for the rounding to INT8 and the sum with the bias, where a huge bias swallows q.k."""
        if self.transforms_heads:
            inputs = {**inputs, "qkv": transform_heads({name: inputs[name] for name in self.inputs}, options)}
        if self.layout == "varlen":
            rows = [np.zeros((0, int(options["heads"] * options["head_size"])))]
            for number, (start, end) in enumerate(pairwise(inputs["offsets"])):
                own = {"bias": inputs["bias"][None, number % len(inputs["bias"])]} if self.mask else {}
                heads = split_heads(inputs["qkv"][None, start:end], options)
                rows.append(self._attend(*heads, inputs | own, options)[0])
            return np.concatenate(rows)
        q, k, v = split_heads(inputs["qkv"], options) if self.layout == "packed" else (inputs[name] for name in "qkv")
        return self._attend(q, k, v, inputs, options)

    def function(self, opset: int) -> FunctionProto:
        b = AttentionBody(opset, self, int8=self.int8, replacing=self.replacing)
        y = {"separate": b.separate, "packed": b.packed, "varlen": b.varlen}[self.layout]()
        return self._function_of(b, [b.narrow(y)])

    def _attend(
        self, q: np.ndarray, k: np.ndarray, v: np.ndarray, masks: dict[str, np.ndarray], options: Mapping[str, float]
    ) -> np.ndarray:
        (batch, heads, queries, size), keys = q.shape, k.shape[2]
        if self.int8 and k.size:
            q, k = _rounded(q.astype(np.float32), k.astype(np.float32))
        k, v = (np.repeat(x.astype(np.float64), heads // x.shape[1], axis=1) for x in (k, v))
        scores = q.astype(np.float64) @ k.swapaxes(2, 3) * options["scale"]
        if self.capped:
            scores = options["softcap"] * np.tanh(scores / options["softcap"])
        bias = masks["bias"][..., :queries, :keys].astype(np.float32) if self.mask == "bias" else None
        if self.windowed:
            window = Window(int(options["left"]), int(options["right"]), options["outside"])
            bias = np.where(window.holds(keys), 0 if bias is None else bias, np.float32(window.outside))
        if bias is not None:
            scores = np.where(bias <= REPLACING_BIAS, 0, scores) if self.replacing else scores
            scores = (scores.astype(np.float32) + bias).astype(np.float64)
        if self.mask == "lengths":
            scores = np.where(np.arange(keys) < masks["lengths"].reshape(-1, 1, 1, 1), scores, -np.inf)
        if options["causal"]:
            scores = np.where(np.tri(queries, keys, keys - queries, bool), scores, -np.inf)
        if self.sinks:
            sinks = np.broadcast_to(masks["sinks"].astype(np.float64)[:, None, None], (batch, heads, queries, 1))
            scores = np.concatenate([scores, sinks], axis=-1)
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(np.float64).min))
        y = weights[..., :keys] @ v / np.maximum(weights.sum(-1, keepdims=True), 1)
        return y.swapaxes(1, 2).reshape(batch, queries, heads * size)


def head_sizes(options: Mapping[str, Any]) -> dict[str, int]:
    """Return the sizes that follow from an attention node's attributes."""
    heads, kv_heads, size = (int(options[name]) for name in ("heads", "kv_heads", "head_size"))
    return {
        "H": heads,
        "Hkv": kv_heads,
        "H+Hkv": heads + kv_heads,
        "D": size,
        "H*D": heads * size,
        "(H+2*Hkv)*D": (heads + 2 * kv_heads) * size,
    }


def split_heads(qkv: np.ndarray, options: Mapping[str, float]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the q, k and v of the separate layout."""
    heads, kv_heads, size = (int(options[name]) for name in ("heads", "kv_heads", "head_size"))
    by_head = qkv.reshape(*qkv.shape[:2], heads + 2 * kv_heads, size).swapaxes(1, 2)
    q, k, v = np.split(by_head, [heads, heads + kv_heads], axis=1)
    return q, k, v


def _rounded(q: np.ndarray, k: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """q and k on their INT8 grids. What all keys share moves a row's scores together, which softmax ignores."""
    codes, scale = INT8_ROWS.quantize(q)
    k, blocks = k - k[:, :, :KEY_BLOCK].mean(2, keepdims=True), []
    for block in np.split(k, range(KEY_BLOCK, k.shape[2], KEY_BLOCK), axis=2):
        block_codes, block_scale = INT8_ROWS.quantize(block.reshape(*block.shape[:2], -1))
        blocks.append((block_codes * block_scale.astype(np.float64)).reshape(block.shape))
    return codes * scale.astype(np.float64), np.concatenate(blocks, axis=2)
