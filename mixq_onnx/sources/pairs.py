"""Finding a source together with its quantized form, which remembers the task that it was exported for."""

from dataclasses import replace

from mixq_onnx.graph.load import ModelSource, load_model
from mixq_onnx.graph.model import Model
from mixq_onnx.sources.locate import Source, locate
from mixq_onnx.sources.request import Request
from mixq_onnx.support.progress import Progress, silent

_TASK_KEY = "mixq.task"


def record_task(model: Model, task: str | None) -> Model:
    """Return the model with the task that the user named in its metadata."""
    if task is not None:
        model = model.copy()
        model.proto.metadata_props.add(key=_TASK_KEY, value=task)
    return model


def locate_pair(
    source: ModelSource | Source, quantized: ModelSource | Source, request: Request, progress: Progress = silent
) -> tuple[Source, Source]:
    """Find both models. The request is for the source."""
    changed = locate(quantized, progress=progress, quantized=True)
    entries = load_model(next(iter(changed.graphs.values()))).proto.metadata_props
    task = next((entry.value for entry in entries if entry.key == _TASK_KEY), None)
    return locate(source, replace(request, earlier_task=task), progress), changed
