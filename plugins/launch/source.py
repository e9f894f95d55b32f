"""A kernel's file together with its parameters, which is what gets compiled."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Self


@dataclass(frozen=True)
class Source:
    """One file of kernels, with the macros that set its parameters."""

    file: str
    defines: tuple[tuple[str, str], ...]
    checks: tuple[str, ...] = ()
    """Lines that follow the file."""

    @classmethod
    def of(cls, file: str, defines: Mapping[str, object], **more: object) -> Self:
        """Set the file's parameters. One that it doesn't declare is refused, and one that is missing won't compile."""
        spelled = {name: str(int(v) if isinstance(v, bool) else v) for name, v in {**defines, **more}.items()}
        if unknown := spelled.keys() - _parameters(file):
            raise ValueError(f"{file} declares no parameter {min(unknown)}")
        return cls(file, tuple(sorted(spelled.items())))

    def text(self) -> str:
        defines = [f"#define {name} {value}" for name, value in self.defines]
        return "\n".join([*defines, f'#include "{self.file}"', '#include "layout.cuh"', *self.checks, ""])

    def digest(self, architecture: int) -> str:
        return hashlib.sha256(f"{kernel_version()} {architecture} {self.text()}".encode()).hexdigest()[:32]


@cache
def kernel_files() -> dict[str, bytes]:
    folder = files("mixq_onnx.plugins.kernels")
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name.endswith((".cu", ".cuh"))}


@cache
def kernel_version() -> str:
    return hashlib.sha256(repr(sorted(kernel_files().items())).encode()).hexdigest()[:16]


@cache
def _parameters(file: str) -> frozenset[str]:
    """Return the parameters that a file declares, with those of every file that it may include."""
    text = kernel_files()[file].decode()
    own = re.findall(r"^PARAMETER\((\w+)\)", text, re.MULTILINE)
    return frozenset(own).union(*map(_parameters, re.findall(r'^#include "(.+)"', text, re.MULTILINE)))
