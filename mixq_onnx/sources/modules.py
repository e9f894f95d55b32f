"""Appending the modules of sentence-transformers to a transformer's graph: pooling, Dense layers and normalizing.

The graph keeps its output for the tokens, since that library's ONNX backend reads only this one and applies the
modules itself. The new nodes compute in fp32, whatever the transformer does.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from mixq_onnx.data.companions import MODULES
from mixq_onnx.data.files import reading
from mixq_onnx.data.roles import Role, role_of
from mixq_onnx.data.settings import Settings
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.opset import raise_opset
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.walk import drop
from mixq_onnx.ops.builder import Builder
from mixq_onnx.sources.safetensors import read_floats
from mixq_onnx.support.choices import announce
from mixq_onnx.support.errors import MixQError

EMBEDDING = "sentence_embedding"
RESULTS = (EMBEDDING, "scores")
"""The outputs that modules may add. A cross-encoder's last Dense layer gives scores."""
_TOKENS = ("last_hidden_state", "token_embeddings")
_OPSET = 13
# Older folders have a switch for each mode, and their results are joined in this order.
_MODE_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS: dict[str, Callable[[Builder, str], str]] = {
    "Identity": lambda add, x: x,
    "Tanh": lambda add, x: add("Tanh", x),
    "ReLU": lambda add, x: add("Relu", x),
    "Sigmoid": lambda add, x: add("Sigmoid", x),
    "SiLU": lambda add, x: add("Mul", x, add("Sigmoid", x)),
    "GELU": lambda add, x: add("Mul", add("Mul", x, add("Add", add("Erf", add("Div", x, math.sqrt(2))), 1.0)), 0.5),
}


class UnsupportedModule(Exception):
    """The modules are sound, but can't be put into a graph. The message says why."""


@dataclass(frozen=True)
class Module:
    kind: str
    folder: str
    settings: Settings

    @property
    def config(self) -> dict[str, Any]:
        return self.settings.read(f"{self.folder}/config.json")

    def read_weights(self) -> dict[str, np.ndarray]:
        if file := self.settings.files.get(f"{self.folder}/model.safetensors"):
            return read_floats(file)
        raise UnsupportedModule(f"{self.folder} has no model.safetensors, and pickled weights are never loaded")


def read_modules(settings: Settings) -> list[Module]:
    """Return the modules that follow the transformer, of which a model of another library has none."""
    if MODULES not in settings.files:
        return []
    with reading(settings.files[MODULES], "a list of modules"):
        entries = json.loads(settings.files[MODULES].read_bytes())
        if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
            raise ValueError("it holds something else")
    kinds = [str(entry.get("type")) for entry in entries]
    folders = [str(PurePosixPath(str(entry.get("path")))) for entry in entries]
    names = [kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind for kind in kinds]
    return [Module(name, folder, settings) for name, folder in zip(names, folders, strict=True)][1:]


def lacks_modules(model: Model) -> bool:
    """Return whether a graph ends at the embeddings of its tokens."""
    outputs = {value.name for value in model.proto.graph.output}
    return outputs.isdisjoint(RESULTS) and not outputs.isdisjoint(_TOKENS)


def append_modules(model: Model, modules: list[Module]) -> Model:
    """Return a graph that `lacks_modules` with their results as further outputs."""
    editor = Editor(raise_opset(prepare(model), _OPSET))
    chain = _Chain(editor)
    for module in modules:
        if module.kind not in _STEPS:
            raise UnsupportedModule(f"its module {module.kind} has no ONNX form here")
        try:
            _STEPS[module.kind](chain, module)
        except (KeyError, TypeError) as error:
            raise UnsupportedModule(f"the settings or weights of {module.folder} lack or garble {error}") from error
    if EMBEDDING not in chain.values:
        raise UnsupportedModule("its modules pool nothing")
    for name in filter(chain.values.__contains__, RESULTS):
        value, width = chain.values[name]
        chain.add("Identity", value, outputs=[name])
        editor.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [chain.batch, width]))
    editor.graph.node.extend(chain.add.nodes)
    return editor.model


def keep_shared_results(source: Model, quantized: Model) -> Model:
    """Return the source without its modules' outputs if the quantized model was made from its tokens' graph alone."""
    if lacks_modules(source) or not lacks_modules(quantized):
        return source
    announce(f"{quantized.name} has no output {EMBEDDING}, so only the embeddings of the tokens are compared.")
    source = source.copy()
    drop(source.proto.graph.output, RESULTS)
    return source


class _Chain:
    """The nodes so far. Modules hand each other values by name, each of which is [batch, ..., width]."""

    def __init__(self, editor: Editor) -> None:
        self.editor, self.add = editor, editor.builder("modules")
        tokens = next(value for value in editor.graph.output if value.name in _TOKENS)
        mask = next((value for value in editor.graph.input if role_of(value.name) is Role.MASK), None)
        if mask is None or len(mask.type.tensor_type.shape.dim) != 2:
            raise UnsupportedModule("its graph takes no attention mask to pool by")
        batch, dims = mask.type.tensor_type.shape.dim[0], tokens.type.tensor_type.shape.dim
        self.batch, self.mask = batch.dim_value or batch.dim_param or None, mask.name
        is_fp32 = tokens.type.tensor_type.elem_type == TensorProto.FLOAT
        width = dims[-1].dim_value if dims else 0
        self.values = {"token_embeddings": (tokens.name if is_fp32 else self.add.fp32(tokens.name), width or None)}

    def pool(self, module: Module) -> None:
        config, (tokens, width) = module.config, self.values["token_embeddings"]
        if not config:
            raise UnsupportedModule(f"{module.folder} has no config.json to say how it pools")
        if config.get("include_prompt") is False:
            raise UnsupportedModule("its pooling leaves out the prompt, whose length a graph is not told")
        modes = config.get("pooling_mode") or [mode for mode, key in _MODE_SWITCHES.items() if config.get(key)]
        parts = [self._pool_by(mode, tokens) for mode in ([modes] if isinstance(modes, str) else modes or ["mean"])]
        pooled = parts[0] if len(parts) == 1 else self.add("Concat", *parts, axis=1)
        self.values[EMBEDDING] = pooled, width and width * len(parts)

    def _pool_by(self, mode: str, tokens: str) -> str:
        """Pool [batch, tokens, width] over the real tokens, which may have padding on either side."""
        add = self.add
        mask = add("Unsqueeze", add.fp32(self.mask), [2])
        if mode == "max":
            real = add("Where", add("Greater", mask, 0.0), tokens, -math.inf)
            return add.reduce("ReduceMax", real, 1, keepdims=False)
        if mode in ("cls", "lasttoken"):
            place = add("ArgMax", mask, axis=1, keepdims=0, select_last_index=int(mode == "lasttoken"))
            return add("GatherND", tokens, place, batch_dims=1)
        if mode not in _MODE_SWITCHES:
            raise UnsupportedModule(f"its pooling mode '{mode}' has no ONNX form here")
        weights = add("Mul", add("CumSum", mask, 1), mask) if mode == "weightedmean" else mask
        total = add("Max", add("ReduceSum", weights, [1]), 1.0)
        # Dividing first keeps the sum within 16 bits, should the graph be converted.
        shares = add("Div", weights, add("Sqrt", total) if mode == "mean_sqrt_len_tokens" else total)
        return add("ReduceSum", add("Mul", tokens, shares), [1], keepdims=0)

    def apply_dense(self, module: Module) -> None:
        config, weights = module.config, module.read_weights()
        source, target = _ends(config)
        activation = config.get("activation_function", "torch.nn.Tanh")
        if not activation.startswith("torch.") or (name := activation.rpartition(".")[2]) not in _ACTIVATIONS:
            raise UnsupportedModule(f"the activation {activation} of {module.folder} has no ONNX form here")
        value, width = self.values[source]
        rows, columns = weights["linear.weight"].shape
        if width not in (None, columns):
            raise MixQError(f"the module {module.folder} takes {columns} values, but what comes before gives {width}")

        def linear(layer: str) -> str:
            weight = self.editor.store(f"{module.folder}.{layer}.weight", weights[f"{layer}.weight"].T)
            product = self.add("MatMul", value, weight, name=f"{module.folder}/{layer}")
            return self.add("Add", product, weights[f"{layer}.bias"]) if f"{layer}.bias" in weights else product

        result = _ACTIVATIONS[name](self.add, linear("linear"))
        if config.get("use_residual"):
            result = self.add("Add", result, value if rows == columns else linear("residual"))
        self.values[target] = result, rows

    def normalize(self, module: Module) -> None:
        source, target = _ends(module.config)
        value, width = self.values[source]
        length = self.add("Max", self.add.reduce("ReduceL2", value, -1), 1e-12)
        self.values[target] = self.add("Div", value, length), width

    def apply_layer_norm(self, module: Module) -> None:
        add, weights, (value, width) = self.add, module.read_weights(), self.values[EMBEDDING]
        centred = add("Sub", value, add.reduce("ReduceMean", value, -1))
        deviation = add("Sqrt", add("Add", add.reduce("ReduceMean", add("Pow", centred, 2.0), -1), 1e-5))
        scaled = add("Mul", add("Div", centred, deviation), weights["norm.weight"])
        self.values[EMBEDDING] = add("Add", scaled, weights["norm.bias"]), width


def _ends(config: dict[str, Any]) -> tuple[str, str]:
    """Return the names of the values that a module reads and writes."""
    source = config.get("module_input_name") or EMBEDDING
    return source, config.get("module_output_name") or source


_STEPS: dict[str, Callable[[_Chain, Module], None]] = {
    "Pooling": _Chain.pool,
    "Dense": _Chain.apply_dense,
    "Normalize": _Chain.normalize,
    "LayerNorm": _Chain.apply_layer_norm,
    "Dropout": lambda chain, module: None,
}
