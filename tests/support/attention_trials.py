"""Rewriting a generated attention graph, and comparing the result with its source on inputs of every kind."""

import re

import numpy as np
import onnx
import onnxruntime as ort
from support.attention_graphs import VOCABULARY, AttentionGraph

import mixq_onnx

TOLERANCE = 5e-3  # fp32 rounds a score beside -10,000 to a multiple of 0.001
OUTCOMES = {None: "declined", "MixQAttentionVarlen": "unpadded", "MixQAttentionPackedLengths": "lengths"}
"""By op type. Any other is just "fused"."""
_ATTENDING = (
    {"fuse_attention": True},
    {"right_padded": True},
    {"remove_padding": True},
    {"remove_padding": True},
    {"remove_padding": True, "right_padded": True},
)
_PADDINGS = ("right", "left", "holes", "holes", "none at all", "other values")


def trial(seed):
    """Assert that the graph of this seed is rewritten rightly or refused.

    Return what became of each block, as a word of `OUTCOMES`, or else "refused" or "incomparable".
    """
    graph = AttentionGraph(seed)
    options, layers = graph.pick(*_ATTENDING), graph.pick({}, {}, {"scheme": "w8a16", "quantize_head": True})
    try:
        result = mixq_onnx.quantize(graph.source, **options, **layers)
    except mixq_onnx.MixQError as error:
        if "failed the check" in str(error) or not re.search(
            "applies to no block|has no attention to fuse", str(error)
        ):
            raise
        return "refused"
    # The proofs alone must be right, and the probes must raise no false alarm.
    assert result.probes
    assert not [note for note in result.notes if "failed the check" in note], result.notes
    onnx.checker.check_model(result.model, full_check=True)
    # Both sides have the same rounded weights, so any difference comes from a rewrite.
    source = _session(mixq_onnx.quantize(graph.source, fuse=False, **layers).model if layers else graph.source)
    rewritten, compared = _session(result.model), 0
    kinds = {block.op_type for block in result.attention}
    for padding in ["right"] * 4 if options.get("right_padded") else _PADDINGS:
        feed = _feed(graph, padding, options)
        try:
            expected = source.run(None, feed)
        except (ort.capi.onnxruntime_pybind11_state.Fail, ort.capi.onnxruntime_pybind11_state.InvalidArgument):
            continue  # The graph ties sizes together that its inputs declare apart.
        for output, wanted, got in zip(source.get_outputs(), expected, rewritten.run(None, feed), strict=True):
            assert got.shape == wanted.shape
            counts = np.isfinite(wanted)
            if "MixQAttentionVarlen" in kinds:
                counts &= _real_positions(graph, feed, output.name, wanted.ndim)
            limit = TOLERANCE * np.abs(wanted[counts]).max(initial=0.1)
            np.testing.assert_allclose(got[counts], wanted[counts], 0, limit, err_msg=f"{options}, padding: {padding}")
            compared += counts.sum()
    if not compared:
        return "incomparable"
    return " ".join(OUTCOMES.get(block.op_type, "fused") for block in result.attention)


def _session(model):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.enable_mem_reuse = False  # which takes two axes of one name for equally long
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _feed(graph, padding, options):
    random, feed = graph.random, {}
    batch = graph.batch if isinstance(graph.batch, int) else graph.pick(1, 2, 3, graph.width)
    length = graph.pick(2, 5, 7, graph.width, batch)
    for sequence in graph.sequences:
        if isinstance(sequence.length, int):
            length = sequence.length
        elif graph.chance(0.4):
            length = graph.pick(1, 3, 6, *[0] * (not options.get("right_padded")))
        real = np.arange(length) < random.integers(1, max(length, 1) + 1, (batch, 1))
        if padding == "left":
            real = real[:, ::-1]
        elif padding != "right":
            real = random.permuted(real, axis=1)
        if padding == "none at all":
            real[graph.pick(0, -1)] = graph.chance(0.3)
        mask = (real == sequence.real).astype(sequence.mask_type)
        if padding == "other values" and mask.dtype.kind == "f":
            mask *= random.choice(np.float32([1, 0.5, 0.9999]), mask.shape)
        elif padding == "other values" and mask.dtype.kind == "i" and not options.get("remove_padding"):
            # A 2 gives +1e9. Where that cancels another mask, only the source loses the score to rounding.
            mask *= random.choice([1, -2 if graph.stacks_masks else 2, -1], mask.shape).astype(mask.dtype)
        ids, rows = random.integers(VOCABULARY, size=mask.shape), random.normal(size=(*mask.shape, graph.width))
        feed |= {sequence.mask: mask, sequence.name: ids if sequence.has_ids else rows.astype(np.float32)}
    return feed


def _real_positions(graph, feed, output, rank):
    """Return where an output must be right once padding is removed. A sequence with no token has no right results."""
    real = {sequence: (feed[sequence.mask] != 0) == sequence.real for sequence in graph.sequences}
    counts = np.all([flags.any(1) for flags in real.values()], 0).reshape(-1, *[1] * (rank - 1))
    if output not in graph.token_axes:
        return counts
    sequence, axis = graph.token_axes[output]
    return counts & np.expand_dims(real[sequence], [other for other in range(1, rank) if other != axis])
