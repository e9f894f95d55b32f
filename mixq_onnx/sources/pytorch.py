"""Exporting a checkpoint of `transformers`, with the files, inputs and outputs that Optimum expects."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from mixq_onnx.data.settings import Settings
from mixq_onnx.sources.checkpoints import Checkpoint
from mixq_onnx.sources.examples import Axes, Inputs, Tensors, make_inputs
from mixq_onnx.sources.loading import loaded
from mixq_onnx.sources.processors import media_inputs
from mixq_onnx.sources.tasks import CAPTIONS, FEATURES, GENERATION, MATCHING, SEQ2SEQ, SPEECH, VISION_LANGUAGE, Task
from mixq_onnx.sources.tracing import PYTORCH, TRANSFORMERS, Function, export_checked

_TOKENS = ("batch", "sequence")
_PARTS = ("key", "value")


def export_model(checkpoint: Checkpoint, task: Task, folder: Path) -> None:
    """Write the graphs in fp32, and a tokenizer.json where the checkpoint has its tokenizer in an older form."""
    with loaded(checkpoint, task) as model:
        for file, function in describe_graphs(model, task, checkpoint.settings).items():
            takes_text = not {"input_ids", "inputs_embeds"}.isdisjoint(function.inputs.axes)
            export_checked(function, folder / file, [PYTORCH, TRANSFORMERS] if takes_text else [TRANSFORMERS, PYTORCH])
    files = checkpoint.settings.files
    if "tokenizer.json" not in files and any(x.startswith("vocab.") or x.endswith(".model") for x in files):
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        if hasattr(tokenizer, "backend_tokenizer"):
            tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))


def describe_graphs(model: Any, task: Task, settings: Settings) -> dict[str, Function]:
    """Return what each graph of a model computes, by the name of its file."""
    if task in (SEQ2SEQ, SPEECH, CAPTIONS) and model.config.is_encoder_decoder:
        return _encoder_and_decoders(model, settings)
    if task in (VISION_LANGUAGE, CAPTIONS):
        return _vision_and_language(model, settings)
    return {"model.onnx": cached_decoder(model) if task is GENERATION else _single_pass(model, task, settings)}


def _main_inputs(model: Any, settings: Settings) -> Inputs:
    if model.main_input_name != "input_ids":
        return media_inputs(model, settings, model.main_input_name)
    takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
    has_types = takes_types and getattr(model.config, "type_vocab_size", 0) > 1
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if has_types else [])]
    return make_inputs(dict.fromkeys(names, _TOKENS), model)


def _single_pass(model: Any, task: Task, settings: Settings) -> Function:
    """Describe a model that runs once."""
    inputs = _main_inputs(model, settings)
    if task is MATCHING:
        inputs = _with_pictures(inputs, media_inputs(model, settings, "pixel_values"))
    taken = inspect.signature(model.forward).parameters
    if task is FEATURES and "decoder_input_ids" in taken and "input_ids" not in inputs.axes:
        model = model.get_encoder()  # The decoder of Whisper and its kin would need a text.
    options = {"return_dict": True, **({"use_cache": False} if "use_cache" in taken else {})}
    with torch.no_grad():
        result = model(**inputs.feeds[0], **options)
    names = [name for name in task.outputs if result.get(name) is not None]
    if not names:
        raise ValueError(f"{type(model).__name__} gives no {task.outputs[0]}")

    def call(model: Any, given: Tensors) -> list[Any]:
        result = model(**given, **options)
        return [result[name] for name in names]

    return Function(model, call, inputs, dict.fromkeys(names, ()))


def _with_pictures(texts: Inputs, pictures: Inputs) -> Inputs:
    """Join the inputs of a model that scores any number of texts against any number of pictures."""
    axes = {name: ("pictures", *shape[1:]) for name, shape in pictures.axes.items()}
    others = [pictures.feeds[1], pictures.feeds[2], pictures.feeds[0]]
    return Inputs({**texts.axes, **axes}, [text | other for text, other in zip(texts.feeds, others, strict=True)])


def cached_decoder(model: Any, takes_embeddings: bool = False) -> Function:
    """Describe a language model as one graph with a cache, which is empty in the first step."""
    inputs: dict[str, Axes] = {"input_ids": _TOKENS}
    if takes_embeddings:
        inputs = {"inputs_embeds": (*_TOKENS, model.get_input_embeddings().weight.shape[1])}
    inputs["attention_mask"] = ("batch", "total")
    if "position_ids" in inspect.signature(model.forward).parameters:
        inputs["position_ids"] = _TOKENS
    layers = model(input_ids=torch.ones(1, 2, dtype=torch.int64), use_cache=True).past_key_values
    past, present = _cache_axes("past_key_values", "", layers, "past"), _cache_axes("present", "", layers, "total")

    def call(model: Any, given: Tensors) -> list[Any]:
        cache = _cache([given.pop(name) for name in past])
        return [model(**given, past_key_values=cache, use_cache=True).logits, *_tensors(cache)]

    return Function(model, call, make_inputs(inputs | past, model), {"logits": _TOKENS, **present})


def _vision_and_language(model: Any, settings: Settings) -> dict[str, Function]:
    """Describe three graphs. Their user puts the features of the pictures among the embeddings of the tokens."""

    def embed(model: Any, given: Tensors) -> list[Any]:
        return [model.get_input_embeddings()(given["input_ids"])]

    def see(model: Any, given: Tensors) -> list[Any]:
        features = model.get_image_features(**given, return_dict=True).pooler_output
        return [features if torch.is_tensor(features) else features[0][None]]

    tokens, pictures = make_inputs({"input_ids": _TOKENS}, model), media_inputs(model, settings, "pixel_values")
    with torch.no_grad():
        is_split = not torch.is_tensor(model.get_image_features(**pictures.feeds[0], return_dict=True).pooler_output)
    pictures = pictures.first_rows() if is_split else pictures  # A list of results would fix their number.
    return {
        "vision_encoder.onnx": Function(model, see, pictures, {"image_features": ()}),
        "embed_tokens.onnx": Function(model, embed, tokens, {"inputs_embeds": ()}),
        "decoder_model_merged.onnx": cached_decoder(model, takes_embeddings=True),
    }


def _encoder_and_decoders(model: Any, settings: Settings) -> dict[str, Function]:
    """Describe the encoder, the decoder's first step, and its later steps."""
    inputs = _main_inputs(model, settings)
    is_text = "input_ids" in inputs.axes
    inputs = inputs.only(["input_ids", "attention_mask"] if is_text else [model.main_input_name])

    def encode(model: Any, given: Tensors) -> list[Any]:
        return [model.get_encoder()(**given).last_hidden_state]

    with torch.no_grad():
        _, length, width = encode(model, inputs.feeds[0])[0].shape
    if any(isinstance(axis, str) for axis in inputs.axes[model.main_input_name][1:]):
        length = "sequence"
    masks: dict[str, Axes] = {"encoder_attention_mask": _TOKENS} if is_text else {}

    def decode(given: Tensors, hidden: Any, cache: Any) -> Any:
        mask = {"attention_mask": given["encoder_attention_mask"]} if masks else {}
        encoded, ids = transformers.modeling_outputs.BaseModelOutput(hidden), given["input_ids"]
        return model(encoder_outputs=encoded, decoder_input_ids=ids, past_key_values=cache, use_cache=True, **mask)

    probe = {name: torch.ones(1, 2, dtype=torch.int64) for name in ("input_ids", *masks)}
    caches = decode(probe, torch.zeros(1, 2, width), None).past_key_values
    own, cross = caches.self_attention_cache, caches.cross_attention_cache
    past = _cache_axes("past_key_values", ".decoder", own, "past")
    kept = _cache_axes("past_key_values", ".encoder", cross, length)
    present = _cache_axes("present", ".decoder", own, "total")

    def first(_: Any, given: Tensors) -> list[Any]:
        result = decode(given, given["encoder_hidden_states"], None)
        cache = result.past_key_values
        return [result.logits, *_by_layer(_tensors(cache.self_attention_cache), _tensors(cache.cross_attention_cache))]

    def later(_: Any, given: Tensors) -> list[Any]:
        own, cross = (_cache([given[name] for name in names]) for names in (past, kept))
        keys = cross.layers[0].keys  # With a cache, the model reads only the shape of the encoder's result.
        hidden = keys.new_zeros(keys.shape[0], keys.shape[2], width)
        return [decode(given, hidden, transformers.EncoderDecoderCache(own, cross)).logits, *_tensors(own)]

    hidden: dict[str, Axes] = {"input_ids": ("batch", "target"), "encoder_hidden_states": ("batch", length, width)}
    outputs = ["logits", *_by_layer([*present], [*_cache_axes("present", ".encoder", cross, length)])]
    step = {"input_ids": ("batch", 1), **masks, **dict(_by_layer([*past.items()], [*kept.items()]))}
    return {
        "encoder_model.onnx": Function(model, encode, inputs, {"last_hidden_state": ()}),
        "decoder_model.onnx": Function(model, first, make_inputs(hidden | masks, model), dict.fromkeys(outputs, ())),
        "decoder_with_past_model.onnx": Function(model, later, make_inputs(step, model), {"logits": (), **present}),
    }


def _by_layer(own: Sequence[Any], cross: Sequence[Any]) -> list[Any]:
    """Interleave two lists of keys and values as Optimum does, which goes by their order."""
    return [item for at in range(0, len(own), 2) for item in (*own[at : at + 2], *cross[at : at + 2])]


def _cache_axes(prefix: str, side: str, example: Any, length: str | int) -> dict[str, Axes]:
    for number, layer in enumerate(example.layers):
        if not torch.is_tensor(getattr(layer, "keys", None)):
            raise ValueError(
                f"its layer {number} caches no keys and values. "
                "The recurrent state of Mamba or of linear attention can't be exported"
            )
    return {
        f"{prefix}.{number}{side}.{part}": ("batch", tensor.shape[1], length, tensor.shape[3])
        for number, layer in enumerate(example.layers)
        for part, tensor in zip(_PARTS, (layer.keys, layer.values), strict=True)
    }


def _cache(tensors: Sequence[Any]) -> Any:
    return transformers.DynamicCache(zip(tensors[::2], tensors[1::2], strict=True))


def _tensors(cache: Any) -> list[Any]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
