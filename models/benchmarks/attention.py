"""The attention kernels beside PyTorch's cuDNN attention and its FlashAttention-2."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from onnx import TensorProto
from torch.nn.attention import SDPBackend, sdpa_kernel

from mixq_onnx.models.benchmarks.report import Row
from mixq_onnx.models.benchmarks.tensors import Launcher, check
from mixq_onnx.models.benchmarks.timing import microseconds
from mixq_onnx.ops.attention import Attention
from mixq_onnx.ops.cached_attention import PARTS, CachedAttention
from mixq_onnx.plugins.launch.attention_node import AttentionNode
from mixq_onnx.plugins.launch.attention_spec import AttentionSpec
from mixq_onnx.plugins.launch.cache_spec import CachedSpec
from mixq_onnx.plugins.launch.cached_attention import CachedAttentionNode
from mixq_onnx.plugins.launch.node import Tactic
from mixq_onnx.support.progress import Progress, tracked

_ENCODER = (32, 12, 128, 64, False), (32, 16, 384, 64, False)
_LONG = (4, 32, 2048, 64, True), (4, 32, 4096, 128, True), (4, 32, 4096, 128, False)
_TOKEN = (1, 32, 32768, 128, False), (4, 32, 8192, 128, False), (32, 32, 4096, 128, False)
_PROMPT = (1, 32, 512, 128, True), (1, 32, 2048, 64, True), (1, 32, 2048, 128, True), (2, 32, 4096, 128, True)
_CACHE_KV_HEADS = 8
_STEPS = {"token": _TOKEN, "cache": _TOKEN, "int8-cache": _TOKEN}
_BANDS = {"encoder": _ENCODER, "long": _LONG, "varlen": _ENCODER, "int8": _LONG, **_STEPS, "prompt": _PROMPT}
_TOLERANCE, _INT8_TOLERANCE = 0.01, 0.1


@dataclass(frozen=True)
class Shape:
    band: str
    batch: int
    heads: int
    length: int
    head_size: int
    causal: bool


SHAPES = [Shape(band, *shape) for band, shapes in _BANDS.items() for shape in shapes]


class Contest:
    """One shape's inputs, in the form that each contender takes."""

    def __init__(self, shape: Shape, portable: bool = False) -> None:
        self._shape, self._portable, random = shape, portable, torch.Generator("cuda").manual_seed(0)
        self.queries = 1 if shape.band in _STEPS else shape.length
        kv_heads = _CACHE_KV_HEADS if shape.band in (*_STEPS, "prompt") else shape.heads
        self._q, self._k, self._v = (
            torch.randn(shape.batch, heads, rows, shape.head_size, generator=random, device="cuda", dtype=torch.half)
            for heads, rows in [(shape.heads, self.queries), *[(kv_heads, shape.length)] * 2]
        )
        self._inputs, self._mask = {"q": self._q, "k": self._k, "v": self._v}, None
        if shape.band == "prompt":
            self._new_rows = torch.stack([self._k, self._v])
            self._cache = self._new_rows.clone()
            self._k, self._v = self._cache
        if shape.band == "varlen":
            lengths = torch.randint(1, shape.length + 1, (shape.batch, 1), generator=random, device="cuda")
            self._real = torch.arange(shape.length, device="cuda") < lengths
            self._mask = torch.where(self._real, 0, -torch.inf).half()[:, None, None]
            self._packed = [x.transpose(1, 2)[self._real] for x in self._inputs.values()]
            offsets = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0)).int()
            self._inputs = {"qkv": torch.cat(self._packed, 1).flatten(1), "offsets": offsets}
        op = Attention("varlen" if shape.band == "varlen" else "separate", int8=shape.band == "int8")
        sizes = shape.heads, kv_heads, shape.head_size, shape.head_size**-0.5, int(shape.causal)
        self._node = AttentionNode(AttentionSpec(op.name, TensorProto.FLOAT16, *sizes))
        expected = self.cudnn().transpose(1, 2).flatten(2)
        self._expected = expected if self._mask is None else expected[self._real]

    def cudnn(self) -> torch.Tensor:
        return self._pytorch(SDPBackend.CUDNN_ATTENTION)

    def flash(self) -> torch.Tensor:
        """It takes no mask, so sequences of different lengths are packed for it too."""
        if self._mask is None:
            return self._pytorch(SDPBackend.FLASH_ATTENTION)
        offsets, most = self._inputs["offsets"], self._shape.length
        return torch.ops.aten._flash_attention_forward(*self._packed, offsets, offsets, most, most, 0, False, False)[0]

    def mixq_microseconds(self, tactic: Tactic | None = None) -> float:
        if self._shape.band in ("cache", "int8-cache", "prompt"):
            return self._cached_microseconds(
                CachedAttention(rotary=False, int8=self._shape.band == "int8-cache"), tactic
            )
        launcher = Launcher(self._node, self._inputs, tactic, self._portable)
        time = _timed(launcher.launch)
        tolerance = _INT8_TOLERANCE if self._node.op.int8 else _TOLERANCE
        check(launcher.outputs["y"], self._expected, tolerance, str(self._shape))
        return time

    def _cached_microseconds(self, op: CachedAttention, tactic: Tactic | None) -> float:
        """Time attention over a cache, whose new tokens are the last of the keys and values."""
        batch, length = self._shape.batch, self._shape.length
        new_heads = torch.cat([x[:, :, -self.queries :] for x in (self._q, self._k, self._v)], 1)
        inputs = {
            "qkv": new_heads.transpose(1, 2).contiguous().flatten(2),
            "total_length": torch.empty(length, dtype=torch.int32),  # A launch takes a length as a shape.
            "last_positions": torch.full((batch,), length - 1, dtype=torch.int32, device="cuda"),
        }
        for part, rows in (("key", self._k), ("value", self._v)):
            scale = inputs[f"{part}_scale"] = rows.abs().amax((0, 2)).float()[:, None] / 127
            inputs[f"past_{part}"] = (rows / scale).round_().char() if op.int8 else rows
        plain = self._node.spec
        spec = CachedSpec(op.name, plain.dtype, plain.heads, plain.kv_heads, plain.head_size, plain.scale)
        launcher = Launcher(CachedAttentionNode(spec), inputs, tactic, self._portable)
        in_place = {f"present_{part}": inputs[f"past_{part}"] for part in PARTS}
        time = _timed(lambda: launcher.launch(in_place))
        check(launcher.outputs["y"], self._expected, _INT8_TOLERANCE if op.int8 else _TOLERANCE, str(self._shape))
        return time

    def _pytorch(self, backend: SDPBackend) -> torch.Tensor:
        if self._shape.band == "prompt":  # A peer fills its cache too, in one launch.
            self._cache.copy_(self._new_rows)
        shared = self._k.shape[1] < self._q.shape[1]
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                self._q, self._k, self._v, self._mask, is_causal=self._shape.causal, enable_gqa=shared
            )


def _timed(run: Callable[[], object]) -> float:
    return microseconds(lambda copy: run(), copies=1)


def rows(progress: Progress, portable: bool = False) -> Iterator[Row]:
    for shape in tracked(SHAPES, "Timing", len(SHAPES), progress):
        contest = Contest(shape, portable)
        times = contest.mixq_microseconds(), _timed(contest.cudnn), {"flash2": _timed(contest.flash)}
        details = {"batch": shape.batch, "heads": shape.heads, "causal": int(shape.causal)}
        yield Row(shape.band, contest.queries, shape.length, shape.head_size, *times, details)
