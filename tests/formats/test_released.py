"""Files as released formats wrote them. They are never made again: a new version adds its own beside them.

model-v1.onnx has one node of each kind, and model-v1.npz its inputs and outputs. plugin-*.json is what an engine holds
for a plugin beside the compiled kernels.
"""

import io
import zipfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from support.graphs import run
from support.layers import relative_error

import mixq_onnx
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.quantized import quantized_nodes
from mixq_onnx.plugins.launch.checks import checked_nodes
from mixq_onnx.plugins.tensorrt.state import State

HERE = Path(__file__).parent
MODEL, VALUES = HERE / "model-v1.onnx", dict(np.load(HERE / "model-v1.npz"))


def test_stock_onnx_runtime_runs_the_model():
    graph = load_model(MODEL).proto.graph
    (outputs,) = run(MODEL, [{value.name: VALUES[value.name] for value in graph.input}])
    for value, actual in zip(graph.output, outputs, strict=True):
        assert relative_error(actual, VALUES[value.name].astype(float)) < 0.01, value.name


def test_its_tensors_mean_to_the_kernels_references_what_they_did():
    model = prepare(load_model(MODEL))
    stored, nodes = {found.key: found.read() for found in quantized_nodes(model)}, checked_nodes(model)
    assert len(nodes) == 14
    for proto, node in nodes:
        feed = {role: VALUES[f"{proto.name}.{role}"] for role in node.varying}
        if proto.name in stored:
            outputs = node.op.evaluate(feed, stored[proto.name])
        else:
            outputs = {"y": node.op.reference(feed, asdict(node.spec))}
        for role, actual in outputs.items():
            np.testing.assert_allclose(actual, VALUES[f"{proto.name}.{role}"], rtol=1e-3, atol=1e-6)


def test_the_model_builds():
    pytest.importorskip("tensorrt_rtx")
    assert mixq_onnx.build(MODEL, architectures=[89], tune=False).plugin_layers == 14


@pytest.mark.parametrize(
    ("kind", "op_type"), [("linear", "MixQLinearW8A8_SwiGluResidual"), ("attention", "MixQAttentionVarlen")]
)
def test_an_engines_plugin_state_opens(kind, op_type):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.write(HERE / f"plugin-{kind}-v1.json", "node.json")
    state = State(content.getvalue())
    nodes = {proto.op_type: node for proto, node in checked_nodes(prepare(load_model(MODEL)))}
    assert state.node == nodes[op_type]
    assert max(state.tactics(89, 128)) == 128
