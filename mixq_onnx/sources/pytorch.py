"""Exporting a checkpoint of `transformers`, with the files, inputs and outputs that Optimum expects."""

import inspect
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnxscript  # noqa: F401  The exporter needs it, and should not find that out after loading the model.
import torch
import transformers

from mixq_onnx.data.settings import Settings
from mixq_onnx.sources.tracing import Axes, trace
from mixq_onnx.support.errors import MixQError

_TOKENS = ("batch", "sequence")
_PARTS = ("key", "value")


def export_checkpoint(checkpoint: Path, folder: Path, name: str) -> None:
    """Write the graphs in fp32, and a tokenizer.json where the checkpoint has its tokenizer in an older form."""
    try:
        with _quiet():
            model = _load(checkpoint)
            if model.config.is_encoder_decoder and model.can_generate():
                _export_encoder_decoder(model, folder)
            elif model.can_generate() and getattr(model.config, "is_decoder", True):
                export_decoder(model, folder / "model.onnx")
            else:
                _export_encoder(model, _main_inputs(model), folder / "model.onnx")
            files = Settings.within(checkpoint).files
            if "tokenizer.json" not in files and any(x.startswith("vocab.") or x.endswith(".model") for x in files):
                tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=False)
                if hasattr(tokenizer, "backend_tokenizer"):
                    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    except (ModuleNotFoundError, MemoryError):
        raise
    except Exception as error:  # Tracing runs the model's own code, which may raise anything.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise MixQError(f"{name} can't be exported: {cause}\nExport it with Optimum, and name that folder.") from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Both libraries print advice that is meant for a model's authors."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _load(checkpoint: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    name = next(iter(config.architectures or ()), "AutoModel")
    architecture = getattr(transformers, name)
    if name != "AutoModel" and not issubclass(architecture, transformers.PreTrainedModel):
        raise ValueError(f"{name} is no model of transformers")
    options = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
    model, loading = architecture.from_pretrained(checkpoint, dtype=torch.float32, **options)
    # A bare encoder's pooler is often left out of a checkpoint, and is not exported.
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler.")):
        raise ValueError(f"its weights lack {missing[0]}, which would be random")
    return model.eval()


def _main_inputs(model: Any) -> dict[str, Axes]:
    config, name = model.config, model.main_input_name
    if name == "pixel_values":
        size = config.image_size
        return {name: ("batch", config.num_channels, *((size, size) if isinstance(size, int) else size))}
    if name == "input_features":
        return {name: ("batch", config.num_mel_bins, 2 * config.max_source_positions)}
    if name == "input_values":
        return {name: ("batch", "samples")}
    takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
    has_types = takes_types and getattr(config, "type_vocab_size", 0) > 1
    return dict.fromkeys([name, "attention_mask", *(["token_type_ids"] if has_types else [])], _TOKENS)


def _export_encoder(model: Any, inputs: dict[str, Axes], path: Path) -> None:
    """Export a model that runs once, with its logits, or its hidden states if it has no head."""
    spans = type(model).__name__.endswith("ForQuestionAnswering")
    is_bare = model.base_model is model
    names = ("last_hidden_state",) if is_bare else ("start_logits", "end_logits") if spans else ("logits",)

    def call(model: Any, given: dict[str, Any]) -> list[Any]:
        result = model(**given, return_dict=True)
        return [result[name] for name in names]

    trace(model, call, inputs, dict.fromkeys(names, ()), path)


def export_decoder(model: Any, path: Path, exporter: str = "dynamo") -> None:
    """Export a language model as one graph with a cache, which is empty in the first step."""
    inputs: dict[str, Axes] = {"input_ids": _TOKENS, "attention_mask": ("batch", "total")}
    if "position_ids" in inspect.signature(model.forward).parameters:
        inputs["position_ids"] = _TOKENS
    layers = model(input_ids=torch.ones(1, 2, dtype=torch.int64), use_cache=True).past_key_values
    past, present = _cache_axes("past_key_values", "", layers, "past"), _cache_axes("present", "", layers, "total")

    def call(model: Any, given: dict[str, Any]) -> list[Any]:
        cache = _cache([given.pop(name) for name in past])
        return [model(**given, past_key_values=cache, use_cache=True).logits, *_tensors(cache)]

    trace(model, call, inputs | past, {"logits": _TOKENS, **present}, path, exporter)


def _export_encoder_decoder(model: Any, folder: Path) -> None:
    """Export the encoder, the decoder's first step, and its later steps."""
    inputs = {name: axes for name, axes in _main_inputs(model).items() if name != "token_type_ids"}

    def encode(model: Any, given: dict[str, Any]) -> list[Any]:
        return [model.get_encoder()(**given).last_hidden_state]

    trace(model, encode, inputs, {"last_hidden_state": ()}, folder / "encoder_model.onnx")
    length = "sequence" if "attention_mask" in inputs else model.config.max_source_positions
    masks: dict[str, Axes] = {"encoder_attention_mask": _TOKENS} if "attention_mask" in inputs else {}
    width = model.config.hidden_size

    def decode(given: dict[str, Any], hidden: Any, cache: Any) -> Any:
        mask = {"attention_mask": given["encoder_attention_mask"]} if masks else {}
        ids = given["input_ids"]
        return model(encoder_outputs=(hidden,), decoder_input_ids=ids, past_key_values=cache, use_cache=True, **mask)

    probe = {name: torch.ones(1, 2, dtype=torch.int64) for name in ("input_ids", *masks)}
    caches = decode(probe, torch.zeros(1, 2, width), None).past_key_values
    own, cross = caches.self_attention_cache, caches.cross_attention_cache
    past = _cache_axes("past_key_values", ".decoder", own, "past")
    kept = _cache_axes("past_key_values", ".encoder", cross, length)
    present = _cache_axes("present", ".decoder", own, "total")

    def first(_: Any, given: dict[str, Any]) -> list[Any]:
        result = decode(given, given["encoder_hidden_states"], None)
        cache = result.past_key_values
        return [result.logits, *_by_layer(_tensors(cache.self_attention_cache), _tensors(cache.cross_attention_cache))]

    def later(_: Any, given: dict[str, Any]) -> list[Any]:
        own, cross = (_cache([given[name] for name in names]) for names in (past, kept))
        keys = cross.layers[0].keys  # With a cache, the model reads only the shape of the encoder's result.
        hidden = keys.new_zeros(keys.shape[0], keys.shape[2], width)
        return [decode(given, hidden, transformers.EncoderDecoderCache(own, cross)).logits, *_tensors(own)]

    hidden: dict[str, Axes] = {"input_ids": ("batch", "target"), "encoder_hidden_states": ("batch", length, width)}
    outputs = ["logits", *_by_layer([*present], [*_cache_axes("present", ".encoder", cross, length)])]
    trace(model, first, hidden | masks, dict.fromkeys(outputs, ()), folder / "decoder_model.onnx")
    step = {"input_ids": ("batch", 1), **masks, **dict(_by_layer([*past.items()], [*kept.items()]))}
    trace(model, later, step, {"logits": (), **present}, folder / "decoder_with_past_model.onnx")


def _by_layer(own: Sequence[Any], cross: Sequence[Any]) -> list[Any]:
    """Interleave two lists of keys and values as Optimum does, which goes by their order."""
    return [item for at in range(0, len(own), 2) for item in (*own[at : at + 2], *cross[at : at + 2])]


def _cache_axes(prefix: str, side: str, example: Any, length: str | int) -> dict[str, Axes]:
    return {
        f"{prefix}.{number}{side}.{part}": ("batch", tensor.shape[1], length, tensor.shape[3])
        for number, layer in enumerate(example.layers)
        for part, tensor in zip(_PARTS, (layer.keys, layer.values), strict=True)
    }


def _cache(tensors: Sequence[Any]) -> Any:
    return transformers.DynamicCache(zip(tensors[::2], tensors[1::2], strict=True))


def _tensors(cache: Any) -> list[Any]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
