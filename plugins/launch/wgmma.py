"""The operand lists that wgmma.cuh needs, which have an entry for every accumulator."""


def wgmma_defines(name: str, columns: int, *, first_in_registers: bool = False, adds: bool = True) -> dict[str, object]:
    """Return the macros of one shape of product. One that never `adds` doesn't read its sums."""
    count, access = columns // 2, "+r" if adds else "=r"
    second = count + (4 if first_in_registers else 1)
    first = _vector(range(count, second)) if first_in_registers else f"%{count}"
    return {
        f"{name}_SHAPE": f'"m64n{columns}"',
        f"{name}_OPERANDS": f'"{_vector(range(count))}, {first}, %{second}"',
        f"{name}_FLAG": f'"%{second + 1}"',
        f"{name}_SUMS": ", ".join(f'"{access}"(sums[{i}])' for i in range(count)),
    }


def _vector(operands: range) -> str:
    return "{" + ", ".join(f"%{number}" for number in operands) + "}"
