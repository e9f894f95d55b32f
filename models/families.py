"""The example transformers: where each comes from, and the inputs and outputs of its export."""

from dataclasses import dataclass, field, replace
from typing import Any

Axes = tuple[str | int, ...]
"""A shape: a name for each dynamic dimension and a size for each fixed one."""

_TOKENS = ("batch", "sequence")
_TARGET = ("batch", "target")
_TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_TINY_LLAMA = _TINY | {"num_key_value_heads": 2, "vocab_size": 256}


@dataclass(frozen=True)
class Family:
    repository: str
    architecture: str
    """The class in `transformers`."""
    inputs: dict[str, Axes]
    output: str
    tiny: dict[str, Any]
    """The configuration of a randomly initialised model that exports in seconds."""
    cache: bool = False
    """Whether the export also takes `past_key_values.*` and gives `present.*`."""
    options: dict[str, Any] = field(default_factory=dict)
    """Fixed arguments of `forward`."""


FAMILIES = {
    "bert": Family(
        "google-bert/bert-base-uncased",
        "BertModel",
        {"input_ids": _TOKENS, "attention_mask": _TOKENS, "token_type_ids": _TOKENS},
        "last_hidden_state",
        _TINY | {"vocab_size": 256},
    ),
    "gpt2": Family(
        "openai-community/gpt2",
        "GPT2LMHeadModel",
        {"input_ids": _TOKENS, "attention_mask": _TOKENS},
        "logits",
        {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0},
        options={"use_cache": False},
    ),
    "smollm2": Family(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "LlamaForCausalLM",
        {"input_ids": _TOKENS, "attention_mask": _TOKENS},
        "logits",
        _TINY_LLAMA,
        options={"use_cache": False},
    ),
    "smollm2-cache": Family(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "LlamaForCausalLM",
        {"input_ids": _TOKENS, "attention_mask": ("batch", "total"), "position_ids": _TOKENS},
        "logits",
        _TINY_LLAMA,
        cache=True,
        options={"use_cache": True},
    ),
    "t5": Family(
        "google-t5/t5-small",
        "T5ForConditionalGeneration",
        {"input_ids": _TOKENS, "attention_mask": _TOKENS, "decoder_input_ids": _TARGET},
        "logits",
        {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 2, "num_heads": 4, "vocab_size": 256},
        options={"use_cache": False},
    ),
    "vit": Family(
        "google/vit-base-patch16-224",
        "ViTForImageClassification",
        {"pixel_values": ("batch", 3, 224, 224)},
        "logits",
        _TINY | {"patch_size": 56, "num_labels": 10},
    ),
    "whisper": Family(
        "openai/whisper-tiny",
        "WhisperForConditionalGeneration",
        # Without a decoder mask the model calls torch.diff, which the TorchScript exporter lacks.
        {"input_features": ("batch", 80, 3000), "decoder_input_ids": _TARGET, "decoder_attention_mask": _TARGET},
        "logits",
        {"d_model": 64, "vocab_size": 256, "suppress_tokens": None, "begin_suppress_tokens": None}
        | {f"{side}_layers": 1 for side in ("encoder", "decoder")}
        | {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")}
        | {f"{side}_ffn_dim": 128 for side in ("encoder", "decoder")}
        | {f"{token}_token_id": 0 for token in ("pad", "bos", "eos", "decoder_start")},
        options={"use_cache": False},
    ),
}

FURTHER = {
    "smollm2-360m": replace(FAMILIES["smollm2"], repository="HuggingFaceTB/SmolLM2-360M-Instruct"),
    "distilgpt2": replace(FAMILIES["gpt2"], repository="distilbert/distilgpt2"),
    "pythia": replace(FAMILIES["smollm2"], repository="EleutherAI/pythia-160m", architecture="GPTNeoXForCausalLM"),
    "flan-t5": replace(FAMILIES["t5"], repository="google/flan-t5-small"),
    "modernbert": Family(
        "answerdotai/ModernBERT-base",
        "ModernBertForMaskedLM",
        {"input_ids": _TOKENS, "attention_mask": _TOKENS},
        "logits",
        _TINY,
    ),
}
"""These are here for the accuracy benchmark, so that no default is fitted to a few models."""
