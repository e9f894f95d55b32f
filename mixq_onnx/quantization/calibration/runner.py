"""This module runs all samples through one stage of a model before the next stage's weights are read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import onnxruntime as ort
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper

from mixq_onnx.data import Feeds
from mixq_onnx.execution.cpu import (
    CUDA,
    best_provider,
    can_feed,
    create_session,
    runnable,
    runtime_errors,
    session_options,
)
from mixq_onnx.execution.runner import Runner, SessionRunner
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model, byte_size, dtype_of, is_lazy
from mixq_onnx.graph.prepare import fill_bodies
from mixq_onnx.graph.rounding import round_bf16, round_fp16
from mixq_onnx.graph.walk import all_graphs, drop
from mixq_onnx.graph.widen import widen, widen_in_graph
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.passes.normalize.expand import for_cpu
from mixq_onnx.quantization.calibration.float_products import with_float_products
from mixq_onnx.quantization.calibration.pruned_heads import with_every_token
from mixq_onnx.quantization.calibration.stages import Branch, Cutter, Stage, Step, count_stages
from mixq_onnx.quantization.calibration.statistics import ColumnCollector
from mixq_onnx.quantization.calibration.taps import add_taps
from mixq_onnx.quantization.calibration.transposes import fold_transposes
from mixq_onnx.quantization.calibration.watcher import RangeWatcher
from mixq_onnx.support.heap import trim_heap
from mixq_onnx.support.parallel import ONE_AT_A_TIME, Workers
from mixq_onnx.support.progress import Progress, silent
from mixq_onnx.support.scratch import Scratch

STAGE_BYTES = 256 << 20
"""A stage's weights on the CPU, unless one node alone has more."""
_ROOM_ON_A_GPU = 4
_LARGE_WEIGHT_BYTES = 128 << 20


class Collector(Protocol):
    def add(self, rows: np.ndarray) -> None:
        """Take in what one sample gives a layer: [M,K] in fp32, where M may be 0."""


C = TypeVar("C", bound=Collector)


def room() -> int:
    """Return how many times the CPU's weights a stage may hold. On a GPU, opening stages takes longer than running."""
    return _ROOM_ON_A_GPU if best_provider() == CUDA else 1


class StagedRun:
    """A staged run is one pass of a prepared model over the samples. Values wait on disk between stages."""

    def __init__(
        self,
        model: Model,
        feeds: Feeds,
        layers: Sequence[Layer] = (),
        *,
        keep: int = 0,
        folder: Path | None = None,
        progress: Progress = silent,
        title: str = "Calibrating",
        stage_bytes: int | None = None,
        cut_at_layers: bool = False,
        every_token: bool = False,
        workers: Workers | None = None,
        watcher: RangeWatcher | None = None,
    ) -> None:
        """The inputs of `layers` go to collectors, and the outputs of the first `keep` samples are kept.

        With layers, the model runs in fp32. Without, it rounds as its types say, so that an overflow shows.
        A `watcher` of this model sees every sample. With `every_token`, a pruned head is watched as a stand-in of the
        same key, which reads all tokens.
        """
        model, self._watcher = for_cpu(watcher.model if watcher else model), watcher
        model, watched = with_every_token(model, layers) if every_token else (model, layers)
        self._stand_ins = {layer.product for layer in watched} - {layer.product for layer in layers}
        self._model = runnable(
            widen(model, [TensorProto.BFLOAT16, TensorProto.FLOAT16]) if layers else round_bf16(model)
        )
        on_gpu = best_provider() == CUDA
        self._model = with_float_products(self._model) if on_gpu else self._model
        self._layers = {layer.product: layer for layer in watched}
        self._feeds, self._keep, self._folder = feeds, keep, folder
        self._workers = workers or (Workers() if on_gpu else ONE_AT_A_TIME)
        starts = {product for product, layer in self._layers.items() if cut_at_layers and not layer.expert}
        self._cutter = Cutter(self._model, self._layers, (stage_bytes or STAGE_BYTES) * room(), starts)
        self._results = Scratch(folder)
        self._values: list[dict[str, Callable[[], Any]]] = [{} for _ in range(len(feeds))]
        self._input_types = {value.name: value.type.tensor_type.elem_type for value in self._model.inputs}
        self._stages_done = 0
        total = count_stages(self._cutter.steps) * len(feeds)
        title = f"{title} on the GPU" if on_gpu else title
        self._report = lambda sample: progress(title, self._stages_done * len(feeds) + sample, total)

    def collect(self, collector: Callable[[int], C]) -> Iterator[tuple[list[Layer], C]]:
        """Run. After each stage, yield its collectors, each made from K and with the layers that read its rows.

        Only one stage's collectors exist at a time. Layers in a branch that no sample takes may be left out.
        """
        self._report(0)
        yield from self._run(self._cutter.steps, range(len(self._feeds)), collector)
        self._report(0)

    def run(self) -> "StagedRun":
        """Run a model with no layers to watch, for its outputs alone."""
        list(self.collect(ColumnCollector))
        return self

    def outputs(self, sample: int) -> dict[str, Any]:
        """Return the model's numeric outputs for one of the kept samples."""
        names = [value.name for value in self._model.proto.graph.output]
        return self._read(sample, [name for name in names if name in self._values[sample] or name in self._input_types])

    def _run(
        self, steps: Sequence[Step], samples: Sequence[int], collector: Callable[[int], C]
    ) -> Iterator[tuple[list[Layer], C]]:
        for step in steps:
            if isinstance(step, Branch):
                yield from self._run_branch(step, samples, collector)
            else:
                yield from self._run_stage(step, samples, collector) if samples else ()
                self._stages_done += 1
            for sample in samples:
                wanted = step.live | self._cutter.results if sample < self._keep else step.live
                self._values[sample] = {name: read for name, read in self._values[sample].items() if name in wanted}

    def _run_branch(
        self, branch: Branch, samples: Sequence[int], collector: Callable[[int], C]
    ) -> Iterator[tuple[list[Layer], C]]:
        condition = branch.node.input[0]
        taken = {sample: bool(self._read(sample, [condition])[condition].item()) for sample in samples}
        for choice, arm in branch.arms.items():
            chosen = [sample for sample in samples if taken[sample] == choice]
            yield from self._run(arm.steps, chosen, collector)
            for values in (self._values[sample] for sample in chosen):
                pairs = zip(branch.node.output, arm.outputs, strict=True)
                values |= {outer: values[inner] for outer, inner in pairs if inner in values}

    def _run_stage(
        self, stage: Stage, samples: Sequence[int], collector: Callable[[int], C]
    ) -> Iterator[tuple[list[Layer], C]]:
        editor = Editor(self._part(stage, samples[0]))
        extremes = self._watcher.add_outputs(editor) if self._watcher else {}
        collected = self._run_part(editor, stage, samples, add_taps(editor, self._layers), collector, extremes)
        while collected:
            yield collected.pop(0)

    def _run_part(
        self,
        editor: Editor,
        stage: Stage,
        samples: Sequence[int],
        taps: dict[str, list[Layer]],
        collector: Callable[[int], C],
        extremes: dict[str, list[str]],
    ) -> list[tuple[list[Layer], C]]:
        """Run the samples through a stage, which the editor holds. `extremes` are its outputs for the watcher."""
        if not taps and not extremes and not stage.outputs:  # such as the output head
            samples = [sample for sample in samples if sample < self._keep and stage.results]
        if not samples:
            return []
        run = self._opened(editor, stage)
        collectors = {name: collector(group[0].k) for name, group in taps.items()}
        scratch = Scratch(self._folder)

        def take(sample: int) -> None:
            """Run one sample. Its values, which may be as large as logits, are freed before the next one runs."""
            kept = stage.results if sample < self._keep else ()
            values = run(sample, list(dict.fromkeys([*stage.outputs, *kept, *taps, *extremes])))
            for name, value in values.items():
                if name in collectors:
                    collectors[name].add(value)
                elif self._watcher and name in extremes:
                    self._watcher.take(extremes[name], value)
                elif read := _park(value, self._results if name in kept else scratch):
                    self._values[sample][name] = read

        for sample in samples:
            take(sample)
            self._report(sample + 1)
        return [(taps[name], found) for name, found in collectors.items()]

    def _part(self, stage: Stage, sample: int) -> Model:
        """Return a stage as a model. One sample shows the types of its inputs."""
        unread = [name for node in stage.nodes for name in node.output if name in self._stand_ins]  # They must stay.
        fetched = dict.fromkeys([*stage.outputs, *stage.results, *unread])
        wanted, source = set(stage.stored), self._model.proto
        graph = GraphProto(name="stage", node=stage.nodes, output=[ValueInfoProto(name=name) for name in fetched])
        for name, array in self._read(sample, stage.inputs).items():
            graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None))
        for scope in all_graphs(source.graph):
            graph.initializer.extend(tensor for tensor in scope.initializer if tensor.name in wanted)
            graph.sparse_initializer.extend(t for t in scope.sparse_initializer if t.values.name in wanted)
        versions = {"ir_version": source.ir_version, "opset_import": source.opset_import}
        return replace(self._model, proto=ModelProto(graph=graph, functions=source.functions, **versions))

    def _opened(self, editor: Editor, stage: Stage) -> Callable[[int, list[str]], dict[str, Any]]:
        """Return the function that gives some values of a stage for one sample."""
        fold_transposes(editor)
        trim_heap()  # A stage's weights are the peak of memory.
        runner, weights = self._open(round_fp16(editor.settle()))

        def run(sample: int, names: list[str]) -> dict[str, Any]:
            feed = self._read(sample, stage.inputs)
            with runtime_errors(f"{self._model.name} fails on {self._feeds.origin(sample)}"):
                return runner.run(feed | weights, names)

        return run

    def _open(self, part: Model) -> tuple[Runner, dict[str, ort.OrtValue]]:
        """Weights are fed like inputs. As initializers, the runtime would hold up to three copies of them."""
        fill_bodies(part)
        graph, weights, provider = part.proto.graph, {}, best_provider()
        fed = [tensor for tensor in graph.initializer if is_lazy(tensor) and can_feed(tensor)]
        drop(graph.initializer, {tensor.name for tensor in fed})
        fed = widen_in_graph(part, fed) if provider == CUDA else fed
        arrays = self._workers.map(self._model.weights.array, fed, lambda tensor: 3 * byte_size(tensor))
        for tensor, array in zip(fed, arrays, strict=True):
            weights[tensor.name] = ort.OrtValue.ortvalue_from_numpy(array, "cuda" if provider == CUDA else "cpu")
            graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        for tensor in filter(is_lazy, graph.initializer):
            self._model.weights.embed(tensor)
        options = session_options()
        options.enable_mem_pattern = False  # it would keep a plan for each new input length
        if self._watcher:  # In the default order, every watched value would stay in memory until the end.
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        # The runtime widens an fp16 head on every run, and its arena would keep the room for two such copies.
        options.enable_cpu_mem_arena = all(byte_size(tensor) < _LARGE_WEIGHT_BYTES for tensor in fed)
        with runtime_errors(f"ONNX Runtime can't load {self._model.name}"):
            return SessionRunner(create_session(part.proto.SerializeToString(), options, provider)), weights

    def _read(self, sample: int, names: Sequence[str]) -> dict[str, Any]:
        feed = self._feeds[sample] if any(name in self._input_types for name in names) else {}
        return {
            name: feed[name].astype(dtype_of(self._input_types[name]), copy=False)
            if name in feed
            else self._values[sample][name]()
            for name in names
        }


def _park(value: Any, scratch: Scratch) -> Callable[[], Any] | None:
    """Store an array or a sequence of them. Strings and maps are never cut across, and have no error to measure."""
    if isinstance(value, list):
        readers = [_park(item, scratch) for item in value]
        return partial(_read_all, readers) if all(readers) else None
    return scratch.keep(value) if isinstance(value, np.ndarray) and value.dtype.kind != "O" else None


def _read_all(readers: list[Any]) -> list[np.ndarray]:
    return [read() for read in readers]
