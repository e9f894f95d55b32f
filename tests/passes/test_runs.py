"""Which MixQ nodes become one run, and that the model stays the same to every reader."""

import numpy as np
import onnx
import pytest
from support.graphs import error, info, op_types, run
from support.runs import HIDDEN, SQUARE, WIDTH, Stack, blocks, tokens

from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.runs import RUN_PREFIX
from mixq_onnx.graph.types import declared_dims
from mixq_onnx.ops import Linear
from mixq_onnx.passes.runs import group_runs
from mixq_onnx.plugins.launch.cases import random_case


def grouped(model, **others):
    """Return the model's op types, with each run as its number of nodes, once both forms have given equal answers."""
    result, runs = group_runs(prepare(load_model(model)))
    proto, feeds = result.to_proto(), [tokens(2, 3) | others]
    onnx.checker.check_model(proto)
    assert error(run(model, feeds), run(proto, feeds)) == 0
    lengths = {each.name: len(each.steps) for each in runs}
    return [lengths.get(op_type, op_type) for op_type in op_types(proto)]


def test_a_run_gives_only_the_values_that_others_need():
    model = blocks(2)
    assert grouped(model) == [7]
    result, (only,) = group_runs(prepare(load_model(model)))
    assert {*result.proto.graph.node[0].output} == {value.name for value in model.graph.output}
    assert len(only.types) - only.inputs - only.outputs == 7


def test_other_nodes_go_before_or_after_a_run_and_end_it_only_if_it_needs_them():
    b = Stack()
    first = b.layer(SQUARE, "x")
    aside = b.op("Neg", first, out="aside")
    second = b.layer(SQUARE, b.op("Abs", "x"), out="second")
    b.layer(SQUARE, b.layer(SQUARE, b.layer(SQUARE, b.op("Add", aside, second))), out="y")
    b.layer(SQUARE, b.op("Relu", "y"), out="alone")
    assert grouped(b.finished("alone")) == ["Abs", 2, "Neg", "Add", 3, "Relu", SQUARE.op.name]


def test_a_run_ends_before_it_holds_too_many_values_of_other_nodes():
    b = Stack()
    outputs = [b.layer(SQUARE, b.op("Mul", "x", b.number(factor))) for factor in range(15)]
    assert [each for each in grouped(b.finished(*outputs)) if each != "Mul"] == [12, 3]


@pytest.mark.parametrize("again", [False, True])
def test_a_branch_has_runs_of_its_own_and_counts_as_a_reader(again):
    b, inner, otherwise = Stack(), Stack(), Stack()
    inner.counter = otherwise.counter = b.counter
    middle = b.layer(SQUARE, "x")
    last = b.layer(SQUARE, middle)
    inner.layer(SQUARE, inner.layer(SQUARE, middle), out="more")
    otherwise.op("Neg", last, out="less")
    branches = {"then_branch": inner.graph({}, {"more": HIDDEN}), "else_branch": otherwise.graph({}, {"less": HIDDEN})}
    b.op("If", "again", out="y", **branches)
    model = b.finished("y", inputs={"x": HIDDEN, "again": info("again", [], bool)})
    assert grouped(model, again=np.array(again)) == [2, "If", "Neg", 2]


def test_nodes_that_disagree_on_a_type_are_left_for_the_runtime_to_refuse():
    b = Stack()
    b.layer(random_case(Linear("w8a8"), WIDTH, WIDTH, 8, np.float32), b.layer(SQUARE, "x"), out="y")
    assert group_runs(prepare(load_model(b.finished("y"))))[1] == []


def test_later_nodes_are_told_the_rank_and_the_width():
    b = Stack()
    b.op("Relu", b.layer(SQUARE, b.layer(SQUARE, "x"), out="last"), out="y")
    (stated,) = group_runs(prepare(load_model(b.finished("y"))))[0].proto.graph.value_info
    assert (stated.name, declared_dims(stated.type)) == ("last", ("", "", WIDTH))


def test_loading_gives_the_nodes_back_and_they_make_the_same_run_again():
    model = prepare(load_model(blocks(2)))
    result, runs = group_runs(model)
    assert op_types(result.proto) == [runs[0].name]
    assert runs[0].name.startswith(RUN_PREFIX)
    loaded = load_model(result.to_proto())
    assert loaded.to_proto() == model.to_proto()
    assert group_runs(prepare(loaded))[1] == runs
    assert group_runs(prepare(load_model(blocks(3))))[1][0].name != runs[0].name
