"""docs/api.md has every public name, with each function's true signature and each result's fields."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import mixq_onnx

PAGE = (Path(__file__).parents[2] / "docs/api.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^### `(\w+)`\n(.*?)(?=^##|\Z)", PAGE, re.DOTALL | re.MULTILINE))
PUBLIC = {name: getattr(mixq_onnx, name) for name in mixq_onnx.__all__}


def as_written(parameters):
    """Return a list of parameters in one spelling, whatever its quotes and line breaks."""
    return ast.unparse(ast.parse(f"def f{parameters}: ...").body[0].args).split(", ")


def without_types(function):
    """Return a function's parameters as text. A default that is a function goes by its name."""
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters)))


def test_it_has_the_public_names_and_no_others():
    assert sorted(SECTIONS) == sorted(PUBLIC)


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if inspect.isfunction(value)])
def test_a_signature_is_the_functions(name):
    (documented,) = re.findall(rf"```python\n{name}(\(.*?\))\n```", SECTIONS[name], re.DOTALL)
    assert as_written(documented) == as_written(without_types(PUBLIC[name]))


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if dataclasses.is_dataclass(value)])
def test_a_result_has_the_listed_fields_and_methods(name):
    table = "".join(line for line in SECTIONS[name].splitlines() if line.startswith("|"))
    members = {*(field.name for field in dataclasses.fields(PUBLIC[name])), *dir(PUBLIC[name])}
    assert set(re.findall(r"`(\w+)", table)) == {member for member in members if not member.startswith("_")}
