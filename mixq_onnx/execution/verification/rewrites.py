"""These steps check each rewrite of `quantize` against the source, and leave out any that fails."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from mixq_onnx.execution.verification.verifier import FAILED, UNCHECKED, Verdict, Verifier
from mixq_onnx.graph.model import Model
from mixq_onnx.passes.attention.options import AttentionOptions
from mixq_onnx.passes.attention.report import AttentionBlock, attention_notes
from mixq_onnx.passes.base import Match, Outcome
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.passes.normalize.call import Expansion
from mixq_onnx.passes.normalize.expand import Expansions, expand
from mixq_onnx.passes.order import fuse_attention
from mixq_onnx.support.errors import MixQError


def expand_checked(
    source: Model, expansions: Expansions, verifier_for: Callable[[Model, Model], Verifier]
) -> tuple[Outcome[Match], Verifier]:
    """Spell out those of ONNX Runtime's ops whose expansions pass, and return the verifier for all later rewrites.

    `verifier_for` makes one from a source and its expanded form.
    """
    whole = expand(source, expansions)
    verifier = verifier_for(source, whole.model)
    if whole.model is source:
        return whole, verifier
    verdict = verifier.verdict(whole.model, {}, ())
    if verdict.obstacle and (nearest := verifier_for(whole.model, whole.model)).takes_probes():
        note = "The probes take the source with ONNX Runtime's ops spelled out, since it runs none as it is"
        return whole._replace(notes=(f"{note}: {verdict.obstacle}",)), nearest
    if not verdict.fault:
        return whole, verifier
    kept, notes = Outcome[Match](source), []
    passed: dict[tuple[str, str], Expansion] = {}
    for op_type in dict.fromkeys(match.kind for match in whole.matches if match.op_type):
        more = passed | {key: expansion for key, expansion in expansions.items() if key[1] == op_type}
        tried = expand(source, more)
        if fault := verifier.verdict(tried.model, {}, ()).fault:
            notes.append(f"{op_type} is not spelled out in standard ops, since {FAILED}: {fault}")
        else:
            kept, passed = tried, more
    return kept._replace(notes=tuple(notes)), verifier


def verify(
    verifier: Verifier,
    replaced: Mapping[str, Layer],
    plain: Model,
    fused: Outcome[Match],
    final: Outcome[AttentionBlock],
    options: AttentionOptions,
) -> tuple[Outcome[AttentionBlock], int]:
    """Return `final`, or else `plain` with the rewrites that pass, and the number of probes. Raise if `plain` fails."""
    if (verdict := _verdict(verifier, final.model, replaced, final.matches)).fault:
        final, verdict = _salvaged(verifier, replaced, plain, fused.model, options)
    notes = [*fused.notes, *final.notes]
    if verdict.obstacle:
        notes.append(UNCHECKED.format(verdict.obstacle))
    notes += attention_notes(final.matches) if options else ()
    return final._replace(notes=tuple(notes)), verdict.probes


def round_tables_checked(
    round_tables: Callable[[Mapping[str, str]], Outcome[Match]], find_fault: Callable[[Model], str | None]
) -> Outcome[Match]:
    """Return the model with those tables in INT8 that do no harm, as `find_fault` judges it.

    `round_tables` rounds all tables but the given ones, each of which comes with the reason why it stays float.
    """
    whole = round_tables({})
    names = [match.key for match in whole.matches if match.op_type]
    if not names or not (fault := find_fault(whole.model)):
        return whole
    faults = {names[0]: fault} if len(names) == 1 else {}
    for place, name in enumerate(names if len(names) > 1 else ()):
        if fault := find_fault(round_tables(dict.fromkeys([*faults, *names[place + 1 :]], "")).model):
            faults[name] = fault
    return round_tables({name: f"in INT8 {FAILED}: {fault}" for name, fault in faults.items()})


def _verdict(
    verifier: Verifier, model: Model, replaced: Mapping[str, Layer], blocks: Sequence[AttentionBlock]
) -> Verdict:
    failure = verifier.load_failure(model)
    return Verdict(0, failure) if failure else verifier.verdict(model, replaced, blocks)


def _salvaged(
    verifier: Verifier, replaced: Mapping[str, Layer], plain: Model, fused: Model, options: AttentionOptions
) -> tuple[Outcome[AttentionBlock], Verdict]:
    """Add the rewrites one at a time, and keep those that pass."""
    model, verdict, notes = plain, _verdict(verifier, plain, replaced, ()), []
    if verdict.fault:
        raise MixQError(f"{plain.name} doesn't match its source, so nothing was written: {verdict.fault}")
    if fused is not plain and (with_fusion := _verdict(verifier, fused, replaced, ())).fault:
        notes.append(f"Fusion is left out, since {FAILED}: {with_fusion.fault}")
    elif fused is not plain:
        model, verdict = fused, with_fusion
    blocks: tuple[AttentionBlock, ...] = ()
    for flag, fewer in _fewer_options(options):
        final, blocks, _ = fuse_attention(model, fewer)
        if not (with_attention := _verdict(verifier, final, replaced, blocks)).fault:
            return Outcome(final, blocks, tuple(notes)), with_attention
        reason = f"{FAILED}: {with_attention.fault}"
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
