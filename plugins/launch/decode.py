"""Launches of decode.cu."""

from dataclasses import dataclass

from mixq_onnx.ops.rotation import BLOCK
from mixq_onnx.ops.vectors import GATE
from mixq_onnx.plugins.launch.arguments import Argument, Kind, Matrix, TensorMap, fields
from mixq_onnx.plugins.launch.description import Launch, Pointers, require
from mixq_onnx.plugins.launch.expressions import Value, ceil_div, round_up
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.pair_sums import sum_fields
from mixq_onnx.plugins.launch.prepare import prepare, route_fields, token_defines, token_fields, vector_fields
from mixq_onnx.plugins.launch.source import Source
from mixq_onnx.plugins.launch.workspace import pitch

_LINE = 128
_MOST_HELD_PER_THREAD = 64
_MOST_GROUP_BYTES, _MOST_KEPT_BYTES = 32 * 1024, 20 * 1024


@dataclass(frozen=True)
class Decode:
    """The kernel's opening comment explains the first four fields."""

    tokens: int
    tiles: int
    across: int
    along: int
    kibibytes: int = 99
    """Of shared memory, which limits the number of buffers and of blocks on an SM."""
    most_stages: int = 4
    ahead: int = 2
    """How many buffers TMA gives their weights before x is ready. More keep memory busy, but x waits behind them."""
    lead: int = 0
    """MiB of weights that are still unread when the next launch may start. With 0 it may start at once."""
    copy_engine: bool = False
    """Needs Hopper. It is used where the rows of weights are whole lines, and for a stack of experts."""
    depth: int = 1
    """The shares that a warp has in each buffer. A buffer takes it about 400 cycles, however little is in it."""
    holds_tokens: bool = False
    """Whether each block prepares the tokens itself, so that a fused node is one launch."""

    def __post_init__(self) -> None:
        require(self, self.along in (2, 4, 8), "2, 4 or 8 warps share a buffer's columns")
        require(self, 0 < self.channels <= 256, "a block has up to 256 channels, the most in a TMA box")
        require(self, 0 < self.tokens <= (2 if self.holds_tokens else 32), "a block takes 32 tokens, or holds 2")
        require(self, self.most_stages >= 2, "one buffer loads while another is read")

    @property
    def channels(self) -> int:
        return 16 * self.tiles * self.across

    def fits(self, spec: LayerSpec) -> bool:
        return self._stages(spec) >= 2 and self._needed_bytes(spec) <= 1024 * self.kibibytes

    def can_hold(self, spec: LayerSpec) -> bool:
        in_registers = spec.k <= _MOST_HELD_PER_THREAD * 32 * self.across * self.along
        return in_registers and (spec.outliers == 0 or self._kept_bytes(spec) > 0) and self.fits(spec)

    def _uses_copy_engine(self, spec: LayerSpec) -> bool:
        return self.copy_engine and spec.aligned and (spec.row_bytes % _LINE == 0 or spec.is_stack)

    def _needed_bytes(self, spec: LayerSpec) -> int:
        """Return the shared memory that a block uses. Its sums later take the buffers' place."""
        sums = 4 * self.along * round_up(self.tokens, 8) * (self.channels + 4)
        return max(sums, self._stages(spec) * self._stage_bytes(spec)) + self._other_bytes(spec)

    def _stages(self, spec: LayerSpec) -> int:
        return min(
            (1024 * self.kibibytes - self._other_bytes(spec)) // max(self._stage_bytes(spec), 1), self.most_stages
        )

    def _boxes(self, spec: LayerSpec) -> tuple[int, int, int]:
        """Those of weights in a buffer, those of x, and the rows of the latter."""
        boxes, spread = self.along // 2 * self.depth, spec.item_bytes * (2 if spec.packs_nibbles else 1)
        return (
            boxes,
            0 if self.holds_tokens else boxes * spread,
            self.tokens + (2 if spread > 2 and self.tokens > 2 else 0),
        )

    def _stage_bytes(self, spec: LayerSpec) -> int:
        boxes, x_boxes, x_rows = self._boxes(spec)
        return round_up(_LINE * (boxes * self.channels * self._uses_copy_engine(spec) + x_boxes * (x_rows + 1)), 1024)

    def _group_bytes(self, spec: LayerSpec) -> int:
        """0 where the groups are too many to keep in shared memory."""
        size = round_up(2 * self.channels * ceil_div(spec.k, spec.group_size) * spec.op.grid.grouped, 16)
        return size if size <= _MOST_GROUP_BYTES * (1 + spec.is_stack) else 0

    def _kept_bytes(self, spec: LayerSpec) -> int:
        """The outlier columns' numbers and values. 0 where they are too many to keep in shared memory."""
        padded = round_up(spec.outliers, 32)
        size = 4 * padded + round_up(self.tokens, 8) * (padded + 8) * spec.item_bytes
        return size if size <= _MOST_KEPT_BYTES else 0

    def _other_bytes(self, spec: LayerSpec) -> int:
        """Room to align, barriers, scales and biases come first."""
        held = (
            self.tokens * (pitch(spec) * spec.item_bytes + 64) + 8 * self.across * self.along
            if self.holds_tokens
            else 0
        )
        return (
            1024 + 16 * self.most_stages + 8 * self.channels + self._kept_bytes(spec) + self._group_bytes(spec) + held
        )

    def launches(self, spec: LayerSpec, m: Value, at: Pointers, multiprocessors: Value) -> list[Launch]:
        before = []
        if spec.fusion.changes_input and not self.holds_tokens:
            at = {"transformed": at["scratch"], **at}
            before, at = [prepare(spec, m, at, multiprocessors, 1, operands=False)], {**at, "x": at["transformed"]}
        per_byte = 2 if spec.packs_nibbles else 1
        copy_engine = self._uses_copy_engine(spec)
        consumers = 32 * self.across * self.along
        threads = consumers + 32 + (32 if copy_engine else 0 if self.holds_tokens else 96)
        source = Source.of(
            "decode.cu",
            spec.defines | spec.weight_defines | (token_defines(spec, consumers) if self.holds_tokens else {}),
            ROWS="UNROUNDED",
            HOLDS_TOKENS=self.holds_tokens,
            ROTATED=spec.op.rotated,
            WHOLE_BLOCKS=spec.k % BLOCK == 0,
            TOKENS=self.tokens,
            TILES=self.tiles,
            ACROSS=self.across,
            ALONG=self.along,
            DEPTH=self.depth,
            WHOLE_STAGES=spec.k % (64 * per_byte * self.along * self.depth) == 0,
            STAGES=self._stages(spec),
            AHEAD=min(self.ahead, self._stages(spec)) if copy_engine else 0,
            RUN=4 if spec.n % 4 == 0 and self.tokens * self.channels > consumers else 1,
            RESIDENT=2 if copy_engine and self.kibibytes < 128 else 1,
            STAGE_KEPT=self._kept_bytes(spec) > 0,
            COPY_ENGINE=copy_engine,
            STAGE_GROUPS=self._group_bytes(spec) > 0,
            WHOLE_LINES=spec.row_bytes % _LINE == 0,
            ALIGNED=spec.aligned,
            OUTLIERS_ALIGNED=spec.outliers % 8 == 0,
            RESIDUAL=spec.fusion.residual,
            GATE=spec.fusion.gate,
            **spec.sum_defines,
        )
        boxes, x_boxes, x_rows = self._boxes(spec)
        maps: dict[str, TensorMap | None] = {
            "weight_map": _in_lines(at["weight"], spec.stored_rows, spec.row_bytes, self.channels, boxes),
            "x_map": _in_lines(at["x"], m, spec.k * spec.item_bytes, x_rows, x_boxes),
            "gain_map": _in_lines(at["column_gain"], 1, spec.k * spec.item_bytes, 1, x_boxes),
        }
        if spec.row_bytes % _LINE:  # Such a map fills a row's last box up with zeros.
            weights = Matrix(at["weight"], spec.stored_rows, spec.row_bytes, spec.row_bytes)
            maps["weight_map"] = TensorMap(weights, self.channels)
        if self.holds_tokens:
            maps |= {"x_map": None, "gain_map": None}
        optional = {name: at.get(name, 0) for name in ("residual", "weight", "groups", "outlier_weight")}
        argument = Argument(
            "Params",
            fields(Kind.MAP, **(maps if copy_engine else dict.fromkeys(maps))),
            fields(Kind.POINTER, x=at["x"], gain=at["column_gain"], **optional),
            fields(Kind.POINTER, index=at["outlier_index"], scale=at["scale"], bias=at["bias"], y=at["y"]),
            vector_fields(spec, at, GATE),
            fields(Kind.INT, m=m, n=spec.n, k=spec.k, outliers=spec.outliers, group_shift=spec.group_shift),
            fields(Kind.INT, last_columns=(self.lead << 20) * per_byte // spec.n if self.lead else spec.k),
            fields(Kind.INT, settled=1 if before else at["settled"]),  # That launch has waited for all others.
            token_fields(spec, at) if self.holds_tokens else (),
            route_fields(spec, at),
            sum_fields(at) + fields(Kind.INT, counters=at["counters"]) if spec.is_stack else (),
        )
        launch = Launch(
            kernel=source,
            entry="decode",
            grid=(ceil_div(spec.n, self.channels), ceil_div(m, self.tokens)),
            threads=threads,
            argument=argument,
            shared_bytes=1024 * self.kibibytes if self.copy_engine else self._needed_bytes(spec),
        )
        return [*before, launch]


def _in_lines(address: Value, rows: Value, row_bytes: int, box_rows: int, boxes: int) -> TensorMap:
    """One copy moves several boxes that lie side by side."""
    outer = (row_bytes // _LINE, _LINE), (1, _LINE)
    return TensorMap(Matrix(address, rows, _LINE, row_bytes), box_rows, outer=outer, box_layers=boxes)
