"""Exporting a PyTorch checkpoint once, and keeping the result for later commands."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from mixq_onnx.plugins.launch import disk_cache
from mixq_onnx.storage.manifest import Origin, Output, Stamp, digests, mark, read_manifest, write_manifest
from mixq_onnx.storage.origins import CACHED_EXPORT
from mixq_onnx.storage.swap import drafting, files_in
from mixq_onnx.support.choices import announce
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.extras import needing_extra
from mixq_onnx.support.files import locked, naming, refuse_lfs_pointer
from mixq_onnx.support.progress import Progress

_VERSION = 2  # Raise it when the same checkpoint would be exported differently.


def exported(name: str, files: Mapping[str, Path], progress: Progress) -> Path:
    """Return a folder with the ONNX graphs of a checkpoint. Its name is a digest of every byte of the `files`."""
    key = mark(_VERSION, sorted(zip(files, digests(files.values()), strict=True)))
    folder = disk_cache.writable_folder() / "exports" / key
    if not _is_whole(folder):
        for file in files.values():
            refuse_lfs_pointer(file)
        progress("Exporting to ONNX", 0, 1)
        _export(name, files["config.json"].parent, folder)
        progress("Exporting to ONNX", 1, 1)
    announce(f"{name} has no ONNX file, so its export from PyTorch is used, which is kept in {folder}.")
    return folder


def _export(name: str, checkpoint: Path, folder: Path) -> None:
    with needing_extra("export", f"{name} has no ONNX file, and exporting it"), drafting(folder) as draft:
        from mixq_onnx.sources.pytorch import export_checkpoint

        export_checkpoint(checkpoint, draft.new, name)
        with naming(folder, "write"):
            sizes = {file: Stamp((draft.new / file).stat().st_size, None) for file in files_in(draft.new)}
            write_manifest(draft.new, [Output(CACHED_EXPORT, Origin(Path(name).name, (folder.name,)), sizes)])
            if not draft.become_folder():
                with locked(folder):
                    if not _is_whole(folder):  # Otherwise another run came first, and may be reading its files.
                        draft.switch(stale=())


def _is_whole(folder: Path) -> bool:
    """Return whether an entry has every file that was exported, at its full size."""
    with suppress(MixQError, OSError):
        stamps = [item for output in read_manifest(folder) for item in output.files.items()]
        return bool(stamps) and all((folder / name).stat().st_size == stamp.bytes for name, stamp in stamps)
    return False
