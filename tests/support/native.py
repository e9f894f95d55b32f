"""The native core and its adapters on a stand-in for the CUDA driver, which needs no GPU."""

import ctypes
import hashlib
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from mixq_onnx.plugins.launch import disk_cache
from mixq_onnx.plugins.launch.linking import link_runs
from mixq_onnx.plugins.launch.table import bundle
from mixq_onnx.plugins.launch.toolchain import PLUGINS
from mixq_onnx.plugins.onnxruntime.library import library_around

HERE = Path(__file__).parent


def compiled(*arguments):
    """Return what the system's compiler makes of these files and flags."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["g++", "-std=c++17", "-I", PLUGINS, *arguments, "-o", Path(folder, "made")], check=True)
        return Path(folder, "made").read_bytes()


def write_headers(headers, folder):
    for name, content in headers.items():
        (folder / name).write_bytes(content)


class FakeDriver:
    def __init__(self):
        source = HERE / "fake_driver.cc"
        name = f"tests/driver-{hash_of(source, PLUGINS / 'runtime/driver.h')}.so"
        self.path = disk_cache.cached_file(name, lambda: compiled("-shared", "-fPIC", source))
        self.flag = f'-DMIXQ_DRIVER="{self.path}"'
        self._library = ctypes.CDLL(str(self.path))
        self._library.fake_journal.restype = ctypes.c_char_p

    def variable(self, name):
        return ctypes.c_int.in_dll(self._library, f"fake_{name}")

    def architecture(self):
        """Return the architecture of the last kernel that was loaded from a hollow bundle."""
        return int(ctypes.string_at(ctypes.addressof(self.variable("image")), 4))

    def launches(self):
        """Return the launches since the last call, each as its kernel, grid, threads and argument."""
        lines = [line.split(" ") for line in self._library.fake_journal().decode().splitlines()]
        return [
            (entry, (int(x), int(y)), int(threads), bytes.fromhex(argument)) for entry, x, y, threads, argument in lines
        ]


fake_driver = cache(FakeDriver)


def hash_of(*files):
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def default_choices(nodes, architecture=90):
    return {node: {architecture: node.default_tactics(architecture, 132, node.row_bounds[-1])} for node in nodes}


def hollow_bundle(choices, name="", refused=(), runs=()):
    """Return a bundle whose kernels hold only their architecture's number, which saves compiling them."""
    digests = {
        source.digest(architecture): b"%04d" % architecture + b"hollow"
        for node, variants in choices.items()
        for architecture, tactics in variants.items()
        for source in node.sources(tactics.values())
    }
    return bundle(choices, name, digests, refused, runs)


def hollow_op_library(nodes, refused=(), runs=(), *, linked=False):
    """Return the op library for ONNX Runtime's CPU provider, over the stand-in."""
    flags = fake_driver().flag, '-DMIXQ_PROVIDER="CPUExecutionProvider"'
    choices, runs = link_runs(default_choices(nodes), runs) if linked else (default_choices(nodes), runs)
    return library_around(hollow_bundle(choices, refused=refused, runs=runs), flags)
