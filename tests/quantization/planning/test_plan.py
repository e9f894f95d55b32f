"""Plan files, as written and as edited."""

import json
import re
from pathlib import Path

import pytest
from support.graphs import Builder, chain, check, reasons, samples

import mixq_onnx

PLAN = Path(__file__).with_name("plan-v1.json")
FEEDS = samples(30, 64)


@pytest.fixture
def edited(tmp_path):
    def edit(old, new):
        assert old in PLAN.read_text()
        (tmp_path / "edited.json").write_text(PLAN.read_text().replace(old, new))
        return tmp_path / "edited.json"

    return edit


def test_a_plan_of_version_1_is_replayed_and_written_back_as_it_was(tmp_path):
    result = check(chain(), FEEDS, layers=2, tolerance=0.1, plan=PLAN, save_plan=tmp_path / "again.json")
    assert [(x.key, x.scheme, x.outliers) for x in result.layers] == [("fc0", "w4a8", 2), ("fc2", "w8a8", 0)]
    assert reasons(result) == {"fc1": "float in the plan"}
    expected = json.loads(PLAN.read_text()) | {
        "version": 3,
        "mixq_version": mixq_onnx.__version__,
        "int8_embeddings": False,
    }
    assert json.loads(result.plan.read_text()) == expected


@pytest.mark.parametrize("effort", ["normal", "high"])
def test_any_run_can_save_a_plan_that_gives_the_same_model(tmp_path, effort):
    source, plan = chain(2, 384), tmp_path / "plan.json"
    source.graph.node[0].name = 'a "b"\\\né'
    first = mixq_onnx.quantize(source, calib=samples(30, 384), scheme="w4a8", effort=effort, save_plan=plan)
    assert first.layers[0].outliers
    assert mixq_onnx.quantize(source, calib=samples(30, 384), plan=plan).model == first.model
    if effort == "normal":
        assert "no compensated rounding" in mixq_onnx.quantize(source, plan=plan).notes[0]


@pytest.mark.parametrize(
    ("old", "new", "first"),
    [
        ("w4a8", "w8a8", ("w8a8", 2)),
        ("[3, 40]", "7", ("w4a8", 7)),
        ("[3, 40]", "7.0", ("w4a8", 7)),
        ("[3, 40]", "[40, 3, 9]", ("w4a8", 3)),
        (', "group_size": 64, "outliers": [3, 40]', "", ("w4a8", 0)),
        ("w4a8", "float", ("w8a8", 0)),
        ("normal", "high", ("w4a8", 2)),
    ],
)
def test_edits(edited, old, new, first):
    layer = mixq_onnx.quantize(chain(), calib=FEEDS, plan=edited(old, new)).layers[0]
    assert (layer.scheme, layer.outliers) == first


def test_layers_that_read_one_input_may_be_told_apart(tmp_path):
    b = Builder()
    b.op("Sum", *(b.linear("x", 64, 64, name=name) for name in "qkv"), out="y")
    layers = {"q": {"scheme": "w8a8", "outliers": 5}, "k": {"scheme": "w8a16", "outliers": 5}, "v": {"scheme": "fp8"}}
    (tmp_path / "p").write_text(json.dumps({"format": "mixq-plan", "version": 1, "effort": "high", "layers": layers}))
    result = check(b.model({"x": ["r", 64]}, {"y": ["r", 64]}), FEEDS, layers=3, plan=tmp_path / "p")
    assert [(layer.scheme, layer.outliers) for layer in result.layers] == [("w8a8", 5), ("w8a16", 5), ("fp8", 0)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_on_windows(tmp_path, encoding):
    (tmp_path / "p").write_text(PLAN.read_text(), encoding, newline="\r\n")
    first, second = (mixq_onnx.quantize(chain(), calib=FEEDS, plan=plan).model for plan in (PLAN, tmp_path / "p"))
    assert first == second


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[]}", "[]},", "can't be read as a plan in JSON"),
        ("mixq-plan", "other", "not a plan"),
        ('"version": 1', '"version": 4', "version 4, newer than 3"),
        ('"version": 1', '"version": "1"', '"version" is a whole number'),
        ("normal", "max", '"effort" is normal or high'),
        ("false", '"no"', '"hold_out" is true or false'),
        ("hold_out", "holdout", "unknown field 'holdout'"),
        ("fc1", "fc9", "has no layer 'fc9'"),
        ("fc1", "fc0", "'fc0' is given twice"),
        ('"fc1": {"scheme": "float"},', "", "no entry for layer 'fc1'"),
        ('{"scheme": "float"}', '"float"', "layer 'fc1' needs an object"),
        ("w4a8", "w3", "layer 'fc0': \"scheme\" is one of"),
        ('"w4a8"', "[4]", '"scheme" is one of'),
        ("group_size", "groups", "layer 'fc0' has the unknown field 'groups'"),
        ("64", "48", '"group_size" is one of 32, 64, 128, not 48'),
        ("true", '"yes"', '"dynamic_outliers" is true or false'),
        ("[3, 40]", "-1", '"outliers" is a number'),
        ("[3, 40]", "true", '"outliers" is a number'),
        ("40", "64", "column 64 is not a whole number from 0 to 63"),
        ("40", "4.5", "column 4.5 is not a whole number"),
        ("40", "3", "column 3 is listed twice"),
        ("[3, 40]", str(list(range(64))), "every column is an outlier"),
    ],
)
def test_a_bad_edit_is_named(edited, old, new, message):
    with pytest.raises(mixq_onnx.MixQError, match=f"edited.json: .*{re.escape(message)}"):
        mixq_onnx.quantize(chain(), calib=FEEDS, plan=edited(old, new))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "w8a8"}, "--scheme can't go with it"),
        ({"outliers": 0}, "--outliers can't go with it"),
        ({"max_kl": 0.1}, "--max-kl can't go with it"),
        ({"exclude": "fc0"}, "--exclude can't go with it"),
        ({"calib": None}, "pass --calib"),
        ({"save_plan": PLAN}, "would overwrite the input"),
        ({"plan": "nowhere.json"}, "nowhere.json: No such file"),
    ],
)
def test_options_that_cannot_go_with_a_plan(options, message):
    with pytest.raises(mixq_onnx.MixQError, match=message):
        mixq_onnx.quantize(chain(), **{"calib": FEEDS, "plan": PLAN} | options)
