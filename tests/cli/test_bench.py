"""`mixq bench`. No test looks at how fast anything is."""

import json

import numpy as np
import onnx
import pytest
from support.command import run_mixq
from support.feeds import declared
from support.gpu import needs_gpu
from support.graphs import Builder, chain, run, samples, save_samples

import mixq_onnx
from mixq_onnx.graph.load import load_model
from mixq_onnx.models.benchmarks.feeds import feed_for
from mixq_onnx.models.benchmarks.pair import convert_to_fp16, summed_by_op_type
from mixq_onnx.models.benchmarks.report import Row, speeds_by_band
from mixq_onnx.plugins.launch.driver import why_no_gpu
from mixq_onnx.sources.checkpoints import fetch_checkpoint
from mixq_onnx.sources.locate import Source


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a quantized model or a --suite"),
        (["model.onnx", "--suite", "linear"], "either a quantized model or a --suite"),
        (["--suite", "block", "--only", "fp8"], "--only goes with --suite linear"),
        (["--suite", "linear", "--layers", "2"], "go with --suite model"),
        (["--suite", "model", "--only", "bert"], "but no bert"),
        (["--suite", "model", "--portable"], "--portable goes with"),
        (["a.onnx", "b.onnx", "--portable"], "--portable goes with"),
        (["missing.onnx"], "missing.onnx"),
        (["model.onnx", "--profile"], "go with two models"),
        (["a.onnx", "b.onnx", "--shape", "x:1x2", "--data", "samples"], "either --shape or --data"),
        (["a.onnx", "b.onnx", "--tokenizer", "name"], "go with --data"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    outcome = run_mixq(capsys, "bench", *arguments)
    assert (outcome.code, message in outcome.err) == (2, True), outcome.err


@pytest.mark.skipif(not why_no_gpu(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so(capsys):
    outcome = run_mixq(capsys, "bench", "--suite", "linear")
    assert (outcome.code, "no usable NVIDIA GPU" in outcome.err) == (2, True)


def test_a_band_is_the_geometric_mean_of_its_rows():
    rows = [Row("a", 1, 2, 3, us=1, peer_us=8), Row("a", 1, 2, 3, us=2, peer_us=4), Row("b", 1, 2, 3, us=2, peer_us=1)]
    assert speeds_by_band(rows) == {"a": pytest.approx((4, 2)), "b": pytest.approx((0.5, 0.5))}


def test_the_check_finds_one_wrong_or_unwritten_element():
    torch = pytest.importorskip("torch")
    from mixq_onnx.models.benchmarks.tensors import check

    for value in (1.5, torch.nan):
        actual = torch.ones(50, 50)
        actual[7, 9] = value
        with pytest.raises(mixq_onnx.MixQError, match="wrong result"):
            check(actual, torch.ones(50, 50), 0.03, "a layer")


@needs_gpu
@pytest.mark.parametrize("options", [[], ["--portable"]], ids=str)
def test_a_models_own_layers(options, tmp_path, capsys):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    model, report = tmp_path / "model.onnx", tmp_path / "report.json"
    mixq_onnx.quantize(chain(width=512, dtype=np.float16), model, calib=samples(40, 512, dtype=np.float16), outliers=8)
    assert run_mixq(capsys, "bench", model, *options, "--json", report).code == 0
    assert json.loads(report.read_text()).get("portable", False) == bool(options)
    rows = json.loads(report.read_text())["rows"]
    assert sorted((row["m"], row["n"], row["k"]) for row in rows) == [
        (m, 512, 512) for m in (1, 16, 64, 256, 2048, 8192)
    ]
    assert {row["band"] for row in rows} == {"w8a8/decode", "w8a8/batch", "w8a8/prefill"}
    assert all(row["us"] > 0 and row["peer_us"] > 0 for row in rows)


@pytest.mark.parametrize("flag", ["input_ids:2x5", "input_ids: 2 X 5", "input_ids:1x1:2x5:9x9"])
def test_one_shape_gives_a_feed_for_all_inputs_with_its_dimensions(flag):
    b, names = Builder(), ("input_ids", "attention_mask", "position_ids", "token_type_ids")
    b.op("Identity", "input_ids", out="y")
    inputs = {name: declared(name, ["batch", "length"]) for name in names} | {"pixels": ["batch", 3]}
    model = load_model(b.model(inputs, {"y": declared("y", ["batch", "length"])}))
    feed = feed_for(model, [flag])
    assert feed["attention_mask"].tolist() == [[1] * 5] * 2
    assert feed["position_ids"].tolist() == [[0, 1, 2, 3, 4]] * 2
    assert (feed["token_type_ids"].any(), feed["input_ids"].any(), feed["pixels"].shape) == (False, True, (2, 3))
    with pytest.raises(mixq_onnx.MixQError, match="--shape input_ids:SHAPE"):
        feed_for(model, [])


def test_a_profile_leaves_out_first_runs_and_counts_a_loops_body_once():
    def run(us):
        nodes = [("MatMul", us), ("Add", 1), ("MatMul", us), ("Loop", 999)]
        return [
            *({"name": "a_kernel_time", "dur": t, "args": {"op_name": op}} for op, t in nodes),
            {"name": "model_run"},
        ]

    events = [{"name": "session_initialization"}, *run(500), *run(10), *run(700), *run(20)]
    assert list(summed_by_op_type(events, 2).items()) == [("MatMul", 30), ("Add", 1)]


@needs_gpu
@pytest.mark.parametrize("inputs", [["--shape", "x:40x512", "--profile"], ["--data", "samples"]], ids=str)
def test_two_models_whole(inputs, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(chain(width=512, dtype=np.float16), "source.onnx")
    save_samples(tmp_path / "samples", samples(40, 512, dtype=np.float16))
    mixq_onnx.quantize("source.onnx", "quantized.onnx", calib="samples")
    outcome = run_mixq(capsys, "bench", "source.onnx", "quantized.onnx", *inputs, "--json", "report.json")
    assert (outcome.code, "Speed-up on" in outcome.out) == (0, True), outcome.err
    report = json.loads((tmp_path / "report.json").read_text())
    assert all(report[model][time] > 0 for model in ("source", "quantized") for time in ("us", "graph_us"))
    if "--profile" in inputs:
        assert any(op_type.startswith("MixQLinear") for op_type in report["quantized"]["us_by_op_type"])


def test_only_an_fp32_source_is_converted_to_fp16():
    converted, feeds = convert_to_fp16(load_model(chain(width=64))).to_proto(), samples(4, 64)
    assert {tensor.data_type for tensor in converted.graph.initializer} == {onnx.TensorProto.FLOAT16}
    assert run(converted, feeds)[0][0] == pytest.approx(run(chain(width=64), feeds)[0][0], rel=0.02, abs=0.05)
    assert convert_to_fp16(load_model(chain(width=64, dtype=np.float16))) is None
    assert convert_to_fp16(load_model(mixq_onnx.quantize(chain(width=64), scheme="w8a16").model)) is None


def save_checkpoint(folder, architecture):
    transformers = pytest.importorskip("transformers")
    model_class = getattr(transformers, architecture)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model_class(model_class.config_class(**sizes, vocab_size=100)).save_pretrained(folder)


@pytest.mark.parametrize("hidden_tokens", [0, 2])
def test_the_torch_peer_compiles_its_blocks_and_answers_as_the_checkpoint_does(hidden_tokens, tmp_path):
    save_checkpoint(tmp_path, "BertModel")
    import torch

    from mixq_onnx.models.benchmarks.torch_peer import calls_for, compiled, load_function

    checkpoint = fetch_checkpoint("bert", [file.name for file in tmp_path.iterdir()], tmp_path.joinpath)
    function, graphs = load_function(Source("bert", {}, checkpoint=checkpoint)), []
    ids = np.arange(1, 7)[None]
    feed = {"input_ids": ids, "attention_mask": np.int64(ids <= 6 - hidden_tokens), "token_type_ids": ids % 2}
    (expected,) = function.call(function.model, {name: torch.tensor(array) for name, array in feed.items()})
    with compiled(function, "cpu", backend=lambda graph, _: graphs.append(graph) or graph):
        answers = [call()[0] for call in calls_for(function, feed)]
    assert (len(answers), bool(graphs)) == (1 if hidden_tokens else 2, True)
    for answer in answers:
        assert answer.dtype == torch.half
        assert answer.float().numpy() == pytest.approx(expected.detach().numpy(), abs=0.02)


@needs_gpu
def test_a_checkpoint_is_timed_in_fp16_and_under_torch_compile(tmp_path, capsys, monkeypatch):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    monkeypatch.chdir(tmp_path)
    save_checkpoint("bert", "BertModel")
    mixq_onnx.quantize("bert", "out/", scheme="w8a16", dtype="fp16")
    outcome = run_mixq(capsys, "bench", "bert", "out", "--shape", "input_ids:2x16", "--json", "report.json")
    assert (outcome.code, "over torch.compile" in outcome.out) == (0, True), outcome.err
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["source"]["converted_to_fp16"]
    assert 0 < report["torch_compile"]["graph_us"] < report["torch_compile"]["us"]
