"""The sizes that the shape prover follows without any record of them in the model."""

import pytest
from onnx import TensorProto
from support.graphs import Builder

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare

END = 2**63 - 1


def shapes_of(b, **inputs):
    return Editor(prepare(load_model(b.model(inputs, {b.nodes[-1].output[0]: None})))).shapes


def size(b, x, axis):
    return b.op("Gather", b.op("Shape", x), b.ints([axis]))


def test_what_is_joined_can_be_cut_apart_again():
    b = Builder()
    n, m = size(b, "a", 0), size(b, "c", 0)
    joined, swapped = b.op("Concat", "a", "c", axis=0), b.op("Concat", "c", "a", axis=0)
    parts = b.op("Split", joined, b.op("Concat", n, m, axis=0), axis=0, out=["first", "second"])
    bounds = [(b.ints([0]), n), (n, b.ints([END])), (n, b.op("Add", n, m)), (n, m)]
    head, tail, rest, other = (b.op("Slice", joined, start, end, b.ints([0])) for start, end in bounds)
    shapes = shapes_of(b, a=["n", 4], c=["m", 4])
    assert shapes[joined] == shapes[swapped] != shapes["a"]
    assert [shapes[name] for name in (*parts, head, tail, rest)] == [shapes[name] for name in "acacc"]
    assert shapes[other] not in (shapes["a"], shapes["c"], shapes[joined])
    assert shapes.width(other) == 4


@pytest.mark.parametrize(("term", "is_proved"), [(1, True), (-1, False)])
def test_a_computed_size_is_known_after_a_reshape_unless_it_may_be_negative(term, is_proved):
    b = Builder()
    count = b.op("Add", b.op("Div", size(b, "a", 0), b.ints([4])), b.ints([term]))
    tokens = b.op("Reshape", "c", b.op("Concat", count, b.ints([8]), axis=0))
    heads = b.op("Reshape", tokens, b.op("Concat", count, b.ints([-1, 4]), axis=0))
    shapes = shapes_of(b, a=["n"], c=["h", "w", 8])
    assert (shapes[heads].dims == (shapes[tokens].dims[0], 2, 4)) == is_proved


@pytest.mark.parametrize(
    ("options", "keeps"),
    [({"pads": [1] * 4}, True), ({}, False), ({"pads": [1] * 4, "strides": [2, 2]}, False)],
    ids=str,
)
def test_a_convolution_keeps_the_size_only_with_enough_padding(options, keeps):
    b = Builder()
    y = b.op("Conv", "x", b.weight(4, 4, 3, 3), **options)
    assert shapes_of(b, x=["batch", 4, "h", "w"]).same("x", y) == keeps


def test_positions_after_a_cache_are_as_many_as_the_tokens_that_they_count():
    b = Builder()
    past, new = (b.op("Squeeze", size(b, name, 0)) for name in ("cache", "x"))
    total = b.op("Add", past, new)
    queries, keys = (b.op("Range", start, total, b.ints(1)) for start in (past, b.ints(0)))
    joined = b.op("Concat", "cache", "x", axis=0)
    shapes = shapes_of(b, cache=["past"], x=["new"])
    assert shapes["x"] == shapes[queries] != shapes[keys] == shapes[joined]


def test_the_last_entry_is_broadcast_over_all():
    b = Builder()
    last = b.op("Slice", "x", b.ints([-1]), b.ints([END]), b.ints([0]))
    y = b.op("Div", "x", last)
    shapes = shapes_of(b, x=["n", 4])
    assert shapes["x"] == shapes[y] != shapes[last]
    assert shapes.sizes.uncapped(shapes[last].dims[0]) != shapes["x"].dims[0]


def test_onnx_runtimes_rms_norm_hides_no_later_type_or_shape():
    b = Builder()
    y = b.op("Transpose", b.op("SimplifiedLayerNormalization", "x", b.weight(4)), perm=[1, 0])
    editor = Editor(prepare(load_model(b.model({"x": [3, 4]}, {b.op("Neg", y): None}))))
    assert (editor.element_type(y), editor.shapes[y].dims) == (TensorProto.FLOAT, (4, 3))
