"""Runs of nodes in the real ONNX Runtime, on its CPU provider and over a stand-in for the driver."""

import gc
import math
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import onnxruntime as ort
import pytest
from support.native import fake_driver, hollow_op_library
from support.runs import DYNAMIC, WIDTH, blocks, cached_decoder, packed_encoder, tokens

from mixq_onnx.execution.cuda import for_kernels
from mixq_onnx.graph.load import load_model
from mixq_onnx.models.encoder import Encoder
from mixq_onnx.passes.runs import group_runs
from mixq_onnx.plugins.launch.arguments import Argument, Kind, fields
from mixq_onnx.plugins.launch.linear_node import LinearNode

# These get no spare rows.
SHAPES = [(1, 128), (3, 64), (1, 1), (2, 0), (40, 128), (39, 127), (1, 128), (1, 5), (1, 6), (2, 64)]


class Echo(LinearNode):
    """Its one launch has the addresses of its tensors and of its workspace."""

    def launches_at(self, tactic, size, at):
        addresses = {name: at[name] for name in (*self.op.inputs, *self.op.outputs, "scratch")}
        launch = super().launches_at(tactic, size, at)[0]
        return [replace(launch, argument=Argument("Echo", fields(Kind.POINTER, **addresses)))]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Return a decoder, and a function that opens a model by its name, with its runs or node by node."""
    decoder, path = cached_decoder(tmp_path_factory.mktemp("decoder"))
    sources = {"blocks": blocks(12), "dynamic": blocks(3, DYNAMIC), "echo": blocks(4), "decoder": path}
    sources["packed"] = packed_encoder()
    forms, nodes, runs = {}, [], {}
    for name, source in sources.items():
        ready, own = for_kernels(load_model(source), [90])
        grouped, (runs[name],) = group_runs(ready)
        forms[name], nodes = (ready, grouped), nodes + own
    echoes = tuple(replace(step, node=Echo(step.node.spec)) for step in runs["echo"].steps)
    runs["echo"] = replace(runs["echo"], steps=echoes)
    libraries = hollow_op_library(nodes), hollow_op_library([*nodes, *(s.node for s in echoes)], runs=runs.values())

    def opened(name, grouped=True):
        fake_driver().variable("capability").value = 90
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.register_custom_ops_library(str(libraries[grouped]))
        return ort.InferenceSession(
            forms[name][grouped].to_proto().SerializeToString(), options, ["CPUExecutionProvider"]
        )

    opened.decoder, opened.runs = decoder, runs
    return opened


def observed(session, feed, *counters):
    """Return the launches of a call, the shapes of its outputs, and how much each of the driver's counters grew."""
    fake_driver().launches()
    before = [fake_driver().variable(name).value for name in counters]
    shapes = [output.shape for output in session.run(None, feed)]
    grown = [fake_driver().variable(name).value - start for name, start in zip(counters, before, strict=True)]
    return fake_driver().launches(), shapes, *grown


@contextmanager
def driver_with(**settings):
    for name, value in settings.items():
        fake_driver().variable(name).value = value
    try:
        yield
    finally:
        for name in settings:
            fake_driver().variable(name).value = 0


@pytest.mark.parametrize("name", ["blocks", "dynamic"])
def test_a_run_makes_the_launches_of_its_nodes_at_every_shape(name, models):
    together, apart = models(name), models(name, grouped=False)
    for shape in SHAPES:
        *same, graphs = observed(together, tokens(*shape), "clears", "graph_launches")
        assert (*same, 0) == observed(apart, tokens(*shape), "clears", "graph_launches")
        assert (graphs > 0) == (shape[1] > 0)
        assert graphs <= len(same[0]) / 3


@pytest.mark.parametrize("name", ["blocks", "dynamic"])
def test_spare_rows_go_only_to_layers_inside_a_run_whose_rows_are_independent(name, models):
    together, apart, run = models(name), models(name, grouped=False), models.runs[name]
    (launches, shapes), (exact, expected_shapes) = (observed(each, tokens(3, 50)) for each in (together, apart))
    assert shapes == expected_shapes
    assert all(ours in others for ours, *others in zip(launches, exact, observed(apart, tokens(3, 64))[0], strict=True))
    assert launches != exact
    assert (launches[0], launches[-1]) == (exact[0], exact[-1])  # They read the input, and write the output.
    assert all(step.node.takes_spare_rows != step.node.op.dynamic for step in run.steps)
    with driver_with(capturing=1):
        assert observed(together, tokens(3, 50))[0] == exact


def test_a_run_takes_in_the_packing_of_tokens(models):
    assert any(step.node.op.name.startswith("MixQTokenOrder") for step in models.runs["packed"].steps)
    together, apart = models("packed"), models("packed", grouped=False)
    for batch, length in [(1, 128), (8, 72), (3, 5)]:
        feed = Encoder.feed(batch, length, padded=True)
        (launches, shapes), (expected, expected_shapes) = observed(together, feed), observed(apart, feed)
        assert (sorted(launches), shapes) == (sorted(expected), expected_shapes)  # The lookup may come first or later.


def test_only_the_first_launch_of_each_graph_loses_its_overlap(models):
    launches, _, overlaps, graphs = observed(models("blocks"), tokens(4, 128), "overlaps", "graph_launches")
    assert 0 < graphs <= 5
    assert overlaps == len(launches) - graphs


def test_updated_graphs_have_the_arguments_of_direct_launches(models):
    session, binding = (opened := models("blocks")), opened.io_binding()
    x, outputs = tokens(50, 128)["x"], np.empty((2, 51, 128, WIDTH), np.float16)
    with driver_with(argument_bytes=128):
        for number, shape in enumerate(SHAPES):
            shift, seen = 256 * (number % 2), []
            binding.bind_input("x", "cpu", 0, np.float16, (*shape, WIDTH), x.ctypes.data + shift)
            for output, array in zip(session.get_outputs(), outputs, strict=True):
                binding.bind_output(output.name, "cpu", 0, np.float16, (*shape, WIDTH), array.ctypes.data + shift)
            for capturing in (0, 1):
                with driver_with(capturing=capturing):
                    fake_driver().launches()
                    session.run_with_iobinding(binding)
                    seen.append(fake_driver().launches())
            assert seen[0] == seen[1]


def test_shapes_that_always_change_need_few_graphs_and_a_repeated_one_no_updates(models):
    gc.collect()
    before, session = fake_driver().variable("graphs").value, models("blocks")
    counts = [observed(session, tokens(1, rows), "graphs_made", "updates")[2:] for rows in range(1100, 1200)]
    assert counts[0][0] > 0
    assert all(made == 0 and updates > 0 for made, updates in counts[1:])
    launches, _, updates = observed(session, tokens(1, 1199), "updates")
    assert updates <= 6 < len(launches)  # Only the addresses of the input and the outputs can have changed.
    del session
    assert fake_driver().variable("graphs").value == before


def test_small_shapes_that_always_change_share_most_of_their_launches(models):
    session = models("blocks")
    for rows in range(512, 0, -64):
        session.run(None, tokens(1, rows))
    lengths = np.random.default_rng(0).integers(33, 512, 50)
    launches, _, made, updates = zip(
        *(observed(session, tokens(1, n), "graphs_made", "updates") for n in lengths), strict=True
    )
    assert sum(made) == 0
    assert np.median(updates) < len(launches[0]) / 4


def test_graphs_can_be_turned_off(models, monkeypatch):
    expected, *_ = observed(models("blocks"), tokens(2, 64))
    monkeypatch.setenv("MIXQ_GRAPHS", "0")
    launches, _, graphs = observed(models("blocks"), tokens(2, 64), "graph_launches")
    assert (launches, graphs) == (expected, 0)


@pytest.mark.parametrize(("shape", "room"), [((1, 3), 3), ((5, 77), 448), ((1, 17), 32), ((5, 777), 3885)])
def test_no_value_is_overwritten_while_it_is_needed_and_memory_is_used_again(shape, room, models):
    run = models.runs["echo"]
    with driver_with(argument_bytes=128):
        launches, _ = observed(models("echo"), tokens(*shape))
    intact, inner = {}, []  # the place of each value that nothing has overwritten, and of all that stay inside the run
    for step, (*_, argument) in zip(run.steps, launches, strict=True):
        op, widths = step.node.op, step.node.spec.widths()
        by_token = [value for role, value in zip(op.tensors, step.values, strict=True) if role in widths]
        rows = room if min(by_token) >= run.inputs + run.outputs else math.prod(shape)
        *addresses, workspace = struct.unpack_from(f"{len(step.values) + 1}Q", argument)
        written = [(None, workspace, workspace + step.node.workspace_bytes(rows) - 256)]
        for role, value, address in zip(op.tensors, step.values, addresses, strict=True):
            if role in op.outputs:
                written.append((value, address, address + 2 * rows * widths[role]))
        for value, start, end in written:
            intact = {other: at for other, at in intact.items() if at[1] <= start or end <= at[0] or end <= start}
            intact[value] = start, end
            inner += [(start, end)] * (value is not None and value >= run.inputs + run.outputs)
        for value, address in zip(step.values, addresses, strict=True):
            assert value < run.inputs or intact[value][0] == address
    assert intact.keys() >= {*range(run.inputs, run.inputs + run.outputs)}
    assert len({start for start, _ in inner}) <= len(inner) / 2


def test_a_wrong_shape_is_refused_before_any_launch_and_the_next_call_works(models):
    session, decoder = models("decoder"), models.decoder
    feed = decoder.feed(2, 1, 9)
    expected = observed(session, feed)
    faults = {
        "must have the shape": {"layer1.past_key": feed["layer1.past_key"][:1]},
        "value 1 of the last_positions": {"last_positions": np.array([3, 10], np.int32)},
        "a total_length that covers": {"total_length": np.array(0, np.int32)},
    }
    for fault, wrong in faults.items():
        for _ in range(2):
            with pytest.raises(Exception, match=fault):
                session.run(None, feed | wrong)
            assert fake_driver().launches() == []
        assert observed(session, feed) == expected


def test_a_whole_decoder_is_one_run_whose_caches_grow_and_which_waits_once(models):
    together, apart = models("decoder"), models("decoder", grouped=False)
    for new, cached in [(32, 0), (1, 32), (1, 33)]:
        feed = models.decoder.feed(2, new, cached)
        feed |= {name: feed[name][:, :, :cached].copy() for name in models.decoder.in_place.values()}
        launches, shapes, waits = observed(together, feed, "waits")
        assert (launches, shapes, waits) == observed(apart, feed, "waits")
        assert ((2, 4, cached + new, 64) in shapes, waits) == (True, 1)


def test_threads_share_a_session(models):
    session, feeds = models("blocks"), [tokens(*shape) for shape in SHAPES] * 20
    alone = [launch for feed in feeds for launch in observed(session, feed)[0]]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed), feeds))
    assert [y.shape for y, _ in results] == [feed["x"].shape for feed in feeds]
    assert sorted(fake_driver().launches()) == sorted(alone)
