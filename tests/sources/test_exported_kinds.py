"""Checkpoints of pictures, sound and diffusion, and the check of every export against PyTorch."""

import json
import re

import diffusers
import numpy as np
import onnx
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from support.checkpoints import DECODER_SIZES, SIZES, TEXT_SIZES, save_checkpoint
from support.graphs import op_types, run

import mixq_onnx
from mixq_onnx.sources import pytorch
from mixq_onnx.sources.checkpoints import fetch_checkpoint
from mixq_onnx.sources.examples import Inputs
from mixq_onnx.sources.loading import loaded
from mixq_onnx.sources.locate import locate
from mixq_onnx.sources.request import Request
from mixq_onnx.sources.tasks import task_named
from mixq_onnx.sources.tracing import PYTORCH, Function, export_checked

DETECTOR_SIZES = {"d_model": 32} | {
    f"{side}_{key}": 1 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")
}
DIFFUSION_SIZES = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 1, "in_channels": 4}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("MIXQ_CACHE_DIR", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


def assert_exported(folder, model, feed, outputs, task=None):
    """Compare with the model that was saved, on inputs of the test's own, and return the graph's input shapes."""
    file = locate(folder, Request(task=task)).graphs["model.onnx"]
    graph = onnx.load(file).graph
    assert [value.name for value in graph.output] == outputs
    with torch.no_grad():
        expected = model.eval()(**feed)
    for index, actual in enumerate(run(file, [{name: value.numpy() for name, value in feed.items()}])[0]):
        np.testing.assert_allclose(actual, expected[index], atol=1e-4)
    return {x.name: [dim.dim_param or dim.dim_value for dim in x.type.tensor_type.shape.dim] for x in graph.input}


def assert_fused(folder, feed, *runs):
    """Assert that a model in fp16 has each run of nodes, that all its attention is fused, and that it builds."""
    result = mixq_onnx.quantize(
        folder, calib=[{name: x.numpy() for name, x in feed.items()}], dtype="fp16", fuse_attention=True
    )
    ops = [re.sub("MixQ(LinearW8A8(Rotated)?)?", "", op) for op in op_types(result.model)]
    for nodes in runs:
        assert " ".join(nodes) in " ".join(op for op in ops if op not in ("Constant", "Unsqueeze"))
    assert all(block.op_type for block in result.attention)
    assert not result.notes
    pytest.importorskip("tensorrt_rtx")
    shapes = [":".join([name, *["x".join(map(str, x.shape))] * 3]) for name, x in feed.items()]
    built = mixq_onnx.build(result.model, shapes=shapes, architectures=[89], tune=False)
    assert built.plugin_layers == sum(op.startswith("MixQ") for op in op_types(result.model))


def test_task_takes_the_embeddings_of_a_model_with_a_head(tmp_path):
    sizes = TEXT_SIZES | {"num_hidden_layers": 2, "local_attention": 8}
    model = save_checkpoint(tmp_path, "ModernBertForMaskedLM", **sizes)
    feed = {"input_ids": torch.randint(4, 15, (4, 30)), "attention_mask": torch.ones(4, 30).long()}
    assert_exported(tmp_path, model.model, feed, ["last_hidden_state"], "feature-extraction")


def test_pictures_have_the_size_that_the_processor_gives(tmp_path):
    model = transformers.Dinov2Model(transformers.Dinov2Config(image_size=70, patch_size=14, **SIZES))
    model.save_pretrained(tmp_path)
    processor = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 32}, "crop_size": 28}
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": processor}))
    inputs = assert_exported(tmp_path, model, {"pixel_values": torch.randn(4, 3, 28, 28)}, ["last_hidden_state"])
    assert inputs == {"pixel_values": ["batch", 3, 28, 28]}


def test_a_detector_takes_pictures_of_any_size(tmp_path):
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    model = transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=backbone, **DETECTOR_SIZES))
    model.save_pretrained(tmp_path)
    transformers.DetrImageProcessorPil(size={"shortest_edge": 48, "longest_edge": 80}).save_pretrained(tmp_path)
    feed = {"pixel_values": torch.randn(1, 3, 37, 70), "pixel_mask": torch.ones(1, 37, 70).long()}
    assert assert_exported(tmp_path, model, feed, ["logits", "pred_boxes"])["pixel_mask"] == [
        "batch",
        "height",
        "width",
    ]
    assert_fused(tmp_path, feed)


def as_timm_names_it(name):
    name = re.sub(r"encoder\.stages\.(\d)\.layers", lambda found: f"layer{int(found[1]) + 1}", name)
    name = re.sub(r"layer\.(\d)\.(\w+ion)", lambda found: f"{found[2]}{int(found[1]) + 1}", name)
    name = re.sub(r"embedder\.embedder\.(\w+)", r"\g<1>1", name)
    name = name.replace("shortcut.convolution", "downsample.0").replace("shortcut.normalization", "downsample.1")
    return name.replace("convolution", "conv").replace("normalization", "bn")


def test_a_resnet_of_timm_loads_without_that_package(tmp_path):
    sizes = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "out_indices": [1, 2, 3, 4]}
    config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig(**sizes), **DETECTOR_SIZES)
    model = transformers.DetrForObjectDetection(config).eval()
    save_file({as_timm_names_it(name): x for name, x in model.state_dict().items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "detr", "backbone": "resnet18", **DETECTOR_SIZES}))
    checkpoint = fetch_checkpoint("detr", ["config.json", "model.safetensors"], tmp_path.joinpath)
    pictures = torch.randn(1, 3, 64, 64)
    with loaded(checkpoint, task_named("object-detection")) as actual:
        torch.testing.assert_close(actual(pictures).logits, model(pictures).logits)


def test_a_vision_language_model_comes_out_whole(tmp_path):
    text, vision = DECODER_SIZES | {"model_type": "llama"}, SIZES | {"model_type": "clip_vision_model"}
    folder, vision = tmp_path / "llava", vision | {"image_size": 32, "patch_size": 16}
    save_checkpoint(
        folder, "LlavaForConditionalGeneration", text_config=text, vision_config=vision, vision_feature_layer=-1
    )
    transformers.CLIPImageProcessorPil(size=32, crop_size=32).save_pretrained(folder)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/text.txt").write_text("a b c d")
    Image.radial_gradient("L").save(tmp_path / "data/picture.png")
    result = mixq_onnx.quantize(folder, tmp_path / "out", task="image-text-to-text", calib=tmp_path / "data")
    schemes = {name: {layer.scheme for layer in graph.layers} for name, graph in result.graphs.items()}
    assert schemes == {
        "embed_tokens.onnx": set(),
        "vision_encoder.onnx": {"w8a8"},
        "decoder_model_merged.onnx": {"w8a8"},
    }


def test_a_weight_that_only_training_uses_may_be_missing(tmp_path):
    convolutions = {"conv_dim": (8, 8), "conv_stride": (20, 16), "conv_kernel": (20, 16), "num_conv_pos_embeddings": 4}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**convolutions, **SIZES))
    model.save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["wav2vec2.masked_spec_embed"]
    save_file({name: x.clone() for name, x in weights.items()}, tmp_path / "model.safetensors")
    inputs = assert_exported(tmp_path, model, {"input_values": torch.randn(1, 5000)}, ["logits"])
    assert inputs == {"input_values": ["batch", "samples"]}


def test_a_diffusion_pipeline_stands_for_its_transformer(tmp_path):
    model = diffusers.DiTTransformer2DModel(sample_size=8, num_embeds_ada_norm=10, **DIFFUSION_SIZES)
    model.save_pretrained(tmp_path / "pipeline/transformer")
    (tmp_path / "pipeline/model_index.json").write_text('{"_class_name": "DiTPipeline"}')
    feed = {
        "hidden_states": torch.randn(1, 4, 8, 8),
        "timestep": torch.tensor([90.0]),
        "class_labels": torch.tensor([9]),
    }
    assert_exported(tmp_path / "pipeline", model, feed, ["out_hidden_states"])
    assert locate(tmp_path / "pipeline").graphs == locate(tmp_path / "pipeline/transformer").graphs
    result = mixq_onnx.quantize(
        tmp_path / "pipeline", tmp_path / "out", calib=[{k: x.numpy() for k, x in feed.items()}]
    )
    assert sorted(file.name for file in result.files) == ["config.json", "model.onnx"]
    assert (result.fusions.norms, result.fusions.additions) == (3, 3)


def test_flux_takes_any_number_of_patches_from_a_variants_shards(tmp_path):
    sizes = {"joint_attention_dim": 32, "pooled_projection_dim": 16, "axes_dims_rope": (8, 12, 12)}
    model = diffusers.FluxTransformer2DModel(num_single_layers=1, guidance_embeds=True, **sizes, **DIFFUSION_SIZES)
    model.half().save_pretrained(tmp_path, variant="fp16", max_shard_size="200KB")
    shapes = {"hidden_states": (1, 16, 4), "encoder_hidden_states": (1, 3, 32), "pooled_projections": (1, 16)}
    shapes |= {"timestep": (1,), "img_ids": (16, 3), "txt_ids": (3, 3), "guidance": (1,)}
    feed = {name: torch.rand(shape) for name, shape in shapes.items()}
    assert [*assert_exported(tmp_path, model.float(), feed, ["out_hidden_states"])] == [*shapes]
    single = ["_AdaLayerNorm", "_AdaLayerNorm", "AttentionPackedNormedRope", "_LeadGeluTanhGatedResidual"]
    assert_fused(tmp_path, feed, ["JoinStreamsNormedRope", "AttentionPacked"], single)


def test_a_class_in_the_repositorys_own_code_is_not_replaced_by_its_relative(tmp_path):
    config = {"model_type": "bert", "architectures": ["OwnBertModel"], "auto_map": {"AutoModel": "own.OwnBertModel"}}
    save_checkpoint(tmp_path, "BertModel", **TEXT_SIZES)
    (tmp_path / "config.json").write_text(json.dumps(config | TEXT_SIZES))
    with pytest.raises(mixq_onnx.MixQError, match="OwnBertModel is a class in the repository's own code"):
        locate(tmp_path)


def test_a_graph_that_is_right_only_at_the_traced_size_is_refused(tmp_path):
    model = torch.nn.Identity()
    model.config = None
    inputs = Inputs({"x": ("length",)}, [{"x": torch.ones(length)} for length in (3, 9)])
    function = Function(model, lambda _, given: [given["x"] * (2 if given["x"].shape[0] < 5 else 4)], inputs, {"y": ()})
    with pytest.raises(ValueError, match=r"for x of shape \[9\], its graph's y differs from PyTorch's by 50"):
        export_checked(function, tmp_path / "model.onnx", [PYTORCH])
    assert not [*tmp_path.iterdir()]


def test_a_failed_export_prints_a_few_lines_and_caches_nothing(tmp_path, cache, monkeypatch, capfd):
    save_checkpoint(tmp_path, "BertModel", **TEXT_SIZES)
    monkeypatch.setattr(pytorch, "TRANSFORMERS", PYTORCH)  # One exporter is enough to see it.
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda self, ids: self.weight[ids if ids.sum() > 0 else ids * 0])
    capfd.readouterr()
    with pytest.raises(
        mixq_onnx.MixQError, match=r"can't be exported for feature-extraction: .*data-dependent"
    ) as error:
        locate(tmp_path)
    assert len(str(error.value).splitlines()) == 3
    assert "In modeling_bert.py, line" in str(error.value)
    assert capfd.readouterr() == ("", "")
    assert not [*cache.rglob("*.onnx")]
