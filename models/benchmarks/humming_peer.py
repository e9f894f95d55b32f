"""Humming (`humming-kernels`), an optional peer for the schemes that convert weights. It has no outlier columns."""

import copy
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from mixq_onnx.models.benchmarks.tensors import check
from mixq_onnx.models.benchmarks.timing import copies_for, microseconds

_FOUR_BITS = {"dtype": "uint4", "group_size": 128}
_FORMATS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "w4a16": (_FOUR_BITS, {}),
    "w4a8": (_FOUR_BITS, {"dtype": "int8"}),
    "w8a16": ({"dtype": "uint8"}, {}),
}
_TOLERANCE = 0.3  # This includes the error of 4-bit weights.


class HummingPeer:
    @staticmethod
    def serves(scheme: str) -> bool:
        return scheme in _FORMATS and find_spec("humming") is not None

    def __init__(self, scheme: str, n: int, k: int) -> None:
        from humming.layer import HummingLayer

        weights, inputs = map(dict, _FORMATS[scheme])
        self._weight = torch.randn(n, k, device="cuda", dtype=torch.half) * 0.02
        layer = HummingLayer(n, k, weight_config=weights, input_config=inputs, torch_dtype=torch.half).cuda()
        layer.load_from_unquantized(self._weight)
        layer.transform()
        self._layers = [copy.deepcopy(layer) for _ in range(copies_for(n * k))]

    def microseconds(self, m: int) -> float:
        """Return the better of its times with and without overlapping launches, with its own choice of tiles."""
        n, k = self._weight.shape
        x, y = torch.randn(m, k, device="cuda", dtype=torch.half), torch.empty(m, n, device="cuda", dtype=torch.half)

        def run(overlap: bool, number: int) -> None:
            self._layers[number](x, y, use_pdl=overlap)

        best = min(microseconds(partial(run, overlap), len(self._layers)) for overlap in (False, True))
        check(y, x @ self._weight.T, _TOLERANCE, "Humming")
        return best
