"""Launches of prepare.cu and detect.cu."""

from mixq_onnx.ops.vectors import MODULATION, Vectors
from mixq_onnx.plugins.launch.arguments import Argument, Field, Kind, fields, nested
from mixq_onnx.plugins.launch.description import Launch, Pointers
from mixq_onnx.plugins.launch.expressions import Value, ceil_div, maximum, minimum, round_up
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.source import Source
from mixq_onnx.plugins.launch.workspace import kept_pitch

_MOST_ROOM_BYTES = 64 * 1024
_OVER_HALF_AN_SM = 116 * 1024  # of Hopper's shared memory
_SMALL_WEIGHT_BYTES = 4 << 20  # Asking for more ahead of time would hold up the loads of the tokens.


def token_defines(spec: LayerSpec, threads: int, teams: int = 1) -> dict[str, object]:
    """Return the macros of token.cuh, for so many teams of so many threads."""
    shape = {"WIDTH": spec.k, "ALIGNED": spec.aligned, "THREADS": threads, "CHUNKS": ceil_div(spec.k, 8 * threads)}
    return {
        "PROLOGUE": spec.fusion.prologue.kernel,
        "GATED": spec.fusion.prologue.is_gated,
        "ADD": spec.fusion.addend,
        "NORMED_ADDEND": spec.fusion.normed_addend,
        "LEAD": spec.lead_width,
        "ROTATED": spec.op.rotated,
        "TEAMS": teams,
        **shape,
        **spec.prologue_defines,
    }


def token_fields(spec: LayerSpec, at: Pointers, *, after_detect: bool = False) -> list[Field]:
    """Return the member `tokens` of a kernel's argument. `detect` leaves gains of its own in the workspace."""
    at = {
        "second": at.get("addend", at.get("lead", at["x"] + spec.k * spec.item_bytes)),
        "index": at["outlier_index"],
        **at,
        "gain": at["gain" if after_detect else "column_gain"],
    }
    names = "x", "second", "gamma", "beta", "addend_gamma", "sum", "transformed", "gain", "index"
    pointers = fields(Kind.POINTER, **{name: at.get(name, 0) for name in names})
    epsilons = fields(Kind.FLOAT, epsilon=spec.epsilon, addend_epsilon=spec.addend_epsilon)
    sizes = fields(Kind.INT, outliers=spec.outliers)
    return nested("tokens", pointers + vector_fields(spec, at, MODULATION) + sizes + epsilons)


def route_fields(spec: LayerSpec, at: Pointers) -> list[Field]:
    """Return the member `routes` of a kernel's argument, which only a stack of experts has."""
    if not spec.is_stack:
        return []
    tables = fields(Kind.POINTER, ids=at["ids"], sorted_row=at["sorted_row"])
    return nested("routes", tables + fields(Kind.INT, top_k=at["top_k"]))


def vector_fields(spec: LayerSpec, at: Pointers, vectors: Vectors) -> list[Field]:
    """Return a member of the type `Vectors` for each of these vectors, whether or not the node has them."""
    sizes = fields(Kind.INT, pitch=getattr(spec, vectors.width), sequence_length=at.get("sequence_length", 1))
    members = []
    for start in vectors.starts:
        first = fields(Kind.POINTER, first=at.get(vectors.name, 0) + getattr(spec, start) * spec.item_bytes)
        members += nested(start.removesuffix("_start"), first + sizes)
    return members


def prepare(
    spec: LayerSpec,
    m: Value,
    at: Pointers,
    multiprocessors: Value,
    chunks: int,
    teams: int = 0,
    *,
    operands: bool = True,
    in_registers: bool = False,
    half_spans: bool = False,
    discards: bool = False,
    counters: tuple[Value, Value] | None = None,
) -> Launch:
    """A thread holds about `chunks` times 8 values. Without `operands`, only the prologue's result is written.

    Each SM gets one block of so many `teams`. With 0 there is a team for every token instead.
    `half_spans` asks for the shorter spans of fragments.cuh.
    `counters` are the address and the count of words that the kernel clears. `Launch.zeroed` takes only a fixed count,
    and would keep this launch from overlapping the one before.
    """
    threads, n = team_size(spec, chunks), spec.stored_rows
    m = at["pairs"] if spec.is_stack else m  # The product's rows include padding.
    per_block = teams or (4 if threads == 32 else 1)
    room = min(round_up(spec.k, 8), _MOST_ROOM_BYTES // spec.item_bytes) if operands else 8
    weights, outliers = operands and spec.copies_weights, operands and spec.copies_outliers
    source = Source.of(
        "prepare.cu",
        spec.defines | spec.weight_defines | token_defines(spec, threads, per_block),
        **{"HALF_SPANS": True} if half_spans else {},
        OPERANDS=operands,
        DISCARDS=discards,
        IN_REGISTERS=in_registers,
        COPY_WEIGHTS=weights,
        COPY_OUTLIERS=outliers,
        SPARE=spec.spare_slots,
        PERSISTENT=teams > 0,
        ROOM=room,
        CLEARS_COUNTERS=counters is not None,
        COUNTED=spec.op.counted and operands and not spec.is_stack,
    )
    names = "count found codes row_scale kept weight groups outlier_weight weight_copy outlier_copy"
    copiers = n if weights else ceil_div(n * kept_pitch(spec), 8 * threads) if outliers else 0
    counters_at, counter_count = counters or (0, 0)
    argument = Argument(
        "Params",
        token_fields(spec, at, after_detect=spec.spare_slots > 0),
        fields(Kind.POINTER, stored_gain=at["column_gain"], **{name: at.get(name, 0) for name in names.split()}),
        fields(Kind.POINTER, counters=counters_at),
        fields(Kind.INT, m=m, n=n, counter_count=counter_count),
        fields(Kind.INT, copiers=copiers, kept_pitch=kept_pitch(spec), group_shift=spec.group_shift),
        fields(Kind.INT, prefetches=n * spec.k // (1 + spec.packs_nibbles) <= _SMALL_WEIGHT_BYTES),
        fields(Kind.INT, settled=0 if spec.spare_slots else at["settled"]),  # `detect` writes the gains
        route_fields(spec, at),
    )
    shared_bytes = per_block * (room * spec.item_bytes + round_up(3 * threads // 8, 16))
    blocks = ceil_div(maximum(m, copiers), per_block)
    if teams:
        blocks, shared_bytes = minimum(maximum(m, copiers), multiprocessors), max(shared_bytes, _OVER_HALF_AN_SM)
    return Launch(
        kernel=source,
        entry="prepare",
        grid=(blocks, 1),
        threads=threads * per_block,
        argument=argument,
        shared_bytes=shared_bytes,
    )


def team_size(spec: LayerSpec, chunks: int) -> int:
    return min(round_up(ceil_div(spec.k, 8 * chunks), 32), 1024)


def detect(spec: LayerSpec, m: Value, at: Pointers) -> list[Launch]:
    if not spec.spare_slots:
        return []
    source = Source.of("detect.cu", {}, DTYPE=spec.type_name, ALIGNED=spec.aligned)
    argument = Argument(
        "Params",
        fields(Kind.POINTER, x=at["x"], stored_gain=at["column_gain"]),
        fields(Kind.POINTER, peaks=at["peaks"], gain=at["gain"], found=at["found"]),
        fields(Kind.INT, m=m, k=spec.k, slots=spec.spare_slots),
        fields(Kind.FLOAT, threshold=spec.threshold),
    )
    grid = ceil_div(spec.k, 256), minimum(ceil_div(m, 32), 128)
    return [
        Launch(kernel=source, entry="measure", grid=grid, threads=256, argument=argument, zeroed=(at["peaks"], spec.k)),
        Launch(kernel=source, entry="choose", grid=(1, 1), threads=1024, argument=argument),
    ]
