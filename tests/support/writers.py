"""What the child processes of the saving tests do."""

import itertools
import os
import resource
import signal
import sys

from support.graphs import samples

import mixq_onnx
from mixq_onnx.graph import save


def write(source, out, limit, outliers, times=1, **options):
    save.ONE_FILE_LIMIT = limit
    for _ in range(times):
        mixq_onnx.quantize(source, out, calib=samples(9, 64), outliers=outliers, **options)


def write_until_killed(source, out, limit, outliers, fatal_step):
    """A step is the moment before any open, rename or removal in the output's folder, or in the midst of writing."""
    steps = itertools.count(1)

    def step():
        if next(steps) == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_event(event, arguments):
        if event in ("open", "os.rename", "os.remove") and str(arguments[0]).startswith(f"{out.parent}{os.sep}"):
            step()

    def on_progress(stage, done, total):
        if stage in ("Quantizing", "Writing") and done == 1:
            step()

    sys.addaudithook(on_event)
    write(source, out, limit, outliers, progress=on_progress)


def write_with_room(source, out, limit, outliers, room):
    """The system refuses to grow any file past `room` bytes, as it does on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    try:
        write(source, out, limit, outliers)
    except mixq_onnx.MixQError as error:
        os._exit(2 if str(out.parent) in str(error) else 1)
