"""Models that are named on the Hugging Face Hub."""

import onnx
import pytest
from huggingface_hub import constants
from support.command import run_mixq
from support.folders import encoder, save_folder
from support.hub import NAME, serving_hub

import mixq_onnx
from mixq_onnx import MixQError
from mixq_onnx.sources.locate import locate
from mixq_onnx.sources.request import Request

OPTIONS = {"scheme": "w8a16", "quantize_head": True}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The first commit has the tag v1, and the second is main. Neither has a config.json."""
    monkeypatch.chdir(tmp_path)
    with serving_hub(monkeypatch, tmp_path / "cache") as hub:
        for seed, ref in enumerate(("v1", "main")):
            hub.push(save_folder(tmp_path / ref, {"onnx/model.onnx": encoder(seed)}, tokenizer_config={"at": ref}), ref)
        yield hub


def found_at(revision=None):
    """Return the ref whose files were found, all of which must be of that one."""
    source = locate(NAME, Request(revision=revision))
    ref = source.settings.read("tokenizer_config.json")["at"]
    assert onnx.load(source.graphs["model.onnx"]) == onnx.load(f"{ref}/onnx/model.onnx")
    return ref


def test_a_revision_is_a_branch_a_tag_or_a_commit(hub):
    assert [*map(found_at, (None, "main", "v1", hub.refs["v1"]))] == ["main", "main", "v1", "v1"]


def test_a_push_during_the_download_changes_no_file(hub):
    hub.after_listing = lambda: hub.refs.update(main=hub.refs["v1"])
    assert (found_at(), found_at()) == ("main", "v1")


def test_only_the_chosen_variant_is_fetched_with_its_data(hub, tmp_path):
    folder = save_folder(tmp_path / "many", {"onnx/model_fp16.onnx": encoder()}, config={})
    onnx.save(encoder(), folder / "onnx/model.onnx", save_as_external_data=True, location="model.onnx_data")
    hub.push(folder)
    assert list(mixq_onnx.quantize(NAME, "out", **OPTIONS).graphs) == ["model.onnx"]
    assert hub.fetched == {"onnx/model.onnx", "onnx/model.onnx_data", "config.json", "tokenizer.json"}


def test_offline_the_cache_serves_each_revision_that_was_fetched(hub, monkeypatch):
    found_at(), found_at("v1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.commits.clear()
    assert [*map(found_at, (None, "v1", hub.refs["v1"]))] == ["main", "v1", "v1"]
    with pytest.raises(MixQError, match="HF_HUB_OFFLINE"):
        found_at("v2")


def test_a_gated_repository_is_refused_in_the_words_of_the_hub(hub):
    hub.gate = "Your request to access this model is awaiting a review."
    with pytest.raises(MixQError, match=f"{NAME} is gated. The Hugging Face Hub says: {hub.gate} .*HF_TOKEN"):
        locate(NAME)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["inspect", NAME, "--revision", "v9"], "no such branch, tag or commit: Invalid rev id: v9"),
        (["quantize", NAME, "-o", "out", "--revision", "v9"], "no such branch"),
        (["build", NAME, "-o", "out", "--revision", "v9"], "no such branch"),
        (["bench", NAME, "--revision", "v9"], "no such branch"),
        (["inspect", "someone/else"], "doesn't give it either: Repository not found"),
        (["inspect", "main", "--revision", "v1"], "main is not a name there"),
    ],
)
def test_what_is_not_there_is_named(hub, capsys, arguments, cause):
    outcome = run_mixq(capsys, *arguments)
    assert (outcome.code, cause in " ".join(outcome.err.split())) == (2, True)
