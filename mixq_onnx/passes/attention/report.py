"""This module tells what became of each attention block."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from mixq_onnx.graph.model import Model
from mixq_onnx.graph.walk import all_nodes
from mixq_onnx.ops import Attention
from mixq_onnx.ops.window import Window
from mixq_onnx.passes.attention.mask_inputs import PaddingMask
from mixq_onnx.passes.base import Match
from mixq_onnx.passes.linear.find import NO_WEIGHT
from mixq_onnx.passes.linear.layer import Skipped
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import first_of


@dataclass(frozen=True)
class AttentionBlock(Match):
    """A block's key names its Softmax or Attention node. In a fused block, a reason says why it keeps its padding."""

    kind: str = field(default="attention", kw_only=True, repr=False)
    padding: PaddingMask | None = field(default=None, repr=False, compare=False)
    """The input that its mask was proved to repeat."""
    window: Window | None = field(default=None, repr=False, compare=False)

    @property
    def op(self) -> Attention | None:
        return Attention.named(self.op_type) if self.op_type else None


def summary(blocks: Sequence[AttentionBlock]) -> Iterator[str]:
    made = Counter(block.op_type for block in blocks if block.op_type)
    kinds = ", ".join(f"{count} {op_type}" for op_type, count in made.items())
    if blocks:
        yield f"Attention: fused {made.total()} of {len(blocks)} blocks" + (f" ({kinds})" if made else "")
    keys = defaultdict(list)
    for block in blocks:
        if block.reason:
            keys["Padding stays in" if block.op_type else "Declined", block.reason].append(block.key)
    for (verdict, reason), some in keys.items():
        yield f"{verdict} {len(some)}, {reason}: {first_of(some)}"


def attention_notes(blocks: Sequence[AttentionBlock]) -> Iterator[str]:
    if not blocks:
        yield "Found no attention block to fuse."
    if any(block.op and block.op.layout == "varlen" for block in blocks):
        yield "Padding is removed: what is computed for padded positions no longer matches the source."


def still_there(skipped: Iterable[Skipped], model: Model) -> tuple[Skipped, ...]:
    """Return the skipped products without those that went into attention nodes."""
    keys = {node.name or node.output[0] for node in all_nodes(model.proto.graph)}
    return tuple(product for product in skipped if product.reason != NO_WEIGHT or product.key in keys)


def require_fused(blocks: Sequence[AttentionBlock], model_name: str) -> None:
    if not any(block.op_type for block in blocks):
        raise MixQError(f"{model_name} has no attention to fuse ({listed_reasons(blocks)})")


def listed_reasons(blocks: Iterable[AttentionBlock]) -> str:
    counts = Counter(block.reason for block in blocks)
    return "; ".join(f"{reason}: {count}" for reason, count in counts.items()) or "no Softmax lies between two MatMuls"
