"""The operand lists that wgmma.cuh needs, which have an entry for every accumulator."""


def wgmma_form(columns: int, *, first_in_registers: bool = False, adds: bool = True) -> str:
    """Return the parameter that describes one shape of product. One that never `adds` doesn't read its sums."""
    count, access = columns // 2, "+r" if adds else "=r"
    second = count + (4 if first_in_registers else 1)
    first = _vector(range(count, second)) if first_in_registers else f"%{count}"
    sums = ", ".join(f'"{access}"(sums[{i}])' for i in range(count))
    return f'("m64n{columns}", "{_vector(range(count))}, {first}, %{second}", "%{second + 1}", {sums})'


def _vector(operands: range) -> str:
    return "{" + ", ".join(f"%{number}" for number in operands) + "}"
