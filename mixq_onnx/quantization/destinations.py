"""This module settles which files a run writes, before the run does any work."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mixq_onnx.graph.model import Model
from mixq_onnx.quantization.options import Options
from mixq_onnx.support.files import StrPath, check_outputs, existing_folder, output_file


class Destinations(NamedTuple):
    model: Path | None
    plan: Path | None
    scratch: Path | None
    """The folder for scratch files. The model's own has room, which the temporary folder may not."""


def checked_destinations(loaded: Model, output: StrPath | None, options: Options, data: Sequence[Path]) -> Destinations:
    """Return where to write, or raise if that is impossible or would overwrite an input."""
    inputs = [*loaded.files, *data, *filter(None, [options.stats, options.plan])]
    model, plan = None if output is None else output_file(output, loaded.files), options.save_plan
    check_outputs([model, options.save_stats, plan], inputs)
    if options.budget and plan is None and model:
        check_outputs([model, options.save_stats, plan := model.with_suffix(".plan.json")], inputs)
    return Destinations(model, None if plan is None else Path(plan), model and existing_folder(model))
