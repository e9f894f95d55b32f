"""The op library in the real ONNX Runtime. It is built for the CPU provider here, over a stand-in for the driver."""

import gc
import os
import re
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support.attention_cases import cached_case, model_of
from support.flows import in_control_flow
from support.layers import node_model
from support.native import compiled, fake_driver, hollow_op_library

from mixq_onnx.ops import Linear, every_op
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.ops.prologues import LAYER_NORM
from mixq_onnx.plugins.launch.cases import random_case
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.toolchain import PLUGINS

NARROW, SQUARE = (random_case(Linear("w8a8"), n, 64, 8) for n in (48, 64))
TWO_OUTPUTS = random_case(Linear("w4a16", Fusion(LAYER_NORM, True, "sum")), 40, 64, 0, np.float32)
CACHED, CACHED_FEED = cached_case(1, [8, 3], past=7)
HEADERS = os.environ.get("MIXQ_ONNXRUNTIME_INCLUDE")


@cache
def library():
    layers = [LinearNode.packed(case.op, case.packed) for case in (NARROW, SQUARE, TWO_OUTPUTS)]
    return hollow_op_library([*layers, CACHED], every_op())


def opened(model, capability=90):
    fake_driver().variable("capability").value = capability
    fake_driver().launches()
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.register_custom_ops_library(str(library()))
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def kernels():
    return [launch[0] for launch in fake_driver().launches()]


def test_each_size_gets_its_kernels_and_each_output_its_shape():
    session = opened(node_model(TWO_OUTPUTS.op, TWO_OUTPUTS.packed))
    for rows, last in [(3, "decode"), (100, "hopper")]:
        assert [y.shape for y in session.run(None, TWO_OUTPUTS.feed(2, rows))] == [(2, rows, 40), (2, rows, 64)]
        assert kernels()[-1] == last
    assert session.run(None, TWO_OUTPUTS.feed(2, 0))[0].shape == (2, 0, 40)
    assert kernels() == []


@pytest.mark.parametrize("stated", [[2, "rows", 64], [None, None, 64], None], ids=str)
def test_later_nodes_learn_the_true_shape(stated):
    model = node_model(NARROW.op, NARROW.packed)
    model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT16, stated))
    model.graph.node.append(onnx.helper.make_node("Shape", ["y"], ["shape"]))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("shape", onnx.TensorProto.INT64, None))
    session = opened(model)
    assert session.run(None, NARROW.feed(2, 5))[0].tolist() == [2, 5, 48]
    assert stated is None or session.get_outputs()[0].shape == [3]


@pytest.mark.parametrize(("total", "keys"), [(8, 8), ([8], 8), (5, 7)])
def test_a_cache_grows_to_the_length_that_the_host_gives(total, keys):
    feed = CACHED_FEED | {"total_length": np.array(total, np.int32), "last_positions": np.array([keys - 1, 2], "i")}
    outputs = opened(model_of(CACHED, feed)).run(None, feed)
    assert [output.shape for output in outputs] == [(2, 1, 6 * 64), *[(2, 2, keys, 64)] * 2]
    assert kernels() == ["carry", "step"]


@pytest.mark.parametrize(
    ("total", "angles", "fault"),
    [
        *((total, 11, "a total_length that covers") for total in (0, -1, 9, 2**31 - 1)),
        (8, 7, "must be below 7: that sequence is longer than the cache or the"),
        ([], 11, "must hold a number"),
    ],
)
def test_a_wrong_length_is_refused(total, angles, fault):
    tables = {name: CACHED_FEED[name][:angles] for name in ("cos", "sin")}
    feed = CACHED_FEED | tables | {"total_length": np.array(total, np.int32)}
    with pytest.raises(Exception, match=fault):
        opened(model_of(CACHED, feed)).run(None, feed)
    assert kernels() == []


@pytest.mark.parametrize(("past", "last", "end"), [(7, 8, 8), (7, 2**31 - 1, 8), (20, 11, 11)])
def test_a_sequence_longer_than_the_cache_or_the_tables_is_refused(past, last, end):
    feed = cached_case(1, [8, 3], past)[1]
    session, too_long = opened(model_of(CACHED, feed)), feed | {"last_positions": np.array([2, last], np.int32)}
    for _ in range(2):
        with pytest.raises(Exception, match=f"value 1 of the last_positions .* is {last}, but must be below {end}"):
            session.run(None, too_long)
        assert kernels() == []
        session.run(None, feed)
        assert kernels() == ["carry", "step"]


@pytest.mark.parametrize("capturing", [False, True])
def test_the_layers_of_a_run_wait_once_for_their_positions_and_never_in_a_capture(capturing, monkeypatch):
    model, waits = model_of(CACHED, CACHED_FEED), fake_driver().variable("waits")
    for layer in "abc":
        model.graph.node.append(model.graph.node[0])
        model.graph.node[-1].output[:] = [layer + name for name in CACHED.op.outputs]
        model.graph.node[-1].input[0] = model.graph.input.add(name=layer, type=model.graph.input[0].type).name
        model.graph.output.add(name=layer + "y", type=model.graph.output[0].type)
    monkeypatch.setattr(fake_driver().variable("capturing"), "value", capturing)
    session, waits.value = opened(model), 0
    for _ in range(3):
        session.run(None, CACHED_FEED | dict.fromkeys("abc", CACHED_FEED["qkv"]))
    assert (kernels().count("step"), waits.value) == (12, 0 if capturing else 3)


def test_nodes_inside_if_and_loop():
    session = opened(in_control_flow(SQUARE))
    for again in (False, True):
        session.run(None, {**SQUARE.feed(1, 2), "count": np.array(3), "again": np.array(again)})
        assert kernels() == ["decode"] * (3 + again)


@pytest.mark.parametrize(
    "case",
    [random_case(Linear("w8a8"), 56, 64, 8), random_case(Linear("w8a16"), 48, 64, 8)],
    ids=["shape", "op"],
)
def test_a_node_without_a_kernel_fails_and_never_runs_as_its_function(case):
    with pytest.raises(Exception, match=r"has no kernel for .*MixQLinearW8A.* with `mixq build"):
        opened(node_model(case.op, case.packed))


def test_another_gpu_and_wrong_tensors_are_refused():
    model = node_model(NARROW.op, NARROW.packed)
    with pytest.raises(Exception, match="built for sm_90, but this GPU is sm_89"):
        opened(model, capability=89)
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "width"
    with pytest.raises(Exception, match=r"must have the shape \[1, 2, 64\], not \[1, 2, 63\]"):
        opened(model).run(None, {"x": np.ones((1, 2, 63), np.float16)})
    model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(np.ones(48, np.float16), "scale"))
    with pytest.raises(Exception, match="the scale of 'fc' must have ONNX's type 1, not 10"):
        opened(model)


def test_sessions_share_kernels_and_the_last_one_frees_them():
    modules, model = fake_driver().variable("modules"), node_model(NARROW.op, NARROW.packed)
    gc.collect()
    before, first = modules.value, opened(model)
    loaded, second = modules.value, opened(model)
    del first
    assert before < loaded == modules.value
    del second
    assert modules.value == before


@pytest.mark.skipif(not HEADERS, reason="MIXQ_ONNXRUNTIME_INCLUDE doesn't name the folder of onnxruntime_c_api.h")
def test_our_declarations_are_those_of_the_real_header(tmp_path):
    ours = (PLUGINS / "onnxruntime/api.h").read_text()
    lines = [f'#include "{Path(__file__).with_name("onnxruntime_api.cc")}"']
    for struct in ("ApiBase", "Allocator", "CustomOp"):
        body = re.search(rf"struct {struct} {{(.*?)\n}};", ours, re.DOTALL)[1]
        names = re.findall(r"^  (?:\w+\*? (\w+);|.*?\(\*(\w+)\))", body, re.MULTILINE)
        assert len(names) == body.count(";")
        lines += [f"SAME_MEMBER({struct}, {plain or function})" for plain, function in names]
    (tmp_path / "check.cc").write_text("\n".join(lines))
    assert compiled("-c", "-I", HEADERS, tmp_path / "check.cc")
