"""What the child processes of the folder tests do. They write a folder as the commands do, but quantize nothing."""

import errno
import itertools
import os
import resource
import sys

from mixq_onnx import MixQError
from mixq_onnx.graph import save
from mixq_onnx.graph.load import load_model
from mixq_onnx.storage.folder import writing_folder
from mixq_onnx.storage.manifest import Origin
from mixq_onnx.storage.ownership import Contents
from mixq_onnx.storage.swap import files_in

CHANGES = ("os.rename", "os.remove", "os.symlink", "os.link", "os.mkdir", "os.rmdir", "os.chmod")


def write(source, out, model="the same", meanwhile=lambda: None):
    """Copy a folder, and give each graph external weights."""
    graphs = {file.name: load_model(file) for file in sorted(source.glob("*.onnx"))}
    copies = {name: source / name for name in files_in(source) if name not in graphs}
    contents = Contents(command="quantize", origin=lambda: Origin(model, (model,)), graphs=graphs, copies=copies)
    limit, save.ONE_FILE_LIMIT = save.ONE_FILE_LIMIT, 0
    try:
        with writing_folder(out, contents, []) as draft:
            meanwhile()
            for name, graph in graphs.items():
                save.save_model(graph, draft / name)
    finally:
        save.ONE_FILE_LIMIT = limit


def write_until(source, out, fatal_step, signal, has_links=True):
    """Get a signal before some change to the file system. With no signal, that one change finds the disk full."""
    steps = itertools.count(1)

    def on_event(event, arguments):
        if not has_links and event in ("os.link", "os.symlink"):
            raise OSError(errno.EPERM, "Operation not permitted")
        if event in CHANGES and next(steps) == fatal_step:
            if signal is None:
                raise OSError(errno.ENOSPC, "No space left on device")
            os.kill(os.getpid(), signal)

    sys.addaudithook(on_event)
    try:
        write(source, out)
    except MixQError:
        os._exit(2)
    os._exit(0 if next(steps) <= fatal_step else 3)  # 3 says that the failure did no harm.


def write_with_room(source, out, room):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    try:
        write(source, out)
    except MixQError as error:
        os._exit(2 if f"{out}/model.onnx" in str(error) else 1)
