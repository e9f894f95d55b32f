"""This module lists every pass, in the order in which they run on a prepared model. Two of them read weights."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from mixq_onnx.graph.model import Model
from mixq_onnx.graph.opset import raise_opset_with_ranks
from mixq_onnx.graph.recorded_shapes import drop_wrong_shapes
from mixq_onnx.graph.surgery import pruned
from mixq_onnx.graph.walk import opset_of
from mixq_onnx.passes.attention.cached import TakeGroupedQueries
from mixq_onnx.passes.attention.disentangled import TakeDistanceScores
from mixq_onnx.passes.attention.fuse import fuse_blocks, inline_attention
from mixq_onnx.passes.attention.idle_gathers import DropIdleGathers
from mixq_onnx.passes.attention.move_heads import MoveHeadSteps
from mixq_onnx.passes.attention.options import AttentionOptions
from mixq_onnx.passes.attention.report import AttentionBlock
from mixq_onnx.passes.base import Match, Outcome, Rewrite, run_passes
from mixq_onnx.passes.embeddings import QuantizeTables
from mixq_onnx.passes.ends.distances import TabulateDistances
from mixq_onnx.passes.ends.lookups import TakeLookups
from mixq_onnx.passes.ends.norms import TakeNorms, TakeUnitNorms
from mixq_onnx.passes.ends.pooling import TakePooling
from mixq_onnx.passes.ends.positions import TakePositions
from mixq_onnx.passes.ends.rope_tables import TakeRopeTables
from mixq_onnx.passes.experts.routing import TakeRouting
from mixq_onnx.passes.fusion.activations import FuseActivations, FuseLeads
from mixq_onnx.passes.fusion.adaptive import FuseAdaptiveNorms, FuseGates
from mixq_onnx.passes.fusion.casts import BypassCasts
from mixq_onnx.passes.fusion.factors import FoldFactors
from mixq_onnx.passes.fusion.merge import MergeLayers
from mixq_onnx.passes.fusion.norms import FuseAddendNorms, FuseNorms
from mixq_onnx.passes.fusion.patches import RewritePatches
from mixq_onnx.passes.fusion.rejoin import BypassRejoins
from mixq_onnx.passes.fusion.reshapes import DropReshapes
from mixq_onnx.passes.fusion.residuals import FuseResiduals
from mixq_onnx.passes.fusion.unfuse import unfuse
from mixq_onnx.passes.linear.constant_layers import FoldConstantLayers
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.passes.normalize.expand import FOR_QUANTIZING, expand
from mixq_onnx.passes.padding.counting import CountOnGpu
from mixq_onnx.passes.padding.remove import remove_padding
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.scratch import Scratch

BEFORE_FUSION = (BypassCasts, DropReshapes, BypassRejoins)
FUSION = (
    *(MergeLayers, FoldFactors, FuseAdaptiveNorms, FuseActivations, FuseLeads),
    *(FuseGates, FuseAddendNorms, FuseNorms),  # A norm would take the Add after a gate, and leave the gate outside.
    *(FuseResiduals, RewritePatches),
)
ENDS = (TakeLookups, TakePositions, TakeRopeTables, TabulateDistances, TakeUnitNorms, TakePooling, TakeNorms)
_OPSET = 13  # The fused ops and the attention ops need it.


def cleaned(model: Model) -> Model:
    """Return the model without unused nodes, and without recorded shapes that are wrong."""
    return drop_wrong_shapes(pruned(model))


def normalized(model: Model) -> Model:
    """Return the model in the form in which its layers are looked for."""
    return expand(cleaned(model), FOR_QUANTIZING).model


def fuse(model: Model) -> Outcome[Match]:
    """Join a quantized model's MixQ nodes with each other and with their neighbours."""
    try:
        converted = raise_opset_with_ranks(model, _OPSET)
    except MixQError:
        note = f"Nothing is fused: that needs opset {_OPSET}, to which ONNX can't convert this model."
        return Outcome(model, notes=(note,))
    return run_passes(model, converted, FUSION, BEFORE_FUSION)


def fuse_attention(model: Model, options: AttentionOptions) -> Outcome[AttentionBlock]:
    """Put MixQ nodes in the place of attention blocks, if any option asks for that."""
    if not options:
        return Outcome(model)
    run = partial(remove_padding if options.remove_padding else fuse_blocks, options=options)
    inlined = inline_attention(raise_opset_with_ranks(model, _OPSET))
    return run_passes(model, run_passes(inlined, inlined, [DropIdleGathers]).model, [run])


def take_distance_scores(model: Model) -> Outcome[Match]:
    """Give disentangled attention's bias a kernel. This is done on loading, since its tables must be constants."""
    return run_passes(model, model, [TakeDistanceScores])


def remove_unseen_padding(model: Model) -> Outcome[Match]:
    """Fuse attention and remove its padding, if no output can tell and the model still replays as a CUDA graph.

    This is done on loading, since TensorRT would wait for the number of tokens.
    """
    if any(len(output.type.tensor_type.shape.dim) > 2 for output in model.proto.graph.output):
        return Outcome(model)  # Such an output is nearly always by token, so this spares a proof that would fail.
    removed, blocks, _ = fuse_attention(model, AttentionOptions(remove_padding=True, keep_outputs=True))
    counted, counts, _ = keep_count_on_gpu(removed)
    is_new = any(block.op and block.op.layout == "varlen" for block in blocks)
    return Outcome(counted, blocks + counts) if is_new and all(count.op_type for count in counts) else Outcome(model)


def keep_count_on_gpu(model: Model) -> Outcome[Match]:
    """Let a model without padding replay as a CUDA graph. This is done on loading, since a CPU is faster without it."""
    return run_passes(model, model, [CountOnGpu])


def fuse_cached_attention(model: Model) -> Outcome[Match]:
    """Replace GroupQueryAttention. This is done on loading, since it depends on the GPU."""
    return run_passes(model, model, [TakeGroupedQueries])


def move_head_steps(model: Model) -> Outcome[Match]:
    """Let layers apply attention's RoPE. This is done on loading, since it depends on the GPU."""
    return run_passes(model, model, [MoveHeadSteps])


def take_ends(model: Model) -> Outcome[Match]:
    """Give kernels to what precedes and follows the blocks. This is done on loading, as TensorRT fuses that itself."""
    return run_passes(model, model, ENDS) if opset_of(model.proto) >= _OPSET else Outcome(model)


def take_routing(model: Model) -> Outcome[Match]:
    """Give a kernel to the choice of each token's experts. This is done on loading, as TensorRT has its own."""
    return run_passes(model, model, [TakeRouting])


def plan_loading(model: Model, *, on_hopper: bool) -> tuple[Model, dict[str, Rewrite]]:
    """Return a quantized model with its constant layers computed, and the rewrites that then take it to a GPU.

    Each rewrite has a name for warnings. Computing those layers is not among them, since the check of rewrites makes
    up the layers' weights. It frees the layers that shared their weights, which can then be merged.
    """
    folded = run_passes(model, model, [FoldConstantLayers]).model
    rewrites: dict[str, Rewrite] = {} if folded is model else {"Merging layers": lambda each: fuse(unfuse(each))}
    rewrites |= {
        "Removing padding": remove_unseen_padding,
        "Attention fusion": partial(fuse_attention, options=AttentionOptions(fuse=True)),
        "Our bias for disentangled attention": take_distance_scores,
        "Counting tokens on the GPU": keep_count_on_gpu,
        "Our attention over a cache": fuse_cached_attention,
        "Our lookups, norms and pooling": take_ends,
        "Our choice of experts": take_routing,
    }
    if on_hopper:
        rewrites["RoPE in the layer before attention"] = move_head_steps
    return folded, rewrites


def quantize_embeddings(
    model: Model, kept: Mapping[str, str], *, least_bytes: float, replaced: Mapping[str, Layer], folder: Path | None
) -> Outcome[Match]:
    """Store the large tables in INT8, but for those to which `kept` gives a reason.

    This comes last, so that the other passes see plain lookups.
    """
    tables = partial(QuantizeTables, kept=kept, least_bytes=least_bytes, replaced=replaced, scratch=Scratch(folder))
    return run_passes(model, model, [tables])
