"""A Llama-shaped decoder in ONNX Runtime's own fused ops, as its GenAI builder writes one, with random fp16 weights."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, ValueInfoProto

from mixq_onnx.data import Feed
from mixq_onnx.models.llama import BRANCH_GAIN, Llama, gated_mlp
from mixq_onnx.models.random_model import RandomModel, normal
from mixq_onnx.ops.builder import MICROSOFT

_POSITIONS, _ROTARY_BASE = 4096, 1e4
_CACHES = "key", "value"
_SHARED_INPUTS = "last_positions", "total_length"
_OPSET = 21


class Decoder(Llama):
    """It is made and quantized as one block, which is then repeated."""

    def block(self) -> ModelProto:
        """Return one layer. It takes and gives the residual stream, and an update that is still to be added to it."""
        b, width = RandomModel("block", opset=_OPSET), self.width
        angles = np.outer(np.arange(_POSITIONS), _ROTARY_BASE ** -np.linspace(0, 1, self.head_size // 2, False))
        rotation = [function(angles).astype(b.dtype) for function in (np.cos, np.sin)]
        qkv = b.linear("qkv_proj", self._add_and_norm(b, "stream", "update", "attended"), width, 3 * width)
        context = b(
            "GroupQueryAttention",
            *(qkv, "", "", "past_key", "past_value", *_SHARED_INPUTS, *rotation),
            outputs=["context", "present_key", "present_value"],
            domain=MICROSOFT,
            num_heads=self.heads,
            kv_num_heads=self.heads,
            do_rotary=1,
        )
        update = b.linear("o_proj", context, width, width, BRANCH_GAIN)
        gated_mlp(
            b, "", self._add_and_norm(b, "attended", update, "next_stream"), width, self.intermediate, BRANCH_GAIN
        )
        hidden: list[int | str] = ["batch", "tokens", width]
        b.graph.input.extend([b.value("stream", hidden), b.value("update", hidden), *_lengths(b)])
        b.graph.output.append(b.value("next_stream", hidden))
        self._declare_cache(b, "")
        return b.finished(b.value("next_update", hidden)).to_proto()

    def block_sample(self, tokens: int = 64) -> Feed:
        """Return a feed to calibrate `block` with."""
        empty = np.zeros((1, self.heads, 0, self.head_size), np.float16)
        hidden = dict(zip(("stream", "update"), normal(0, (2, 1, tokens, self.width)), strict=True))
        return hidden | _length_values(1, tokens) | {f"past_{cache}": empty for cache in _CACHES}

    def write(self, block: ModelProto, path: Path) -> Path:
        """Write a whole model whose layers all are `block`, which may be a quantized one, and which is used up.

        The layers read one set of weights on disk. Each has initializers of its own, and so its own copy on the GPU.
        """
        onnx.save(block, path, save_as_external_data=True, location=f"{path.name}.data")
        block, b = onnx.load(path, load_external_data=False), RandomModel("decoder", opset=_OPSET)
        layers = {prefix: onnx.compose.add_prefix_graph(block.graph, prefix) for prefix in self._prefixes}
        b.graph.input.extend([b.value("input_ids", ["batch", "tokens"], TensorProto.INT64), *_lengths(b)])
        stream = update = b("Gather", b.weight("embedding", (self.vocabulary, self.width), 0.5), "input_ids")
        for prefix, layer in layers.items():
            outside = {"stream": stream, "update": update, **{name: name for name in _SHARED_INPUTS}}
            for node in layer.node:
                node.input[:] = [outside.get(name.removeprefix(prefix), name) for name in node.input]
            b.nodes += layer.node
            self._declare_cache(b, prefix)
            stream, update = f"{prefix}next_stream", f"{prefix}next_update"
        b.linear("head", self._add_and_norm(b, stream, update, "last_stream"), self.width, self.vocabulary)
        model = b.finished(b.value("logits", ["batch", "tokens", self.vocabulary])).to_proto()
        model.functions.extend(block.functions)
        model.graph.initializer.extend(tensor for layer in layers.values() for tensor in layer.initializer)
        onnx.save(model, path)
        return path

    def feed(self, batch: int, tokens: int, cached: int) -> Feed:
        """Return a feed whose caches have room for the new tokens, so that they can be updated in place."""
        length, ids = cached + tokens, np.random.default_rng(0).integers(self.vocabulary, size=(batch, tokens))
        cache = np.tile(normal(0, (1, self.heads, length, self.head_size)), (batch, 1, 1, 1))
        return {"input_ids": ids, **_length_values(batch, length), **dict.fromkeys(self.in_place.values(), cache)}

    @property
    def in_place(self) -> dict[str, str]:
        """The outputs that may overwrite an input, each with that input."""
        return {f"{prefix}present_{cache}": f"{prefix}past_{cache}" for prefix in self._prefixes for cache in _CACHES}

    @property
    def _prefixes(self) -> list[str]:
        return [f"layer{number}." for number in range(self.layers)]

    def _declare_cache(self, b: RandomModel, prefix: str) -> None:
        for values, time in ((b.graph.input, "past"), (b.graph.output, "present")):
            shape: list[int | str] = ["batch", self.heads, time, self.head_size]
            values.extend(b.value(f"{prefix}{time}_{cache}", shape) for cache in _CACHES)

    def _add_and_norm(self, b: RandomModel, stream: str, update: str, total: str) -> str:
        options: dict[str, Any] = {"outputs": [f"{total}_normed", "", "", total], "domain": MICROSOFT, "epsilon": 1e-5}
        return b("SkipSimplifiedLayerNormalization", stream, update, self.gamma, **options)


def _lengths(b: RandomModel) -> list[ValueInfoProto]:
    return [b.value("last_positions", ["batch"], TensorProto.INT32), b.value("total_length", [], TensorProto.INT32)]


def _length_values(batch: int, length: int) -> Feed:
    return {"last_positions": np.full(batch, length - 1, np.int32), "total_length": np.array(length, np.int32)}
