"""Compiling the native core and its adapters into shared libraries, which are kept in the cache."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from mixq_onnx.plugins.launch import disk_cache
from mixq_onnx.support.errors import MixQError

PLUGINS = Path(__file__).parents[1]
CORE = tuple(PLUGINS / "runtime" / name for name in ("table.cc", "evaluate.cc", "driver.cc", "program.cc"))

_FLAGS = ("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden")
_OLDEST_GLIBC = "2.28"  # that of ONNX Runtime's wheels
_NO_EXECUTABLE_STACK = '.section .note.GNU-stack, "", %progbits\n'
_NO_CPP_EXPORTS = "{ local: _Z*; };\n"  # GCC makes some of them unique, which keeps a library loaded for good.
_BUNDLE = """
    .section .rodata
    .balign 16
    .globl mixq_bundle, mixq_bundle_end
    .hidden mixq_bundle, mixq_bundle_end
mixq_bundle:
    .incbin "bundle"
mixq_bundle_end:
"""


@cache
def _compiler() -> tuple[list[str], str]:
    """Return the command and its version. Zig's output needs no C++ library, so it loads on other machines too."""
    if find_spec("ziglang"):
        target = ["-target", f"{platform.machine()}-linux-gnu.{_OLDEST_GLIBC}"] if sys.platform == "linux" else []
        return [sys.executable, "-m", "ziglang", "c++", *target], f"zig {version('ziglang')} {platform.machine()}"
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise MixQError("the native core needs a C++ compiler: install mixq-onnx with its `cuda` extra, which has one")
    return command, _run([*command, "--version"], Path.cwd())


def shared_library(
    adapter: Path,
    bundle: bytes = b"",
    *,
    parts: Sequence[Path] = (),
    flags: Sequence[str] = (),
    headers: Mapping[str, bytes] | None = None,
    unloadable: bool = False,
) -> Path:
    """Return the library of the core and one adapter, with `bundle` inside it.

    `parts` are further sources that the adapter needs, and `headers` further files that it includes, by name. A library
    stays in its process for good, unless it is `unloadable`. Its adapter must then withdraw its exit handlers when it
    is unloaded, which Zig has no code for.
    """
    if bundle and sys.platform != "linux":
        raise MixQError("the ONNX Runtime ops and the C++ plugin are built on Linux only; on Windows, use WSL")
    sources = [*CORE, *parts, adapter]
    ours = [file.read_bytes() for file in sorted(PLUGINS.glob("*/*.h"))]
    keys = [_digest(_compiler()[1], _FLAGS, flags, ours, source.read_bytes()) for source in sources]
    keys[-1] = _digest(keys[-1], headers)
    lifetime = "-Wl,--version-script=exports" if unloadable else "-Wl,-z,nodelete"

    def link() -> bytes:
        with tempfile.TemporaryDirectory(prefix="mixq-") as name, ThreadPoolExecutor(os.cpu_count()) as pool:
            folder = Path(name)
            for header, content in (headers or {}).items():
                (folder / header).write_bytes(content)

            def compiled(source: Path, key: str) -> str:
                arguments = [*_FLAGS, *flags, "-I", str(PLUGINS), "-I", name, "-c", str(source)]
                content = disk_cache.cached(f"objects/{key}", lambda: _make(arguments, folder / f"{key}.o"))
                (folder / f"{key}.o").write_bytes(content)
                return f"{key}.o"

            inputs = list(pool.map(compiled, sources, keys))
            if bundle:
                (folder / "bundle").write_bytes(bundle)
                inputs.append(f"{_digest(bundle)}.s")  # Zig caches by name and text, and doesn't look into .incbin
                (folder / inputs[-1]).write_text(f"/* {inputs[-1]} */{_BUNDLE}{_NO_EXECUTABLE_STACK}")
            (folder / "exports").write_text(_NO_CPP_EXPORTS)
            system = ["-ldl", "-pthread", lifetime] if sys.platform == "linux" else []
            return _make(["-shared", "-O2", "-s", *inputs, *system], folder / "library.so")

    return disk_cache.cached_file(f"libraries/{_digest(keys, _digest(bundle), lifetime)}.so", link)


def alias_library(name: str, real: str) -> Path:
    """Return an empty library that is called `name` and depends on `real`. Loading it gives `real` a second name."""

    def link() -> bytes:
        with tempfile.TemporaryDirectory(prefix="mixq-") as folder:
            Path(folder, "empty.s").write_text(_NO_EXECUTABLE_STACK)
            arguments = ["-shared", "-nostdlib", "empty.s"]
            _make([*arguments, f"-Wl,-soname,{real}"], Path(folder, "real.so"))  # The linker takes only its name.
            return _make([*arguments, f"-Wl,-soname,{name}", "-Wl,--no-as-needed", "real.so"], Path(folder, "alias.so"))

    return disk_cache.cached_file(f"libraries/alias-{_digest(name, real, platform.machine())}.so", link)


def _digest(*parts: object) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else repr(part).encode())
    return digest.hexdigest()[:32]


def _make(arguments: Sequence[str], output: Path) -> bytes:
    _run([*_compiler()[0], *arguments, "-o", output.name], output.parent)
    return output.read_bytes()


def _run(command: Sequence[str], folder: Path) -> str:
    zig_cache = {"ZIG_GLOBAL_CACHE_DIR": str(disk_cache.writable_folder() / "zig")}
    done = subprocess.run(
        command, cwd=folder, env=zig_cache | os.environ, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise MixQError(f"can't compile the native library:\n{done.stderr.strip()[-2000:]}")
    return done.stdout
