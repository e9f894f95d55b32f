"""Small models to quantize, and checking a result against its source."""

import itertools
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

import mixq_onnx
from mixq_onnx.execution.cpu import open_session
from mixq_onnx.graph.walk import all_nodes
from mixq_onnx.models.llama import Llama
from mixq_onnx.models.llama_shaped import generate

K, N = 48, 40
BF16 = np.dtype(ml_dtypes.bfloat16)


def info(name, shape, dtype=np.float32):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


class Builder:
    """One scope of a graph. `scope()` starts a nested one that shares its names and random numbers."""

    def __init__(self, dtype=np.float32, seed=0):
        self.dtype, self.random, self.counter = np.dtype(dtype), np.random.default_rng(seed), itertools.count()
        self.nodes, self.tensors = [], []

    def scope(self):
        inner = Builder(self.dtype)
        inner.random, inner.counter = self.random, self.counter
        return inner

    def constant(self, value, name=None):
        self.tensors.append(numpy_helper.from_array(np.asarray(value), name or f"c{next(self.counter)}"))
        return self.tensors[-1].name

    def ints(self, value):
        return self.constant(np.array(value, np.int64))

    def values(self, *shape, dtype=None):
        return (self.random.standard_normal(shape) * (0.2 if len(shape) > 1 else 1)).astype(dtype or self.dtype)

    def weight(self, *shape, name=None, dtype=None):
        return self.constant(self.values(*shape, dtype=dtype), name)

    def op(self, op_type, *inputs, out=None, **options):
        outputs = out if isinstance(out, list) else [out or f"v{next(self.counter)}"]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, **options))
        return outputs if isinstance(out, list) else outputs[0]

    def linear(self, x, k=K, n=N, **options):
        return self.op("MatMul", x, self.weight(k, n), **options)

    def number(self, value):
        return self.constant(np.array(value, self.dtype))

    def norm(self, x, width, opset, *, centred):
        """LayerNorm or RMSNorm, spelled out."""

        def mean(value):
            axes = ([self.ints([-1])], {}) if opset >= 18 else ([], {"axes": [-1]})
            return self.op("ReduceMean", value, *axes[0], **axes[1])

        x = self.op("Sub", x, mean(x)) if centred else x
        root = self.op("Sqrt", self.op("Add", mean(self.op("Pow", x, self.number(2))), self.number(1e-5)))
        y = self.op("Mul", self.op("Div", x, root), self.weight(width))
        return self.op("Add", y, self.weight(width)) if centred else y

    def graph(self, inputs, outputs):
        """Each is a dict from name to shape, or to a ValueInfoProto where the type isn't the builder's."""
        ends = [
            [v if isinstance(v, onnx.ValueInfoProto) else info(name, v, self.dtype) for name, v in side.items()]
            for side in (inputs, outputs)
        ]
        return helper.make_graph(self.nodes, f"g{next(self.counter)}", *ends, self.tensors)

    def model(self, inputs, outputs, opset=17, ir_version=8, functions=()):
        domains = [helper.make_opsetid(domain, 1) for domain in {function.domain for function in functions}]
        opsets = [helper.make_opsetid("", opset), *domains]
        graph = self.graph(inputs, outputs)
        return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version, functions=functions)


def chain(layers=3, width=64, dtype=np.float32, seed=0):
    """x [rows, width] through layers named fc0, fc1, ..., each with a residual."""
    b, x = Builder(dtype, seed), "x"
    for index in range(layers):
        product = b.op("MatMul", x, b.weight(width, width, name=f"w{index}"), name=f"fc{index}")
        x = b.op("Add", x, b.op("Tanh", b.op("Add", product, b.weight(width))), out=f"y{index}")
    return b.model({"x": ["rows", width]}, {x: ["rows", width]})


def merged_decoder(width=64, dtype=np.float32):
    """Return an If on `use_cache_branch` whose two branches read one weight. Only the first reads `past`."""
    top, shape = Builder(dtype), ["rows", width]
    weight, cached, plain = top.weight(width, width), top.scope(), top.scope()
    cached.op("MatMul", cached.op("Add", "x", cached.op("ReduceMean", "past", axes=[0])), weight, out="y")
    plain.op("MatMul", "x", weight, out="y")
    then_branch, else_branch = (b.graph({}, {"y": shape}) for b in (cached, plain))
    top.op("If", "use_cache_branch", then_branch=then_branch, else_branch=else_branch, out="y")
    inputs = {"x": shape, "past": ["seen", width], "use_cache_branch": info("use_cache_branch", [1], bool)}
    return top.model(inputs, {"y": shape})


def merged_samples(width=64, dtype=np.float32):
    """Return a sample for each branch of `merged_decoder`, the cached one first."""
    return [
        *samples(1, width, count=1, dtype=dtype, past=np.ones((4, width), dtype), use_cache_branch=[True]),
        *samples(9, width, count=1, dtype=dtype, past=np.ones((0, width), dtype), use_cache_branch=[False]),
    ]


def first_rows():
    """Return a layer that reads as many rows of `x` as the shape tensor `keep` says."""
    b = Builder()
    b.linear(b.op("Slice", "x", b.ints([0]), "keep", b.ints([0])), 64, 64, out="y")
    return b.model({"x": ["rows", 64], "keep": info("keep", [1], np.int64)}, {"y": ["kept", 64]})


def small_decoder(folder):
    """The path of a model of two Llama blocks, with samples in calib/ and eval/ beside it."""
    return generate(folder, Llama(layers=2, width=64, intermediate=96, heads=2, vocabulary=100), samples=3, tokens=7)


def samples(*shape, count=3, dtype=np.float32, seed=1, **others):
    random = np.random.default_rng(seed)
    extra = {name: np.asarray(value) for name, value in others.items()}
    return [{"x": random.standard_normal(shape).astype(dtype), **extra} for _ in range(count)]


def save_samples(folder, feeds):
    folder.mkdir()
    for index, feed in enumerate(feeds):
        np.savez(folder / f"{index}.npz", **feed)
    return folder


def run(model, feeds):
    """The outputs from stock ONNX Runtime with its default options, apart from bf16, which it can't compute."""
    proto = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
    if any(value.type.tensor_type.elem_type == TensorProto.BFLOAT16 for value in proto.graph.input):
        session = open_session(proto)
        feeds = [{name: a.astype(np.float32) if a.dtype == BF16 else a for name, a in f.items()} for f in feeds]
    else:
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        source = proto.SerializeToString() if proto is model else str(model)
        session = ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return [session.run(None, feed) for feed in feeds]


def error(expected, actual):
    """The worst relative error of any output of any sample."""
    worst = 0.0
    for wanted, got in zip(itertools.chain(*expected), itertools.chain(*actual), strict=True):
        wanted, got = np.asarray(wanted), np.asarray(got)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        wanted, got = wanted.astype(np.float64), got.astype(np.float64)
        assert np.isfinite(got).all()
        worst = max(worst, np.linalg.norm(got - wanted) / max(np.linalg.norm(wanted), 1e-300))
    return worst


def check(source, calib, unseen=None, *, layers=1, tolerance=0.03, reference=None, **options):
    """Quantize, and assert that `layers` were replaced and that the file is valid and computes what the source does."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "out.onnx")
        result = mixq_onnx.quantize(source, path, calib=calib, **options)
        onnx.checker.check_model(path, full_check=True)
        feeds = calib if unseen is None else unseen
        assert error(run(reference or source, feeds), run(path, feeds)) < tolerance
        assert len(result.layers) == layers
        merged = result.fusions.layers - result.fusions.nodes
        assert sum(op.startswith("MixQ") for op in op_types(onnx.load(path))) >= layers - merged
    return result


def op_types(model):
    return [node.op_type for node in all_nodes(model.graph)]


def reasons(result):
    return {layer.key: layer.reason for layer in result.skipped}
