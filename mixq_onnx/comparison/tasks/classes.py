"""A classifier's accuracy, and the samples whose class changed."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mixq_onnx.data.feeds import Record
from mixq_onnx.support.choices import announce
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import listed

_MOST_FLIPS = 1000
_TRUTHS = ("false", "true")


@dataclass(frozen=True)
class Flip:
    """A sample to which the two models give different classes."""

    sample: str
    text: str
    label: str | None
    source: str
    quantized: str


def class_numbers(records: Sequence[Record], names: Mapping[int, str], count: int, *, required: bool) -> list[int]:
    """Return each record's class. Unless `required`, labels of which none is a class are only folders' names."""
    labels = {record.label: record for record in reversed(records) if record.label is not None}
    numbers = _read_labels(labels, _spellings(names), count)
    unknown = [label for label, number in numbers.items() if number is None]
    if not required and len(unknown) == len(labels):
        if labels:
            announce(f"Accuracy is not measured, as the folder '{unknown[-1]}' is named after no class of the model.")
        return []
    if unknown:
        choices = f", or one of {listed(list(names.values()))}" if names else ""
        raise MixQError(
            f"{labels[unknown[-1]].origin}: '{unknown[-1]}' is no class of the model. "
            f"A class is a number from 0 to {count - 1}{choices}."
        )
    if unlabelled := [record for record in records if record.label is None]:
        raise MixQError(f"{unlabelled[0].origin} is in no class's folder, as the other samples are")
    return [numbers[record.label or ""] or 0 for record in records]


def _read_labels(labels: Mapping[str, Record], known: Mapping[str, int], count: int) -> dict[str, int | None]:
    """Return each label's class, or None.

    Where classes are named by numbers, such as "1" to "5" stars, a label could be a class's name or its number. All
    the labels are then read the one way that fits them all.
    """
    by_name = {label: known.get(_plain(label)) for label in labels}
    by_number = {label: _number(label, count) for label in labels}
    if all(number == _number(name, count) for name, number in known.items() if name.isdecimal()):
        return {label: by_number[label] if by_name[label] is None else by_name[label] for label in labels}
    unnamed, unnumbered = ([x for x in reversed(list(labels)) if way[x] is None] for way in (by_name, by_number))
    if neither := [label for label in unnamed if label in unnumbered]:
        return {label: None if label in neither else by_name[label] or 0 for label in labels}
    if unnamed and unnumbered:
        raise MixQError(
            f"{labels[unnamed[0]].origin}: '{unnamed[0]}' can only be a class's number, but '{unnumbered[0]}' in "
            f"{labels[unnumbered[0]].origin} can only be a class's name. Write all the labels one way."
        )
    if not (unnamed or unnumbered) and by_name != by_number:
        label = next(label for label in reversed(list(labels)) if by_name[label] != by_number[label])
        raise MixQError(
            f"{labels[label].origin}: the label '{label}' is ambiguous. It is the name of class {by_name[label]} in "
            f"the model's id2label, and the number of class {by_number[label]}, and all the other labels fit both ways "
            "too. Add a sample of a class that tells the two apart, or give numbers as LABEL_0, LABEL_1 and so on."
        )
    return by_number if unnamed else by_name


def _spellings(names: Mapping[int, str]) -> dict[str, int]:
    """Map each name to its class. ImageNet's names list synonyms, each of which counts if only one class has it."""
    whole = [(_plain(name), number) for number, name in names.items()]
    parts = [(_plain(part), number) for number, name in names.items() for part in name.split(",")]
    found: dict[str, int] = {}
    for pairs in (set(parts), whole):
        counts = Counter(name for name, _ in pairs)
        found |= {name: number for name, number in pairs if counts[name] == 1}
    return found


def _plain(name: str) -> str:
    plain = " ".join(name.replace("_", " ").casefold().split())
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", plain)  # A spreadsheet may write 1 as 1.0.


def _number(label: str, count: int) -> int | None:
    plain = _plain(label)
    if count == 2 and plain in _TRUTHS:
        return _TRUTHS.index(plain)
    match = re.fullmatch(r"(?:label )?(\d{1,9})", plain)
    return int(match[1]) if match and int(match[1]) < count else None


def accuracies(source: np.ndarray, quantized: np.ndarray, labels: Sequence[int]) -> dict[str, float]:
    before, after = (int(np.count_nonzero(classes == labels)) for classes in (source, quantized))
    return {
        "source_accuracy": before / len(labels),
        "accuracy": after / len(labels),
        "accuracy_drop": (before - after) / len(labels),
    }


def flips(
    source: np.ndarray,
    quantized: np.ndarray,
    records: Sequence[Record],
    labels: Sequence[int],
    names: Mapping[int, str],
) -> tuple[Flip, ...]:
    def name(number: int) -> str:
        return names.get(int(number), str(number))

    return tuple(
        Flip(
            sample=records[row].origin,
            text=" | ".join(records[row].texts),
            label=name(labels[row]) if labels else None,
            source=name(source[row]),
            quantized=name(quantized[row]),
        )
        for row in np.flatnonzero(source != quantized)[:_MOST_FLIPS]
    )
