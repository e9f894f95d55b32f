"""Turning each whole block of 64 columns by a Hadamard matrix, after QuaRot (Ashkboos et al., 2024).

That spreads a large value over its block, so that rounding loses less. The matrix is its own inverse. So a product is
unchanged where both of its operands are turned. The last K % 64 columns stay as they are.
"""

import numpy as np

from mixq_onnx.ops.builder import Builder

BLOCK = 64
HADAMARD = (1 - 2 * (np.bitwise_count(np.arange(BLOCK)[:, None] & np.arange(BLOCK)) % 2.0)).astype(np.float32) / 8
"""Its entries are (-1) ** popcount(row & column) / 8."""


def signs(k: int) -> np.ndarray:
    """Return the signs that a rotated layer's gain gets.

    Without them a block whose values are all alike, as after an activation function, would become one large value.
    With these, a bent function of the column's number, it stays flat.
    """
    column = np.arange(k)
    return np.where(np.bitwise_count(column & column >> 3 & 7) % 2, np.float32(-1), np.float32(1))


def rotate(values: np.ndarray) -> np.ndarray:
    """Return fp32 or fp64 values with their last axis turned."""
    whole = values.shape[-1] // BLOCK * BLOCK
    head = values[..., :whole]
    turned = (head.reshape(-1, BLOCK) @ HADAMARD).reshape(head.shape)
    return turned if whole == values.shape[-1] else np.concatenate([turned, values[..., whole:]], -1)


def block_means(energy: np.ndarray) -> np.ndarray:
    """Return the energy that independent columns have once they are turned."""
    whole = len(energy) // BLOCK * BLOCK
    return np.concatenate([energy[:whole].reshape(-1, BLOCK).mean(1).repeat(BLOCK), energy[whole:]])


def rotation_nodes(b: Builder, z: str, k: int, leading: str, matrix: str) -> str:
    """Add the nodes for `rotate`, for `k` columns. `leading` holds the other dimensions, and `matrix` is HADAMARD."""
    whole = k // BLOCK * BLOCK
    head = b("Slice", z, [0], [whole], [-1]) if whole < k else z
    in_blocks = b("Reshape", head, b("Concat", leading, [whole // BLOCK, BLOCK], axis=0))
    turned = b("Reshape", b("MatMul", in_blocks, matrix), b("Concat", leading, [whole], axis=0))
    return b("Concat", turned, b("Slice", z, [whole], [k], [-1]), axis=-1) if whole < k else turned


def rotation_body(b: Builder, z: str) -> str:
    """Add the nodes for `rotate` to an op's function, which serves layers of every width."""
    k = b("Shape", "column_gain")
    blocks = b("Div", k, BLOCK)
    whole = b("Mul", blocks, BLOCK)
    head = b("Slice", z, [0], whole, [-1])
    shape = b("Shape", head)
    in_blocks = b("Reshape", head, b("Concat", b("Slice", shape, [0], [-1]), blocks, [BLOCK], axis=0))
    # The matrix is the Kronecker product of two small ones, which keeps each function's constants short.
    eight = np.sign(HADAMARD[:8, :8])
    matrix = b("Reshape", b("Mul", eight.reshape(8, 1, 8, 1), eight.reshape(1, 8, 1, 8) / 8), [BLOCK, BLOCK])
    turned = b("Reshape", b("MatMul", in_blocks, matrix), shape)
    return b("Concat", turned, b("Slice", z, whole, k, [-1]), axis=-1)
