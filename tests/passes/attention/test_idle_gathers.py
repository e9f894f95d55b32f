"""A mask that is read through a GatherND, as transformers reads it."""

import numpy as np
import pytest
from support.attending import MASK, Net, feed, fused, only_node
from support.graphs import info, op_types


def indexed(keys=lambda b, counted: counted, width="tokens"):
    b = Net()
    rows = b.op("Unsqueeze", b.count(b.size("x", 0)), b.ints([1, 2, 3, 4]))
    columns = b.op("Unsqueeze", keys(b, b.count(b.size("x", 1))), b.ints([0, 1, 2, 4]))
    shape = b.op("Shape", b.op("Max", rows, columns))
    indices = b.op("Concat", *(b.op("Expand", part, shape) for part in (rows, columns)), axis=-1)
    y = b.attention(bias=b.bias(b.op("GatherND", b.cast("mask", bool), indices)))
    return b.finish(y, {"mask": info("mask", ["batch", width], np.int64)})


def test_the_whole_mask_in_its_order_needs_no_indices():
    result = fused(indexed())
    assert only_node(result)[0] == "PackedBias"
    assert not {"GatherND", "Range"} & set(op_types(result.model))


@pytest.mark.parametrize(
    ("source", "mask"),
    [(indexed(lambda b, counted: b.op("Neg", counted)), MASK), (indexed(width="more"), np.tile(MASK, 2))],
    ids=["another order", "a part of the mask"],
)
def test_any_other_reading_stays(source, mask):
    assert "GatherND" in op_types(fused(source, [feed() | {"mask": mask}]).model)
