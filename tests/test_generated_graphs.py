"""Graphs drawn from all the features at once: each is quantized whole, and still computes what its source does."""

import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from support.graphs import BF16, Builder, check, error, info, run, samples

import mixq_onnx
from mixq_onnx.graph.model import copied
from mixq_onnx.graph.walk import all_nodes
from mixq_onnx.ops import SCHEMES
from mixq_onnx.passes.linear.find import NO_WEIGHT
from mixq_onnx.quantization.calibration import runner

TOLERANCES = {"w8a8": 0.03, "w8a16": 0.03, "fp8": 0.1, "w4a16": 0.2, "w4a8": 0.2}


class Drawn:
    """Every block maps [rows, width] to the same shape, so blocks can be chained and nested freely."""

    def __init__(self, draw):
        self.draw = draw
        self.width = self.pick(7, 24, 33, 64)
        self.opset = self.pick(9, 10, 11, 12, 13, 17, 18, 21, 23)
        self.top = Builder(self.pick(np.float32, np.float16, *[BF16] * (self.opset >= 17)), draw(st.integers(0, 99)))
        self.layers, self.attentions, self.functions, self.weights = 0, 0, [], []

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def model(self):
        b, x = self.top, "x"
        for _ in range(self.pick(1, 2, 3)):
            x = self.block(b, x, 2)
        inputs = {"x": ["rows", self.width], "flag": info("flag", [], bool)}
        if self.pick(False, True):
            inputs |= {t.name: helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in b.tensors}
        return b.model(inputs, {x: ["rows", self.width]}, self.opset, 10, self.functions)

    def block(self, b, x, depth):
        flat = (self.matmul, self.gemm, self.function, self.feed_forward, self.gated, self.attention)
        build = self.pick(*flat, *[self.branch, self.loop, self.scan] * (depth > 0))
        y = self.neighbour(b, build(b, self.neighbour(b, x), depth - 1))
        return b.op("Add", x, y, name=self.pick("", "twin"))

    def neighbour(self, b, x):
        """What fusion takes into a layer, or must leave beside it."""
        kind = self.pick("Tanh", "none", "layer norm", "rms norm", *["LayerNormalization"] * (self.opset >= 17))
        if kind == "LayerNormalization":
            return b.op(kind, x, b.weight(self.width), b.weight(self.width))
        if "norm" in kind:
            return b.norm(x, self.width, self.opset, centred=kind == "layer norm")
        return x if kind == "none" else b.op(kind, x)

    def feed_forward(self, b, x, depth):
        x = self.matmul(b, x, depth)
        gate = b.op("Add", b.op("Erf", b.op("Div", x, b.number(2**0.5))), b.number(1))
        return self.matmul(b, b.op("Mul", b.op("Mul", x, gate), b.number(0.5)), depth)

    def gated(self, b, x, depth):
        gate, up = self.matmul(b, x, depth), self.matmul(b, x, depth)
        return self.matmul(b, b.op("Mul", b.op("Mul", gate, b.op("Sigmoid", gate)), up), depth)

    def attention(self, b, x, depth):
        size = self.pick(*(size for size in (self.width, 8, 11) if self.width % size == 0))
        x = b.op("Tanh", x)  # large scores would magnify any error

        def heads(*perm):
            split = b.op("Reshape", self.matmul(b, x, depth), b.ints([1, -1, self.width // size, size]))
            return b.op("Transpose", split, perm=perm)

        scores = b.op("Mul", b.op("MatMul", heads(0, 2, 1, 3), heads(0, 2, 3, 1)), b.number(1 / size))
        mixed = b.op("MatMul", b.op("Softmax", scores, axis=3), heads(0, 2, 1, 3))
        self.attentions += 1
        return b.op("Reshape", b.op("Transpose", mixed, perm=[0, 2, 1, 3]), b.ints([-1, self.width]))

    def weight(self, b):
        self.layers += 1
        values = (b.values(self.width, self.width, dtype=np.float32) * (3 / self.width**0.5)).astype(b.dtype)
        home = self.pick("outer", "local", "node", *["shared"] * bool(self.weights))
        if home == "outer":
            self.weights.append(self.top.constant(values))
        if home == "node":
            name = b.op("Constant", value=numpy_helper.from_array(values))
        else:
            name = b.constant(values) if home == "local" else self.weights[-1]
        element_type = helper.np_dtype_to_tensor_dtype(b.dtype)
        for step in self.draw(st.lists(st.sampled_from(["Transpose", "Identity", "Cast", "Reshape"]), max_size=3)):
            if step == "Cast":
                name = b.op("Cast", b.op("Cast", name, to=1), to=element_type)
            elif step == "Reshape":
                name = b.op("Reshape", b.op("Reshape", name, b.ints([-1])), b.ints([self.width, -1]))
            else:
                name = b.op(step, name)
        return name

    def bias(self, b):
        return b.constant(b.values(*self.pick((self.width,), (1, self.width), (1,))))

    def matmul(self, b, x, depth):
        product = b.op("MatMul", x, self.weight(b), name=self.pick("", "twin"))
        if not self.pick(True, False):
            return product
        biased = b.op("Add", *self.draw(st.permutations([product, self.bias(b)])))
        return b.op("Add", biased, product) if self.pick(False, True) else biased

    def gemm(self, b, x, depth):
        third = x if self.pick(False, True) else self.bias(b)
        options = {"alpha": self.pick(1.0, -0.5), "beta": self.pick(1.0, 0.25), "transB": self.pick(0, 1)}
        flip = self.pick(0, 1)
        return b.op("Gemm", b.op("Transpose", x) if flip else x, self.weight(b), third, transA=flip, **options)

    def function(self, b, x, depth):
        if not self.functions:
            nodes = [helper.make_node("MatMul", ["x", "w"], ["p"]), helper.make_node("Add", ["p", "b"], ["y"])]
            opsets = [helper.make_opsetid("", self.opset)]
            self.functions.append(helper.make_function("local", "Linear", ["x", "w", "b"], ["y"], nodes, opsets))
        return b.op("Linear", x, self.weight(b), self.bias(b), domain="local")

    def branch(self, b, x, depth):
        then, otherwise = (s.graph({}, {self.block(s, x, depth): [None, self.width]}) for s in (b.scope(), b.scope()))
        return b.op("If", "flag", then_branch=then, else_branch=otherwise)

    def loop(self, b, x, depth):
        s, shape = b.scope(), [None, self.width]
        step, go, state = (f"loop{next(b.counter)}" for _ in range(3))
        going = s.op("Identity", go)
        inputs = {step: info(step, [], np.int64), go: info(go, [], bool), state: shape}
        body = s.graph(inputs, {going: info(going, [], bool), self.block(s, state, depth): shape})
        return b.op("Loop", b.ints(self.pick(2, 1, 0)), b.constant(True), x, body=body)

    def scan(self, b, x, depth):
        s, shape = b.scope(), [None, self.width]
        state, item = (f"scan{next(b.counter)}" for _ in range(2))
        body = s.graph({state: shape, item: [self.width]}, {self.block(s, s.op("Add", state, item), depth): shape})
        return b.op("Scan", x, b.weight(2, self.width), body=body, num_scan_inputs=1)


def test_generated_graphs():
    fused = Counter()
    try_graphs(fused)
    # A graph in which nothing is fused gives right answers too.
    assert min(fused[kind] for kind in ("merged", "norms", "activations", "additions", "attention")) >= 10, fused


@settings(
    max_examples=120,
    phases=[Phase.generate],
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def try_graphs(fused, data):
    drawn = Drawn(data.draw)
    source, dtype = drawn.model(), drawn.top.dtype
    flags = drawn.pick([True], [False], [True, False])
    calib = [feed for flag in flags for feed in samples(5, drawn.width, count=2, dtype=dtype, flag=flag)]
    unseen = [samples(rows, drawn.width, dtype=dtype, seed=2, flag=rows == 4)[0] for rows in (4, 9)]
    scheme = drawn.pick("w8a8", *SCHEMES)
    options = {"scheme": scheme, "outliers": drawn.pick("auto", 0, 3), "fuse": drawn.pick(True, True, False)}
    options["dtype"] = None if dtype == BF16 else drawn.pick(None, "fp16")
    options["fuse_attention"] = bool(drawn.attentions) and drawn.pick(True, False)
    tolerance = TOLERANCES[scheme]
    reference = copied(source)
    for node in all_nodes(reference.graph):
        node.name = ""  # ONNX Runtime refuses twins
    with mock.patch.object(runner, "STAGE_BYTES", drawn.pick(1 << 30, 1, 20_000)):
        result = check(source, calib, unseen, layers=drawn.layers, tolerance=tolerance, reference=reference, **options)
    assert {layer.reason for layer in result.skipped} <= {NO_WEIGHT}
    assert [block.reason for block in result.attention] == [None] * drawn.attentions * options["fuse_attention"]
    assert not result.warnings
    fused.update(vars(result.fusions), merged=result.fusions.layers - result.fusions.nodes)
    fused.update(attention=len(result.attention))
    if drawn.pick(False, True):
        with tempfile.TemporaryDirectory() as folder:
            (native,) = mixq_onnx.export_native(result.model, Path(folder, "native.onnx")).files
            onnx.checker.check_model(native, full_check=True)
            assert error(run(reference, unseen), run(native, unseen)) < tolerance
