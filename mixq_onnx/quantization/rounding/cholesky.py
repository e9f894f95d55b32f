"""This module factors and solves in place. NumPy's routines would hold each matrix three times, in float64."""

from functools import partial

from mixq_onnx.support.arrays import Array, by_blocks, library_of

_BLOCK = 256


def cholesky_in_place(matrix: Array) -> None:
    """Leave the factor in the lower triangle."""
    linalg = library_of(matrix).linalg

    def reduced(rows: slice, columns: slice) -> Array:
        return matrix[rows, columns] - matrix[rows, : columns.start] @ matrix[columns, : columns.start].T

    def finish(columns: slice, inverse: Array, rows: slice) -> None:
        matrix[rows, columns] = reduced(rows, columns) @ inverse.T

    for columns in _blocks(len(matrix)):
        corner = matrix[columns, columns] = linalg.cholesky(reduced(columns, columns))
        by_blocks(matrix, partial(finish, columns, linalg.inv(corner)), columns.stop, len(matrix), _BLOCK)


def solve_in_place(factor: Array, values: Array) -> None:
    """Multiply `values` from the left by the inverse of the matrix that has this factor."""
    steps = [(rows, library_of(factor).linalg.inv(factor[rows, rows])) for rows in _blocks(len(factor))]

    def solve(columns: slice) -> None:
        part = values[:, columns]
        for rows, inverse in steps:
            part[rows] = inverse @ (part[rows] - factor[rows, : rows.start] @ part[: rows.start])
        for rows, inverse in reversed(steps):
            part[rows] = inverse.T @ (part[rows] - factor[rows.stop :, rows].T @ part[rows.stop :])

    by_blocks(values, solve, 0, values.shape[1], _BLOCK)


def _blocks(size: int) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, size, _BLOCK)]
