"""Lookups, positions, leftover norms and pooling get kernels where the graph proves that right."""

import logging

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from support.attending import MASK
from support.gpu import needs_gpu
from support.graphs import Builder, error, info, op_types, run

import mixq_onnx
from mixq_onnx.execution.cuda import for_kernels
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.passes.order import take_ends

WIDTH, TOKENS = 16, ["batch", "tokens"]
RANDOM = np.random.default_rng(0)
FEED = {
    "input_ids": RANDOM.integers(0, 4, MASK.shape),
    "token_type_ids": RANDOM.integers(0, 2, MASK.shape),
    "attention_mask": np.int64(MASK | (np.arange(MASK.shape[1]) == 3)),
    "x": RANDOM.normal(0.5, 1, (*MASK.shape, WIDTH)),
}


class Net(Builder):
    def cast(self, x, to=None):
        return self.op("Cast", x, to=to or onnx.helper.np_dtype_to_tensor_dtype(self.dtype))

    def sum(self, x, axis=1, keepdims=0):
        return self.op("ReduceSum", x, self.ints([axis]), keepdims=keepdims)

    def unsqueeze(self, x, axis):
        return self.op("Unsqueeze", x, self.ints([axis]))

    def rows(self, ids, height=9, width=WIDTH):
        return self.op("Gather", self.weight(height, width), ids)

    def weights(self):
        return self.cast(self.unsqueeze("attention_mask", -1))

    def slice_of(self, buffer):
        return self.op(
            "Slice", self.ints([buffer]), self.ints([0]), self.op("Shape", "input_ids", start=1), self.ints([1])
        )

    def positions(self, axis=1, **options):
        real = self.cast(self.op("Not", self.op("Equal", "input_ids", self.ints(1))), TensorProto.INT32)
        numbers = self.op("Mul", self.op("CumSum", real, self.ints(axis), **options), real)
        return self.op("Add", self.cast(numbers, TensorProto.INT64), self.ints(1))

    def finish(self, *results):
        used = {name for node in self.nodes for name in node.input}
        inputs = {
            name: [*TOKENS, WIDTH] if name == "x" else info(name, TOKENS, np.int64) for name in FEED if name in used
        }
        outputs = {name: onnx.ValueInfoProto(name=name) for name in results}
        return onnx.shape_inference.infer_shapes(self.model(inputs, outputs, opset=18))


def feed_for(model):
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    return {name: FEED[name].astype(onnx.helper.tensor_dtype_to_np_dtype(kind)) for name, kind in types.items()}


def taken(write, dtype=np.float32):
    """Return the op types and the reasons after the passes, and assert that the answers are the same."""
    b = Net(dtype)
    results = write(b)
    source = b.finish(*([results] if isinstance(results, str) else results))
    model, matches, _ = take_ends(prepare(load_model(source)))
    feeds = [feed_for(source)]
    assert error(run(source, feeds), run(model.to_proto(), feeds)) < (1e-5 if dtype == np.float32 else 3e-3)
    return " ".join(op_types(model.proto)), " ".join(match.reason or "" for match in matches)


def unit(b, x, axis=-1):
    length = b.op("Clip", b.op("ReduceL2", x, b.ints([axis])), b.number(4))
    return b.op("Div", x, b.op("Expand", length, b.op("Shape", x)))


def mean_of_sentence_transformers(b, x="x"):
    weights = b.op("Expand", b.weights(), b.op("Shape", x))
    return b.op("Div", b.sum(b.op("Mul", x, weights)), b.op("Clip", b.sum(weights), b.number(2)))


def marked(b, last, x="x"):
    return b.op("GatherND", x, b.op("ArgMax", b.weights(), axis=1, keepdims=0, select_last_index=last), batch_dims=1)


def last_counted(b, x="x", back=1):
    sequences = b.op("Range", b.ints(0), b.op("Squeeze", b.op("Shape", x, end=1)), b.ints(1))
    places = b.op("Sub", b.sum("attention_mask"), b.ints(back))
    return b.op("GatherND", x, b.op("Concat", b.unsqueeze(sequences, -1), b.unsqueeze(places, -1), axis=-1))


def masked_mean(b, x="x", fill=0):
    is_padding = b.op("Not", b.cast(b.unsqueeze("attention_mask", 2), TensorProto.BOOL))
    count = b.cast(b.unsqueeze(b.sum("attention_mask"), 1))
    return b.op("Div", b.sum(b.op("Where", is_padding, b.number(fill), x)), count)


def bert_embedding(b):
    return b.op("Add", b.op("Add", b.rows("input_ids"), b.rows("token_type_ids")), b.rows(b.slice_of(range(9))))


def rope_table(b, wave="Cos", axis=-1, through=TensorProto.FLOAT):
    """The positions multiply the frequencies as transformers 5 writes it, or with axis 1 as transformers 4 did."""
    positions = b.cast(b.unsqueeze("input_ids", axis), TensorProto.FLOAT)
    frequencies = b.weight(*([1, WIDTH // 2, 1] if axis == 1 else [WIDTH // 2]), dtype=np.float32)
    if axis == 1:
        batch = b.op("Concat", b.op("Shape", "input_ids", end=1), b.ints([1, 1]), axis=0)
        angles = b.op("Transpose", b.op("MatMul", b.op("Expand", frequencies, batch), positions), perm=[0, 2, 1])
    else:
        angles = b.op("Mul", positions, frequencies)
    angles = b.cast(b.cast(b.op("Concat", angles, angles, axis=-1), through), TensorProto.FLOAT)
    return b.op("Mul", b.cast(b.op(wave, angles)), b.number(1.5))


def buckets(b, offset=0):
    """Sort the distances between tokens into buckets, as T5 does."""
    count = b.op("Range", b.ints(0), b.op("Squeeze", b.op("Shape", "input_ids", start=1)), b.ints(1))
    column = b.unsqueeze(b.op("Add", count, b.ints(offset)) if offset else count, 1)
    distance = b.op("Sub", b.unsqueeze(count, 0), column)
    size, side = b.op("Abs", distance), b.cast(b.op("Greater", distance, b.ints(0)), TensorProto.INT64)
    far = b.op("Add", b.cast(b.op("Log", b.cast(size, TensorProto.FLOAT)), TensorProto.INT64), b.ints(2))
    far = b.op("Min", far, b.op("Expand", b.ints(3), b.op("Shape", far)))
    return b.op("Add", b.op("Mul", side, b.ints(4)), b.op("Where", b.op("Less", size, b.ints(2)), size, far))


def layer_norm(b, x="x", **options):
    return b.op("LayerNormalization", x, b.weight(WIDTH), b.weight(WIDTH), **options)


TAKEN = [
    (bert_embedding, "Shape Slice MixQLookupOf3"),
    (lambda b: b.op("Add", b.rows("input_ids"), b.rows(b.slice_of([2] * 9))), "MixQLookup"),
    (
        lambda b: b.op("Add", b.rows(b.positions()), b.op("Mul", b.rows("input_ids"), b.number(3))),
        "MixQPositions MixQLookupOf2",
    ),
    (lambda b: b.op("Mul", b.op("Add", b.rows("input_ids"), b.weight(WIDTH)), b.weight(WIDTH)), "MixQLookup"),
    (lambda b: b.op("Mul", b.rows(b.cast("input_ids", TensorProto.INT32)), b.number(3)), "Cast Cast MixQLookup"),
    (rope_table, "Unsqueeze Constant Squeeze MixQRopeTableCos"),
    (lambda b: rope_table(b, "Sin", axis=1), "Unsqueeze Constant Squeeze MixQRopeTableSin"),
    (buckets, "Shape Squeeze Range Unsqueeze Unsqueeze Sub Gather"),
    (layer_norm, "MixQNormLayer"),
    (lambda b: b.norm("x", WIDTH, 18, centred=True), "MixQNormLayer"),
    (lambda b: b.norm("x", WIDTH, 18, centred=False), "MixQNormRms"),
    (lambda b: unit(b, mean_of_sentence_transformers(b)), "MixQPoolWeightedMean MixQNormUnit"),
    (
        lambda b: b.sum(b.op("Mul", "x", b.op("Div", b.weights(), b.sum(b.weights(), keepdims=1)))),
        "MixQPoolWeightedMean",
    ),
    (masked_mean, "MixQPoolMaskedMean"),
    (lambda b: b.op("ReduceMean", "x", b.ints([-2]), keepdims=0), "MixQPoolMean"),
    (lambda b: b.op("Gather", "x", b.ints(-1), axis=1), "MixQPoolToken"),
    (lambda b: marked(b, 0), "MixQPoolFirst"),
    (lambda b: marked(b, 1), "MixQPoolLast"),
    (last_counted, "MixQPoolCounted"),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("write", "ops"), TAKEN)
def test_what_is_taken(write, ops, dtype):
    assert taken(write, dtype)[0] == ops


def test_a_norm_gives_each_type_that_is_needed():
    assert taken(lambda b: b.cast(layer_norm(b), TensorProto.FLOAT), np.float16)[0] == "MixQNormLayerToFp32"
    both = taken(lambda b: (y := layer_norm(b), b.cast(y, TensorProto.FLOAT)), np.float16)
    assert both[0] == "MixQNormLayerAlsoToFp32"


def test_a_value_that_is_needed_ends_what_is_taken():
    assert taken(lambda b: (y := layer_norm(b), b.op("Mul", y, b.number(2))))[0] == "MixQNormLayer Mul"
    assert taken(lambda b: (y := bert_embedding(b), b.op("Mul", y, b.number(2))))[0].endswith("MixQLookupOf3 Mul")


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda b: b.rows("input_ids"), "one launch as it is"),
        (lambda b: b.op("Mul", b.rows("input_ids", width=12), b.number(2)), "multiple of 8"),
        (lambda b: b.op("Add", b.rows("input_ids"), b.rows("token_type_ids", width=1)), "another width"),
        (lambda b: b.op("Add", b.rows("input_ids"), b.rows(b.sum("token_type_ids", keepdims=1))), "its ids are"),
        (lambda b: b.op("Mul", b.op("Add", b.rows("input_ids"), b.rows("token_type_ids")), b.number(2)), "adds up 3"),
        (lambda b: b.positions(axis=0), "second of two axes"),
        (lambda b: b.positions(reverse=1), ""),
        (lambda b: rope_table(b, through=TensorProto.FLOAT16), ""),
        (lambda b: buckets(b, offset=1 << 20), ""),
        (lambda b: b.cast(buckets(b)), "one tensor of integers"),
        (lambda b: layer_norm(b, b.op("Add", "x", "x")), "the Add before it"),
        (lambda b: b.op("Add", b.cast("x"), layer_norm(b, b.weight(1, WIDTH))), "a constant"),
        (lambda b: layer_norm(b, axis=1), "last axis"),
        (lambda b: unit(b, "x", axis=1), ""),
        (lambda b: b.op("Gather", "x", b.ints([0]), axis=1), "one row for each sequence"),
        (lambda b: b.op("ReduceMean", "x", b.ints([0]), keepdims=0), ""),
        (lambda b: b.op("Div", b.sum(b.op("Mul", "x", b.weights())), b.cast(b.sum("input_ids", keepdims=1))), ""),
        (lambda b: masked_mean(b, fill=1), ""),
        (lambda b: last_counted(b, back=2), ""),
    ],
)
def test_what_stays(write, reason):
    """An empty reason is that of something that isn't even near a pattern."""
    ops, reasons = taken(write)
    assert reason in reasons
    assert "MixQ" not in ops or reason == "adds up 3"


def encoder():
    """Return a quantized model with an INT8 table, positions, a last norm and every pooling."""
    b = Net()
    x = b.op(
        "Add", b.op("Add", b.rows("input_ids", 900, 32), b.rows(b.positions(), 9, 32)), b.rows("token_type_ids", 2, 32)
    )
    y = b.norm(b.linear(x, 32, WIDTH), WIDTH, 18, centred=False)
    pooled = unit(b, mean_of_sentence_transformers(b, y)), masked_mean(b, y), marked(b, 1, y), last_counted(b, y)
    others = b.op("Gather", y, b.ints(0), axis=1), b.op("ReduceMean", y, b.ints([1]), keepdims=0)
    others += (rope_table(b),)
    return mixq_onnx.quantize(b.finish(y, *pooled, *others), scheme="w8a16", dtype="fp16", quantize_head=True).model


@pytest.mark.parametrize("thinned", [False, True])
def test_loading_leaves_nothing_else_and_passes_its_check(thinned, caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("MIXQ_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("mixq_onnx.execution.verification.float_form.MOST_WEIGHTS", 1000 if thinned else 1 << 22)
    stored = encoder()
    with caplog.at_level(logging.WARNING):
        ready, nodes = for_kernels(load_model(stored))
    assert {*op_types(ready.proto)} - {node.op.name for node in nodes} == {"Constant", "Squeeze", "Unsqueeze"}
    assert ("MixQLookupInt8Of3" in op_types(ready.proto), caplog.text) == (True, "")
    assert error(run(stored, [feed_for(stored)]), run(ready.to_proto(), [feed_for(stored)])) < 3e-3
    assert for_kernels(ready)[1] == nodes


def test_an_engine_gets_their_functions():
    pytest.importorskip("tensorrt_rtx")
    ready = for_kernels(load_model(encoder()))[0].to_proto()
    shapes = [f"{value.name}:1x2:2x4:4x8" for value in ready.graph.input]
    assert mixq_onnx.build(ready, shapes=shapes, architectures=[89], tune=False).plugin_layers == 1


@needs_gpu
def test_a_session_agrees_with_the_stored_model():
    stored = encoder()
    session, feed = mixq_onnx.session(stored), feed_for(stored)
    for part in (feed, {name: array[:2, :5] for name, array in feed.items()}, feed, feed, feed):
        assert error(run(stored, [part]), [session.run(None, part)]) < 5e-3
