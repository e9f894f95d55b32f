"""The ops at a model's two ends: their functions and their kernels against their references."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from support.gpu import needs_gpu
from support.graphs import BF16, run
from support.layers import op_model

from mixq_onnx import MixQError
from mixq_onnx.graph.model import dtype_of
from mixq_onnx.ops.lookup import Lookup, Positions
from mixq_onnx.ops.norm import Norm
from mixq_onnx.ops.pool import Pool
from mixq_onnx.ops.rope_table import RopeTable
from mixq_onnx.plugins.launch.compiler import compile_with_log
from mixq_onnx.plugins.launch.core import Table
from mixq_onnx.plugins.launch.nodes import node_kind
from mixq_onnx.plugins.launch.resident import Resident
from mixq_onnx.plugins.launch.table import bundle

OPS = [op for family in (Lookup, Positions, RopeTable, Norm, Pool) for op in family.variants()]
ROWS = 11  # of each table


def values_for(op, dtype, batch, length, width):
    """Return the inputs and the attributes. Masks have any values, and one hides its whole sequence."""
    random = np.random.default_rng(0)
    values = {"width": width, "epsilon": 0.25, "least": 0.5, "place": -min(2, length), "padding": 3, "first": 2}
    sizes = {"B": batch, "B2": 1, "B3": batch, "S": length, "K": width, "...": batch * length}
    for name, kind in op.input_types(helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).items():
        shape = [sizes.get(axis, ROWS) for axis in op.tensors[name].shape]
        if name == "mask":
            values[name] = (
                random.integers(0, 2 if op.kind == "counted" else 3, shape) * (np.arange(batch) != 1)[:, None]
            )
        elif kind in (TensorProto.INT64, TensorProto.INT8):
            values[name] = random.integers(-ROWS, ROWS, shape).astype(dtype_of(kind))
        else:
            values[name] = random.normal(0.5, 1, shape).astype(dtype_of(kind))
    if isinstance(op, RopeTable):
        values["positions"] *= 20_000
    if isinstance(op, Pool) and op.averages and op.has_mask:
        values["x"][values["mask"] == 0] = np.nan
    return values


def node_of(op, values, dtype):
    options = {name: value for name, value in op.attributes(values, dtype).items() if not name.startswith("plugin")}
    return node_kind(op).of(op.name, options, {})


def run_kernel(op, values, dtype):
    return Resident(node_of(op, values, dtype), {}).run({name: values[name] for name in op.inputs})


def assert_close(op, values, outputs):
    for actual, expected in zip(outputs, op.reference(values).values(), strict=True):
        tolerance = 0 if actual.dtype == np.int64 else max(float(ml_dtypes.finfo(actual.dtype).eps), 1e-5)
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual.astype(np.float64), expected, tolerance, tolerance, equal_nan=False)


@pytest.mark.parametrize(("dtype", "opset"), [(np.float16, 13), (np.float32, 21)])
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_each_function_computes_the_reference(op, dtype, opset):
    values = values_for(op, dtype, 3, 7, 16)
    feed, options = ({name: values[name] for name in names} for names in (op.inputs, op.options))
    assert_close(op, values, run(op_model(op, feed, dtype, opset, **options), [feed])[0])


@pytest.mark.parametrize(
    ("op", "dtype", "width", "architecture"),
    [
        (Lookup(int8=True, tables=3), np.float16, 768, 90),
        (Positions(), np.float32, 8, 80),
        (Norm("layer"), BF16, 8200, 120),
        (Pool("weighted_mean"), np.float32, 72, 90),
        (Pool("last"), np.float16, 384, 80),
    ],
)
def test_each_kernel_compiles_without_spills(op, dtype, width, architecture):
    node = node_of(op, values_for(op, dtype, 1, 1, width), dtype)
    (source,) = node.sources(node.candidates(1, architecture, 1))
    assert " 0 bytes stack frame, 0 bytes spill stores" in compile_with_log(source, architecture)[1]


def test_the_kernel_of_a_table_of_rope_compiles():
    """It has a stack frame, for the exact cosine of a large angle."""
    node = node_of(op := RopeTable("Cos"), values_for(op, np.float16, 1, 1, 64), np.float16)
    (source,) = node.sources(node.candidates(1, 90, 1))
    assert " 0 bytes spill stores" in compile_with_log(source, 90)[1]


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        (Lookup(tables=2), {"ids_2": (1, 6)}, "the ids_2 of .* must have the shape"),
        (Lookup(tables=2), {"ids_2": (2, 7)}, "the ids_2 of .* must have the shape"),
        (Lookup(int8=True), {"scale": (ROWS - 1,)}, "the scale of .* must have the shape"),
        (Norm("rms"), {"x": (4, 24)}, "the x of .* must have the shape"),
        (Pool("last"), {"mask": (1, 7)}, "the mask of .* must have the shape"),
        (Pool("token"), {"x": (3, 1, 16)}, "in sequences of at least 2"),
    ],
)
def test_shapes_that_would_lead_a_kernel_astray_are_refused(op, shapes, message):
    values = values_for(op, np.float16, 3, 7, 16)
    table = Table(bundle({node_of(op, values, np.float16): {}}))
    assert table.workspace_bytes([values[name].shape for name in op.inputs]) == 0
    with pytest.raises(MixQError, match=message):
        table.workspace_bytes([shapes.get(name, values[name].shape) for name in op.inputs])


@needs_gpu
@pytest.mark.parametrize(("dtype", "width"), [(np.float16, 768), (BF16, 8), (np.float32, 328), (np.float16, 8200)])
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_each_kernel_computes_the_reference(op, dtype, width):
    for batch, length in ((1, 1), (5, 33), (3, 600), (0, 4)):
        values = values_for(op, dtype, batch, length, width)
        assert_close(op, values, run_kernel(op, values, dtype).values())


@needs_gpu
def test_an_id_outside_its_table_gives_zeros():
    op = Lookup(int8=True)
    values = values_for(op, np.float32, 1, 4, 8) | {"ids": np.array([[ROWS, -ROWS - 1, 2**62, -(2**63)]])}
    assert (run_kernel(op, values, np.float32)["y"] == values["shift"]).all()
