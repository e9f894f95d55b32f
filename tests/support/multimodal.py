"""Tiny vision-language models, as onnx-community and ONNX Runtime GenAI lay them out."""

import numpy as np
from PIL import Image
from support.feeds import WORDS
from support.folders import WIDTH, cached_decoder, embedded, genai_config, save_folder, tokens
from support.graphs import Builder, info

SIDE = 8
EMBEDDINGS = ["batch", "length", WIDTH]
PREPROCESSOR = {"image_processor_type": "ViTImageProcessor", "size": SIDE}


def embedding_graph(*features):
    """GenAI's also takes the features of pictures and of sound. Here a sum stands in for merging them."""
    b = Builder(seed=2)
    sums = [b.op("ReduceSum", name, b.ints([0])) for name in features]
    b.op("Sum", embedded(b), *sums, out="inputs_embeds")
    inputs = {"input_ids": tokens("input_ids")} | {name: [f"{name}_rows", WIDTH] for name in features}
    return b.model(inputs, {"inputs_embeds": EMBEDDINGS})


def media_graph(name="pixel_values", shape=(3, SIDE, SIDE), result="image_features"):
    b, width = Builder(seed=3), int(np.prod(shape))
    hidden = b.op("Tanh", b.linear(b.op("Flatten", name), width, WIDTH, name="perceive"))
    b.op("Tanh", b.linear(hidden, WIDTH, WIDTH, name="perceive_again"), out=result)
    return b.model({name: ["batch", *shape]}, {result: ["batch", WIDTH]})


def merged_decoder(position_axes=(), cross=False):
    """Return a decoder with an If, whose cache is the embeddings so far. With `cross` it reads an encoder too."""
    top, results = Builder(), {"logits": ["batch", "length", len(WORDS)], "present.0.key": ["batch", "all", WIDTH]}
    branches = {}
    for name, past in (("then_branch", ["past_key_values.0.key"]), ("else_branch", [])):
        b = top.scope()
        b.random = np.random.default_rng(1)
        present = b.op("Concat", *past, "inputs_embeds", axis=1, out="present.0.key")
        means = [b.op("ReduceMean", x, axes=[1]) for x in (present, *(["encoder_hidden_states"] if cross else []))]
        mixed = b.op("Tanh", b.linear(b.op("Sum", "inputs_embeds", *means), WIDTH, WIDTH, name=f"mix_{name}"))
        b.linear(mixed, WIDTH, len(WORDS), out="logits")
        branches[name] = b.graph({}, results)
    top.op("If", "use_cache_branch", out=[*results], **branches)
    inputs = {
        "inputs_embeds": EMBEDDINGS,
        "position_ids": info("position_ids", [*position_axes, "batch", "length"], np.int64),
        "past_key_values.0.key": ["batch", "past", WIDTH],
        "use_cache_branch": info("use_cache_branch", [1], bool),
    }
    return top.model(inputs | ({"encoder_hidden_states": ["batch", "source", WIDTH]} if cross else {}), results)


def embeddings_encoder():
    b = Builder(seed=4)
    b.op("Tanh", b.linear("inputs_embeds", WIDTH, WIDTH), out="last_hidden_state")
    inputs = {"inputs_embeds": EMBEDDINGS, "attention_mask": tokens("attention_mask")}
    return b.model(inputs, {"last_hidden_state": EMBEDDINGS})


def community_folder(folder, decoder=None, **others):
    graphs = {
        "embed_tokens": embedding_graph(),
        "vision_encoder": media_graph(),
        "decoder_model_merged": decoder or cached_decoder(takes_embeddings=True),
        **others,
    }
    files = {f"onnx/{name}{suffix}.onnx": graph for name, graph in graphs.items() for suffix in ("", "_fp16")}
    return save_folder(folder, files, preprocessor_config=PREPROCESSOR, config={"decoder_start_token_id": 2})


def genai_folder(folder, pattern="tiny-{}.onnx", speech=False):
    graphs = {
        "embedding": embedding_graph("image_features", *(["audio_features"] if speech else [])),
        "vision": media_graph(),
        **({"speech": media_graph("audio_embeds", (32,), "audio_features")} if speech else {}),
    }
    parts = {part: {"filename": pattern.format(part)} for part in graphs}
    config = genai_config("phi4mm" if speech else "phi3v", pattern.format("text"), **parts)
    files = {pattern.format(part): x for part, x in (graphs | {"text": cached_decoder(takes_embeddings=True)}).items()}
    return save_folder(folder, files, genai_config=config, preprocessor_config=PREPROCESSOR)


def save_pictures(folder, seed=0):
    folder.mkdir(exist_ok=True)
    for index, pixels in enumerate(np.random.default_rng(seed).integers(0, 256, (3, SIDE, SIDE, 3), np.uint8)):
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return folder
