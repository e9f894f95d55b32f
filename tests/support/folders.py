"""Tiny models in folders, laid out as Optimum and ONNX Runtime GenAI write them."""

import json

import numpy as np
import onnx
from onnx import helper
from support.feeds import WORDS, save_tokenizer
from support.graphs import Builder, info

WIDTH, HEADS = 64, 2
TEXT = "a b c d e f\ng h i j\nb d f h j a\nc c e\n"


def tokens(name, length="length"):
    return info(name, ["batch", length], np.int64)


def embedded(b, ids="input_ids"):
    return b.op("Gather", b.constant(b.values(len(WORDS), WIDTH) * 5), ids)


def save_folder(folder, graphs, **configs):
    folder.mkdir(parents=True, exist_ok=True)
    for name, model in graphs.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        onnx.save(model, folder / name)
    for name, config in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    save_tokenizer(folder)
    return folder


def encoder(seed=0):
    b = Builder(seed=seed)
    b.op("Tanh", b.linear(embedded(b), WIDTH, WIDTH, name="encode"), out="last_hidden_state")
    inputs = {name: tokens(name) for name in ("input_ids", "attention_mask")}
    return b.model(inputs, {"last_hidden_state": ["batch", "length", WIDTH]})


def _cache(length):
    return ["batch", HEADS, length, WIDTH // HEADS]


def _step(b, cached):
    """Add a decoder step, whose logits depend on the means of its own and of the encoder's keys."""
    b.random = np.random.default_rng(1)  # so that every step has the same weights
    x, own_weight, cross_weight = embedded(b), b.weight(WIDTH, WIDTH), b.weight(WIDTH, WIDTH)

    def keys(x, weight, name, **options):
        split = b.op("Reshape", b.op("MatMul", x, weight, name=name), b.ints([0, 0, HEADS, -1]))
        return b.op("Transpose", split, perm=[0, 2, 1, 3], **options)

    def mean(cache):
        return b.op("Reshape", b.op("ReduceMean", cache, axes=[2]), b.ints([0, 1, WIDTH]))

    past = ["past_key_values.0.decoder.key"] if cached else []
    own = b.op("Concat", *past, keys(x, own_weight, "own"), axis=2, out="present.0.decoder.key")
    cross = "past_key_values.0.encoder.key"
    if not cached:
        cross = keys("encoder_hidden_states", cross_weight, "cross", out="present.0.encoder.key")
    mixed = b.op("Tanh", b.linear(b.op("Sum", x, mean(own), mean(cross)), WIDTH, WIDTH, name="mix"))
    b.linear(mixed, WIDTH, len(WORDS), out="logits")


def encoder_decoder(folder):
    first = {"input_ids": tokens("input_ids"), "encoder_hidden_states": ["batch", "source", WIDTH]}
    caches = {"past_key_values.0.decoder.key": _cache("past"), "past_key_values.0.encoder.key": _cache("source")}
    results = {"logits": ["batch", "length", len(WORDS)], "present.0.decoder.key": _cache("all")}
    all_results = results | {"present.0.encoder.key": _cache("source")}
    start, later, top = Builder(), Builder(), Builder()
    then, otherwise = top.scope(), top.scope()
    for b, cached in ((start, False), (later, True), (then, True), (otherwise, False)):
        _step(b, cached)
    then.op("Identity", then.constant(np.zeros((0, HEADS, 1, WIDTH // HEADS), np.float32)), out="present.0.encoder.key")
    branches = {"then_branch": then.graph({}, all_results), "else_branch": otherwise.graph({}, all_results)}
    top.op("If", "use_cache_branch", out=list(all_results), **branches)
    switch = {"use_cache_branch": info("use_cache_branch", [1], bool)}
    graphs = {
        "encoder_model.onnx": encoder(),
        "decoder_model.onnx": start.model(first, all_results),
        "decoder_with_past_model.onnx": later.model({"input_ids": tokens("input_ids")} | caches, results),
        "decoder_model_merged.onnx": top.model(first | caches | switch, all_results),
    }
    return save_folder(folder, graphs, config={"decoder_start_token_id": 2})


def cached_decoder(takes_embeddings=False):
    """Return a decoder whose cache leaves its head size open."""
    b, cache = Builder(), ["batch_size", HEADS, "past_sequence_length", "kv_cache_dim"]
    past, present = ([f"{prefix}.0.{part}" for part in ("key", "value")] for prefix in ("past_key_values", "present"))
    total = b.op("Cast", b.op("Gather", b.op("Shape", "attention_mask"), b.ints(1)), to=6)
    last = b.op("Cast", b.op("Sub", b.op("ReduceSum", "attention_mask", b.ints([1]), keepdims=0), b.ints(1)), to=6)
    x = "inputs_embeds" if takes_embeddings else embedded(b)
    qkv, heads = b.linear(x, WIDTH, 3 * WIDTH), {"num_heads": HEADS, "kv_num_heads": HEADS}
    b.op(
        "GroupQueryAttention", qkv, "", "", *past, last, total, out=["seen", *present], domain="com.microsoft", **heads
    )
    b.linear(b.op("Tanh", b.linear("seen", WIDTH, WIDTH)), WIDTH, len(WORDS), out="logits")
    inputs = {x: ["batch", "length", WIDTH]} if takes_embeddings else {"input_ids": tokens("input_ids")}
    inputs["attention_mask"] = tokens("attention_mask", "total")
    outputs = {"logits": ["batch", "length", len(WORDS)]} | dict.fromkeys(present, (None, HEADS, None, None))
    model = b.model(inputs | dict.fromkeys(past, cache), outputs)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def genai_config(kind="llama", filename="model.onnx", **parts):
    decoder = {
        "filename": filename,
        "session_options": {"provider_options": []},
        "inputs": {"past_key_names": "past_key_values.%d.key", "past_value_names": "past_key_values.%d.value"},
        "outputs": {"present_key_names": "present.%d.key", "present_value_names": "present.%d.value"},
        **{"head_size": WIDTH // HEADS, "hidden_size": WIDTH, "num_hidden_layers": 1},
        **{"num_attention_heads": HEADS, "num_key_value_heads": HEADS},
    }
    sizes = {"context_length": 64, "vocab_size": len(WORDS), "eos_token_id": 1, "pad_token_id": 1}
    return {"model": {"type": kind, "decoder": decoder, **parts, **sizes}, "search": {"max_length": 12}}


def genai_decoder(folder):
    return save_folder(folder, {"model.onnx": cached_decoder()}, genai_config=genai_config())
