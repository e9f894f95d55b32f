"""Shapes that don't belong together are refused before any launch."""

from dataclasses import replace

import pytest
from onnx import TensorProto

from mixq_onnx import MixQError
from mixq_onnx.plugins.launch.attention_node import AttentionNode
from mixq_onnx.plugins.launch.attention_spec import AttentionSpec, Size
from mixq_onnx.plugins.launch.core import Table
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.table import bundle

SEPARATE = {"q": (2, 4, 5, 8), "k": (2, 2, 9, 8), "v": (2, 2, 9, 8), "bias": (2, 1, 5, 9)}


def attention(name, heads=4, kv_heads=2, head_size=8):
    return AttentionNode(AttentionSpec(f"MixQAttention{name}", TensorProto.FLOAT16, heads, kv_heads, head_size, 1, 0))


def measure(node, shapes):
    """Ask the native core for the workspace of a call."""
    return Table(bundle({node: {}})).workspace_bytes([*(node.input_shapes(node.any_size()) | shapes).values()])


@pytest.mark.parametrize(
    ("name", "shapes", "wrong"),
    [
        ("Bias", SEPARATE | {"k": (1, 2, 9, 8)}, "k"),
        ("Bias", SEPARATE | {"v": (2, 2, 8, 8)}, "v"),
        ("Bias", SEPARATE | {"bias": (2, 1, 5, 1)}, "bias"),
        ("Bias", SEPARATE | {"bias": (2, 2, 5, 9)}, "bias"),
        ("Bias", SEPARATE | {"bias": (5, 9)}, "bias"),
        ("PackedLengths", {"qkv": (2, 5, 63), "lengths": (2,)}, "qkv"),
        ("PackedLengths", {"qkv": (2, 5, 64), "lengths": (1,)}, "lengths"),
        ("Varlen", {"qkv": (5, 64), "offsets": (1,)}, "offsets"),
        ("Varlen", {"qkv": (0, 64), "offsets": (0,)}, "offsets"),
    ],
)
def test_attention(name, shapes, wrong):
    with pytest.raises(MixQError, match=f"the {wrong} of a MixQAttention"):
        measure(attention(name), shapes)


def test_attention_broadcasts_its_bias_and_has_limits():
    assert attention("Bias").size(SEPARATE) == Size(2, 5, 9, (2, 1, 5, 9))
    assert measure(attention("Bias"), SEPARATE) == attention("Bias").workspace_bytes(Size(2, 5, 9, (2, 1, 5, 9)))
    with pytest.raises(MixQError, match="up to 256 values"):
        attention("", head_size=257)
    with pytest.raises(MixQError, match="can't share 3 KV heads"):
        attention("", kv_heads=3)
    with pytest.raises(MixQError, match="takes up to"):
        measure(attention("Packed"), {"qkv": (2**15, 2**15, 64)})


def test_a_residual_is_never_broadcast():
    node = LinearNode(LayerSpec("MixQLinearW8A8_Residual", TensorProto.FLOAT16, 8, 16, 0))
    assert node.size({"x": (2, 3, 16), "residual": (2, 3, 8)}) == 6
    with pytest.raises(MixQError, match="the residual of"):
        measure(node, {"x": (2, 3, 16), "residual": (1, 3, 8)})


def test_a_gate_has_a_row_for_each_sequence_or_one_for_all():
    spec = LayerSpec("MixQLinearW8A8_GatedResidual", TensorProto.FLOAT16, 8, 16, 0, gate_width=24, gate_start=16)
    node, shapes = LinearNode(spec), {"x": (2, 3, 16), "residual": (2, 3, 8)}
    assert measure(node, shapes | {"gate": (2, 24)}) == measure(node, shapes | {"gate": (1, 24)})
    for wrong in [(0, 24), (4, 24), (7, 24), (2, 16), (2, 1, 24)]:
        with pytest.raises(MixQError, match="the gate of"):
            measure(node, shapes | {"gate": wrong})
    for start in (-8, 4, 24):
        with pytest.raises(MixQError, match="can't read 8 values"):
            replace(spec, gate_start=start)


def test_a_workspace_serves_every_smaller_size():
    node = attention("Int8")
    sizes = [Size(batch, queries, keys) for batch in (1, 3) for queries in (1, 16, 500) for keys in (0, 600, 4000)]
    for large in sizes:
        smaller = [size for size in sizes if all(a <= b for a, b in zip(size, large, strict=True))]
        assert max(map(node.workspace_bytes, smaller)) == node.workspace_bytes(large)
