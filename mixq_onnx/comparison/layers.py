"""Each quantized layer's own error, and the error that has built up by its output.

Both are measured against the float layer on the source model's activations. For its own error the MixQ node is given
those same activations; for the accumulated error it gets whatever the quantized model brings it.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from mixq_onnx.comparison.report import LayerError
from mixq_onnx.comparison.routing import Routes
from mixq_onnx.comparison.taps import Rows, apart, choices_of, output_of
from mixq_onnx.data import Feed, Feeds
from mixq_onnx.execution.cpu import runtime_errors
from mixq_onnx.graph.defaults import require_inputs
from mixq_onnx.graph.experts import float_mixtures, quantized_mixtures
from mixq_onnx.graph.model import Model, byte_size
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.quantized import QuantizedNode, quantized_nodes
from mixq_onnx.metrics.positions import real_rows
from mixq_onnx.metrics.sums import ErrorSums
from mixq_onnx.passes.experts.spell import spell_float_experts, spell_quantized_experts
from mixq_onnx.passes.experts.take import take_experts
from mixq_onnx.passes.fusion.unfuse import unfuse
from mixq_onnx.passes.linear.find import find_layers
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.passes.order import normalized
from mixq_onnx.quantization.calibration.taps import out_of_reach
from mixq_onnx.quantization.planning.experts import by_mixture
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.progress import Progress, tracked


@dataclass
class _Pair:
    """A layer of the source, the node that replaced it, and their running sums."""

    layer: Layer
    node: QuantizedNode
    peaks: np.ndarray  # [K]
    own: ErrorSums = field(default_factory=ErrorSums)
    accumulated: ErrorSums = field(default_factory=ErrorSums)
    rows: int = 0
    problem: str | None = None

    def add(self, feed: Feed, x: np.ndarray, alone: np.ndarray, in_model: np.ndarray, routes: Routes | None) -> None:
        """`x` is [M,K], and the node's two outputs are [M,N]. An expert comes with its mixture's `routes`."""
        tokens = routes.tokens_of(self.layer.expert.number) if routes and self.layer.expert else None
        keep = routes.real[tokens[0]] if routes and tokens else real_rows(feed, len(x))
        rows = x[keep]
        expected = rows @ self.layer.read_weight().T
        if (bias := self.layer.read_bias()) is not None:
            expected += bias
        self.own.add(expected, alone[keep])
        if tokens:  # Only the tokens that it gets in both models count.
            _, ours, theirs = np.intersect1d(tokens[0][keep], tokens[1], return_indices=True)
            self.accumulated.add(expected[ours], in_model[theirs])
        elif len(in_model) == len(x):
            self.accumulated.add(expected, in_model[keep])
        elif len(in_model) == len(rows):  # The quantized model has removed the padding.
            self.accumulated.add(expected, in_model)
        else:  # As after a choice that the graph makes by itself.
            self.problem = "the two models send it different rows"
        self.peaks = np.maximum(self.peaks, np.nan_to_num(np.abs(rows), posinf=0).max(0, initial=0))
        self.rows += len(rows)


class LayerComparison:
    """Made before any long work, since it refuses models that don't belong together."""

    def __init__(self, source: Model, quantized: Model) -> None:
        neutral, stored = take_experts(normalized(prepare(source))).model, unfuse(prepare(quantized))
        self._source, self._quantized = spell_float_experts(neutral), spell_quantized_experts(stored)
        self._mixtures = {mixture.key: mixture for mixture in float_mixtures(neutral)}
        self._stored = {mixture.key: mixture for mixture in quantized_mixtures(stored)}
        # A default that is still an input was not folded into any layer, as a bias may be.
        unfolded = {value.name for value, _ in source.defaults} & {value.name for value, _ in quantized.defaults}
        found = find_layers(require_inputs(neutral, unfolded))
        self._layers = {layer.key: layer for layer in found if isinstance(layer, Layer)}
        nodes = quantized_nodes(self._quantized)
        shapes = {key: (layer.n, layer.k) for key, layer in self._layers.items()}
        self._nodes = [node for node in nodes if shapes.get(node.key) == (node.n, node.k)]
        if nodes and not self._nodes:
            raise MixQError(f"no layer of {quantized.name} is in {source.name}; name the model that it was made from")

    def measure(self, feeds: Feeds, progress: Progress) -> tuple[LayerError, ...]:
        """In the order of the graph."""
        pairs = [_Pair(self._layers[node.key], node, np.zeros(node.k, np.float32)) for node in self._nodes]
        enclosing = out_of_reach(self._source.proto.graph)
        for pair in pairs:
            if op_type := enclosing.get(pair.layer.product):
                pair.problem = f"it can't be measured inside {op_type}"
        if reachable := [pair for pair in pairs if not pair.problem]:
            self._run(reachable, feeds, progress)
        return tuple(map(self._result, pairs))

    def _run(self, pairs: list[_Pair], feeds: Feeds, progress: Progress) -> None:
        outputs = [output_of(pair.node, pair.layer) for pair in pairs]
        separate, inputs = apart(self._quantized, [pair.node for pair in pairs])
        keys = list(by_mixture(pair.layer for pair in pairs))
        ids = [choices_of(self._mixtures[key], self._source) for key in keys]
        source, isolated = Rows(self._source, [*(pair.layer for pair in pairs), *ids]), Rows(separate, outputs)
        whole = Rows(self._quantized, [*outputs, *(choices_of(self._stored[key], self._quantized) for key in keys)])
        for index, feed in enumerate(tracked(feeds, "Comparing layers", len(feeds), progress)):
            with runtime_errors(f"{feeds.origin(index)}: the layers can't run this sample"), np.errstate(all="ignore"):
                xs, in_model = source.run(feed), whole.run(feed)
                alone = isolated.run({inputs[key]: xs[key] for key in inputs})
                routes = {key: Routes.of(feed, xs[key], in_model[key], self._mixtures[key].count) for key in keys}
                for pair in pairs:
                    key, place = pair.layer.key, pair.layer.expert
                    pair.add(feed, xs[key], alone[key], in_model[key], routes[place.mixture] if place else None)

    def _result(self, pair: _Pair) -> LayerError:
        layer, tensors = pair.layer, pair.node.tensors
        own, accumulated = (_relative(sums) if pair.rows else None for sums in (pair.own, pair.accumulated))
        problem = pair.problem or (None if pair.rows else "no sample reaches it")
        if not problem and None in (own, accumulated):
            problem = "NaN or infinity"
        return LayerError(
            name=layer.key,
            weight=next((tensor.name for tensor in layer.weight.tensors), ""),
            scheme=pair.node.op.scheme,
            n=layer.n,
            k=layer.k,
            source_bytes=layer.n * layer.k * layer.dtype.itemsize,
            quantized_bytes=sum(map(byte_size, tensors.values())),
            own_error=own,
            accumulated_error=None if problem else accumulated,
            problem=problem,
            outlier_columns=tuple(self._quantized.weights.array(tensors["outlier_index"]).tolist()),
            column_peaks=pair.peaks if pair.rows else None,
        )


def _relative(sums: ErrorSums) -> float | None:
    if not math.isfinite(sums.noise + sums.signal):
        return None
    return math.sqrt(sums.noise / sums.signal) if sums.signal else float(sums.noise > 0)
