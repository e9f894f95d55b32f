"""Reading a model, and refusing what isn't one."""

import numpy as np
import onnx
import pytest
from onnx import helper
from support.graphs import Builder, K, chain, check, info, samples

import mixq_onnx
from mixq_onnx import MixQError
from mixq_onnx.graph.limits import MAX_NESTING
from mixq_onnx.graph.load import load_model


def save_external(path, **options):
    path.parent.mkdir(exist_ok=True)
    onnx.save(chain(), path, save_as_external_data=True, **{"location": "weights.bin"} | options)
    return path


def set_entry(path, key, value):
    model = onnx.load(path, load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = value
    path.write_bytes(model.SerializeToString())


def refusal(source):
    with pytest.raises(MixQError) as error:
        mixq_onnx.quantize(source, calib=samples(2, 64))
    assert isinstance(source, onnx.ModelProto) or str(source) in str(error.value)
    return str(error.value)


def test_a_file_reads_back_as_it_was_with_its_weights_left_on_disk(tmp_path):
    source = chain(width=256)
    onnx.save(source, tmp_path / "m.onnx")
    model = load_model(tmp_path / "m.onnx")
    assert model.proto.ByteSize() < source.ByteSize() / 100
    assert model.to_proto() == source


@pytest.mark.parametrize("options", [{}, {"size_threshold": 0}, {"all_tensors_to_one_file": False}])
def test_every_way_of_storing_a_model_gives_the_same_result(tmp_path, options):
    source, feeds = chain(), samples(9, 64)
    before = source.SerializeToString()
    path = save_external(tmp_path / "m.onnx", **options)
    assert check(path, feeds, layers=3).model == mixq_onnx.quantize(source, calib=iter(feeds)).model
    assert source.SerializeToString() == before


def test_a_download_cache_whose_files_are_links(tmp_path):
    save_external(tmp_path / "blobs" / "m.onnx")
    (tmp_path / "snapshot").mkdir()
    for name, blob in (("m.onnx", "1a"), ("weights.bin", "2b")):
        (tmp_path / "snapshot" / name).symlink_to((tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob))
    check(tmp_path / "snapshot" / "m.onnx", samples(9, 64), layers=3, reference=chain())


def test_a_file_that_is_cut_off_anywhere(tmp_path):
    whole, path = chain().SerializeToString(), tmp_path / "m.onnx"
    for length in [*range(40), *range(40, len(whole), 997), *range(len(whole) - 40, len(whole))]:
        path.write_bytes(whole[:length])
        assert any(words in refusal(path) for words in ("cut off", "not a whole ONNX model"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html></html>", "not an ONNX model"),
        (b'{"architectures": []}', "not an ONNX model"),
        (b"PK\x03\x04" + bytes(100), "not an ONNX model"),
        (bytes(5000), "not an ONNX model"),
        (np.random.default_rng(0).bytes(5000), "not an ONNX model"),
    ],
    ids=["lfs", "html", "json", "zip", "zeros", "noise"],
)
def test_a_file_that_is_not_a_model(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    assert cause in refusal(tmp_path / "m.onnx")


def test_a_missing_file_and_a_folder(tmp_path):
    assert "No such file" in refusal(tmp_path / "m.onnx")
    assert "has no .onnx file" in refusal(tmp_path)


def test_external_data_that_is_missing_cut_off_or_a_pointer(tmp_path):
    path, data = save_external(tmp_path / "m.onnx"), tmp_path / "weights.bin"
    assert "not loaded" in refusal(onnx.load(path, load_external_data=False))
    data.write_bytes(data.read_bytes()[:-1])
    assert "weights.bin is cut off" in refusal(path)
    data.unlink()
    assert "weights.bin is missing" in refusal(path)
    data.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(MixQError, match=r"weights\.bin is a Git LFS pointer"):
        load_model(path)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_the_models_folder(tmp_path, way):
    path = save_external(tmp_path / "model" / "m.onnx")
    outside = tmp_path / "elsewhere.bin"
    outside.write_bytes((path.parent / "weights.bin").read_bytes())
    (path.parent / "link.bin").symlink_to(outside)
    set_entry(path, "location", {"parent": "../elsewhere.bin", "absolute": str(outside), "link": "link.bin"}[way])
    assert "outside the model's folder" in refusal(path)


@pytest.mark.parametrize(("key", "value"), [("offset", "-8"), ("offset", "x"), ("length", "12"), ("location", "")])
def test_a_damaged_external_data_entry(tmp_path, key, value):
    set_entry(path := save_external(tmp_path / "m.onnx"), key, value)
    assert "damaged" in refusal(path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda m: m.graph.initializer[0].dims.append(2), "its shape needs"),
        (lambda m: setattr(m.graph.initializer[0], "data_type", 99), "unknown type"),
        (lambda m: m.graph.initializer.append(m.graph.initializer[0]), "two initializers named 'w0'"),
        (lambda m: m.graph.node.pop(1), "nothing produces"),
        (lambda m: m.graph.node[0].input.__setitem__(0, "y2"), "cycle"),
        (lambda m: m.graph.node[1].input.pop(), "input size 1"),
        (lambda m: setattr(m.graph.input[0].type.tensor_type, "elem_type", 99), "unknown type"),
        (lambda m: m.ParseFromString(m.SerializeToString().replace(b"fc1", b"f\xe31")), "not UTF-8"),
        (lambda m: setattr(m.opset_import[0], "version", 999), "opset 999"),
        (lambda m: setattr(m.graph.node[2], "op_type", "Unheard"), "Unheard"),
        (lambda m: setattr(m.graph.node[2], "domain", "vendor"), "vendor"),
    ],
)
def test_an_invalid_graph(tmp_path, damage, cause):
    damage(model := chain())
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert cause in refusal(tmp_path / "m.onnx")
    assert cause in refusal(model)


def nested(depth):
    b = Builder()
    model = b.model({"x": ["rows", K], "flag": info("flag", [], bool)}, {"y0": ["rows", K]})
    graph = model.graph
    for level in range(depth):
        other = b.scope()
        other = other.graph({}, {other.op("Neg", "x"): ["rows", K]})
        then = b.scope().graph({}, {f"y{level + 1}": ["rows", K]})
        graph.node.append(helper.make_node("If", ["flag"], [f"y{level}"], then_branch=then, else_branch=other))
        graph = next(attribute.g for attribute in graph.node[0].attribute if attribute.name == "then_branch")
    b.linear("x", K, K, out=f"y{depth}")
    graph.node.extend(b.nodes)
    graph.initializer.extend(b.tensors)
    return model


def test_nesting_works_up_to_the_limit_and_is_refused_beyond_it(tmp_path):
    check(nested(MAX_NESTING), samples(3, K, flag=True))
    for depth in (MAX_NESTING + 1, 200):
        (tmp_path / "m.onnx").write_bytes(nested(depth).SerializeToString())
        assert f"more than {MAX_NESTING} deep" in refusal(tmp_path / "m.onnx")
        assert f"more than {MAX_NESTING} deep" in refusal(nested(depth))


def calling(levels, calls, last):
    def call(level, index):
        return helper.make_node(last if level == levels else f"F{level}", [f"v{index}"], [f"v{index + 1}"], domain="f")

    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("f", 1)]
    functions = [
        helper.make_function(
            "f", f"F{level}", ["v0"], [f"v{calls}"], [call(level + 1, i) for i in range(calls)], opsets
        )
        for level in range(levels)
    ]
    b = Builder()
    b.op("F0", "x", domain="f", out="y")
    return b.model({"x": [2, 64]}, {"y": [2, 64]}, functions=functions)


def test_functions_that_recurse_or_expand_without_end():
    assert "deep" in refusal(calling(2, 1, "F0"))
    assert "1,000,000 nodes" in refusal(calling(20, 10, "Leaf"))
