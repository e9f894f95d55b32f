"""The launch of attention_step.cu."""

from dataclasses import dataclass

from mixq_onnx.plugins.launch.arguments import Argument, Kind, fields, nested
from mixq_onnx.plugins.launch.attention import attention_defines, narrow_head, problem_fields
from mixq_onnx.plugins.launch.cache_spec import CachedSize, CachedSpec, token_fields
from mixq_onnx.plugins.launch.description import Launch, Pointers, require
from mixq_onnx.plugins.launch.expressions import ALL_BUT_FIRST, Value, maximum, minimum, where
from mixq_onnx.plugins.launch.source import Source

_TILE_ROWS, _LARGEST_CLUSTER, _LETTER_BYTES = 16, 8, 32
_WARPS_IN_A_CLUSTER, _LEAST_CLUSTER_KEYS = 32, 2048
_LEAST_BLOCK_KEYS, _MOST_BLOCKS_A_HEAD = 128, 32  # without clusters
_MOST_PARTS = 144
_PORTABLE_BYTES = 99 * 1024
_HALF_AN_SM = 113 * 1024  # of shared memory, which leaves room for the launch before or after
_OVER_A_THIRD = 76 * 1024  # With less, blocks that start early would crowd onto some SMs, and leave others idle.


@dataclass(frozen=True)
class Step:
    """It takes the sequences that have one new token. The kernel's opening comment explains the fields."""

    warps: int
    bn: int
    buffers: int
    clusters: bool = True

    def __post_init__(self) -> None:
        require(self, self.bn in (16, 32, 64) and self.buffers >= 2, "a warp has two buffers or more, of 16 to 64 keys")
        require(self, self.warps in (4, 8), "a block has 4 or 8 warps")

    @classmethod
    def default(cls, spec: CachedSpec, on_hopper: bool = True) -> "Step | None":
        """Return the tactic for a node, or None if the kernel can't serve it.

        Short rows take more work for each byte, and so more warps. Converting INT8 is worth a whole SM.
        """
        if spec.item_bytes != 2 or spec.attention.group > _TILE_ROWS:
            return None
        if not on_hopper:
            choices = [cls(warps, bn, 2, clusters=False) for warps, bn in ((8, 32), (8, 16), (4, 16))]
            return next((tactic for tactic in choices if tactic.shared_bytes(spec) <= _PORTABLE_BYTES), None)
        if spec.op.int8 and spec.head_size <= 128:
            return cls(8, 32, 3)
        choices = [cls(8, 32, 3), cls(8, 32, 2), cls(4, 32, 3), cls(4, 16, 3), cls(4, 16, 2)]
        return next(tactic for tactic in choices if tactic.shared_bytes(spec) <= _HALF_AN_SM)

    @staticmethod
    def workspace_bytes(spec: CachedSpec, size: CachedSize) -> Value:
        """Return the room for the kernel's `Part`s."""
        part = spec.attention.group * spec.head_size // 4 * _LETTER_BYTES + 8 * _LARGEST_CLUSTER
        first_rows = 4 * narrow_head(spec.attention) * spec.op.slides
        parts = minimum(size.batch * spec.kv_heads * minimum(size.rows // _LEAST_BLOCK_KEYS, _MOST_PARTS), _MOST_PARTS)
        return where(size.rows > 2 * _LEAST_BLOCK_KEYS - 1, parts * (part + first_rows))

    def shared_bytes(self, spec: CachedSpec) -> int:
        """Return the size of the kernel's `Memory`."""
        width, group = narrow_head(spec.attention), spec.attention.group
        pitch = width * spec.row_bytes // spec.head_size + 16
        inbox = (group * spec.head_size // 4 + _LARGEST_CLUSTER) * _LETTER_BYTES
        of_warp = max(self.buffers * self.bn * pitch, 4 * group * (width + 4))
        return 16 + group * (2 * width + 16) + 2 * pitch + inbox + self.warps * of_warp

    def _share_out(self, spec: CachedSpec, keys: Value, tiles: Value, multiprocessors: Value) -> tuple[Value, Value]:
        """Return the blocks in a cluster, and the most parts into which a head's keys are split."""
        if not self.clusters:
            return 1, minimum(minimum(multiprocessors, _MOST_PARTS) // maximum(tiles, 1), _MOST_BLOCKS_A_HEAD)
        cluster: Value = 1
        crowded = multiprocessors * 7 // 8  # Clusters of more than two can't fill every SM, which long caches feel.
        for blocks in (2, 4, 8)[: (_WARPS_IN_A_CLUSTER // self.warps).bit_length() - 1]:
            room = where(keys < 2 * _LEAST_CLUSTER_KEYS, multiprocessors, crowded) if blocks > 2 else multiprocessors
            is_spare = tiles * blocks < room + 1
            cluster = where(is_spare * (keys > blocks // 2 * self.warps * self.bn), blocks, cluster)
        clusters = minimum(where(cluster > 2, crowded, multiprocessors) // cluster, _MOST_PARTS)
        return cluster, 1 if spec.op.slides else minimum(clusters // maximum(tiles, 1), _MOST_PARTS // 2)

    def launches(self, spec: CachedSpec, size: CachedSize, at: Pointers, multiprocessors: Value) -> list[Launch]:
        attention, tiles = spec.attention, size.batch * spec.kv_heads
        keys = minimum(size.rows, spec.window) if spec.op.window else size.rows
        cluster, most_parts = self._share_out(spec, keys, tiles, multiprocessors)
        least_part = _LEAST_CLUSTER_KEYS if self.clusters else _LEAST_BLOCK_KEYS
        parts = maximum(minimum(most_parts, keys // least_part), 1)
        shared_bytes, width = self.shared_bytes(spec), narrow_head(attention)
        source = Source.of(
            "attention_step.cu",
            attention_defines(attention) | spec.token_defines,
            BM=_TILE_ROWS,
            BN=self.bn,
            WIDTH=width,
            WARPS=self.warps,
            BUFFERS=self.buffers,
            LEAST_PART=least_part,
            CLUSTERS=self.clusters,
            RESIDENT=2 if shared_bytes <= _HALF_AN_SM and width * self.warps <= 1024 else 1,
        )
        argument = Argument(
            "Params",
            nested("problem", problem_fields(attention, size.for_attention(size.rows), at, parts)),
            token_fields(spec, size, at),
            fields(Kind.POINTER, parts=at["parts"]),
            fields(Kind.INT, settled=at["settled"] > ALL_BUT_FIRST - 1),
        )
        launch = Launch(
            kernel=source,
            entry="step",
            grid=(tiles * parts * cluster, 1),
            threads=32 * self.warps,
            argument=argument,
            shared_bytes=max(shared_bytes, _OVER_A_THIRD * self.clusters),
            cluster=cluster,
        )
        return [launch]
