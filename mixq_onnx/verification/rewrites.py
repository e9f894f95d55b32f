"""This step checks the float rewrites, fusion and attention, against the source, and leaves out any that fails."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from mixq_onnx.graph.model import Model
from mixq_onnx.passes.attention.options import AttentionOptions
from mixq_onnx.passes.attention.report import AttentionBlock, attention_notes
from mixq_onnx.passes.base import Match, Outcome
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.passes.order import fuse_attention
from mixq_onnx.support.errors import MixQError
from mixq_onnx.verification.verifier import Verdict, Verifier

_FAILED = "it failed the check against the source"


def verify(
    verifier: Verifier,
    replaced: Mapping[str, Layer],
    plain: Model,
    fused: Outcome[Match],
    final: Outcome[AttentionBlock],
    options: AttentionOptions,
) -> tuple[Outcome[AttentionBlock], int]:
    """Return `final`, or else `plain` with the rewrites that pass, and the number of probes. Raise if `plain` fails."""
    if (verdict := verifier.verdict(final.model, replaced, final.matches)).fault:
        final, verdict = _salvaged(verifier, replaced, plain, fused.model, options)
    notes = [*fused.notes, *final.notes]
    if verdict.obstacle:
        notes.append(f"The result was not checked on probes, since the source runs none: {verdict.obstacle}")
    notes += attention_notes(final.matches) if options else ()
    return final._replace(notes=tuple(notes)), verdict.probes


def _salvaged(
    verifier: Verifier, replaced: Mapping[str, Layer], plain: Model, fused: Model, options: AttentionOptions
) -> tuple[Outcome[AttentionBlock], Verdict]:
    """Add the rewrites one at a time, and keep those that pass."""
    model, verdict, notes = plain, verifier.verdict(plain, replaced, ()), []
    if verdict.fault:
        raise MixQError(f"{plain.name} doesn't match its source, so nothing was written: {verdict.fault}")
    if fused is not plain and (with_fusion := verifier.verdict(fused, replaced, ())).fault:
        notes.append(f"Fusion is left out, since {_FAILED}: {with_fusion.fault}")
    elif fused is not plain:
        model, verdict = fused, with_fusion
    blocks: tuple[AttentionBlock, ...] = ()
    for flag, fewer in _fewer_options(options):
        final, blocks, _ = fuse_attention(model, fewer)
        if not (with_attention := verifier.verdict(final, replaced, blocks)).fault:
            return Outcome(final, blocks, tuple(notes)), with_attention
        reason = f"{_FAILED}: {with_attention.fault}"
        notes.append(f"{flag} is left out, since {reason}")
        blocks = tuple(AttentionBlock(block.key, None, reason) if block.op_type else block for block in blocks)
    return Outcome(model, blocks, tuple(notes)), verdict


def _fewer_options(asked: AttentionOptions) -> Iterator[tuple[str, AttentionOptions]]:
    """Yield the attention options and ever fewer of them, each with the flag that is dropped next."""
    options = replace(asked, fuse=bool(asked))
    if options.remove_padding:
        yield "--remove-padding", options
    if options.right_padded:
        yield "--right-padded", replace(options, remove_padding=False)
    if options:
        yield "--fuse-attention", replace(options, remove_padding=False, right_padded=False)
