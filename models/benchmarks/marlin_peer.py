"""Marlin, from vLLM's wheel, as an optional peer. Like our portable kernels it uses `mma.sync` and `cp.async`.

It gets its cheapest formats, which are symmetric and have no outlier columns and no bias.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import product

import torch

from mixq_onnx.models.benchmarks.tensors import check
from mixq_onnx.models.benchmarks.timing import copies_for, microseconds

_GROUP_SIZE, _CHANNEL_UNIT = 128, 64
_TOLERANCE = 0.03  # The expected answer is that of the rounded weights.
_JOINS = (
    {"use_atomic_add": False, "use_fp32_reduce": True},
    {"use_atomic_add": False, "use_fp32_reduce": False},
    {"use_atomic_add": True, "use_fp32_reduce": False},
)
"""The ways in which its blocks can add up their parts of K."""

_Rounding = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor | None]]
"""It gives the tokens as Marlin reads them, and any scales of theirs."""


@dataclass(frozen=True)
class MarlinFormat:
    bits: int
    grouped: bool
    rounds_tokens: bool = False

    @classmethod
    def for_layer(cls, scheme: str, n: int, k: int) -> "MarlinFormat | None":
        """Return the format that stands in for a scheme, or None if Marlin is not installed or has none.

        Marlin can't round the tokens of 8-bit weights, so `w8a8` meets its weight-only kernel.
        """
        formats = {"w4a16": cls(4, True), "w4a8": cls(4, True, True), "w8a16": cls(8, False), "w8a8": cls(8, False)}
        fits = n % _CHANNEL_UNIT == 0 and k % _GROUP_SIZE == 0 and k > _GROUP_SIZE
        return formats.get(scheme) if fits and find_spec("vllm") else None

    def round_weights(self, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Round weights of shape [K, N], and return GPTQ's words, their scales, and the values that they stand for.

        A word has the codes of neighbouring rows, from its low bits up. The scales are [groups, N].
        """
        (k, n), middle = weight.shape, 1 << (self.bits - 1)
        groups = weight.reshape(-1, _GROUP_SIZE if self.grouped else k, n)
        scales = groups.abs().amax(1, keepdim=True) / (middle - 1)
        levels = (groups / scales).round_().clamp_(-middle, middle - 1)
        codes = (levels + middle).to(torch.uint8).reshape(k, n)
        in_bytes = codes[::2] | codes[1::2] << 4 if self.bits == 4 else codes
        words = in_bytes.reshape(-1, 4, n).transpose(1, 2).contiguous().view(torch.int32)
        return words[..., 0], scales[:, 0], (levels * scales).reshape(k, n)


class MarlinPeer:
    """Enough copies of a random layer that no weight is read from L2."""

    def __init__(self, form: MarlinFormat, n: int, k: int, device: str = "cuda") -> None:
        from vllm import _custom_ops as ops
        from vllm.model_executor.layers.quantization.utils import marlin_utils
        from vllm.scalar_type import scalar_types

        self._form, self._ops = form, ops
        self._type = scalar_types.uint4b8 if form.bits == 4 else scalar_types.uint8b128
        words, scales, self._weight = form.round_weights(torch.randn(k, n, device=device, dtype=torch.half) * 0.02)
        words = ops.gptq_marlin_repack(words, words.new_empty(0), k, n, form.bits, form.rounds_tokens)
        group_size = _GROUP_SIZE if form.grouped else -1
        scales = marlin_utils.marlin_permute_scales(scales, k, n, group_size, form.rounds_tokens)
        self._factor = 1.0  # of the result, where the scales are integers
        if form.rounds_tokens:
            scales, factor = marlin_utils.marlin_act_int8_process_scales(scales)
            self._factor = float(factor)
        self._copies = [(words.clone(), scales.clone()) for _ in range(copies_for(n * k))]
        self._locks = marlin_utils.marlin_make_workspace_new(words.device)

    def microseconds(self, m: int) -> float:
        """Return its best time over the ways to add up parts of K and to round tokens, with its own choice of tiles.

        vLLM spends one more launch to give the tokens' scales the weights' factor. Here the tokens have it beforehand.
        """
        k, n = self._weight.shape
        x = self._weight.new_empty(m, k).normal_()
        y, expected, times = x.new_empty(m, n), x @ self._weight, []
        given = (x.float() * self._factor).bfloat16() if self._form.rounds_tokens else x  # fp16 would underflow

        def run(rounding: _Rounding, join: dict[str, bool], copy: int) -> None:
            (tokens, token_scales), (words, scales) = rounding(given), self._copies[copy]
            unused = None, None, None, None  # a global scale, zero points, and two tensors for reordered groups
            operands = tokens, y, words, None, scales, token_scales, *unused, self._locks, self._type
            self._ops.marlin_gemm(*operands, size_m=m, size_n=n, size_k=k, **join)

        for rounding, join in product(self._roundings(), _JOINS):
            y.fill_(torch.nan)
            times.append(microseconds(partial(run, rounding, join), len(self._copies)))
            check(y, expected, _TOLERANCE, "Marlin")
        return min(times)

    def _roundings(self) -> list[_Rounding]:
        if not self._form.rounds_tokens:
            return [lambda x: (x, None)]
        from vllm.model_executor.layers.quantization.utils.int8_utils import per_token_quant_int8

        return [per_token_quant_int8, lambda x: self._ops.scaled_int8_quant(x)[:2]]
