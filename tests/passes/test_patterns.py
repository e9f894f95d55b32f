"""What the patterns match, shown on the formulas that transformers are made of."""

import numpy as np
import pytest
from onnx import TensorProto
from support.fusing import X, Y, number
from support.graphs import Builder, K, N

import mixq_onnx
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.passes.arithmetic import polynomial, product, scaled
from mixq_onnx.passes.base import Declined, Match
from mixq_onnx.passes.fusion.layer_rule import OUTPUT, LayerRule
from mixq_onnx.passes.fusion.norms import NORM
from mixq_onnx.passes.patterns import View, constant, node, value
from mixq_onnx.passes.rule import NodeRule

A, B = value("a"), value("b")


def editor_of(b, result, shape=X):
    return Editor(prepare(load_model(b.model({"x": shape, "z": shape}, {result: shape}, opset=20, ir_version=9))))


def match(pattern, build, shape=X, **view):
    b = Builder()
    editor = editor_of(b, result := build(b), shape)
    return View(editor, editor.flow.producer[result], **view).match(pattern, result)


def test_add_takes_its_operands_in_any_order_and_sub_does_not():
    assert match(node("Relu", A) + B, lambda b: b.op("Add", "z", b.op("Relu", "x"))) == {"a": "x", "b": "z"}
    assert match(node("Relu", A) - B, lambda b: b.op("Sub", "z", b.op("Relu", "x"))) is None


def test_a_role_is_one_value_and_an_order_that_fails_later_is_taken_back():
    def build(last):
        return lambda b: b.op("Sub", b.op("Mul", "x", "z"), b.op(last, "z"))

    assert match(A * B - node("Neg", A), build("Neg")) == {"a": "z", "b": "x"}
    assert match(A * A - node("Neg", A), build("Neg")) is None
    assert match(A * B - node("Neg", A), build("Abs")) is None


def test_alternatives_are_tried_in_order_and_carry_their_labels():
    pattern = (A * A).labelled(square=True) | (A * B).labelled(square=False)
    assert match(pattern, lambda b: b.op("Mul", "x", "x"))["square"]
    assert not match(pattern, lambda b: b.op("Mul", "x", "z"))["square"]


def test_an_attribute_that_is_left_out_has_its_default():
    assert match(node("Gelu", A, approximate=b"none"), lambda b: b.op("Gelu", "x"))
    assert not match(node("Gelu", A, approximate=b"tanh"), lambda b: b.op("Gelu", "x"))


def test_further_inputs_must_be_allowed():
    assert not match(node("Sum", A, B), lambda b: b.op("Sum", "x", "z", "x"))
    assert match(node("Sum", A, B, ...), lambda b: b.op("Sum", "x", "z", "x"))


@pytest.mark.parametrize(
    ("precision", "between", "fits"),
    [
        (None, TensorProto.DOUBLE, False),
        (TensorProto.FLOAT, TensorProto.DOUBLE, True),
        (TensorProto.FLOAT, TensorProto.FLOAT16, False),
        (TensorProto.FLOAT16, TensorProto.FLOAT16, True),
    ],
)
def test_only_casts_that_keep_the_precision_are_looked_through(precision, between, fits):
    def build(b):
        return b.op("Mul", "x", b.op("CastLike", b.op("Cast", "x", to=between), "x"))

    assert bool(match(A * A, build, precision=precision)) == fits


def test_products_and_polynomials_fit_any_bracketing():
    def build(b):
        inner = b.op("Mul", "x", b.op("Add", "x", number(b, 3)))
        return b.op("Mul", b.op("Div", b.op("Tanh", inner), number(b, 4)), b.op("Mul", number(b, 2), "x"))

    assert match(product(0.5, A, node("Tanh", polynomial("a", [0, 3, 1]))), build)
    assert not match(product(A, node("Tanh", polynomial("a", [0, 3, 1]))), build)
    assert not match(product(0.5, A, node("Tanh", polynomial("a", [0, 3.01, 1]))), build)


def test_a_norm_on_heads_whose_weight_is_counted_from_one():
    def build(b):
        root = b.op("Sqrt", b.op("ReduceMean", b.op("Mul", "x", "x"), b.ints([-1])))
        return b.op("Mul", b.op("Div", "x", root), b.op("Add", number(b, 1), b.constant(np.float32(range(8)))))

    found = match(NORM, build, [2, 3, 5, 8], width=8)
    assert (found["x"], found["prologue"].name, list(found["scale"])) == ("x", "RmsNorm", list(range(1, 9)))


def half(index):
    def is_half(view, name):
        return view.editor.shapes.integers.run_of(view.producer(name))[1] == index * K // 2

    return node("Split", A, ..., output=index, axis=-1) | node("Slice", A, ...).where(is_half)


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("cut", ["Split", "Slice"])
def test_rope_with_halves_that_are_split_or_sliced(cut, swapped):
    def build(b):
        if cut == "Split":
            b.op("Split", "x", axis=-1, num_outputs=2, out=["0", "1"])
        for index in (0, 1) if cut == "Slice" else ():
            start = index * K // 2
            b.op("Slice", "x", b.ints([start]), b.ints([start + K // 2]), b.ints([-1]), out=str(index))
        first, second = "10" if swapped else "01"
        rotated = b.op("Concat", b.op("Neg", second), first, axis=-1)
        return b.op(
            "Add", b.op("Mul", b.op("Sin", "z", out="sin"), rotated), b.op("Mul", "x", b.op("Cos", "z", out="cos"))
        )

    rope = A * value("cos") + node("Concat", node("Neg", half(1)), half(0), axis=-1) * value("sin")
    assert match(rope, build) == (None if swapped else {"a": "x", "cos": "cos", "sin": "sin"})


@pytest.mark.parametrize("shared", [False, True])
def test_a_layer_scale_lies_after_a_layer_unless_another_node_reads_its_result(shared):
    class LayerScale(LayerRule):
        after = OUTPUT * constant("gamma", per_column=True) + value("residual")
        check = replace = None

    b = Builder()
    b.op("Add", "r", b.op("Mul", b.linear("x"), b.constant(np.float32(range(N))), out="scaled"), out="y")
    source = b.model({"x": X, "r": Y}, dict.fromkeys(["y", "scaled"][: 1 + shared], Y))
    quantized = mixq_onnx.quantize(source, scheme="w8a16", quantize_head=True, fuse=False).model
    found = [site.captures for site in LayerScale(Editor(prepare(load_model(quantized)))).find()]
    assert [(each["residual"], list(each["gamma"])) for each in found] == ([] if shared else [("r", list(range(N)))])


def test_constant_steps_are_folded_into_a_scale_and_a_shift():
    found = match(
        scaled(node("Relu", A)), lambda b: b.op("Mul", number(b, 3), b.op("Add", b.op("Relu", "x"), number(b, 2)))
    )
    assert (found["scale"], found["shift"]) == (3, 6)


@pytest.mark.parametrize(("all_first", "order"), [(False, "a A b c C"), (True, "a b c A C")])
def test_a_rule_replaces_what_passes_its_check_and_gives_the_reason_for_the_rest(all_first, order):
    steps = []

    class Example(NodeRule):
        kind, checks_all_first = "sign", all_first

        def find(self):
            return self.editor.nodes("Neg", "Abs")

        def check(self, found):
            steps.append(found.name)
            if found.op_type == "Abs":
                raise Declined("it is an Abs")
            return found.name.upper()

        def replace(self, found, checked):
            steps.append(checked)
            return "Sign"

    b = Builder()
    matches = list(Example(editor_of(b, b.op("Neg", b.op("Abs", b.op("Neg", "x", name="a"), name="b"), name="c"))))
    verdicts = [("a", "Sign"), ("b", None, "it is an Abs"), ("c", "Sign")]
    assert (matches, steps) == ([Match(*verdict, kind="sign") for verdict in verdicts], order.split())
