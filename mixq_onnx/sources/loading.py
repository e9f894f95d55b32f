"""Loading a checkpoint of `transformers` as the class that a task needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from mixq_onnx.sources.backbones import replace_timm_backbone
from mixq_onnx.sources.checkpoints import Checkpoint
from mixq_onnx.sources.tasks import FEATURES, Task, architecture_of, task_of_architecture
from mixq_onnx.sources.tracing import NotFiniteError
from mixq_onnx.support.wording import listed


@contextmanager
def loaded(checkpoint: Checkpoint, task: Task) -> Iterator[Any]:
    """Give the model in fp32. Weights that the checkpoint lacks are NaN, so an export fails only if it uses them."""
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    options: dict[str, Any] = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
    options["use_kernels"] = False  # By default transformers may fetch kernels from the hub, and run their code.
    options["experts_implementation"] = "eager"  # It runs anywhere, and copies no weights.
    if renamed := replace_timm_backbone(config):
        options |= {"config": config, "key_mapping": renamed}
    architecture = _choose_class(checkpoint, config, task)
    model, report = architecture.from_pretrained(checkpoint.folder, dtype=torch.float32, **options)
    tensors = model.state_dict()
    missing = sorted(name for name in report["missing_keys"] if tensors[name].is_floating_point())
    for name in missing:
        tensors[name].fill_(torch.nan)
    try:
        yield model.eval()
    except NotFiniteError as error:
        if not missing:
            raise
        advice = "" if task is FEATURES else f". For its embeddings, pass --task {FEATURES.name}."
        raise ValueError(f"its weights lack {listed(missing, most=3)}, which would be random{advice}") from error


def _choose_class(checkpoint: Checkpoint, config: Any, task: Task) -> Any:
    name = architecture_of(checkpoint)
    own = getattr(transformers, name, None)
    is_model = isinstance(own, type) and issubclass(own, transformers.PreTrainedModel)
    if name and not is_model and getattr(config, "auto_map", None):
        raise ValueError(f"{name} is a class in the repository's own code, which is never run")
    if is_model and task is task_of_architecture(checkpoint) and not (task is FEATURES and "For" in name):
        return own
    if task is FEATURES:  # T5 and its kin embed with their encoder alone.
        has_encoder = config.is_encoder_decoder and type(config) in modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING
        return transformers.AutoModelForTextEncoding if has_encoder else transformers.AutoModel
    classes = filter(None, (getattr(transformers, f"AutoModel{head}", None) for head in task.heads))
    if fitting := [auto for auto in classes if type(config) in auto._model_mapping]:
        return fitting[0]
    raise ValueError(f"transformers has no model of the type '{config.model_type}' for this task")
