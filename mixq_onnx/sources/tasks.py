"""The tasks that a checkpoint can be exported for, and working out which one is meant. Nothing here loads PyTorch."""

from dataclasses import dataclass

from mixq_onnx.data.companions import MODULES
from mixq_onnx.sources.checkpoints import Checkpoint
from mixq_onnx.sources.safetensors import tensor_names
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import listed


@dataclass(frozen=True)
class Task:
    name: str
    """Optimum's name."""
    heads: tuple[str, ...]
    """The endings of its Auto classes in `transformers`, and of most of its architectures."""
    outputs: tuple[str, ...] = ("logits",)
    """The graph gives those of them that the model has."""
    aliases: tuple[str, ...] = ()


FEATURES = Task(
    "feature-extraction",
    (),
    ("last_hidden_state", "text_embeds", "image_embeds"),
    ("default", "sentence-similarity", "image-feature-extraction", "embedding", "embeddings"),
)
FILL_MASK = Task("fill-mask", ("ForMaskedLM",), aliases=("masked-lm",))
GENERATION = Task("text-generation", ("ForCausalLM",), aliases=("causal-lm",))
SEQ2SEQ = Task("text2text-generation", ("ForSeq2SeqLM",), aliases=("seq2seq-lm", "summarization", "translation"))
SPEECH = Task("automatic-speech-recognition", ("ForSpeechSeq2Seq", "ForCTC"), aliases=("audio-ctc", "speech2seq-lm"))
CAPTIONS = Task("image-to-text", ("ForImageTextToText",), aliases=("vision2seq-lm",))
VISION_LANGUAGE = Task("image-text-to-text", ("ForImageTextToText",))
MATCHING = Task(
    "zero-shot-image-classification",
    ("ForZeroShotImageClassification",),
    ("logits_per_image", "logits_per_text", "text_embeds", "image_embeds"),
)
DENOISING = Task("text-to-image", (), ("out_hidden_states",), ("stable-diffusion", "text-to-video"))
_MASKS = ("logits", "pred_boxes", "pred_masks", "class_queries_logits", "masks_queries_logits")
_CLASSES = ("sequence-classification", "zero-shot-classification", "sentiment-analysis", "text-ranking")
TASKS = (
    FEATURES,
    FILL_MASK,
    GENERATION,
    SEQ2SEQ,
    Task("text-classification", ("ForSequenceClassification",), aliases=_CLASSES),
    Task("token-classification", ("ForTokenClassification",), aliases=("ner",)),
    Task("question-answering", ("ForQuestionAnswering",), ("start_logits", "end_logits")),
    Task("image-classification", ("ForImageClassification",)),
    Task("object-detection", ("ForObjectDetection",), ("logits", "pred_boxes")),
    Task("semantic-segmentation", ("ForSemanticSegmentation",)),
    Task("image-segmentation", ("ForImageSegmentation", "ForUniversalSegmentation", "ForSemanticSegmentation"), _MASKS),
    Task("depth-estimation", ("ForDepthEstimation",), ("predicted_depth",)),
    MATCHING,
    CAPTIONS,
    VISION_LANGUAGE,
    SPEECH,
    Task("audio-classification", ("ForAudioClassification",)),
    Task("audio-frame-classification", ("ForAudioFrameClassification",)),
    Task("audio-xvector", ("ForAudioXVector", "ForXVector"), ("logits", "embeddings")),
    DENOISING,
)
_BY_NAME = {name: task for task in TASKS for name in (task.name, *task.aliases)}


def task_named(name: str) -> Task:
    """Return a task by any of its names. A model that generates always gets a cache, so `-with-past` adds nothing."""
    if task := _BY_NAME.get(name.removesuffix("-with-past")):
        return task
    names = listed([task.name for task in TASKS], most=len(TASKS))
    raise MixQError(f"--task {name}: no such task. The tasks are {names}.")


def infer_task(checkpoint: Checkpoint) -> tuple[Task, str]:
    """Return the task that a checkpoint is most likely meant for, and the evidence, as the end of a sentence."""
    if checkpoint.is_diffusion:
        return DENOISING, "it is a model of diffusers"
    settings, tag = checkpoint.settings, _BY_NAME.get(checkpoint.pipeline_tag or "")
    by_card = f"its model card says {checkpoint.pipeline_tag}"
    own = task_of_architecture(checkpoint)
    if MODULES in settings.files:
        stated = settings.read("sentence_bert_config.json").get("transformer_task")
        kind = settings.read("config_sentence_transformers.json").get("model_type")
        keeps_head = kind == "CrossEncoder" or (kind == "SparseEncoder" and own is FILL_MASK)
        usual = own if own and keeps_head else FEATURES
        return _BY_NAME.get(str(stated), usual), "it is a model of sentence-transformers"
    if own is None:
        return (tag, by_card) if tag else (FEATURES, "its configuration names no architecture")
    if tag is FEATURES and own in (FILL_MASK, GENERATION, SEQ2SEQ):  # These heads are left over from pretraining.
        return FEATURES, by_card
    if own is not FEATURES and _lacks_head(checkpoint, own):
        return FEATURES, f"its weights lack the head of {architecture_of(checkpoint)}"
    if own is GENERATION and "vision_config" in settings.read("config.json"):
        return own, f"that is its language model. For its vision graph too, pass --task {VISION_LANGUAGE.name}"
    return own, f"its architecture is {architecture_of(checkpoint)}"


def architecture_of(checkpoint: Checkpoint) -> str:
    names = checkpoint.settings.read("config.json").get("architectures")
    return str(names[0]) if names and isinstance(names, list) else ""


def task_of_architecture(checkpoint: Checkpoint) -> Task | None:
    """Return the task that the name of the checkpoint's class tells, or None if it names no class."""
    name, config = architecture_of(checkpoint), checkpoint.settings.read("config.json")
    if not name:
        return None
    hears = any(key in config for key in ("conv_kernel", "num_mel_bins", "input_feat_per_channel"))
    if hears and name.endswith("ForSequenceClassification"):
        return _BY_NAME["audio-classification"]
    if name.endswith("ForSegmentation"):
        return _BY_NAME["image-segmentation"]
    if task := next((task for task in TASKS if any(head in name for head in task.heads)), None):
        return task
    if name.endswith("WithLMHeadModel"):
        return FILL_MASK
    if name.endswith(("ForConditionalGeneration", "LMHeadModel", "MTModel", "EncoderDecoderModel", "ForSpeechToText")):
        if not config.get("is_encoder_decoder"):
            return GENERATION
        return CAPTIONS if name.startswith("Vision") else SPEECH if hears or "Speech" in name else SEQ2SEQ
    return MATCHING if {"text_config", "vision_config"} <= config.keys() and "Vision" not in name else FEATURES


def _lacks_head(checkpoint: Checkpoint, task: Task) -> bool:
    """Return whether only a base model was saved: all under one prefix, or with its embeddings at the top."""
    is_untied = checkpoint.settings.read("config.json").get("tie_word_embeddings") is False
    if task in (SEQ2SEQ, SPEECH, CAPTIONS, MATCHING) or (task is GENERATION and not is_untied):
        return False  # Such a head may be the embedding table, and then has no weights of its own.
    files = [file for name, file in checkpoint.weights.items() if name.endswith(".safetensors")]
    tops = {name.partition(".")[0] for file in files for name in tensor_names(file)}
    return len(tops) == 1 or not tops.isdisjoint(("embeddings", "embed_tokens"))
