"""RoPE and the norms of heads, in the spellings of today's models."""

import numpy as np
import pytest
from onnx import helper
from support.attending import HEADS_FIRST, MASK, TOKENS, Net, feed, fused, only_node
from support.graphs import info, op_types

HEADS, KV_HEADS, SIZE = 2, 1, 32
END = 2**63 - 1


class Roped(Net):
    """Each method named `rope_*` is one spelling, which turns the first `size` columns of heads [B,H,S,SIZE]."""

    def cut(self, x, start, end, step=1):
        return self.op("Slice", x, *map(self.ints, ([start], [end], [-1], [step])))

    def join(self, *parts):
        return self.op("Concat", *parts, axis=-1)

    def tables(self, width, positions=None):
        """Return cos and sin as [1,S,width], or [B,S,width] for positions that are an input."""
        positions = positions or self.op("Unsqueeze", self.count(self.size("x", 1)), self.ints([0]))
        angles = self.op("Mul", self.op("Unsqueeze", self.cast(positions), self.ints([2])), self.weight(width))
        return [self.op(function, angles) for function in ("Cos", "Sin")]

    def turn(self, x, crossed, tables, op="Add"):
        cos, sin = (self.op("Unsqueeze", table, self.ints([1])) for table in tables)
        return self.op(op, self.op("Mul", x, cos), self.op("Mul", sin, crossed))

    def rope_halves(self, x, size, tables):
        return self.turn(x, self.join(self.op("Neg", self.cut(x, size // 2, END)), self.cut(x, 0, size // 2)), tables)

    def rope_split(self, x, size, tables):
        first, second = self.op("Split", x, self.ints([size // 2] * 2), axis=-1, out=[f"{x}.first", f"{x}.second"])
        return self.join(self.turn(first, second, tables, "Sub"), self.turn(second, first, tables))

    def rope_interleaved(self, x, size, tables):
        pairs = [self.op("Neg", self.cut(x, 1, END, 2)), self.cut(x, 0, END, 2)]
        stacked = self.join(*(self.op("Unsqueeze", part, self.ints([-1])) for part in pairs))
        return self.turn(x, self.op("Reshape", stacked, self.ints([0, 0, 0, size])), tables)

    def rope_unbound(self, x, size, tables):
        pairs = self.op("Reshape", x, self.ints([0, 0, 0, size // 2, 2]))
        real, imaginary = (self.op("Gather", pairs, self.ints(index), axis=-1) for index in (0, 1))
        turned = self.turn(real, imaginary, tables, "Sub"), self.turn(imaginary, real, tables)
        stacked = self.join(*(self.op("Unsqueeze", part, self.ints([-1])) for part in turned))
        return self.op("Reshape", stacked, self.ints([0, 0, 0, size]))

    def rope(self, spelling, size=SIZE, positions=None):
        tables = self.tables(size // 2 if spelling in ("split", "unbound") else size, positions)
        spelled = getattr(self, f"rope_{spelling}")
        if size == SIZE:
            return lambda x: spelled(x, size, tables)
        return lambda x: self.join(spelled(self.cut(x, 0, size), size, tables), self.cut(x, size, END))

    def heads(self, count):
        return self.op("Reshape", self.dense("x", count * SIZE), self.ints([0, 0, count, SIZE]))

    def block(self, on_q, on_k=None, norm=lambda x: x, bias=None, inputs=(), **options):
        """`norm` works on [B,S,H,SIZE], and `on_q` and `on_k` then on [B,H,S,SIZE]."""
        q, k, v = norm(self.heads(HEADS)), norm(self.heads(KV_HEADS)), self.heads(KV_HEADS)
        q, k, v = (self.op("Transpose", heads, perm=HEADS_FIRST) for heads in (q, k, v))
        scores = self.scores(on_q(q), (on_k or on_q)(k))
        weights = self.op("Softmax", self.op("Add", scores, bias) if bias else scores, axis=-1)
        y = self.op("Transpose", self.op("MatMul", weights, v), perm=HEADS_FIRST)
        y = self.op("Reshape", y, self.ints([0, 0, HEADS * SIZE]))
        return self.finish(y, inputs, shape=[*TOKENS, HEADS * SIZE], **options)


def assert_nothing_is_left(result):
    assert not {"Neg", "Transpose", "Slice", "Split", "ReduceMean", "RotaryEmbedding"} & {*op_types(result.model)}


@pytest.mark.parametrize("size", [SIZE, 16])
@pytest.mark.parametrize(("spelling", "interleaved"), [("halves", 0), ("split", 0), ("interleaved", 1), ("unbound", 1)])
def test_each_spelling_of_rope_on_a_whole_head_or_a_part(spelling, interleaved, size):
    b = Roped()
    result = fused(b.block(b.rope(spelling, size)))
    name, options = only_node(result)
    assert (name, options["rotary_size"], options["interleaved"]) == ("PackedRope", size, interleaved)
    assert_nothing_is_left(result)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("domain", ["", "com.microsoft"])
def test_the_rope_op_of_onnx_and_of_onnx_runtime(domain, interleaved):
    b, positions = Roped(), np.random.default_rng(0).integers(0, 20, MASK.shape)
    tables = [b.weight(20, 8) for _ in range(2)]
    others = ["positions", *tables] if domain else [*tables, "positions"]
    settings = {"domain": domain, "interleaved": interleaved, "rotary_embedding_dim": 16}

    def rope(count):
        return lambda x: b.op("RotaryEmbedding", x, *others, num_heads=count, **settings)

    source = b.block(rope(HEADS), rope(KV_HEADS), inputs={"positions": info("positions", TOKENS, np.int64)}, opset=23)
    source.graph.value_info.extend(info(n.output[0], None) for n in b.nodes if n.op_type == "RotaryEmbedding")
    source.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    result = fused(source, [feed() | {"positions": positions}])
    name, options = only_node(result)
    assert (name, options["rotary_size"], options["interleaved"]) == ("PackedRope", 16, interleaved)
    assert_nothing_is_left(result)


@pytest.mark.parametrize("has_rope", [False, True])
@pytest.mark.parametrize("spelling", ["spelled", "op", "one plus"])
def test_a_norm_of_each_head(spelling, has_rope):
    b = Roped()
    norm = {
        "spelled": lambda x: b.norm(x, SIZE, 23, centred=False),
        "op": lambda x: b.op("RMSNormalization", x, b.weight(SIZE)),
        "one plus": lambda x: b.op("Mul", b.norm(x, SIZE, 23, centred=False), b.op("Add", b.scalar(1), b.weight(SIZE))),
    }[spelling]
    result = fused(b.block(b.rope("halves") if has_rope else lambda x: x, norm=norm, opset=23), tolerance=1e-4)
    assert only_node(result)[0] == "PackedNormed" + "Rope" * has_rope
    assert_nothing_is_left(result)


@pytest.mark.parametrize("has_positions", [False, True])
def test_padding_goes_from_the_tables_too(has_positions):
    b, positions = Roped(), np.random.default_rng(0).integers(0, 20, MASK.shape)
    inputs = {"positions": info("positions", TOKENS, np.int64)} if has_positions else {}
    source = b.block(b.rope("halves", positions=next(iter(inputs), None)), bias=b.bias(b.keys()), inputs=inputs)
    feeds = [feed() | dict.fromkeys(inputs, positions)]
    assert only_node(fused(source, feeds, where=MASK != 0, remove_padding=True))[0] == "VarlenRope"


def crossing(b, cut, signs):
    """Return RoPE in halves, but cut at this column, and with these signs on the two parts."""
    tables = b.tables(SIZE)

    def turn(x):
        parts = zip((b.cut(x, cut, END), b.cut(x, 0, cut)), signs, strict=True)
        return b.turn(x, b.join(*(part if sign > 0 else b.op("Neg", part) for part, sign in parts)), tables)

    return turn


def after_rope(b, step):
    rope = b.rope("halves")
    return lambda x: step(rope, rope(x))


NEAR_MISSES = {
    "other tables for K": lambda b: {"on_q": b.rope("halves"), "on_k": b.rope("halves")},
    "none on K": lambda b: {"on_q": b.rope("halves"), "on_k": lambda x: x},
    "the other way round": lambda b: {"on_q": crossing(b, 16, (1, -1))},
    "no sign": lambda b: {"on_q": crossing(b, 16, (1, 1))},
    "uneven halves": lambda b: {"on_q": crossing(b, 8, (-1, 1))},
    "a size that the kernels lack": lambda b: {"on_q": b.rope("halves", 8)},
    "twice": lambda b: {"on_q": after_rope(b, lambda rope, x: rope(x))},
    "a norm afterwards": lambda b: {"on_q": after_rope(b, lambda _, x: b.norm(x, SIZE, 17, centred=False))},
    "LayerNorm": lambda b: {"on_q": b.rope("halves"), "norm": lambda x: b.norm(x, SIZE, 17, centred=True)},
    "tokens in reverse": lambda b: {"on_q": lambda x: b.op("Slice", x, *map(b.ints, ([-1], [-END], [2], [-1])))},
}


@pytest.mark.parametrize("miss", NEAR_MISSES)
def test_anything_else_stays_in_front_of_the_node(miss):
    b = Roped()
    assert only_node(fused(b.block(**NEAR_MISSES[miss](b)), tolerance=1e-4))[0] == ""


@pytest.mark.parametrize(("order", "name"), [("qkv", "Packed"), ("kqv", "")])
def test_one_projection_that_is_unbound_into_three(order, name):
    b = Roped()
    together = b.op("Reshape", b.dense("x", 96), b.ints([0, 0, 3, 4, 8]))
    parts = [b.op("Gather", b.op("Transpose", together, perm=[2, 0, 3, 1, 4]), b.ints(order.index(x))) for x in "qkv"]
    assert only_node(fused(b.finish(b.attend(*parts))))[0] == name
