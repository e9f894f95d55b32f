"""The one way to write an output folder: whole or not at all, and over nothing but the same model's earlier output."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mixq_onnx.graph.local_paths import settings_without_paths
from mixq_onnx.graph.save import model_of
from mixq_onnx.storage.manifest import MANIFEST, Output, Stamp, recorded_files, write_manifest
from mixq_onnx.storage.ownership import Contents, Ownership, Replacement
from mixq_onnx.storage.swap import Draft, clear_drafts, clear_drafts_in, drafting, files_in
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import (
    StrPath,
    check_outputs,
    copy_permissions,
    durable,
    locked,
    names_a_folder,
    naming,
    output_file,
    resolved,
)


def graph_in_folder(output: StrPath, model_files: Sequence[Path]) -> Path | None:
    """Return the file that `-o` means if `writing_folder` is to write it, or None if it is a file on its own.

    The former is so if `-o` names a folder, or a graph that a folder's manifest lists.
    """
    file = output_file(output, model_files)
    is_recorded = file.suffix == ".onnx" and os.path.isfile(file) and file.name in recorded_files(file.parent)
    return file if names_a_folder(output) or is_recorded else None


@contextmanager
def writing_folder(
    path: StrPath,
    contents: Contents,
    inputs: Sequence[StrPath],
    other_outputs: Sequence[StrPath | None] = (),
) -> Iterator[Path]:
    """Yield a draft that has the copies already. Its files replace the earlier output if the block ends without error.

    Enter the block before the long work, since that is when a folder is refused. `inputs` and `other_outputs` are
    guarded as by `check_outputs`.
    """
    folder, ownership = Path(path), Ownership(Path(path), contents)
    protected = [resolved(file) for file in (*inputs, *other_outputs) if file is not None]
    with naming(path, "write"):
        clear_drafts(resolved(path), protected)
        check_outputs([*(folder / name for name in (*contents.names, MANIFEST)), *other_outputs], inputs)
        if folder.is_dir():
            with locked(folder):  # Another run may be switching its files.
                ownership.replacement()
    with drafting(path, protected) as draft:
        for name, original in contents.copies.items():
            _copy(original, draft.new / name, folder / name)
        with naming(path, "write"):
            for name in contents.graphs:
                (draft.new / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft.new
        except MixQError as error:  # The draft is gone by the time that the user reads of it.
            error.args = (str(error).replace(str(draft.new), str(folder)), *error.args[1:])
            raise
        with naming(path, "write"):
            _commit(draft, contents, ownership, protected)


def _copy(original: Path, copy: Path, shown_as: Path) -> None:
    with naming(shown_as, f"copy {original}"):
        copy.parent.mkdir(parents=True, exist_ok=True)
        with original.open("rb") as source, durable(copy, like=copy) as file:
            if copy.name.endswith("config.json"):
                file.write(settings_without_paths(source.read()))
            else:
                shutil.copyfileobj(source, file)


def _commit(draft: Draft, contents: Contents, ownership: Ownership, protected: Sequence[Path]) -> None:
    stamps = {name: Stamp.of(draft.new / name) for name in files_in(draft.new)}

    def finish_draft(found: Replacement) -> list[str]:
        """Write the manifest and set the modes. Returns the files that the run makes stale."""
        for name in found.shared:
            (draft.new / name).unlink()
        own = {name: stamp for name, stamp in stamps.items() if name not in found.shared}
        _set_modes(draft, [*own], contents)
        stale = {name: stamp for name, stamp in found.earlier.items() if name not in own}
        in_use = {name: stale.pop(name) for name in [*stale] if draft.target / name in protected}
        own |= {name: stamp for name, stamp in in_use.items() if stamp}
        write_manifest(draft.new, [*found.staying, Output(contents.command, contents.origin(), own)])
        return [*stale]

    if not draft.target.exists():
        finish_draft(Replacement({}, [], []))
        if draft.become_folder():
            return
    with locked(draft.target):
        clear_drafts_in(draft.target, draft.target, protected)
        draft.switch(finish_draft(ownership.replacement()), protected)


def _set_modes(draft: Draft, names: Sequence[str], contents: Contents) -> None:
    """Give each file the mode of the one that it replaces, less the rights of whoever can't read its source."""
    sources = {**contents.copies, **{name: model.files[0] for name, model in contents.graphs.items() if model.files}}
    for name in names:
        file, model = draft.new / name, model_of(name)
        copy_permissions(draft.target / model, file)
        if model in sources:
            source, mode = sources[model].stat().st_mode, file.stat().st_mode & 0o7777
            hidden = (0 if source & 0o040 else 0o070) | (0 if source & 0o004 else 0o007)
            if mode & hidden:
                file.chmod(mode & ~hidden)
