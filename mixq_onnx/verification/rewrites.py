"""Applying the float rewrites, fusion and attention, and leaving out any that fails the check against the source."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from mixq_onnx.graph.model import Model
from mixq_onnx.passes.attention.options import AttentionOptions
from mixq_onnx.passes.attention.report import AttentionBlock, attention_notes
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.passes.order import fuse, fuse_attention
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.progress import Progress
from mixq_onnx.verification.verifier import Verdict, Verifier

_FAILED = "it failed the check against the source"


@dataclass(frozen=True)
class Rewritten:
    model: Model
    blocks: tuple[AttentionBlock, ...]
    notes: tuple[str, ...]
    probes: int
    """On how many it agreed with the source."""


@dataclass(frozen=True)
class Rewrites:
    fused: bool
    attention: AttentionOptions
    verifier: Verifier
    progress: Progress

    def apply(self, model: Model, replaced: Mapping[str, Layer]) -> Rewritten:
        """Rewrite a model in which these layers are quantized. Raise if it is wrong even with no rewrite."""
        self.progress("Checking the result", 0, 1)
        fused, _, notes = fuse(model) if self.fused else (model, (), ())
        final, blocks, _ = fuse_attention(fused, self.attention)
        verdict = self.verifier.verdict(final, replaced, blocks)
        if verdict.fault:
            rewritten = self._salvaged(model, fused, replaced)
        else:
            rewritten = self._finished(final, blocks, verdict, ())
        self.progress("Checking the result", 1, 1)
        return replace(rewritten, notes=(*notes, *rewritten.notes))

    def _salvaged(self, plain: Model, fused: Model, replaced: Mapping[str, Layer]) -> Rewritten:
        """Add the rewrites one at a time, and keep those that pass."""
        model, verdict, notes = plain, self.verifier.verdict(plain, replaced, ()), []
        if verdict.fault:
            raise MixQError(f"{plain.name} doesn't match its source, so nothing was written: {verdict.fault}")
        if fused is not plain and (with_fusion := self.verifier.verdict(fused, replaced, ())).fault:
            notes.append(f"Fusion is left out, since {_FAILED}: {with_fusion.fault}")
        elif fused is not plain:
            model, verdict = fused, with_fusion
        blocks: tuple[AttentionBlock, ...] = ()
        for flag, options in self._fewer_options():
            final, blocks, _ = fuse_attention(model, options)
            if not (with_attention := self.verifier.verdict(final, replaced, blocks)).fault:
                return self._finished(final, blocks, with_attention, tuple(notes))
            notes.append(f"{flag} is left out, since {_FAILED}: {with_attention.fault}")
            reason = f"{_FAILED}: {with_attention.fault}"
            blocks = tuple(AttentionBlock(block.key, None, reason) if block.op_type else block for block in blocks)
        return self._finished(model, blocks, verdict, tuple(notes))

    def _fewer_options(self) -> Iterator[tuple[str, AttentionOptions]]:
        """Yield the attention options and ever fewer of them, each with the flag that is dropped next."""
        options = replace(self.attention, fuse=bool(self.attention))
        if options.remove_padding:
            yield "--remove-padding", options
        if options.right_padded:
            yield "--right-padded", replace(options, remove_padding=False)
        if options:
            yield "--fuse-attention", replace(options, remove_padding=False, right_padded=False)

    def _finished(
        self, model: Model, blocks: tuple[AttentionBlock, ...], verdict: Verdict, notes: tuple[str, ...]
    ) -> Rewritten:
        if verdict.obstacle:
            notes += (f"The result was not checked on probes, since the source runs none: {verdict.obstacle}",)
        return Rewritten(model, blocks, (*notes, *(attention_notes(blocks) if self.attention else ())), verdict.probes)
