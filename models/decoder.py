"""A Llama-shaped decoder in ONNX Runtime's own fused ops, as its GenAI builder writes one, with random fp16 weights."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, ValueInfoProto

from mixq_onnx.data import Feed
from mixq_onnx.models.block import gated_mlp
from mixq_onnx.models.builder import MICROSOFT, Builder

_POSITIONS, _ROTARY_BASE = 4096, 1e4
_OUTLIER_COLUMNS, _OUTLIER_SIZE = 6, 20
_BRANCH_GAIN = 0.2  # As in a trained model, one block changes the residual stream only a little.
_CACHES = "key", "value"
_SHARED_INPUTS = "last_positions", "total_length"


@dataclass(frozen=True)
class Decoder:
    """The defaults are a quarter of Llama-2-7B's layers and of its vocabulary."""

    layers: int = 8
    width: int = 4096
    intermediate: int = 11008
    heads: int = 32
    vocabulary: int = 8000

    def block(self) -> ModelProto:
        """Return one layer. It takes and gives the residual stream, and an update that is still to be added to it."""
        b, width = Builder("block", opset=21), self.width
        angles = np.outer(np.arange(_POSITIONS), _ROTARY_BASE ** -np.linspace(0, 1, self._head_size // 2, False))
        rotation = [b.constant(function(angles).astype(b.dtype)) for function in (np.cos, np.sin)]
        qkv = b.linear("qkv_proj", self._add_and_norm(b, "stream", "update", "attended"), width, 3 * width)
        context = b.op(
            "GroupQueryAttention",
            *(qkv, "", "", "past_key", "past_value", *_SHARED_INPUTS, *rotation),
            outputs=["context", "present_key", "present_value"],
            domain=MICROSOFT,
            num_heads=self.heads,
            kv_num_heads=self.heads,
            do_rotary=1,
        )
        update = b.linear("o_proj", context, width, width, _BRANCH_GAIN)
        normed = self._add_and_norm(b, "attended", update, "next_stream")
        gated_mlp(b, normed, width, self.intermediate, _BRANCH_GAIN)
        b.graph.node[-1].output[0] = "next_update"
        hidden: list[int | str] = ["batch", "tokens", width]
        b.graph.input.extend([b.value("stream", hidden), b.value("update", hidden), *_lengths(b)])
        b.graph.output.extend([b.value("next_stream", hidden), b.value("next_update", hidden)])
        self._declare_cache(b, "")
        return b.model

    def block_sample(self, tokens: int = 64) -> Feed:
        """Return a feed to calibrate `block` with."""
        b, empty = Builder("sample"), np.zeros((1, self.heads, 0, self._head_size), np.float16)
        hidden = {"stream": b.normal(1, tokens, self.width), "update": b.normal(1, tokens, self.width)}
        return hidden | _length_values(1, tokens) | {f"past_{cache}": empty for cache in _CACHES}

    def write(self, block: ModelProto, path: Path) -> Path:
        """Write a whole model whose layers all are `block`, which may be a quantized one, and which is used up.

        The layers read one set of weights on disk. Each has initializers of its own, and so its own copy on the GPU.
        """
        onnx.save(block, path, save_as_external_data=True, location=f"{path.name}.data")
        block, b = onnx.load(path, load_external_data=False), Builder("decoder")
        b.model.ir_version, b.model.opset_import[0].version = block.ir_version, 21
        b.model.opset_import.extend(opset for opset in block.opset_import if opset.domain)
        b.model.functions.extend(block.functions)
        b.model.metadata_props.extend(block.metadata_props)
        b.graph.input.extend([b.value("input_ids", ["batch", "tokens"], TensorProto.INT64), *_lengths(b)])
        b.graph.output.append(b.value("logits", ["batch", "tokens", self.vocabulary]))
        stream = update = b.op("Gather", b.constant(b.normal(self.vocabulary, self.width, deviation=0.5)), "input_ids")
        for prefix in self._prefixes:
            layer = onnx.compose.add_prefix_graph(block.graph, prefix)
            outside = {"stream": stream, "update": update, **{name: name for name in _SHARED_INPUTS}}
            for node in layer.node:
                node.input[:] = [outside.get(name.removeprefix(prefix), name) for name in node.input]
            b.graph.node.extend(layer.node)
            b.graph.initializer.extend(layer.initializer)
            self._declare_cache(b, prefix)
            stream, update = f"{prefix}next_stream", f"{prefix}next_update"
        b.linear("head", self._add_and_norm(b, stream, update, "last_stream"), self.width, self.vocabulary)
        b.graph.node[-1].output[0] = "logits"
        onnx.save(b.model, path)
        return path

    def feed(self, batch: int, tokens: int, cached: int) -> Feed:
        """Return a feed whose caches have room for the new tokens, so that they can be updated in place."""
        b, length = Builder("feed"), cached + tokens
        cache = np.tile(b.normal(1, self.heads, length, self._head_size), (batch, 1, 1, 1))
        ids = b.random.integers(self.vocabulary, size=(batch, tokens))
        return {"input_ids": ids, **_length_values(batch, length), **dict.fromkeys(self.in_place.values(), cache)}

    @property
    def in_place(self) -> dict[str, str]:
        """The outputs that may overwrite an input, each with that input."""
        return {f"{prefix}present_{cache}": f"{prefix}past_{cache}" for prefix in self._prefixes for cache in _CACHES}

    @property
    def _prefixes(self) -> list[str]:
        return [f"layer{number}." for number in range(self.layers)]

    @property
    def _head_size(self) -> int:
        return self.width // self.heads

    def _declare_cache(self, b: Builder, prefix: str) -> None:
        for values, time in ((b.graph.input, "past"), (b.graph.output, "present")):
            shape: list[int | str] = ["batch", self.heads, time, self._head_size]
            values.extend(b.value(f"{prefix}{time}_{cache}", shape) for cache in _CACHES)

    def _add_and_norm(self, b: Builder, stream: str, update: str, total: str) -> str:
        gain = np.where(np.arange(self.width) < _OUTLIER_COLUMNS, _OUTLIER_SIZE, 1.0)
        weight = b.constant((gain / np.sqrt(np.mean(gain**2))).astype(b.dtype))
        outputs = [f"{total}_normed", "", "", total]
        return b.op(
            "SkipSimplifiedLayerNormalization", stream, update, weight, outputs=outputs, domain=MICROSOFT, epsilon=1e-5
        )


def _lengths(b: Builder) -> list[ValueInfoProto]:
    return [b.value("last_positions", ["batch"], TensorProto.INT32), b.value("total_length", [], TensorProto.INT32)]


def _length_values(batch: int, length: int) -> Feed:
    return {"last_positions": np.full(batch, length - 1, np.int32), "total_length": np.array(length, np.int32)}
