"""Models whose graphs take different kinds of data: text through an embedding graph, pictures and sound."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
from support.command import run_mixq
from support.feeds import ids_of
from support.folders import TEXT
from support.graphs import op_types, run
from support.multimodal import (
    PREPROCESSOR,
    SIDE,
    community_folder,
    embeddings_encoder,
    genai_folder,
    media_graph,
    merged_decoder,
    save_pictures,
)

import mixq_onnx
from mixq_onnx import MixQError
from mixq_onnx.data.dataset import Columns
from mixq_onnx.execution import folder as building
from mixq_onnx.sources.locate import locate
from mixq_onnx.sources.samples import Samples
from mixq_onnx.sources.variants import choose_variant
from mixq_onnx.support.progress import silent

PARTS = EMBED, VISION, DECODER = ["embed_tokens.onnx", "vision_encoder.onnx", "decoder_model_merged.onnx"]
BOTH = ["text.txt", "pictures"]


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT)
    save_pictures(Path("pictures"))
    return community_folder(Path("source"))


@pytest.fixture
def no_compiling(monkeypatch):
    Path("library").write_bytes(b"library")
    monkeypatch.setattr(building, "op_library", lambda *_, **__: Path("library"))
    monkeypatch.setattr(building.Targets, "choices", lambda *_: {})


def schemes(result):
    return [{layer.scheme for layer in graph.layers} for graph in result.graphs.values()]


def feeds_for(model, graph, data):
    samples = Samples(locate(model), data, Columns(), None, None, None, silent)
    return samples.feeds(graph, samples.models[graph], silent)


@pytest.mark.usefixtures("no_compiling")
def test_the_whole_model_goes_through_every_command(capsys):
    outcome = run_mixq(capsys, "quantize", "source", "-o", "out", "--calib", "text.txt", "--calib", "pictures")
    assert outcome.code == 0, outcome.err
    assert [outcome.out.count(f"({layers} w8a8)") for layers in (2, 3)] == [1, 1]  # The decoder's include its head.
    assert "Stored 1 embedding table in INT8" in outcome.out
    assert {file.name for file in Path("out").glob("*.onnx")} == {*PARTS}
    listing = run_mixq(capsys, "inspect", "out").out
    assert all(f"out, {name}" in listing for name in PARTS)

    data = "--data", "text.txt", "--data", save_pictures(Path("unseen"), seed=1)
    outcome = run_mixq(capsys, "compare", "source", "out", *data, "--json", "report.json")
    assert outcome.code == 0, outcome.out + outcome.err
    report = json.loads(Path("report.json").read_text())
    outputs = {"embed_tokens: inputs_embeds", "vision_encoder: image_features", "decoder_model_merged: logits"}
    assert outputs < {*report["outputs"]}
    assert (len(report["continuations"]), bool(report["trials"])) == (3, True)

    built = mixq_onnx.build("out", "built", runtime="onnxruntime", architectures=[90])
    assert ({file.name for file in built.folder.glob("*.onnx")}, built.kernel_nodes) == ({*PARTS}, 5)


@pytest.mark.parametrize("model", ["source", f"source/onnx/{DECODER}"])
def test_the_decoder_gets_the_embeddings_of_the_text(model):
    ((expected,),) = run(f"source/onnx/{EMBED}", [{"input_ids": np.array([ids_of("a b c d e f")])}])
    np.testing.assert_array_equal(feeds_for(model, DECODER, "text.txt")[0]["inputs_embeds"], expected)


def test_one_folder_may_hold_both_kinds():
    Path("pictures/captions.txt").write_text(TEXT)
    assert schemes(mixq_onnx.quantize("source", calib="pictures", variant="fp16")) == [set(), {"w8a8"}, {"w8a8"}]


@pytest.mark.parametrize(
    ("data", "lacking", "advice"), [("text.txt", VISION, "pictures"), ("pictures", DECODER, "text")]
)
def test_a_graph_with_no_data_is_quantized_weight_only_and_not_compared(data, lacking, advice, caplog):
    graphs = mixq_onnx.quantize("source", "out", calib=data, effort="high", dtype="fp16").graphs
    for name in (VISION, DECODER):
        assert {layer.scheme for layer in graphs[name].layers} == {"w8a16" if name == lacking else "w8a8"}
        assert any(f"Add a --calib with {advice}" in note for note in graphs[name].notes) == (name == lacking)
    comparison = mixq_onnx.compare("source", "out", data, continuations=0)
    assert comparison.passed
    assert not any(name.startswith(lacking[:-5]) for name in comparison.outputs)
    assert f"'{lacking}' is not compared" in caplog.text


def test_arrays_go_to_the_graph_that_has_their_names():
    pixels = np.random.default_rng(0).random((3, 1, 3, SIDE, SIDE), np.float32)
    assert len(feeds_for("source", VISION, ({"pixel_values": each} for each in pixels))) == 3
    np.savez("pixels.npz", pixel_values=pixels[0])
    assert len(feeds_for("source", VISION, ["text.txt", "pixels.npz"])) == 1
    np.savez("small.npz", pixel_values=pixels[0, ..., :2])
    with pytest.raises(MixQError, match="'pixel_values' has shape"):
        feeds_for("source", VISION, "small.npz")


def test_both_branches_are_calibrated_with_positions_on_three_axes():
    source = community_folder(Path("merged"), merged_decoder(position_axes=[3]))
    first, cached = feeds_for(source, DECODER, "text.txt")[:2]
    assert (first["use_cache_branch"], cached["use_cache_branch"]) == (False, True)
    assert cached["position_ids"].tolist() == [[[cached["past_key_values.0.key"].shape[1]]]] * 3
    assert schemes(mixq_onnx.quantize(source, calib="text.txt", samples=1))[-1] == {"w8a8"}


def test_an_encoder_and_its_decoder_may_both_take_embeddings():
    source = community_folder(Path("both"), merged_decoder(cross=True), encoder_model=embeddings_encoder())
    result = mixq_onnx.quantize(source, "out", calib=BOTH, samples=1)
    assert schemes(result) == [set(), {"w8a8"}, {"w8a8"}, {"w8a8"}]
    assert mixq_onnx.compare(source, "out", BOTH, samples=1).passed


def test_a_graph_may_be_left_in_float_but_not_all():
    result = mixq_onnx.quantize("source", "out", calib="text.txt", exclude="perceive", min_cosine=0.9)
    assert (schemes(result)[1], op_types(onnx.load(f"out/{VISION}")).count("MatMul")) == (set(), 2)
    with pytest.raises(MixQError, match="source has no layer to quantize"):
        mixq_onnx.quantize("source", "nothing", scheme="w8a16", exclude=".")
    assert not Path("nothing").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"calib": ["text.txt", "text.txt"]}, "second source of samples"),
        ({"calib": ["text.txt", "sound.wav"]}, "sound.wav has WAV files, which none of"),
        ({"calib": ["text.txt", "picturs"]}, "picturs: no such file"),
        ({"calib": "pictures", "window": 4}, "--window applies only to a text file"),
        ({"calib": "text.txt", "max_kl": 0.1}, "no sample is for 'vision_encoder.onnx'. Add a --calib with pictures"),
    ],
)
def test_data_that_does_not_suit_the_graphs_is_refused(options, cause):
    Path("sound.wav").touch()
    with pytest.raises(MixQError, match=cause):
        mixq_onnx.quantize("source", "out", **options)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("variant", "chosen"),
    [
        (None, "decoder_model_merged embed_tokens projector vision_encoder"),
        ("fp16", "decoder_model_merged_fp16 embed_tokens projector_fp16 vision_encoder_fp16"),
        ("q4", "decoder_model_merged_q4 embed_tokens projector vision_encoder"),
    ],
)
def test_a_variant_has_every_part(variant, chosen):
    stems = "embed_tokens vision_encoder vision_encoder_fp16 projector projector_fp16 projector_int8"
    stems += " decoder_model_merged decoder_model_merged_fp16 decoder_model_merged_q4"
    graphs = choose_variant([f"onnx/{stem}.onnx" for stem in stems.split()], variant, "repository")
    assert sorted(Path(file).stem for file in graphs.values()) == chosen.split()


@pytest.mark.usefixtures("no_compiling")
@pytest.mark.parametrize(("pattern", "speech"), [("tiny-{}.onnx", True), ("{}/model.onnx", False)])
def test_the_graphs_that_genai_names_are_one_model(pattern, speech):
    source = genai_folder(Path("genai/cpu/fp32" if speech else "genai"), pattern, speech)
    onnx.save(media_graph(), source / "model.onnx")  # The configuration doesn't name it.
    names = [pattern.format(part) for part in ("embedding", "vision", *["speech"] * speech, "text")]
    for _ in range(2):  # The second run replaces the first.
        result = mixq_onnx.quantize(source, "out", calib=BOTH, samples=2)
    assert [*result.graphs] == [*locate("out").graphs] == names
    assert schemes(result) == [set(), {"w8a8"}, *[{"w8a16"}] * speech, {"w8a8"}]
    assert mixq_onnx.compare(source, "out", BOTH, samples=2).passed
    mixq_onnx.build("out", "built", runtime="onnxruntime", architectures=[90])
    parts = [x for x in json.loads(Path("built/genai_config.json").read_text())["model"].values() if type(x) is dict]
    assert sorted(part["filename"] for part in parts if Path("built", part["filename"]).is_file()) == sorted(names)
    assert {part["session_options"]["custom_ops_library"] for part in parts} == {"libmixq_ops.so"}


def test_sound_goes_to_the_speech_graph():
    source, of_sound = genai_folder(Path("genai"), speech=True), {"feature_extractor_type": "Wav2Vec2FeatureExtractor"}
    (source / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR | of_sound))
    soundfile.write("pictures/sound.wav", np.sin(np.arange(32)) / 2, 16000)
    result = mixq_onnx.quantize(source, calib=BOTH, samples=2)
    assert schemes(result) == [set(), {"w8a8"}, {"w8a8"}, {"w8a8"}]


def test_genai_generates_the_same_text_from_the_output():
    genai = pytest.importorskip("onnxruntime_genai")

    def generated(folder):
        model = genai.Model(folder)
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(min_length=12)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(np.array(ids_of("a b c"), np.int32))
        for _ in range(4):
            generator.generate_next_token()
        return generator.get_sequence(0).tolist()

    mixq_onnx.quantize(genai_folder(Path("genai")), "out", calib=BOTH)
    assert generated("out") == generated("genai")
    assert len(generated("out")) == 9
