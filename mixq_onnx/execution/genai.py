"""The graph and the configuration with which ONNX Runtime GenAI loads a built folder."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import NodeProto

from mixq_onnx.data.caches import cache_sizes
from mixq_onnx.data.roles import Role, is_paged, role_of
from mixq_onnx.data.settings import Settings
from mixq_onnx.execution.cuda import MODEL_NAME
from mixq_onnx.execution.verification.generating import find_generating_fault
from mixq_onnx.execution.verification.verifier import FAILED
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.recorded_shapes import drop_wrong_shapes
from mixq_onnx.graph.types import declared_dims
from mixq_onnx.graph.walk import attributes, subgraphs
from mixq_onnx.ops.cached_attention import GROUPED
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.generation.convert import from_builder, from_export, is_decoder
from mixq_onnx.passes.generation.int8_cache import quantize_caches, take_rounding
from mixq_onnx.passes.generation.last_token import LOGIT_ROWS, LOGITS
from mixq_onnx.passes.generation.long_rope import switch_limits
from mixq_onnx.plugins.onnxruntime.library import FILE_NAME
from mixq_onnx.storage.manifest import is_inside
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import naming

Config = dict[str, Any]

_INPUTS = {Role.IDS: "input_ids", Role.MASK: "attention_mask", Role.POSITIONS: "position_ids"}
_SAMPLING = "do_sample", "temperature", "top_k", "top_p", "repetition_penalty"
_PHI3_LIMIT = 4096  # When a text of that type of model passes this length, GenAI computes its cache anew.

_log = logging.getLogger("mixq_onnx")


def for_genai(model: Model, settings: Settings, given: Config | None, *, insists: bool) -> tuple[Model, Config | None]:
    """Return a decoder in the form in which GenAI runs it fastest, and a configuration with CUDA graphs on.

    `given` is the model's own configuration, if it has one. A decoder that can't be converted is refused if the caller
    `insists`, and otherwise stays as it is, with a warning.
    """
    try:
        editor = Editor(drop_wrong_shapes(prepare(model)))
        scales, source = take_rounding(editor), editor.settle()  # The check is exact only without it.
        converted, config = (from_builder(source), given) if given else _from_export(source, settings)
        sizes = cache_sizes(model, settings)
        if converted is not source and (fault := find_generating_fault(source, converted, sizes)):
            raise Declined(f"{FAILED}: {fault}")
    except Declined as reason:
        cure = f" To cure that, {reason.cure}." if reason.cure else ""
        if insists:
            raise MixQError(f"{model.name} can't be built for GenAI: {reason}.{cure}") from reason
        _log.warning("%s is built as it is, and not for fast generating: %s.%s", model.name, reason, cure)
        return model, given
    decoder, search = config["model"]["decoder"], config.get("search", {})
    if LOGIT_ROWS in (value.name for value in converted.inputs):
        decoder["inputs"][LOGIT_ROWS] = LOGIT_ROWS
    if search.get("past_present_share_buffer") and search.get("num_beams", 1) == 1:
        for options in _cuda_options(decoder):
            options["enable_cuda_graph"] = str(int(all(map(_can_be_captured, converted.proto.graph.node))))
    return quantize_caches(converted, scales), config


def _can_be_captured(node: NodeProto) -> bool:
    """ONNX Runtime runs a step several times to capture it, and a cache that slides would move in each of them."""
    return not any(subgraphs(node)) and not attributes(node).get("sliding_window_cache")


def generates(model: Model) -> bool:
    """Return whether a model is a decoder with a cache, for which it is worth trying `for_genai`."""
    return is_decoder(model) or is_paged(value.name for value in model.inputs)


def _from_export(source: Model, settings: Settings) -> tuple[Model, Config]:
    if not (most_tokens := settings.most_tokens()) or "eos_token_id" not in (generation := settings.generation()):
        raise Declined("no config.json gives its max_position_embeddings and its eos_token_id")
    converted = from_export(source, most_tokens)
    return converted, _configuration(converted, generation, most_tokens)


def _configuration(model: Model, generation: Mapping[str, Any], most_tokens: int) -> Config:
    nodes = [node for node in model.proto.graph.node if node.op_type == GROUPED]
    shapes = {value.name: declared_dims(value.type) for value in (*model.inputs, *model.proto.graph.output)}
    heads, (_, kv_heads, _, head_size) = attributes(nodes[0])["num_heads"], shapes[nodes[0].input[3]]
    inputs = {_INPUTS[role]: value.name for value in model.inputs if (role := role_of(value.name)) in _INPUTS}
    outputs = {"logits": LOGITS}
    for place, part in enumerate(("key", "value")):
        inputs[f"past_{part}_names"] = _numbered([node.input[3 + place] for node in nodes])
        outputs[f"present_{part}_names"] = _numbered([node.output[1 + place] for node in nodes])
    decoder = {
        "filename": MODEL_NAME,
        "session_options": {"custom_ops_library": FILE_NAME, "provider_options": [{"cuda": {}}]},
        "inputs": inputs,
        "outputs": outputs,
        "num_hidden_layers": len(nodes),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_size": head_size,
    }
    ends = generation["eos_token_id"]
    tokens = {"eos_token_id": ends, "pad_token_id": generation.get("pad_token_id", int(np.ravel(ends)[0]))}
    sizes = {"vocab_size": shapes[LOGITS][-1], "context_length": most_tokens}
    search = {name: generation[name] for name in _SAMPLING if name in generation}
    kind = "phi3" if _PHI3_LIMIT in switch_limits(model) else "decoder"
    return {
        "model": {"type": kind, **sizes, **tokens, "decoder": decoder},
        "search": {**search, "max_length": most_tokens, "past_present_share_buffer": True},
    }


def _numbered(names: Sequence[str]) -> str:
    """Return the pattern in which GenAI takes one name for each layer."""
    pattern = re.sub(r"\d+", "%d", names[0], count=1)
    if "%d" not in pattern or [pattern.replace("%d", str(layer)) for layer in range(len(names))] != list(names):
        raise Declined("its caches aren't numbered by layer")
    return pattern


def asks_for_cuda(graph: Config) -> bool:
    """Return whether a graph's entry in a configuration names the CUDA provider."""
    return bool(_cuda_options(graph))


def _cuda_options(graph: Config) -> list[Config]:
    providers = graph.get("session_options", {}).get("provider_options", ())
    return [options for provider in providers for name, options in provider.items() if name.lower() == "cuda"]


def adapt_configuration(path: Path, renamed: Mapping[str, str]) -> tuple[Config, dict[str, Model]]:
    """Return GenAI's configuration with our graphs and library in it, and its other graphs by name."""
    try:
        with naming(path, "read"):
            config = json.loads(path.read_bytes())
        graphs = [part for part in config["model"].values() if isinstance(part, dict) and "filename" in part]
        ours = [part for part in graphs if part["filename"] in renamed] or [config["model"]["decoder"]]
        others = [Path(part["filename"]).as_posix() for part in graphs if part not in ours]
        for part in ours:
            part["filename"] = renamed.get(part.get("filename", ""), MODEL_NAME)
            options = part.setdefault("session_options", {})
            options["custom_ops_library"] = FILE_NAME
            if not asks_for_cuda(part):
                options["provider_options"] = [{"cuda": {}}]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise MixQError(f"{path} is not a configuration of ONNX Runtime GenAI: {error!r}") from error
    if outside := [name for name in others if not is_inside(name)]:
        raise MixQError(f"{path} names a model outside its folder: {outside[0]}")
    return config, {name: load_model(path.parent / name) for name in others}
