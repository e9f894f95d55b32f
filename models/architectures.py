"""Public architectures at their real sizes, which `mixq bench --suite model` saves with random weights and times."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mixq_onnx.data import Feed

_SHORTEST = 8
ORDINARY_IDS = 1000, 20_000  # Every vocabulary here has these, and none of them is a special token.
_NOISE = 0.02
_DEPTHS = "num_hidden_layers", "num_layers", "encoder_layers"


class Case(NamedTuple):
    batch: int
    tokens: int
    uneven: bool = False
    """Whether the lengths go evenly from `tokens` down to 8, with padding on the right."""

    def __str__(self) -> str:
        return f"{self.batch}x{self.tokens}{'-uneven' if self.uneven else ''}"


@dataclass(frozen=True)
class Architecture:
    """A model of text. The subclasses take other inputs."""

    class_name: str
    width: int
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Where its configuration differs from the class's default."""
    cases: tuple[Case, ...] = Case(1, 128), Case(32, 256), Case(32, 256, uneven=True)
    windowed_cases: tuple[Case, ...] = ()
    """The cases that are far longer than its attention's window, for which PyTorch also gets to try FlexAttention."""
    keeps_padding: bool = False
    """Whether `--remove-padding` refuses it."""

    def with_layers(self, most: int) -> "Architecture":
        depths = {key: min(self.settings[key], most) for key in _DEPTHS if key in self.settings}
        return replace(self, settings={**self.settings, **depths})

    def save(self, folder: Path, device: str) -> None:
        """Write a checkpoint in fp16, with random weights that are drawn on `device`."""
        import torch

        torch.manual_seed(0)
        with torch.device(device), torch.no_grad():
            model = self.construct()
            for weight in model.parameters():
                if weight.ndim == 1:  # An exporter could drop a bias of zeros, which no trained model has.
                    weight += _NOISE * torch.randn_like(weight)
        model.half().save_pretrained(folder)

    def construct(self) -> Any:
        """Return the PyTorch model, with the weights that its class starts with."""
        return getattr(import_module("transformers"), self.class_name)(self._configuration())

    def save_configuration(self, folder: Path) -> None:
        self._configuration().save_pretrained(folder)

    def _configuration(self) -> Any:
        model_class = getattr(import_module("transformers"), self.class_name)
        return model_class.config_class(**self.settings, architectures=[self.class_name])

    def feed(self, case: Case, seed: int = 0) -> Feed:
        """Return every input that a model of this kind may have."""
        ids = np.random.default_rng(seed).integers(*ORDINARY_IDS, (case.batch, case.tokens))
        lengths = np.linspace(case.tokens, _SHORTEST if case.uneven else case.tokens, case.batch).round()
        mask = np.arange(case.tokens) < lengths[:, None]
        return {"input_ids": ids, "attention_mask": mask.astype(ids.dtype), "token_type_ids": np.zeros_like(ids)}

    def sample(self) -> Feed:
        """Return a small feed to calibrate with."""
        return self.feed(Case(2, 64), seed=1)


@dataclass(frozen=True)
class Media(Architecture):
    """A model of pictures or sound, whose one input has a fixed size."""

    input_name: str = "pixel_values"
    input_shape: tuple[int, ...] = 3, 224, 224

    def feed(self, case: Case, seed: int = 0) -> Feed:
        return _normal({self.input_name: (case.batch, *self.input_shape)}, seed)

    def sample(self) -> Feed:
        return self.feed(self.cases[0], seed=1)


@dataclass(frozen=True)
class Flux(Architecture):
    """A step of denoising. A case's tokens are the patches of a square picture, and an eighth as many are text."""

    def construct(self) -> Any:
        return getattr(import_module("diffusers"), self.class_name)(**self.settings)

    def feed(self, case: Case, seed: int = 0) -> Feed:
        batch, patches, words = case.batch, case.tokens, case.tokens // 8
        shapes = {
            "hidden_states": (batch, patches, 64),
            "encoder_hidden_states": (batch, words, 4096),
            "pooled_projections": (batch, 768),
        }
        places = np.stack([np.zeros(patches), *np.divmod(np.arange(patches), round(patches**0.5))], 1)
        others = {"timestep": np.full(batch, 0.5), "img_ids": places, "txt_ids": np.zeros((words, 3))}
        return _normal(shapes, seed) | {name: array.astype(np.float32) for name, array in others.items()}


def _normal(shapes: Mapping[str, tuple[int, ...]], seed: int) -> Feed:
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def _sizes(layers: int, width: int, heads: int, intermediate: int, **more: Any) -> tuple[int, dict[str, Any]]:
    sizes = {"hidden_size": width, "num_attention_heads": heads, "intermediate_size": intermediate}
    return width, {"num_hidden_layers": layers, **sizes, **more}


_BASE, _LARGE, _LONG = (12, 768, 12, 3072), (24, 1024, 16, 4096), Case(2, 8192)
_DEBERTA_V3: dict[str, Any] = {
    "relative_attention": True,
    "position_buckets": 256,
    "pos_att_type": ["p2c", "c2p"],
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "position_biased_input": False,
}
_EMBEDDING_GEMMA = {
    "vocab_size": 262_144,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
    "max_position_embeddings": 2048,
    "use_bidirectional_attention": True,
}
_WHISPER_SMALL = {
    **{"d_model": 768, "encoder_layers": 12, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072},
    **{"decoder_layers": 1, "decoder_attention_heads": 12},  # The decoder is neither exported nor timed.
}

ARCHITECTURES: dict[str, Architecture] = {
    "bert-base": Architecture("BertModel", *_sizes(*_BASE)),
    "xlm-r-large": Architecture(
        "XLMRobertaModel", *_sizes(*_LARGE, vocab_size=250_002, max_position_embeddings=514, type_vocab_size=1)
    ),
    "vit-large": Media("ViTModel", *_sizes(*_LARGE), cases=(Case(1, 197), Case(32, 197))),
    "mpnet-base": Architecture("MPNetModel", *_sizes(*_BASE, max_position_embeddings=514)),
    "modernbert-base": Architecture(
        "ModernBertModel", *_sizes(22, 768, 12, 1152), cases=(*Architecture.cases, _LONG), windowed_cases=(_LONG,)
    ),
    "qwen3-embedding": Architecture(
        "Qwen3Model", *_sizes(28, 1024, 16, 3072, vocab_size=151_669, num_key_value_heads=8, head_dim=128)
    ),
    "flux-blocks": Flux("FluxTransformer2DModel", 3072, {"num_layers": 1, "num_single_layers": 1}, (Case(1, 4096),)),
    "deberta-v3-base": Architecture("DebertaV2Model", *_sizes(*_BASE, **_DEBERTA_V3), keeps_padding=True),
    "embeddinggemma": Architecture("Gemma3TextModel", *_sizes(24, 768, 3, 1152, **_EMBEDDING_GEMMA)),
    "siglip-base": Media(
        "SiglipVisionModel", *_sizes(*_BASE, vision_use_head=False), cases=(Case(1, 196), Case(32, 196))
    ),
    "whisper-small": Media(
        "WhisperModel",
        768,
        _WHISPER_SMALL,
        cases=(Case(1, 1500), Case(8, 1500)),
        input_name="input_features",
        input_shape=(80, 3000),
    ),
}

_LLAMA_3: dict[str, Any] = {"vocab_size": 128_256, "num_key_value_heads": 8, "max_position_embeddings": 8192}
_LLAMA_3["initializer_range"] = 0.003  # With the usual weights, so many random layers would blow any rounding up.
_QWEN_3 = _LLAMA_3 | {"vocab_size": 151_936, "head_dim": 128, "eos_token_id": 2, "bos_token_id": 1}

LANGUAGE_MODELS = {
    "llama-8b": Architecture("LlamaForCausalLM", *_sizes(32, 4096, 32, 14336, **_LLAMA_3, head_dim=128)),
    "llama-1b": Architecture(
        "LlamaForCausalLM", *_sizes(16, 2048, 32, 8192, **_LLAMA_3, head_dim=64, tie_word_embeddings=True)
    ),
    "qwen3-0.6b": Architecture("Qwen3ForCausalLM", *_sizes(28, 1024, 16, 3072, **_QWEN_3, tie_word_embeddings=True)),
}
"""Llama-3-8B, Llama-3.2-1B and Qwen3-0.6B, for the generation suite."""
