"""Exporting a PyTorch checkpoint once, and keeping the result for later commands."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from mixq_onnx.data.settings import Settings
from mixq_onnx.plugins.launch import disk_cache
from mixq_onnx.support.choices import announce
from mixq_onnx.support.extras import needing_extra
from mixq_onnx.support.files import refuse_lfs_pointer, whole_folder
from mixq_onnx.support.progress import Progress

_VERSION = 1  # Raise it when the same checkpoint would be exported differently.


def exported(name: str, files: Mapping[str, Path], progress: Progress) -> Path:
    """Return a folder with the ONNX graphs of a checkpoint, and its configuration and tokenizer."""
    marks = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for _, path in sorted(files.items())]
    digest = hashlib.sha256(repr((_VERSION, marks)).encode()).hexdigest()[:16]
    checkpoint, folder = files["config.json"].parent, disk_cache.writable_folder() / "exports" / digest
    if not any(folder.glob("*.onnx")):
        for file in files.values():
            refuse_lfs_pointer(file)
        progress("Exporting to ONNX", 0, 1)
        with needing_extra("export", f"{name} has no ONNX file, and exporting it"), whole_folder(folder) as draft:
            from mixq_onnx.sources.pytorch import export_checkpoint

            Settings.within(checkpoint).copy_to(draft)
            export_checkpoint(checkpoint, draft, name)
        progress("Exporting to ONNX", 1, 1)
    announce(f"{name} has no ONNX file, so its export from PyTorch is used, which is kept in {folder}.")
    return folder
