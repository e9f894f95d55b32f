"""No output tells where its source lay."""

import json

import onnx
import pytest
from onnx import helper
from support.folders import encoder, save_folder
from support.graphs import chain

import mixq_onnx
from mixq_onnx.graph.local_paths import remove_local_paths

TRACE = 'File "/home/ann/project/model.py", line 3, in forward\n    return x'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (TRACE, ""),
        ("/home/ann/model.py(12): forward\n", ""),
        ("converted from /home/ann/saved_model with tf2onnx", "converted from <path> with tf2onnx"),
        ("/Users/Ann Lee/checkpoint", "<path>"),
        ('{"source": "C:\\\\Users\\\\Ann Lee\\\\m", "n": 1}', '{"source": "<path>", "n": 1}'),
        ("# /cluster/ann/net.py:12 in forward", "# <path> in forward"),
        ("see https://example.com/data/card.html", None),
        ("['/encoder/layer.0/MatMul', '/encoder/layer.0/dense.weight']", None),
        (": Net/encoder: Encoder/linear: aten.linear.default", None),
        ("and/or 1/2 </s>", None),
    ],
)
def test_a_path_goes_and_what_only_looks_like_one_stays(text, expected):
    model = chain(1)
    model.metadata_props.add(key="note", value=text)
    remove_local_paths(model)
    assert model.metadata_props[0].value == (text if expected is None else expected)


def test_no_part_of_an_output_has_a_path(tmp_path):
    model = encoder()
    graph, body = model.graph, [helper.make_node("Neg", ["x"], ["y"])]
    model.functions.append(helper.make_function("local", "Flip", ["x"], ["y"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("local", 1))
    function = model.functions[0]
    for part in (model, graph, function, *function.node, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.doc_string = "from /home/ann/project"
        part.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=TRACE)
        part.metadata_props.add(key="author", value="Lee")
    config = {"_name_or_path": "/home/ann/project", "tokenizer_file": "/home/ann/t.json", "hidden_size": 64}
    source = save_folder(tmp_path / "source", {"model.onnx": model}, config=config)
    result = mixq_onnx.quantize(source, tmp_path / "out", scheme="w8a16", quantize_head=True)
    written = b"".join(file.read_bytes() for file in (tmp_path / "out").iterdir()) + result.model.SerializeToString()
    assert (b"/home/ann" in written, bytes(tmp_path) in written) == (False, False)
    assert [e.value for e in onnx.load(result.files[0]).metadata_props if e.key != "mixq.version"] == ["Lee"]
    emptied = {"_name_or_path": "", "tokenizer_file": None, "hidden_size": 64}
    assert json.loads((tmp_path / "out/config.json").read_text()) == emptied
