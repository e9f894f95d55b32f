"""These helpers put names and options into messages."""

from collections.abc import Sequence


def listed(names: Sequence[str], most: int = 8) -> str:
    """Return the names in quotes, with a count in the place of those after the first `most`."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"'{name}'" for name in names[:most]) + rest


def first_of(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]}, ..."


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def flag(keyword: str) -> str:
    """Return the flag of the command line that stands for a keyword."""
    return "--" + keyword.replace("_", "-")
