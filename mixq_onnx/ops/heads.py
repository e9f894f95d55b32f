"""What attention, or the layer before it, can do to each head of Q and K: an RMSNorm, and then RoPE.

    x = x / sqrt(mean(x * x) + epsilon) * gamma[head]
    x[:R] = x[:R] * cos + partner(x[:R]) * sin

R is `rotary_size`. RoPE pairs value i with value i + R / 2, or where `interleaved` is set, each even value with the
next. `partner` swaps the two values of each pair, and negates the one that then comes first. The tables have a row for
each token, so any positions, scaling or axes are in them.
"""

from collections.abc import Mapping

import numpy as np

from mixq_onnx.ops.builder import Builder, Ref
from mixq_onnx.ops.prologues import rms_normalized, rms_normalized_nodes
from mixq_onnx.ops.schema import Schema, Tensor

NORM_SCHEMA = Schema((Tensor("gamma", ("H+Hkv", "D")),), attributes=(("epsilon", float),))
ROPE_ATTRIBUTES = ("rotary_size", int), ("interleaved", int)


def rope_schema(*tokens: str) -> Schema:
    """Return the tables and attributes of RoPE, for tokens that lie along these axes."""
    return Schema(tuple(Tensor(name, (*tokens, "R")) for name in ("cos", "sin")), attributes=ROPE_ATTRIBUTES)


def layer_schema(*tokens: str, normed: bool) -> Schema:
    """Return what a linear layer needs in order to apply these steps to its own results."""
    sizes = Schema(attributes=(("heads", int), ("kv_heads", int), ("head_size", int)))
    norm = Schema((Tensor("head_gamma", ("H+Hkv", "D")),), attributes=(("head_epsilon", float),))
    return sizes + (norm if normed else Schema()) + rope_schema(*tokens)


def kernels_take(head_size: int, rotary_size: int) -> bool:
    """Return whether the kernels, which move 8 values at a time, can split such a head and RoPE's halves of it."""
    return head_size % 8 == rotary_size % 16 == 0 and 0 <= rotary_size <= head_size


def pairing(size: int, interleaved: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the partner of each of RoPE's `size` values, and the sign that the partner gets."""
    own = np.arange(size)
    partners = own ^ 1 if interleaved else (own + size // 2) % size
    return partners, np.where(partners > own, -1, 1)


def apply_rope(heads: np.ndarray, cos: np.ndarray, sin: np.ndarray, interleaved: bool) -> np.ndarray:
    """Return the heads after RoPE, in float64. The tables broadcast to their first values."""
    result, size = heads.astype(np.float64), cos.shape[-1]
    partners, signs = pairing(size, interleaved)
    crossed = result[..., partners] * signs * sin.astype(np.float64)
    result[..., :size] = result[..., :size] * cos.astype(np.float64) + crossed
    return result


def transform_heads(inputs: Mapping[str, np.ndarray], options: Mapping[str, float]) -> np.ndarray:
    """Return `qkv` with whichever of the two steps it has inputs for, rounded to its own type."""
    qkv, count = inputs["qkv"], int(options["heads"] + options["kv_heads"])
    heads = qkv.reshape(*qkv.shape[:-1], count + int(options["kv_heads"]), int(options["head_size"])).astype(np.float64)
    changed = heads[..., :count, :]
    if "gamma" in inputs:
        changed[:] = rms_normalized(changed, options["epsilon"]) * inputs["gamma"].astype(np.float64)
    if "cos" in inputs:
        cos, sin = (inputs[name][..., None, :] for name in ("cos", "sin"))
        changed[:] = apply_rope(changed, cos, sin, bool(options["interleaved"]))
    return heads.reshape(qkv.shape).astype(qkv.dtype)


def transform_nodes(b: Builder, qkv: str, gamma: str | None, *, rope: bool, epsilon: str = "epsilon") -> str:
    """Add the nodes of those steps, which give fp32. `epsilon` names an attribute."""
    heads, kv_heads, size = (
        b("Unsqueeze", b("Constant", value_int=Ref(name, int)), [0]) for name in ("heads", "kv_heads", "head_size")
    )
    counts = b("Concat", b("Add", heads, kv_heads), kv_heads, axis=0)
    leading = b("Slice", b("Shape", qkv), [0], [-1])
    by_head = b("Reshape", b.fp32(qkv), b("Concat", leading, b("ReduceSum", counts), size, axis=0))
    changed, values = b.several(2, "Split", by_head, counts, axis=-2)
    changed = b("Mul", rms_normalized_nodes(b, changed, epsilon), b.fp32(gamma)) if gamma else changed
    changed = b.fp32(b.narrow(_rope_nodes(b, changed) if rope else changed))
    return b("Reshape", b("Concat", changed, values, axis=-2), b("Shape", qkv))


def _rope_nodes(b: Builder, heads: str) -> str:
    """Add RoPE for the heads of Q and K, which are [..., H + Hkv, D] in fp32."""
    size, interleaved, head_size = (
        b("Constant", value_int=Ref(name, int)) for name in ("rotary_size", "interleaved", "head_size")
    )
    own = b("Range", 0, size, 1)
    distance = b("Where", b("Equal", interleaved, 0), b("Div", size, 2), 1)
    comes_first = b("Equal", b("Mod", b("Div", own, distance), 2), 0)
    partners = b("Where", comes_first, b("Add", own, distance), b("Sub", own, distance))
    cos, sin = (b("Unsqueeze", b.fp32(name), [-2]) for name in ("cos", "sin"))
    crossed = b("Mul", b("Mul", b("Gather", heads, partners, axis=-1), b("Where", comes_first, -1.0, 1.0)), sin)
    rotated = b("Add", b("Mul", b("Gather", heads, own, axis=-1), cos), crossed)
    return b("Concat", rotated, b("Gather", heads, b("Range", size, head_size, 1), axis=-1), axis=-1)
