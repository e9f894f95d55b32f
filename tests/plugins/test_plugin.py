"""The real plugin class, with TensorRT's own registry, fields and descriptors."""

import ctypes
import json
import logging
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from io import BytesIO
from types import SimpleNamespace

import numpy as np
import pytest
from support.gpu import assert_matches, needs_gpu, resident
from support.mixtures import experts_node, packed_experts, routed_tokens

from mixq_onnx import MixQError
from mixq_onnx.models.benchmarks.plugin_host import arguments, configured, description, deserialized, reloaded
from mixq_onnx.ops import SCHEMES, Experts, Linear
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.ops.prologues import ADA_LAYER_NORM, GELU, LAYER_NORM
from mixq_onnx.plugins.launch import compiler
from mixq_onnx.plugins.launch.cases import random_case, row_errors
from mixq_onnx.plugins.launch.driver import Buffer, Gpu, Stream
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.program import Program
from mixq_onnx.plugins.launch.resident import Resident
from mixq_onnx.plugins.launch.targets import Targets
from mixq_onnx.plugins.launch.tuning import Tuner
from mixq_onnx.plugins.tensorrt import execution, library, state
from mixq_onnx.plugins.tensorrt.scratch import SCRATCH_VERSION
from mixq_onnx.plugins.tensorrt.state import State, make_state

OPS = [*map(Linear, SCHEMES), Linear("w8a8", dynamic=True), Linear("w8a8", Fusion(LAYER_NORM, True, "sum"))]
OPS += [Linear("w8a8", Fusion(GELU, residual=True, lead=True, gate=True)), Linear("w8a8", Fusion(ADA_LAYER_NORM))]


def shapes_of(case, feed):
    return [(case.packed.arrays | feed)[name].shape for name in case.op.inputs]


def built(case, *rows, targets=None, **attributes):
    library.load_plugins()
    from mixq_onnx.plugins.tensorrt.plugin import building

    with building(targets or Targets(tune=False)):
        return configured(
            case.op.name,
            case.op.attributes(case.packed.options, case.packed.dtype) | attributes,
            shapes_of(case, case.feed(*rows)),
        )


def enqueued(plugin, workspace_bytes, case, feed, scratch=False, layer=None):
    placed, stream = replace((layer or resident(case)).place(feed), workspace=Buffer(workspace_bytes)), Stream()
    placed.workspace.fill(0xFF)
    given = arguments(placed, shapes_of(case, feed), stream.handle)
    if scratch:
        described, outputs, inputs, addresses, workspace, _ = given
        outputs = [*outputs, description((workspace_bytes // 4,))]
        given = described, outputs, inputs, [*addresses, workspace], 0, stream.handle
    plugin.on_shape_change(*given[:2])
    plugin.enqueue(*given)
    stream.synchronize()
    return placed.outputs()


def test_the_serialized_fields_hold_the_node_and_every_kernel_that_its_tactics_launch():
    case = random_case(Linear("w8a8", dynamic=True), 64, 128, 8)
    (field,) = built(case, 2, 12, targets=Targets((86,)))[0].get_fields_to_serialize()
    content = field.data.tobytes()
    stored, node = State(content), LinearNode.packed(case.op, case.packed)
    assert stored.node == node
    tactics = stored.tactics(80, multiprocessors=1)
    assert list(tactics) == [2, 8, 16, 32]
    needed = {source.digest(80) for source in node.sources(tactics.values())}
    assert set(zipfile.ZipFile(BytesIO(content)).namelist()) == {"node.json", *needed}


@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs TensorRT-RTX: the lean runtime has no tensor formats")
def test_a_plugin_takes_only_its_own_types_and_keeps_its_options_through_an_engine():
    case, trt = random_case(Linear("w4a8", dynamic=True), 64, 128, 8), library.load_plugins()
    plugin = built(case, 2, targets=Targets((80,)))[0]
    tensors = [trt.DynamicPluginTensorDesc() for _ in (*case.op.inputs, "y")]

    def taken(position, kind):
        described = description((1,))
        described.type, described.format = kind, trt.TensorFormat.LINEAR
        tensors[position].desc = described
        return plugin.supports_format_combination(position, tensors, len(tensors) - 1)

    kinds = trt.float32, trt.float16, trt.int8, trt.int32
    accepted = [[kind.name for kind in kinds if taken(position, kind)] for position in range(len(tensors))]
    assert accepted == [[name] for name in ("HALF", "INT8", "FLOAT", "HALF", "INT32", "HALF", "FLOAT", "INT8", "HALF")]
    assert deserialized(plugin).options == plugin.options != {}


def test_the_form_with_a_scratch_output_asks_for_no_workspace_and_stays_so_through_an_engine():
    case = random_case(Linear("w8a8"), 64, 128, 8)
    plugin, workspace_bytes = built(case, 30, targets=Targets((80,)), plugin_version=SCRATCH_VERSION)
    assert (workspace_bytes, plugin.clone().num_outputs, deserialized(plugin).num_outputs) == (0, 2, 2)


def rewritten(content, **changes):
    description, result = json.loads(zipfile.ZipFile(BytesIO(content)).read("node.json")), BytesIO()
    with zipfile.ZipFile(result, "w") as archive:
        archive.writestr("node.json", json.dumps(description | changes))
    return result.getvalue()


def test_an_engine_of_another_release_gets_todays_tactics_and_a_later_format_is_refused():
    case = random_case(Linear("w8a8"), 64, 128, 8)
    node = LinearNode.packed(case.op, case.packed)
    content = make_state(node, 8, Targets((80,)))
    older = State(rewritten(content, kernel_version="older", tactics={"80": [[8, "Gone", {}]]}))
    assert older.tactics(80, 108) == {rows: node.candidates(rows, 80, 108)[0] for rows in (2, 8)}
    with pytest.raises(MixQError, match="later mixq-onnx"):
        State(rewritten(content, version=2))
    with pytest.raises(MixQError, match="damaged"):
        State(content[:100])


def test_a_plugins_kernels_never_read_stored_tensors_early(monkeypatch):
    case, options = random_case(Linear("w8a8"), 64, 128, 8), {}
    stored = State(make_state(LinearNode.packed(case.op, case.packed), 8, Targets((80,))))
    monkeypatch.setattr(state, "current_gpu", lambda: Gpu("A100", 80, 108))
    monkeypatch.setattr(state, "current_context", lambda: 0)
    monkeypatch.setattr(Program, "__init__", lambda *_, **given: options.update(given))
    stored.program()
    assert options == {"settled": False}


def built_mixture():
    """Return a mixture of experts in the form of a layer's case, its plugin, and the plugin's workspace."""
    packed = packed_experts(op := Experts("w4a16", "ClampedSwiGlu"), np.float16)
    case = SimpleNamespace(op=op, packed=packed, feed=lambda *rows: routed_tokens(packed, *rows))
    return case, *built(case, 200, targets=Targets(tune=False, without_gpu=(89,)))


def test_a_mixture_of_experts_keeps_its_options_through_an_engine():
    _, plugin, _ = built_mixture()
    assert deserialized(plugin).options == plugin.options


@needs_gpu
def test_enqueue_of_a_mixture_of_experts():
    case, plugin, workspace_bytes = built_mixture()
    layer, plugin = Resident(experts_node(case.op, case.packed), case.packed.arrays), reloaded(plugin)
    for feed in map(case.feed, (200, 1, 9)):
        y = enqueued(plugin, workspace_bytes, case, feed, layer=layer)["y"]
        assert row_errors(y, case.op.reference(**feed, packed=case.packed)).max() < 4e-3


@needs_gpu
@pytest.mark.parametrize("serialized", [False, True])
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_enqueue(op, serialized):
    case = random_case(op, 200, 320, 16)
    plugin, workspace_bytes = built(case, 3, 90)
    plugin = reloaded(plugin) if serialized else plugin.clone()
    for rows in [(3, 90), (1, 1), (2, 20), (0, 4), (3, 90)]:
        feed = case.feed(*rows, unseen=2)
        weight_only = np.prod(rows) <= LinearNode.packed(op, case.packed).spec.weight_only_rows
        assert_matches(case, feed, enqueued(plugin, workspace_bytes, case, feed), weight_only)


@needs_gpu
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_enqueue_with_a_scratch_output(op):
    case = random_case(op, 200, 320, 16)
    plugin = reloaded(built(case, 3, 90, plugin_version=SCRATCH_VERSION)[0])
    node = LinearNode.packed(op, case.packed)
    for rows in (270, 1):
        feed = case.feed(rows, unseen=2)
        outputs = enqueued(plugin, max(node.workspace_bytes(rows), 4), case, feed, scratch=True)
        assert_matches(case, feed, outputs, weight_only=rows <= node.spec.weight_only_rows)


@needs_gpu
def test_tuning_is_cached_and_loading_neither_tunes_nor_compiles(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("MIXQ_CACHE_DIR", str(tmp_path))
    case, timed, fastest = random_case(Linear("w8a8"), 2048, 2048, 16), [], Tuner.find_fastest
    monkeypatch.setattr(
        Tuner, "find_fastest", lambda tuner, rows, options: timed.append(rows) or fastest(tuner, rows, options)
    )

    def build():
        state.make_state.cache_clear()
        timed.clear()
        plugin, workspace_bytes = built(case, 64, targets=Targets())
        plugin.get_fields_to_serialize()
        return plugin, workspace_bytes

    build()
    assert 64 in timed
    build()
    assert not timed
    next((tmp_path / "tactics").iterdir()).write_bytes(b"damaged")
    plugin, workspace_bytes = build()
    assert len(timed) == 1

    monkeypatch.setattr(compiler, "compiled", None)
    monkeypatch.setattr(Tuner, "find_fastest", None)
    with caplog.at_level(logging.WARNING):
        feed = case.feed(64)
        assert_matches(case, feed, enqueued(reloaded(plugin), workspace_bytes, case, feed), weight_only=False)
    assert not caplog.records


@needs_gpu
def test_layers_of_one_shape_share_their_kernels_until_the_last_is_destroyed():
    plugin, _ = built(random_case(Linear("w8a8"), 72, 128, 8), 8)
    first, second = reloaded(plugin), reloaded(plugin)
    program = weakref.ref(first._program)
    first.destroy()
    assert second._program is program()
    second.destroy()
    assert program() is None


@needs_gpu
def test_two_contexts_on_two_streams_at_once():
    case = random_case(Linear("w8a8"), 1024, 1024, 16)
    plugin, _ = built(case, 600)
    contexts = [(reloaded(plugin), case.feed(rows)) for rows in (600, 333)]

    def work(context, feed):
        placed, stream = resident(case).place(feed), Stream()
        given = arguments(placed, shapes_of(case, feed), stream.handle)
        context.on_shape_change(*given[:2])
        for _ in range(2000):
            context.enqueue(*given)
        stream.synchronize()
        return placed.outputs()

    with ThreadPoolExecutor(2) as pool:
        for (_, feed), outputs in zip(contexts, pool.map(work, *zip(*contexts, strict=True)), strict=True):
            assert_matches(case, feed, outputs, weight_only=False)


class OnePluginEngine:
    """Stands in for an engine and its context, where TensorRT can't make one."""

    num_io_tensors = 2

    def __init__(self, case, plugin, events):
        self.case, self.plugin, self.events, self.at = case, plugin, events, {}

    def create_runtime_config(self):
        cache = SimpleNamespace(serialize=lambda: b"compiled", deserialize=self.events.append)
        return SimpleNamespace(
            create_runtime_cache=lambda: cache, set_runtime_cache=lambda _: self.events.append("cache")
        )

    def create_execution_context(self, config):
        self.events.append("context")
        return OnePluginEngine(self.case, reloaded(self.plugin), self.events)

    def get_tensor_name(self, index):
        return "xy"[index]

    def get_tensor_dtype(self, name):
        return library.load_plugins().float16

    def is_shape_inference_io(self, name):
        return False

    def set_input_shape(self, name, shape):
        self.feed = self.case.feed(*shape[:-1])
        self.placed = resident(self.case).place(self.feed)
        return True

    def get_tensor_shape(self, name):
        return self.feed["x"].shape if name == "x" else self.placed.output_shapes[name]

    def set_tensor_address(self, name, address):
        self.at[name] = address

    def execute_async_v3(self, stream):
        described, outputs, inputs, _, workspace, _ = arguments(self.placed, shapes_of(self.case, self.feed), stream)
        self.plugin.enqueue(described, outputs, [self.at["x"], *inputs[1:]], [self.at["y"]], workspace, stream)
        self.events.append(len(self.feed["x"]))
        return True


@needs_gpu
def test_the_runner_has_one_context_replays_repeated_shapes_and_keeps_the_runtime_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "_alias_rtx_library", lambda major: None)
    monkeypatch.setattr(library, "is_rtx", lambda: True)
    monkeypatch.setattr(execution, "_cache_name", lambda: str(tmp_path / "cache"))
    case, events = random_case(Linear("w8a8"), 64, 128, 8), []
    stand_in = OnePluginEngine(case, built(case, 40)[0], events)
    engine = execution.GraphedEngine(stand_in)
    for seed, rows in enumerate([40, 40, 40, 40, 3, 3, 3, 40]):
        feed = {"x": case.inputs(rows, seed=seed)}
        assert_matches(case, feed, engine.run(feed), weight_only=True)
    engine.save_cache()
    execution.GraphedEngine(stand_in)
    assert events == ["cache", "context", 40, 40, 3, 3, 40, b"compiled", "cache", "context"]


class RepeatingEngine:
    """Stands in for an engine whose output has as many values as its shape tensor `count` says."""

    num_io_tensors = 2

    def __init__(self):
        self.at = {}

    def create_execution_context(self):
        return self

    def get_tensor_name(self, index):
        return ("y", "count")[index]

    def get_tensor_dtype(self, name):
        return library.load_plugins().int32

    def is_shape_inference_io(self, name):
        return name == "count"

    def set_input_shape(self, name, shape):
        return True

    def set_tensor_address(self, name, address):
        self.at[name] = address

    def get_tensor_shape(self, name):
        return (ctypes.c_int32.from_address(self.at["count"]).value,)

    def execute_async_v3(self, stream):
        return True


@needs_gpu
def test_the_runner_gives_a_shape_tensor_on_the_host_and_binds_again_for_new_values(monkeypatch):
    monkeypatch.setattr(library, "is_rtx", lambda: False)
    engine = execution.GraphedEngine(RepeatingEngine())
    assert [engine.run({"count": np.array([count])})["y"].shape for count in (3, 7, 3)] == [(3,), (7,), (3,)]
