"""Replacing several files of a folder in one step, while the folder itself and its other files stay where they are.

A run writes into a hidden draft. For a folder that doesn't exist yet, one rename then makes the draft's files appear.
A folder that exists can't be renamed, since it may be a mount point or somebody's working directory. Its files are
switched through one link:

    out/model.onnx -> .new.TOKEN.tmp/current/model.onnx
    out/.new.TOKEN.tmp/current -> old         which holds hard links to the earlier files
    out/.new.TOKEN.tmp/new/model.onnx

1. Each name that will change becomes such a link. It still reads as before, or as absent.
2. `current` is pointed at `new`, which changes all of them at once.
3. Each link is replaced by the file that it reaches.

Step 3 alone also cleans up after a failure or a kill, on either side of step 2. External weights take no part, as ONNX
refuses to read them through a link. They are named after their contents, so the old and the new can lie side by side.
"""

import errno
import glob
import logging
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mixq_onnx.graph.save import is_data_file, model_of, remove_unused_data
from mixq_onnx.storage.manifest import MANIFEST, is_graph
from mixq_onnx.support.files import TOKEN, StrPath, draft_name, locked, naming, resolved

_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)


@dataclass(frozen=True)
class Draft:
    target: Path
    """The folder to write, with its links resolved."""
    place: Path
    """The hidden folder, in which `new` takes the files."""

    @property
    def new(self) -> Path:
        return self.place / "new"

    def become_folder(self) -> bool:
        """Make the folder appear, with all its files. Returns False if it exists, which calls for `switch`."""
        if self.target.exists():
            return False
        try:
            self.new.rename(self.target)
        except OSError:
            if not self.target.exists():
                raise
            return False  # Another run came first.
        return True

    def switch(self, stale: Collection[str], inputs: Collection[Path] = ()) -> None:
        """Put the new files in place and remove the `stale` ones, all at once. The caller holds the folder's lock."""
        inside = draft_name(self.target / "new")
        self.place.rename(inside)  # The links must not leave the folder, which may have appeared after the draft.
        moved = Draft(self.target, inside)
        try:
            moved._switch(stale)
        finally:
            moved.settle(inputs)
        for name in filter(is_data_file, stale):  # Its graph may have been deleted by hand.
            if (self.target / name).exists():
                remove_unused_data(self.target / model_of(name), inputs)

    def _switch(self, stale: Collection[str]) -> None:
        fresh = files_in(self.new)
        names = [name for name in dict.fromkeys([*fresh, *stale]) if not is_data_file(name)]
        self.place.chmod(self.target.stat().st_mode & 0o777 | 0o700)  # Readers will pass through it.
        for name in filter(is_data_file, fresh):
            _move(self.new / name, self.target / name)
        try:
            self._keep_old(names)
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            self._switch_without_links(names)
            return
        for name in names:
            self._point(self.target / name, self._link_text(name))
        self._point(self.place / "current", "new")

    def _keep_old(self, names: Iterable[str]) -> None:
        for name in names:
            file, kept = self.target / name, self.place / "old" / name
            kept.parent.mkdir(parents=True, exist_ok=True)
            if file.is_symlink():
                kept.symlink_to(resolved(file))
            elif file.exists():
                kept.hardlink_to(file)
        (self.place / "current").symlink_to("old")

    def _switch_without_links(self, names: Collection[str]) -> None:
        """Take the graphs away first and bring them back last, so that a mixture can never be loaded."""
        logging.getLogger("mixq_onnx").warning(
            "%s allows no links, so its files are replaced one by one. It has no model until that is done.", self.target
        )
        for name in names:  # Empty files tell `settle` the names.
            (note := self.place / "old" / name).parent.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(note):
                note.touch()
        order = sorted(names, key=lambda name: (name != MANIFEST, is_graph(name)))
        for name in reversed(order):
            if name != MANIFEST:
                (self.target / name).unlink(missing_ok=True)
        for name in order:
            if (self.new / name).exists():
                _move(self.new / name, self.target / name)

    def _link_text(self, name: str) -> str:
        return os.path.relpath(self.place / "current" / name, (self.target / name).parent)

    def _point(self, link: Path, text: str) -> None:
        (self.place / "link").symlink_to(text)
        _move(self.place / "link", link)

    def settle(self, inputs: Collection[Path] = ()) -> None:
        """Turn the links into the files that they reach, and remove the draft and the weights that nothing needs."""
        names = {*files_in(self.place / "old"), *files_in(self.new)}
        for name in sorted(names):
            link, file = self.target / name, self.place / "current" / name
            if link.is_symlink() and os.readlink(link) == self._link_text(name):
                if os.path.lexists(file):
                    file.replace(link)
                else:
                    link.unlink()
        for name in sorted(names):
            if is_graph(name) and (self.target / name).parent.is_dir():
                remove_unused_data(self.target / name, inputs)
        for name in sorted(names):
            for folder in (self.target / parent for parent in Path(name).parents[:-1]):
                if folder.is_dir() and not any(folder.iterdir()):
                    folder.rmdir()
        shutil.rmtree(self.place)


@contextmanager
def drafting(folder: StrPath, inputs: Collection[Path] = ()) -> Iterator[Draft]:
    """Yield an empty draft for a folder, after clearing away those of killed runs. None of the `inputs` is removed."""
    target = resolved(folder)
    with ExitStack() as stack:
        with naming(folder, "write"):
            clear_drafts(target, inputs)
            place = draft_name(target / "new" if target.is_dir() else target)
            for parent in (target.parent, Path(folder).parent):  # "new/../out" opens only once "new" exists
                parent.mkdir(parents=True, exist_ok=True)
            with locked(place.parent):  # or another run could find the draft before it is locked
                place.mkdir(0o700)
                stack.callback(shutil.rmtree, place, ignore_errors=True)
                stack.enter_context(locked(place))
            (place / "new").mkdir()
        yield Draft(target, place)


def clear_drafts(target: Path, inputs: Collection[Path] = ()) -> None:
    """Settle the drafts that killed runs left in the folder or beside it."""
    for home in (target.parent, target):
        if _drafts(home, target):
            with locked(home):
                clear_drafts_in(home, target, inputs)


def clear_drafts_in(home: Path, target: Path, inputs: Collection[Path]) -> None:
    """Do that for one folder, whose lock the caller holds. A running program holds its draft's lock until it ends."""
    for place in _drafts(home, target):
        # A draft may also be another user's, or its run may have ended just now.
        with suppress(BlockingIOError, TimeoutError, PermissionError, FileNotFoundError), locked(place, wait=False):
            if home == target:
                Draft(target, place).settle(inputs)
            else:
                shutil.rmtree(place)


def _drafts(home: Path, target: Path) -> list[Path]:
    found = home.glob(f".{'new' if home == target else glob.escape(target.name)}.{TOKEN}.tmp")
    return [place for place in found if place.is_dir() and not place.is_symlink()]


def files_in(folder: Path) -> list[str]:
    """List the files at any depth, by their names in the folder."""
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if not file.is_dir())


def _move(file: Path, place: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    file.replace(place)
