"""Tiny checkpoints with random weights, and folders of sentence-transformers around them."""

import json

import torch
import transformers
from support.feeds import CLS, PAD, SEP, WORDS, save_tokenizer

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT_SIZES = SIZES | {"vocab_size": len(WORDS), "pad_token_id": PAD, "bos_token_id": CLS, "eos_token_id": SEP}
DECODER_SIZES = TEXT_SIZES | {"num_key_value_heads": 1, "head_dim": 32}
SENTENCES = ["a b c", "j i h g f e d", "e", "b b a d", "c j"]


def save_checkpoint(folder, architecture, padding_side="right", **config):
    """Weights are larger than usual, so that every sentence gets an embedding of its own."""
    torch.manual_seed(0)
    architecture = getattr(transformers, architecture)
    model = architecture(architecture.config_class(initializer_range=0.1, **config)).eval()
    model.save_pretrained(folder)
    save_tokenizer(folder)
    names = ["input_ids", "attention_mask"]
    settings = {"pad_token": "[PAD]", "padding_side": padding_side, "model_input_names": names}
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"} | settings))
    return model


def save_modules(folder, *modules):
    """Write modules of sentence-transformers after the folder's transformer."""
    entries = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, module in enumerate(modules, 1):
        kind = type(module)
        path = f"{index}_{kind.__name__}"
        (folder / path).mkdir()
        module.save(str(folder / path))
        entries.append({"idx": index, "name": str(index), "path": path, "type": f"{kind.__module__}.{kind.__name__}"})
    (folder / "modules.json").write_text(json.dumps(entries))


def save_sentence_model(folder, architecture, pooling):
    """Write a transformer with pooling, a Dense layer and normalizing."""
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

    is_decoder = pooling == "lasttoken"
    save_checkpoint(
        folder, architecture, "left" if is_decoder else "right", **DECODER_SIZES if is_decoder else TEXT_SIZES
    )
    save_modules(folder, Pooling(64, pooling), Dense(64, 96), Normalize())
    return folder
