"""The MixQ ops. Each is defined once: what it stores, its NumPy reference and its ONNX function.

An op is a family, such as `Linear`, and that family's options. Its op type is spelled from them, and `op_of` reads it.
"""

from collections.abc import Iterator

from mixq_onnx.ops.attention import Attention
from mixq_onnx.ops.builder import DOMAIN
from mixq_onnx.ops.cached_attention import CachedAttention
from mixq_onnx.ops.distance_scores import DistanceScores
from mixq_onnx.ops.experts import Experts
from mixq_onnx.ops.join import JoinStreams
from mixq_onnx.ops.linear import Linear
from mixq_onnx.ops.lookup import Lookup, Positions
from mixq_onnx.ops.norm import Norm
from mixq_onnx.ops.op import NAMESPACE, Op
from mixq_onnx.ops.packed import Packed
from mixq_onnx.ops.packing import MoveRows, TokenOrder
from mixq_onnx.ops.pool import Pool
from mixq_onnx.ops.rope_table import RopeTable
from mixq_onnx.ops.route import Route
from mixq_onnx.ops.schema import FORMAT_VERSION
from mixq_onnx.ops.schemes import SCHEMES
from mixq_onnx.ops.steps import LastPositions, LastToken, SwitchedPositions
from mixq_onnx.support.errors import MixQError

FAMILIES: list[type[Op]] = [
    *(Linear, Experts, Route, Attention, CachedAttention, JoinStreams, DistanceScores),
    *(TokenOrder, MoveRows, Lookup, Positions, RopeTable, Norm, Pool),
    *(LastPositions, LastToken, SwitchedPositions),
]


def op_of(op_type: str) -> Op | None:
    """Return the op that an op type spells, or None if it is not one of this release's."""
    return next(filter(None, (family.named(op_type) for family in FAMILIES)), None)


def known_op(op_type: str) -> Op:
    """Return the op that an op type spells, or refuse it."""
    if not (op := op_of(op_type)):
        raise MixQError(f"this release doesn't know the op {op_type}; upgrade mixq-onnx")
    return op


def every_op() -> Iterator[Op]:
    """Yield each family with every combination of its options, for a runtime that isn't told which it will meet."""
    for family in FAMILIES:
        yield from family.variants()


__all__ = [
    "DOMAIN",
    "FAMILIES",
    "FORMAT_VERSION",
    "NAMESPACE",
    "SCHEMES",
    "Attention",
    "CachedAttention",
    "Experts",
    "Linear",
    "Op",
    "Packed",
    "every_op",
    "known_op",
    "op_of",
]
