"""What pyproject.toml installs on each platform, found by evaluating its markers."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
RUNTIMES = {
    ("linux", "x86_64"): "onnxruntime-gpu",
    ("linux", "aarch64"): "onnxruntime-gpu",
    ("win32", "AMD64"): "onnxruntime-gpu",
    ("win32", "ARM64"): "onnxruntime",
    ("darwin", "arm64"): "onnxruntime",
    ("darwin", "x86_64"): "onnxruntime",
    ("linux", "ppc64le"): "onnxruntime",
}


def installed(lines, system, machine):
    """Yield the requirements that apply on a platform, with those of the project's own extras among them."""
    for requirement in map(Requirement, lines):
        if requirement.marker and not requirement.marker.evaluate(
            {"sys_platform": system, "platform_machine": machine}
        ):
            continue
        if requirement.name == PROJECT["name"]:
            yield from installed([line for extra in requirement.extras for line in EXTRAS[extra]], system, machine)
        else:
            yield requirement


@pytest.mark.parametrize(("system", "machine"), RUNTIMES)
def test_every_extra_installs_one_onnx_runtime(system, machine):
    for extra, lines in {"none": [], **EXTRAS}.items():
        names = {each.name for each in installed([*PROJECT["dependencies"], *lines], system, machine)}
        assert names & {*RUNTIMES.values()} == {RUNTIMES[system, machine]}, extra


@pytest.mark.parametrize(("system", "machine"), [key for key, name in RUNTIMES.items() if name == "onnxruntime-gpu"])
def test_the_cuda_extra_brings_cudas_libraries(system, machine):
    extras = {each.name: each.extras for each in installed(EXTRAS["cuda"], system, machine)}
    assert extras["onnxruntime-gpu"] == {"cuda", "cudnn"}
