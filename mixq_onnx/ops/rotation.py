"""Rotating each whole block of 64 columns by a Hadamard matrix, after QuaRot (Ashkboos et al., 2024).

That spreads a large value over its block, so that rounding loses less. The matrix is its own inverse. So a product is
unchanged where both of its operands are rotated. The last K % 64 columns stay as they are.
"""

import numpy as np

from mixq_onnx.ops.builder import Builder
from mixq_onnx.support.arrays import Array, beside, library_of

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


def rotate(values: Array) -> Array:
    """Return fp32 or fp64 values with their last axis rotated."""
    whole = values.shape[-1] // BLOCK * BLOCK
    head, xp = values[..., :whole], library_of(values)
    if xp is np and head.ndim == 2 and head.flags.f_contiguous:  # A transposed weight would otherwise be copied.
        rotated = (HADAMARD @ head.T.reshape(whole // BLOCK, BLOCK, len(head))).reshape(head.T.shape).T
    else:
        rotated = (head.reshape(-1, BLOCK) @ beside(values, HADAMARD)).reshape(head.shape)
    return rotated if whole == values.shape[-1] else xp.concatenate([rotated, values[..., whole:]], -1)


def block_means(energy: np.ndarray) -> np.ndarray:
    """Return the energy that independent columns have once they are rotated."""
    whole = len(energy) // BLOCK * BLOCK
    return np.concatenate([energy[:whole].reshape(-1, BLOCK).mean(1).repeat(BLOCK), energy[whole:]])


def rotation_nodes(b: Builder, z: str, k: int | str, leading: str, matrix: str) -> str:
    """Add the nodes for `rotate`. `leading` holds the other dimensions of z, and `matrix` is HADAMARD.

    `k` is the number of columns, or in an op's function, which serves layers of every width, a vector that holds it.
    """
    blocks: str | list[int]
    whole: str | list[int]
    end: str | list[int]
    if isinstance(k, str):
        blocks, end, has_rest = b("Div", k, BLOCK), k, True
        whole = b("Mul", blocks, BLOCK)
    else:
        blocks, whole, end, has_rest = [k // BLOCK], [k // BLOCK * BLOCK], [k], k % BLOCK > 0
    head = b("Slice", z, [0], whole, [-1]) if has_rest else z
    in_blocks = b("Reshape", head, b("Concat", leading, blocks, [BLOCK], axis=0))
    rotated = b("Reshape", b("MatMul", in_blocks, matrix), b("Concat", leading, whole, axis=0))
    return b("Concat", rotated, b("Slice", z, whole, end, [-1]), axis=-1) if has_rest else rotated


def hadamard_nodes(b: Builder) -> str:
    """Add HADAMARD as the Kronecker product of two small matrices, which keeps each function's constants short."""
    eight = np.sign(HADAMARD[:8, :8])
    return b("Reshape", b("Mul", eight.reshape(8, 1, 8, 1), eight.reshape(1, 8, 1, 8) / 8), [BLOCK, BLOCK])
