"""Deciding which files of a folder a run may replace, and which of them it makes stale."""

import filecmp
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from mixq_onnx.graph.model import Model
from mixq_onnx.graph.save import model_of
from mixq_onnx.storage import unrecorded
from mixq_onnx.storage.manifest import Origin, Output, Stamp, is_graph, read_manifest
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import resolved
from mixq_onnx.support.wording import listed


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What a run is going to write."""

    command: str
    origin: Callable[[], Origin]
    graphs: Mapping[str, Model]
    """The source of each graph, by its name in the folder."""
    copies: Mapping[str, Path] = field(default_factory=dict)
    """The original of each file that comes with the model."""
    others: Sequence[str] = ()
    """The other files that the run makes, and the copies that it changes."""
    source_folders: Sequence[Path] = ()
    """Where the files that come with the model were looked for."""
    is_whole: bool = True
    """False for a single graph, which may share its folder with other graphs and other models."""

    @property
    def names(self) -> list[str]:
        return [*dict.fromkeys([*self.graphs, *self.copies, *self.others])]


class Replacement(NamedTuple):
    earlier: dict[str, Stamp | None]
    """The files of the earlier output, which are replaced or removed, with their stamps if they were recorded."""
    shared: list[str]
    """The user's own files that already are what we would copy. They stay the user's."""
    staying: list[Output]
    """What the manifest goes on recording."""


class Ownership:
    """Asked before the long work, so that a refusal comes early, and again just before the files are replaced."""

    def __init__(self, folder: Path, contents: Contents) -> None:
        self._folder, self._real, self._contents = folder, resolved(folder), contents
        self._stamps: dict[tuple[int, ...], Stamp] = {}

    def replacement(self) -> Replacement:
        """Return what the run replaces, or raise if that would cost the user a file."""
        contents, outputs = self._contents, [*map(self._present, read_manifest(self._real))]
        own = [output for output in outputs if self._may_replace(output)]
        self._refuse_other_outputs([output for output in outputs if output not in own])
        recorded = {name: stamp for output in own for name, stamp in output.files.items() if self._is_superseded(name)}
        earlier: dict[str, Stamp | None] = {name: x for name, x in recorded.items() if self._is_intact(name, x)}
        taken = {name for output in outputs for name in output.files}
        earlier |= dict.fromkeys(name for name in self._unrecorded_output(taken) if name not in taken)
        in_the_way = [name for name in contents.names if name not in earlier and os.path.lexists(self._real / name)]
        same = [name for name in in_the_way if self._is_same_as_original(name)]
        self._refuse_users_files([name for name in in_the_way if name not in same], recorded)
        if contents.is_whole and contents.command == "quantize" and not own and not earlier:
            # Our configuration would be taken for that of these graphs too.
            self._refuse_users_files(sorted(x.name for x in self._real.glob("*.onnx") if x.name[0] != "."), ())
        earlier |= {name: recorded[name] for name in same if name in recorded}
        staying = [_with_files(output, output.files.keys() - {*recorded, *contents.names}) for output in outputs]
        return Replacement(earlier, [name for name in same if name not in earlier], [x for x in staying if x.files])

    def _present(self, output: Output) -> Output:
        return _with_files(output, [name for name in output.files if (self._real / name).exists()])

    def _may_replace(self, output: Output) -> bool:
        """Deleting an output's graphs is how users give up the rest of it."""
        is_same = output.command == self._contents.command and output.model.is_same_model(self._contents.origin())
        return is_same or not any(map(is_graph, output.files))

    def _is_superseded(self, name: str) -> bool:
        """A single graph takes the place of itself, its weights and its plan, and of nothing else."""
        graphs = self._contents.graphs
        return self._contents.is_whole or model_of(name) in graphs or name in map(plan_name, graphs)

    def _is_intact(self, name: str, stamp: Stamp) -> bool:
        file = self._real / name
        if not file.is_file() or resolved(file.parent) != file.parent:
            return False
        status = file.stat()
        state = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if status.st_size == stamp.bytes and state not in self._stamps:
            self._stamps[state] = Stamp.of(file)
        return self._stamps.get(state) == stamp

    def _is_same_as_original(self, name: str) -> bool:
        file, original = self._real / name, self._contents.copies.get(name)
        if original is None or name in self._contents.others:
            return False
        return file.is_file() and filecmp.cmp(file, original, shallow=False)

    def _unrecorded_output(self, recorded: Collection[str]) -> Iterator[str]:
        """Yield the files of an output that no manifest lists, if it could be this command's for this model."""
        contents, folder = self._contents, self._real
        was_built = (folder / unrecorded.LIBRARY).is_file() and unrecorded.LIBRARY not in recorded
        if was_built != (contents.command == "build"):
            return
        found = {name: unrecorded.quantized_graph(folder / name) for name in contents.graphs if name not in recorded}
        if contents.command == "export":  # which must not take a quantized model for an earlier export
            found = {name: x for name, x in found.items() if x is not None and not unrecorded.has_mixq_nodes(x)}
        pairs = {name: (graph, contents.graphs[name].proto) for name, graph in found.items() if graph is not None}
        if not pairs or not all(unrecorded.could_come_from(*pair) for pair in pairs.values()):
            return
        yield from pairs
        yield from (name for name in contents.others if name not in contents.copies and (folder / name).is_file())
        yield from (name for name, x in contents.copies.items() if unrecorded.is_earlier_copy(folder / name, x))
        yield from unrecorded.needless_copies(folder, contents.copies, contents.source_folders)

    def _refuse_other_outputs(self, others: Sequence[Output]) -> None:
        """A folder has one configuration, so two whole models can't share it even if no name clashes."""
        contents = self._contents
        for output in others:
            is_rival = output.command == contents.command
            clashes = any(name in contents.names and not self._is_same_as_original(name) for name in output.files)
            if clashes or (is_rival and contents.is_whole):
                model = f"{'another model, ' if is_rival else ''}'{output.model.name}'"
                raise MixQError(
                    f"{self._folder} holds the output of `mixq {output.command}` for {model}. Name another folder, "
                    f"or to replace that output, delete its {listed([*filter(is_graph, output.files)])} and run again."
                )

    def _refuse_users_files(self, names: Sequence[str], recorded: Collection[str]) -> None:
        cure = "Name another folder, or move that away and run again."
        if changed := [name for name in names if name in recorded]:
            raise MixQError(f"{self._folder} has {listed(changed)}, which has changed since we wrote it. {cure}")
        if names:
            raise MixQError(f"{self._folder} has {listed(names)}, which is no earlier output for this model. {cure}")
        for name in self._contents.names:
            if resolved(parent := (self._real / name).parent) != parent:
                raise MixQError(f"{self._folder}: {name} would be written through a link, into another folder. {cure}")


def plan_name(graph: str) -> str:
    """Return the name of the plan that a run under a budget saves beside a graph."""
    return Path(graph).with_suffix(".plan.json").as_posix()


def _with_files(output: Output, names: Collection[str]) -> Output:
    return replace(output, files={name: stamp for name, stamp in output.files.items() if name in names})
