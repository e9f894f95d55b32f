"""This module does arithmetic on dimensions that are only known at run time. Equal results prove equal sizes."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable

Dim = int | str
"""A size, or a symbol from `Sizes`."""


class Sizes:
    def __init__(self) -> None:
        self._symbols: dict[Hashable, str] = {}
        self._products: dict[Dim, tuple[int, Counter[str]]] = {}
        self._broadcasts: dict[Dim, frozenset[Dim]] = {}
        self._uncapped: dict[Dim, Dim] = {}
        self._sums: dict[tuple[Dim, ...], Dim] = {}

    def symbol(self, meaning: Hashable) -> str:
        return self._symbols.setdefault(meaning, f"#{len(self._symbols)}")

    def at_most(self, dim: Dim, cap: Dim) -> Dim:
        if dim == cap:
            return dim
        self._uncapped[symbol := self.symbol(("min", dim, cap))] = dim
        return symbol

    def uncapped(self, dim: Dim) -> Dim:
        """Return the size of which `at_most` made this one, or else the size itself. A cap of 1 is broadcast."""
        whole = self._uncapped.get(dim, dim)
        return dim if dim == self._symbols.get(("min", whole, 1)) else whole

    def name_sum(self, terms: Iterable[Dim], total: Dim) -> None:
        """Record that a size is the sum of others, as a Concat shows."""
        self._sums[tuple(sorted(terms, key=str))] = total

    def sum(self, terms: Iterable[Dim]) -> Dim | None:
        """Return the size that is the sum of these, if one has been recorded."""
        return self._sums.get(tuple(sorted(terms, key=str)))

    def difference(self, total: Dim, term: Dim) -> Dim | None:
        """Return the other term of a recorded sum of two."""
        pairs = (terms for terms, dim in self._sums.items() if dim == total and len(terms) == 2 and term in terms)
        return next((terms[1 - terms.index(term)] for terms in pairs), None)

    def broadcast(self, dims: Iterable[Dim]) -> Dim:
        """Order and repetition don't matter to broadcasting, so the result is known by the set of what went into it."""
        members = frozenset(member for dim in dims for member in self._broadcasts.get(dim, [dim])) - {1}
        members -= {member for member in members if self._uncapped.get(member) in members}  # n with min(n, c) is n
        if fixed := [member for member in members if isinstance(member, int)]:
            return fixed[0]
        if len(members) < 2:
            return next(iter(members), 1)
        self._broadcasts[self.symbol(members)] = members
        return self.symbol(members)

    def product(self, dims: Iterable[Dim]) -> Dim:
        return self._joined(*self._factored(dims))

    def quotient(self, dividend: Iterable[Dim], divisor: Iterable[Dim]) -> Dim | None:
        """Return the quotient of two products, if it is whole."""
        (top, above), (bottom, below) = self._factored(dividend), self._factored(divisor)
        return self._joined(top // bottom, above - below) if bottom and not top % bottom and below <= above else None

    def _factored(self, dims: Iterable[Dim]) -> tuple[int, Counter[str]]:
        parts = [
            (dim, Counter[str]()) if isinstance(dim, int) else self._products.get(dim, (1, Counter([dim])))
            for dim in dims
        ]
        return math.prod(number for number, _ in parts), sum((symbols for _, symbols in parts), Counter[str]())

    def _joined(self, number: int, symbols: Counter[str]) -> Dim:
        if not symbols or not number:
            return number
        if number == symbols.total() == 1:
            return next(iter(symbols))
        symbol = self.symbol((number, frozenset(symbols.items())))
        self._products[symbol] = number, symbols
        return symbol
