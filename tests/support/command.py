"""Running `mixq` in this process."""

from dataclasses import dataclass

import pytest

from mixq_onnx.cli.main import main


@dataclass
class Outcome:
    code: int
    out: str
    err: str


def run_mixq(capsys, *arguments):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return Outcome(stop.value.code, *capsys.readouterr())
