"""The op library and a built model in the older ONNX Runtimes that C++ programs and servers bring.

MIXQ_OLD_ONNXRUNTIMES names a folder with one folder of packages for each release, as .ci/run makes it. The library is
built for the CPU provider, over a stand-in for the driver.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper
from support.attention_cases import cached_case, model_of
from support.flows import in_control_flow
from support.gpu import assert_matches, needs_gpu
from support.graphs import chain, small_decoder
from support.layers import node_model
from support.native import default_choices, fake_driver, hollow_op_library

import mixq_onnx
from mixq_onnx.execution.cuda import for_kernels, open_on_gpu
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.save import save_model
from mixq_onnx.ops import Linear
from mixq_onnx.passes.runs import group_runs
from mixq_onnx.plugins.launch.cases import random_case
from mixq_onnx.plugins.launch.compiler import architecture_for
from mixq_onnx.plugins.launch.driver import current_gpu
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.table import bundle
from mixq_onnx.plugins.onnxruntime.library import library_around
from mixq_onnx.plugins.onnxruntime.versions import lower_versions

FOLDER = os.environ.get("MIXQ_OLD_ONNXRUNTIMES")
NONE = pytest.param(None, marks=pytest.mark.skip(reason="MIXQ_OLD_ONNXRUNTIMES names no older ONNX Runtimes"))
RELEASES = [pytest.param(each, id=each.name) for each in sorted(Path(FOLDER).glob("1.*"))] if FOLDER else [NONE]

HOST = """
import ctypes, json, pathlib, sys
import numpy as np, onnxruntime as ort

library, driver, folder = sys.argv[1], ctypes.CDLL(sys.argv[2]), pathlib.Path(sys.argv[3])
driver.fake_journal.restype = ctypes.c_char_p
seen = {"version": ort.__version__}
for model in folder.glob("*.onnx"):
    options = ort.SessionOptions()
    options.register_custom_ops_library(library)
    session = ort.InferenceSession(str(model), options, ["CPUExecutionProvider"])
    shapes = [output.shape for output in session.run(None, dict(np.load(model.with_suffix(".npz"))))]
    seen[model.stem] = shapes, driver.fake_journal().decode().splitlines()
seen["blocks left"] = ctypes.c_int.in_dll(driver, "fake_blocks").value
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def run_host(tmp_path_factory):
    """Return a function that runs some built models in a process with the given packages."""
    work, folder, nodes, runs = tmp_path_factory.mktemp("decoder"), tmp_path_factory.mktemp("built"), [], []
    mixq_onnx.quantize(small_decoder(work), work / "quantized.onnx", calib=work / "calib", dtype="fp16")
    layer, (cached, cached_feed) = random_case(Linear("w4a8"), 64, 64, 8), cached_case(1, [8, 3], past=7)
    tokens = np.load(next((work / "calib").glob("*.npz")))
    models = {
        "decoder": (work / "quantized.onnx", {name: np.repeat(tokens[name], 50, axis=0) for name in tokens}),
        "loop": (in_control_flow(layer), {**layer.feed(1, 300), "count": np.array(2), "again": np.array(True)}),
        "cached": (model_of(cached, cached_feed), cached_feed),
    }
    for name, (source, feed) in models.items():
        ready, own = for_kernels(load_model(source), [90])
        grouped, own_runs = group_runs(ready)
        save_model(lower_versions(grouped), folder / f"{name}.onnx")
        np.savez(folder / name, **feed)
        nodes, runs = nodes + own, runs + own_runs
    assert runs
    library = hollow_op_library(nodes, runs=runs)

    def run_host(packages=""):
        command = [sys.executable, "-c", HOST, library, fake_driver().path, folder]
        return subprocess.run(command, env=os.environ | {"PYTHONPATH": str(packages)}, capture_output=True, text=True)

    return run_host


@pytest.mark.parametrize("release", RELEASES)
def test_a_release_makes_the_same_launches_or_names_the_one_needed(release, run_host):
    done = run_host(release)
    if int(release.name.split(".")[1]) < 17:
        assert done.returncode == 1
        assert f"need ONNX Runtime 1.17 or later, and this is {release.name}" in done.stderr
        return
    assert done.returncode == 0, done.stderr
    old, new = json.loads(done.stdout), json.loads(run_host().stdout)
    assert (old.pop("version"), new.pop("version")) == (release.name, ort.__version__)
    assert old.pop("blocks left") == 0
    for name, (shapes, launches) in old.items():
        assert launches
        assert (shapes, sorted(launches)) == (new[name][0], sorted(new[name][1])), name


def stating(opset):
    model = chain(1)
    model.ir_version = 12
    del model.opset_import[:]
    model.opset_import.extend([helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", 5)])
    return model


@pytest.mark.parametrize(("opset", "ir_version"), [(13, 9), (20, 9), (21, 10), (23, 11)])
def test_a_built_model_states_only_the_versions_that_it_needs(opset, ir_version):
    lowered = lower_versions(load_model(stating(opset))).proto
    assert (lowered.ir_version, [entry.domain for entry in lowered.opset_import]) == (ir_version, [""])


def test_a_later_type_keeps_its_ir_version():
    model = stating(18)
    model.graph.initializer.append(helper.make_tensor("nibbles", TensorProto.INT4, [2], [1, 2]))
    onnx.checker.check_model(model)
    assert lower_versions(load_model(model)).proto.ir_version == 12


@needs_gpu
def test_the_ways_of_the_oldest_release_work_on_a_gpu():
    """That release gives neither the GPU's number nor memory for a stream."""
    case = random_case(Linear("w8a8"), 200, 320, 16)
    choices = default_choices([LinearNode.packed(case.op, case.packed)], architecture_for(current_gpu().capability))
    library = library_around(bundle(choices), ["-DMIXQ_NEWEST_RELEASE=17"])
    session = open_on_gpu(load_model(node_model(case.op, case.packed)), library=library)
    for rows in (270, 3000, 270):
        feed = case.feed(1, rows)
        assert_matches(case, feed, {"y": session.run(None, feed)[0]}, weight_only=False)
