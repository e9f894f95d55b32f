"""This module reads and writes the plan, a JSON file of each layer's choice that users edit and `--plan` replays."""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from mixq_onnx.data.files import reading
from mixq_onnx.passes.linear.layer import Layer, Skipped
from mixq_onnx.passes.normalize.expand import EXPANDED
from mixq_onnx.quantization.planning.choice import Choice, Columns, is_count
from mixq_onnx.quantization.planning.experts import check_agreement
from mixq_onnx.quantization.planning.recipes import Recipes
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import atomic_write
from mixq_onnx.support.version import WRITTEN_BY

# Version 1 has no "rotate" or "int8_embeddings", and reads as if they were false. Version 3 adds "mixq_version".
VERSION = 3
EFFORTS = ("normal", "high")
_FORMAT = "mixq-plan"
_FLOAT = "float"
_SWITCHES = ("hold_out", "int8_embeddings")
_IGNORED = "refined_rounding"  # Version 2 has it. High effort has only one way to round.
_MOST_BYTES = 64 << 20


@dataclass(frozen=True)
class Plan:
    choices: Mapping[str, Choice]
    """By layer key. Any other layer stays float."""
    effort: str
    hold_out: bool
    """Whether some samples are kept out of calibration, as they are under a budget."""
    int8_embeddings: bool = False

    @property
    def high_effort(self) -> bool:
        return self.effort == "high"

    def select(self, found: Sequence[Layer | Skipped]) -> list[Layer | Skipped]:
        """Return the same list, with the layers that stay float turned into skips."""
        return [
            layer
            if isinstance(layer, Skipped) or layer.key in self.choices
            else Skipped(layer.key, layer.op_type, "float in the plan")
            for layer in found
        ]


def write_plan(path: Path, plan: Plan, recipes: Recipes, layers: Sequence[Layer]) -> None:
    """Write one line for each of the model's `layers`, with what it really got."""

    def line(layer: Layer) -> str:
        entry: dict[str, Any] = {"scheme": _FLOAT}
        if recipe := recipes.get(layer.key):
            choice = recipe.choice
            switches = {name: True for name in ("dynamic_outliers", "rotate") if getattr(choice, name)}
            entry = {"scheme": choice.scheme, **choice.grid_options(layer.k), **switches, "outliers": recipe.columns}
        return f"    {json.dumps(layer.key)}: {json.dumps(entry)}"

    head = {"format": _FORMAT, "version": VERSION, **WRITTEN_BY, "effort": plan.effort}
    head |= {name: getattr(plan, name) for name in _SWITCHES}
    lines = ["{", *(f"  {json.dumps(name)}: {json.dumps(value)}," for name, value in head.items())]
    lines += ['  "layers": {', ",\n".join(map(line, layers)), "  }", "}\n"]
    with atomic_write(path) as file:
        file.write("\n".join(lines).encode())


def load_plan(path: Path, layers: Sequence[Layer], model_name: str) -> Plan:
    """`layers` are all of the model's that can be quantized."""
    with reading(path, "a plan in JSON"):
        if path.stat().st_size > _MOST_BYTES:
            raise MixQError(f"{path} is over {_MOST_BYTES >> 20} MiB, so it is not a plan")
        document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats, parse_float=_number)
    try:
        return _plan(document, layers, model_name)
    except MixQError as error:
        raise MixQError(f"{path}: {error}") from error


def _number(text: str) -> float:
    """JSON doesn't tell 32.0 from 32."""
    return int(value) if (value := float(text)).is_integer() else value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"'{repeated[0]}' is given twice")
    return dict(pairs)


def _plan(document: Any, layers: Sequence[Layer], model_name: str) -> Plan:
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise MixQError(f'not a plan: it lacks "format": "{_FORMAT}"')
    if not is_count(version := document.get("version")) or not version:
        raise MixQError(f'"version" is a whole number from 1 up, not {version!r}')
    if version > VERSION:
        raise MixQError(f"the plan has version {version}, newer than {VERSION}; upgrade mixq-onnx")
    document.pop(_IGNORED, None)
    _check_fields(document, ("format", "version", *WRITTEN_BY, "effort", *_SWITCHES, "layers"), "the plan")
    effort, entries = document.get("effort", "normal"), document.get("layers")
    switches = {name: document.get(name, False) for name in _SWITCHES}
    if effort not in EFFORTS:
        raise MixQError(f'"effort" is {" or ".join(EFFORTS)}, not {effort!r}')
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise MixQError(f'"{name}" is true or false, not {value!r}')
    if not isinstance(entries, dict):
        raise MixQError('"layers" must be an object with an entry for each layer')
    keys = {layer.key for layer in layers}
    if unknown := [key for key in entries if key not in keys]:
        raise MixQError(f"{model_name} has no layer '{unknown[0]}' to quantize; `mixq inspect` lists its layers")
    if version == 1:
        entries = {key: {"scheme": _FLOAT} for key in keys if key.endswith(EXPANDED)} | entries
    if missing := [layer.key for layer in layers if layer.key not in entries]:
        raise MixQError(f"""no entry for layer '{missing[0]}'. To leave it as it is, give it {{"scheme": "float"}}.""")
    choices = {layer.key: choice for layer in layers if (choice := _choice(entries[layer.key], layer))}
    check_agreement(choices, layers)
    return Plan(choices, effort, **switches)


def _choice(entry: Any, layer: Layer) -> Choice | None:
    where = f"layer '{layer.key}'"
    if not isinstance(entry, dict) or "scheme" not in entry:
        raise MixQError(f'{where} needs an object with a "scheme", such as {{"scheme": "w8a8"}}')
    _check_fields(entry, [field.name for field in fields(Choice)], where)
    if entry["scheme"] == _FLOAT:
        return None
    listed = entry.pop("outliers") if isinstance(entry.get("outliers"), list) else None
    choice = Choice(**entry)
    choice.check_values(lambda name: f'{where}: "{name}"')
    # Changing a layer's scheme shouldn't take removing the old one's options too.
    choice = choice.in_scheme(choice.scheme)
    return choice if listed is None else replace(choice, outliers=_columns(listed, layer.k, where))


def _columns(listed: list[Any], k: int, where: str) -> Columns:
    if wrong := [column for column in listed if not (is_count(column) and column < k)]:
        raise MixQError(f"{where}: outlier column {wrong[0]!r} is not a whole number from 0 to {k - 1}")
    if repeated := [column for column, count in Counter(listed).items() if count > 1]:
        raise MixQError(f"{where}: outlier column {repeated[0]} is listed twice")
    if len(listed) == k:
        raise MixQError(f'{where}: every column is an outlier; use "scheme": "float" instead')
    return tuple(sorted(listed))


def _check_fields(given: Mapping[str, Any], known: Collection[str], where: str) -> None:
    if unknown := [name for name in given if name not in known]:
        raise MixQError(f"{where} has the unknown field '{unknown[0]}'. The fields are {', '.join(known)}.")
