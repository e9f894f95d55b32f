"""Tiny checkpoints of families with RoPE, norms of heads and windows, from the checkpoint to an engine."""

import numpy as np
import pytest
from support.attending import MASK, RIGHT_PADDED, attention_nodes
from support.checkpoints import DECODER_SIZES, SENTENCES, TEXT_SIZES, save_checkpoint
from support.graphs import error, op_types, run

import mixq_onnx

TWO_KINDS = {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]}
FAMILIES = {
    "ModernBertModel": (
        TEXT_SIZES | TWO_KINDS | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
        ["PackedBiasRope", "PackedBiasWindowedRope"],
        ["VarlenRope", "VarlenWindowedRope"],
    ),
    "Gemma2Model": (
        DECODER_SIZES
        | TWO_KINDS
        | {"sliding_window": 3, "attn_logit_softcapping": 0.05, "attn_implementation": "eager"},
        ["PackedBiasWindowedCappedRope"] * 2,
        ["VarlenCappedRope", "VarlenWindowedCappedRope"],
    ),
    "MPNetModel": (TEXT_SIZES, ["PackedBias"], ["VarlenBias"]),
    "Qwen3Model": (DECODER_SIZES, ["PackedBiasWindowedNormedRope"], ["VarlenNormedRope"]),
    "Gemma3TextModel": (
        DECODER_SIZES | TWO_KINDS | {"sliding_window": 3},
        ["PackedBiasWindowedNormedRope"] * 2,
        ["VarlenNormedRope", "VarlenWindowedNormedRope"],
    ),
}


def kinds(model):
    return [node.op_type.removeprefix("MixQAttention") for node in attention_nodes(model)]


@pytest.mark.parametrize("family", FAMILIES)
def test_nothing_is_left_between_the_projections_and_attention(family, tmp_path):
    config, padded, packed = FAMILIES[family]
    save_checkpoint(tmp_path / "checkpoint", family, **config)
    (tmp_path / "text.txt").write_text("\n".join(SENTENCES))
    ids = np.random.default_rng(0).integers(3, 10, MASK.shape)

    def answers(mask, **options):
        model = mixq_onnx.quantize(tmp_path / "checkpoint", calib=tmp_path / "text.txt", **options).model
        return model, run(model, [{"input_ids": ids, "attention_mask": mask}])[0][0]

    model, y = answers(MASK, fuse_attention=True)
    assert kinds(model) == padded
    assert "Split" not in op_types(model)
    assert error([[answers(MASK)[1]]], [[y]]) < 0.02
    model, y = answers(RIGHT_PADDED, remove_padding=True, right_padded=True, dtype="fp16")
    assert kinds(model) == packed
    assert error([[answers(RIGHT_PADDED)[1][RIGHT_PADDED != 0]]], [[y[RIGHT_PADDED != 0]]]) < 0.03
    pytest.importorskip("tensorrt_rtx")
    shapes = [f"{name}:1x2:2x16:4x16" for name in ("input_ids", "attention_mask")]
    built = mixq_onnx.build(model, shapes=shapes, architectures=[89], tune=False)
    assert built.plugin_layers == sum(
        op_type.startswith(("MixQLinear", "MixQAttention")) for op_type in op_types(model)
    )
