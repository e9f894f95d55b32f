import subprocess
import sys

import pytest
import typer
from support.command import run_mixq

import mixq_onnx
from mixq_onnx.cli import display, main

HEAVY = {"numpy", "onnx", "onnxruntime", "polygraphy", "tokenizers", "huggingface_hub", "torch", "jinja2", "cuda"}
AWKWARD = "[bold]x[/nope] :smile: \x1b[2J\x07\u202e"
SHOWN = r"[bold]x[/nope] :smile: \x1b[2J\x07\u202e"


def test_help_imports_nothing_heavy():
    code = (
        "import atexit, sys; from mixq_onnx.cli.main import main\n"
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); main(['--help'])"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "compare" in result.stdout
    assert "typer" in result.stderr.split()
    assert not HEAVY & set(result.stderr.split())


def test_version(capsys):
    outcome = run_mixq(capsys, "--version")
    assert (outcome.code, outcome.out) == (0, f"mixq-onnx {mixq_onnx.__version__}\n")


def test_bad_input_is_a_message_in_which_text_stays_text(capsys):
    outcome = run_mixq(capsys, "compare", "a.onnx", AWKWARD, "--data", "c")
    assert (outcome.code, outcome.out) == (2, "")
    assert outcome.err.startswith(f"Error: {SHOWN}")
    assert "Traceback" not in outcome.err


def test_tables_and_progress_keep_text_as_text(capsys):
    display.show_table(["name"], [[AWKWARD]])
    with display.progress_bars() as progress:
        for done in range(3):
            progress(AWKWARD, done, 2)
    out, err = capsys.readouterr()
    assert SHOWN in out
    assert err == f"{SHOWN}: 0/2\n"


def test_a_crash_is_not_taken_for_a_failed_comparison(capsys):
    app = typer.Typer(pretty_exceptions_enable=False)
    app.command()(lambda: 1 / 0)
    with pytest.raises(SystemExit) as stop:
        main.run(app, "broken", [])
    assert stop.value.code == 3
    assert "ZeroDivisionError" in capsys.readouterr().err
