"""An op is a family and its options, and answers for itself."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support.graphs import info
from support.layers import node_model

from mixq_onnx import ops
from mixq_onnx.execution.cpu import open_session
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.functions import define_ops
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.quantized import quantized_nodes
from mixq_onnx.ops import DOMAIN, Attention, CachedAttention, Linear, Op, every_op, op_of
from mixq_onnx.ops.builder import Builder
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.ops.op import switch
from mixq_onnx.ops.prologues import GELU, RMS_NORM
from mixq_onnx.ops.schema import TOKENS, Schema, Tensor
from mixq_onnx.plugins.launch.cases import random_case
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.table import bundle

RELEASED = Path(__file__).parents[1] / "formats/op-types-v2.txt"


def test_every_released_op_type_is_read_with_its_version():
    released = dict(map(str.split, RELEASED.read_text().splitlines()))
    assert {op_of(name).name: op_of(name).version for name in released} == released


def test_each_op_has_an_op_type_of_its_own():
    assert all(op_of(op.name) == op for op in every_op())


@pytest.mark.parametrize(
    "name",
    [
        "MatMul",
        "MixQLinear",
        "MixQLinearW8A16Dynamic",
        "MixQLinearW8A8_",
        "MixQLinearW8A8_AddGelu",
        "MixQAttentionLengths",
    ],
)
def test_an_op_type_that_spells_no_op(name):
    assert op_of(name) is None


@pytest.mark.parametrize(
    "make",
    [
        lambda: Linear("w3a3"),
        lambda: Linear("w8a8", dynamic=True, rotated=True),
        lambda: Linear("w8a8", Fusion(GELU, addend=True)),
        lambda: Attention("varlen", int8=True),
    ],
)
def test_options_that_do_not_go_together_make_no_op(make):
    with pytest.raises(ValueError, match=r"no MixQ|only a|neither"):
        make()


def test_shapes_follow_from_the_inputs_and_the_attributes():
    layer, heads = Linear("w4a8", Fusion(RMS_NORM, True, "sum")), {"heads": 4, "kv_heads": 2, "head_size": 8}
    assert layer.output_shapes({"x": ["b", "s", "k"], "scale": [7], "column_gain": [9]}, {}) == {
        "y": ["b", "s", 7],
        "sum": ["b", "s", 9],
    }
    assert layer.token_inputs == ("x", "addend")
    assert Attention("separate").output_shapes({"q": ["b", 4, "s", 8]}, heads) == {"y": ["b", "s", 32]}
    assert Attention("packed").token_inputs == ()
    assert CachedAttention(False).output_shapes({"qkv": ["b", "s", 64]}, heads)["present_key"] == ["b", 2, None, 8]


@dataclass(frozen=True)
class Best(Op):
    """A family that no other code has heard of, whose output is not a float."""

    smallest: bool
    prefix: ClassVar = "MixQBest"
    spellings: ClassVar = {"smallest": switch("Smallest")}
    schema = Schema((Tensor("x", (TOKENS, "K")),), (Tensor("y", (TOKENS, "one"), TensorProto.INT64),))
    version, min_opset = "2", 13

    def fixed_sizes(self, options):
        return {"one": 1}

    def function(self, opset):
        b = Builder(opset)
        return self._function_of(b, [b("ArgMin" if self.smallest else "ArgMax", "x", axis=-1)])


def test_a_new_family_needs_nothing_but_its_place_in_the_list(monkeypatch):
    monkeypatch.setattr(ops, "FAMILIES", [*ops.FAMILIES, Best])
    case, best = random_case(Linear("w8a8"), 8, 16, 0, np.float32), Best(smallest=True)
    model = node_model(case.op, case.packed)
    model.graph.node.append(helper.make_node(best.name, ["y"], ["best"], domain=DOMAIN, **best.attributes({}, "f")))
    model.graph.output[0].CopyFrom(info("best", None, np.int64))
    define_ops(model)
    prepared, x = prepare(load_model(model)), case.inputs(1, 5)
    shapes = Editor(prepared).shapes
    assert [layer.key for layer in quantized_nodes(prepared)] == ["fc"]
    assert shapes["best"] == shapes["x"].with_width(1)
    assert best.output_types(TensorProto.FLOAT) == {"y": TensorProto.INT64}
    (found,) = open_session(model).run(None, {"x": x})
    np.testing.assert_array_equal(found[..., 0], case.op.reference(x, case.packed).argmin(-1))


def test_an_op_library_names_only_its_models_ops():
    case = random_case(Linear("w4a8", rotated=True), 8, 64, 0)
    content = bundle({LinearNode.packed(case.op, case.packed): {}})
    assert content.count(b"MixQ") == content.count(b"MixQLinearW4A8Rotated") > 0


def test_tensorrt_gets_only_the_creators_of_a_model_or_an_engine(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    case = random_case(Linear("w8a8", Fusion(GELU)), 8, 64, 0)
    onnx.save(node_model(case.op, case.packed), tmp_path / "model.onnx")
    count = """
from mixq_onnx.plugins.tensorrt.library import module
print([creator.name for creator in module().get_plugin_registry().all_creators if "MixQ" in creator.name])
"""
    for start in (
        'mixq_onnx.build("model.onnx", "model.engine", shapes=["x:1x1x64:1x4x64:1x8x64"], architectures=[89])',
        'mixq_onnx.load_plugins("model.onnx")',
        'mixq_onnx.load_plugins("model.engine")',
    ):
        program = f"import mixq_onnx, os; os.environ.pop('MIXQ_TENSORRT_INCLUDE', 0); {start}{count}"
        done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
        assert done.stdout.strip() == str([case.op.name] * 2), done.stderr
