"""This module runs each sample twice, through the source and through the layers that have been rounded so far."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from onnx import TensorProto

from mixq_onnx.data import Feeds
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.walk import drop
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.passes.linear.replace import PackedLayer
from mixq_onnx.quantization.calibration.runner import C, StagedRun
from mixq_onnx.quantization.calibration.stages import Stage
from mixq_onnx.quantization.calibration.taps import add_taps, product_of
from mixq_onnx.support.arrays import by_rows
from mixq_onnx.support.parallel import Workers

_WEIGHTS_AT_ONCE = 3_000_000


class PairedRun(StagedRun):
    """A stage starts at each watched layer, and is run only after that layer's collector has been yielded.

    So the caller can round the layer in between, and report that through `add_rounded`. A collector gets rows [M,2K]:
    the layer's input in the source, and beside it the input that the rounded layers give. An expert gets the
    source's input twice, since the two runs may send it different tokens.
    """

    def __init__(
        self, model: Model, feeds: Feeds, layers: Sequence[Layer], *, folder: Path | None, stage_bytes: int
    ) -> None:
        twice = Feeds([*feeds.samples, *feeds.samples], feeds.inputs)  # The second half meets the rounded layers.
        super().__init__(model, twice, layers, folder=folder, stage_bytes=stage_bytes, cut_at_layers=True)
        self._pairs, self._rounded = len(feeds), dict[str, PackedLayer]()

    def add_rounded(self, rounded: PackedLayer) -> None:
        """Report a layer, which must be the source's own."""
        self._rounded[rounded.layer.product] = rounded

    def _run_stage(
        self, stage: Stage, samples: Sequence[int], collector: Callable[[int], C]
    ) -> Iterator[tuple[list[Layer], C]]:
        exact = [sample for sample in samples if sample < self._pairs]
        drifted = samples[len(exact) :]
        collected = self._collect_inputs(stage, exact, drifted, collector) if exact else []
        while collected:
            yield collected.pop(0)
        if exact:
            self._run_part(Editor(self._part(stage, exact[0])), stage, exact, {}, collector, {})
        if drifted:
            editor = Editor(self._part(stage, drifted[0]))
            for product in [product for product in self._rounded if product in editor.flow.producer]:
                _add_error(editor, self._rounded.pop(product), self._workers)
            self._run_part(editor, stage, drifted, {}, collector, {})

    def _collect_inputs(
        self, stage: Stage, exact: Sequence[int], drifted: Sequence[int], collector: Callable[[int], C]
    ) -> list[tuple[list[Layer], C]]:
        """Run only as much of the stage as the watched layers' inputs need."""
        editor = Editor(self._part(stage, exact[0]))
        if not (taps := add_taps(editor, self._layers)):
            return []
        drop(editor.graph.output, {value.name for value in editor.graph.output} - taps.keys())
        run = self._opened(editor, stage)
        collectors = {name: collector(group[0].k) for name, group in taps.items()}
        for sample in exact:
            own = run(sample, list(taps))
            other = run(sample + self._pairs, list(taps)) if sample + self._pairs in drifted else own
            for name, rows in own.items():  # Where rounding sent a sample another way, there is no drift to measure.
                is_paired = other[name].shape == rows.shape and not taps[name][0].expert
                collectors[name].add(np.hstack([rows, other[name] if is_paired else rows]))
        return [(taps[name], found) for name, found in collectors.items()]


def _add_error(editor: Editor, rounded: PackedLayer, workers: Workers) -> None:
    """Add what the rounding of its weights does to a layer's product."""
    layer, b = rounded.layer, editor.builder("rounding")
    bias = layer.read_bias()
    bias_error = rounded.packed.arrays["bias"] - (0 if bias is None else bias)
    name, read = editor.names.fresh("error"), partial(_weight_error, rounded, workers)
    error = editor.add_tensor(editor.model.weights.computed(name, (layer.k, layer.n), TensorProto.FLOAT, read))
    b(
        "Add",
        editor.release(layer.product),
        product_of(b, layer, error, after=("Add", bias_error)),
        outputs=[layer.product],
    )
    editor.insert(editor.flow.producer[layer.product], b.nodes)


def _weight_error(rounded: PackedLayer, workers: Workers) -> np.ndarray:
    """Return the rounded weight less the source's, as [K,N]."""
    layer, op, arrays = rounded.layer, rounded.op, rounded.packed.arrays
    error, count = np.empty((layer.k, layer.n), np.float32), max(_WEIGHTS_AT_ONCE // layer.k, 1)

    def fill(item: tuple[int, np.ndarray]) -> None:
        number, exact = item
        rows = slice(number * count, (number + 1) * count)
        own = replace(rounded.packed, arrays={**arrays, **{name: arrays[name][rows] for name in op.per_channel}})
        np.subtract(by_rows(op.float_weight(own).T), by_rows(exact.T), out=error[:, rows])

    list(workers.map(fill, enumerate(layer.read_channels(count)), lambda item: 4 * item[1].nbytes))
    return error
