"""DeBERTa's attention, from a tiny checkpoint to the nodes that a GPU gets."""

import numpy as np
import onnx
import pytest
from support.checkpoints import SENTENCES, TEXT_SIZES, save_checkpoint
from support.gpu import needs_gpu
from support.graphs import error, op_types, run

import mixq_onnx
from mixq_onnx.execution.cuda import for_kernels
from mixq_onnx.graph.load import load_model

V3 = TEXT_SIZES | {
    "num_hidden_layers": 2,
    "relative_attention": True,
    "max_position_embeddings": 32,
    "position_buckets": 8,
    "pos_att_type": ["p2c", "c2p"],
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "position_biased_input": False,
}
REAL = np.arange(45) < np.array([[45], [9], [30]])  # The longest is past the last bucket.
FEED = {"input_ids": np.random.default_rng(0).integers(3, 10, REAL.shape), "attention_mask": REAL.astype(np.int64)}


def quantized(folder, architecture="DebertaV2Model", dtype="fp16", **changes):
    save_checkpoint(folder / "checkpoint", architecture, **V3 | changes)
    (folder / "text.txt").write_text("\n".join(SENTENCES))
    return mixq_onnx.quantize(folder / "checkpoint", calib=folder / "text.txt", dtype=dtype)


@pytest.fixture(scope="module")
def v3(tmp_path_factory):
    return quantized(tmp_path_factory.mktemp("v3"))


def loaded(model, caplog):
    """Return the op types on a GPU, and assert that no rewrite was left out and that the answers are the same."""
    caplog.clear()
    ready = for_kernels(load_model(model), [90])[0].to_proto()
    assert "left out" not in caplog.text
    before, after = (run(each, [FEED])[0][0] for each in (model, ready))
    assert error([[before]], [[after]]) < 0.03
    return op_types(ready)


def assert_whole(types):
    assert types.count("MixQDistanceScores") == types.count("MixQAttentionPackedBiasReplacing") == 2
    assert not {"GatherElements", "MatMul", "Split", "Tile", "Transpose"} & set(types)


def test_nothing_is_left_between_the_projections_and_attention(v3, caplog):
    assert_whole(types := loaded(v3.model, caplog))
    assert sum(op_type.startswith("MixQLinear") for op_type in types) == 8
    assert v3.outside == ()


def test_a_classifier_whose_distances_have_projections_of_their_own_and_no_buckets(tmp_path, caplog):
    changes = {"share_att_key": False, "position_buckets": -1, "norm_rel_ebd": "none"}
    assert_whole(loaded(quantized(tmp_path, "DebertaV2ForSequenceClassification", **changes).model, caplog))


@pytest.mark.parametrize("fault", ["products", "index"])
def test_another_bias_stays_in_the_graph(v3, fault, caplog):
    model = onnx.ModelProto.FromString(v3.model.SerializeToString())
    first, second, *_ = (node for node in model.graph.node if node.op_type == "GatherElements")
    if fault == "products":
        second.input[0] = first.input[0]
    else:
        distance = next(node for node in model.graph.node if node.op_type == "Sub")
        distance.op_type = "Add"
    assert loaded(model, caplog).count("MixQDistanceScores") == (fault == "products")


def test_what_a_gpu_gets_also_builds_into_an_engine(v3):
    pytest.importorskip("tensorrt_rtx")
    ready = for_kernels(load_model(v3.model))[0].to_proto()
    built = mixq_onnx.build(ready, shapes=[f"{name}:1x2:2x16:4x16" for name in FEED], architectures=[89], tune=False)
    assert built.plugin_layers == 10


@needs_gpu
def test_a_session_gives_the_answers_of_the_file(v3):
    expected, (actual,) = run(v3.model, [FEED])[0][0], mixq_onnx.session(v3.model).run(None, FEED)
    assert error([[expected]], [[actual]]) < 0.05
