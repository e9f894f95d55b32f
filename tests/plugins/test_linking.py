"""Which layers of a run become a chain, and the calls that ONNX Runtime then makes, over a stand-in for the driver."""

import onnxruntime as ort
import pytest
from support.native import default_choices, fake_driver, hollow_op_library
from support.runs import DOWN, DYNAMIC, SQUARE, UP, WIDTH, Stack, blocks, tokens

from mixq_onnx.execution.cuda import for_kernels
from mixq_onnx.graph.load import load_model
from mixq_onnx.ops import Linear
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.ops.prologues import GATED, GELU, LAYER_NORM, SILU
from mixq_onnx.passes.runs import group_runs
from mixq_onnx.plugins.launch.cases import random_case
from mixq_onnx.plugins.launch.chain import Chain
from mixq_onnx.plugins.launch.handover import Handover
from mixq_onnx.plugins.launch.linking import link_runs


def grouped(model):
    ready, nodes = for_kernels(load_model(model), [90])
    return *group_runs(ready), nodes


def handovers_in(model, rows=8192, architecture=90):
    """Return each step of the model's one run: a chain as its handovers, and any other node as None."""
    _, runs, nodes = grouped(model)
    choices, (run,) = link_runs(default_choices(nodes, architecture), runs)
    chains = (step.node if isinstance(step.node, Chain) else None for step in run.steps)
    return [chain and choices[chain][architecture][rows].handovers for chain in chains]


def mlp(activation, scheme="w8a8"):
    up = random_case(Linear(scheme, Fusion(LAYER_NORM, True, "sum")), 2 * WIDTH * activation.width, WIDTH, 8)
    down, b = random_case(Linear(scheme, Fusion(activation)), WIDTH, 2 * WIDTH, 8), Stack()
    wide, stream = b.layer(up, b.layer(SQUARE, "x"), "x")
    return b.finished(b.layer(down, wide, out="y"), stream)


def test_products_take_over_adds_and_gates_but_no_other_activation():
    assert handovers_in(mlp(GATED[SILU])) == [(Handover.ADD, Handover.GATE)]
    assert handovers_in(mlp(GELU)) == [(Handover.ADD, None)]


def test_few_tokens_and_other_gpus_keep_each_layers_own_launches():
    assert handovers_in(mlp(GATED[SILU]), rows=512) == [(None, None)]
    assert handovers_in(mlp(GATED[SILU]), architecture=80) == [None] * 3


def test_layers_that_convert_their_weights_or_find_outliers_stay_apart():
    assert handovers_in(mlp(GATED[SILU], "w4a16")) == [None] * 3
    assert handovers_in(blocks(1, DYNAMIC)) == [None, (None,), None]


def test_a_result_that_another_node_reads_ends_the_chain():
    b = Stack()
    wide, stream = b.layer(UP, b.layer(SQUARE, "x", out="shown"), "x")
    assert handovers_in(b.finished(b.layer(DOWN, wide, out="y"), stream, "shown")) == [None, (None,)]


def test_a_layer_with_a_norm_takes_over_no_add():
    b, square = Stack(), random_case(Linear("w8a8", Fusion(LAYER_NORM)), WIDTH, WIDTH, 8)
    wide, stream = b.layer(UP, b.layer(square, "x"), "x")
    assert handovers_in(b.finished(b.layer(DOWN, wide, out="y"), stream)) == [(None, None)]


@pytest.mark.parametrize("shape", [(1, 1), (1, 128), (2, 0), (40, 127)])
def test_a_run_with_chains_makes_launches_of_the_same_sizes(shape):
    (model, runs, nodes), calls = grouped(blocks(4)), []
    fake_driver().variable("capability").value = 90
    for linked in (False, True):
        options = ort.SessionOptions()
        options.register_custom_ops_library(str(hollow_op_library(nodes, runs=runs, linked=linked)))
        session = ort.InferenceSession(model.to_proto().SerializeToString(), options, ["CPUExecutionProvider"])
        fake_driver().launches()
        calls.append(([output.shape for output in session.run(None, tokens(*shape))], fake_driver().launches()))
    assert calls[1] == calls[0]
