"""What the kernels need to know about one linear node."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from onnx import helper

from mixq_onnx.ops import Linear, Packed
from mixq_onnx.ops.attention import LARGEST_HEAD, head_sizes
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.ops.linear import layer_sizes
from mixq_onnx.ops.schema import TOKENS
from mixq_onnx.ops.vectors import ALIGNMENT
from mixq_onnx.ops.weights import DEFAULT_GROUP_SIZE, GROUP_SIZES
from mixq_onnx.plugins.launch.attention_spec import check_heads
from mixq_onnx.plugins.launch.spec import Spec
from mixq_onnx.support.errors import MixQError

_CHEAPER_THAN_A_LAUNCH = 120_000_000
"""The multiply-adds up to which the decode kernel takes less time than a launch that quantizes the tokens."""


@dataclass(frozen=True)
class LayerSpec(Spec[Linear]):
    n: int
    k: int
    outliers: int
    group_size: int = DEFAULT_GROUP_SIZE
    spare_slots: int = 0
    threshold: float = 0.0
    epsilon: float = 0.0
    addend_epsilon: float = 0.0
    lead_width: int = 0
    modulation_width: int = 0
    scale_start: int = 0
    shift_start: int = 0
    gate_width: int = 0
    gate_start: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_size: int = 0
    head_epsilon: float = 0.0
    rotary_size: int = 0
    interleaved: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_size not in GROUP_SIZES:
            raise MixQError(f"a {self.op_type} has groups of one of {GROUP_SIZES} columns, not {self.group_size}")
        if self.fusion.lead and self.lead_width not in range(ALIGNMENT, self.k, ALIGNMENT):
            raise MixQError(f"a {self.op_type}'s lead_width is a multiple of 8 below {self.k}, not {self.lead_width}")
        for vectors in self.fusion.vectors:
            if fault := vectors.fault(vars(self), self.sizes[vectors.length]):
                raise MixQError(f"a {self.op_type} {fault}")
        if self.op.heads:
            check_heads(self.op_type, self.head_size, self.rotary_size)
            fits = min(self.heads, self.kv_heads, self.rotary_size) > 0 and self.head_size <= LARGEST_HEAD
            if not fits or self.n != (self.heads + 2 * self.kv_heads) * self.head_size:
                raise MixQError(f"the heads of a {self.op_type} don't make up its {self.n} outputs")

    @classmethod
    def of(cls, op: Linear, packed: Packed) -> Self:
        (n, outliers), k = packed.arrays["outlier_weight"].shape, len(packed.arrays["column_gain"])
        options: Mapping = packed.options
        return cls(op.name, helper.np_dtype_to_tensor_dtype(packed.dtype), n, k, outliers, **options)

    @property
    def for_tuning(self) -> Self:
        """The spec that stands for all whose vectors only lie in other columns."""
        places: dict[str, Any] = {}
        for vectors in self.fusion.vectors:
            places |= vectors.side_by_side(self.sizes[vectors.length])
        return replace(self, **places)

    @property
    def fusion(self) -> Fusion:
        return self.op.fusion

    @property
    def is_stack(self) -> bool:
        """Whether it stands for one layer of every expert of a mixture."""
        return False

    @property
    def stored_rows(self) -> int:
        """The rows of the weights."""
        return self.n

    @property
    def prologue_defines(self) -> dict[str, object]:
        """The parameters of prologue.cuh that only some prologues have."""
        return {}

    @property
    def sum_defines(self) -> dict[str, object]:
        """The parameters of pair_sums.cuh, which only a stack has."""
        return {}

    @property
    def row_bytes(self) -> int:
        """Of the stored weights."""
        return -(-self.k * self.op.grid.bits // 8)

    @property
    def kept_bytes(self) -> int:
        """Of a token's outlier columns, with any spare slots."""
        return (self.outliers + self.spare_slots) * self.item_bytes

    @property
    def changed_columns(self) -> int:
        """Those of Q and K, if the op applies RoPE."""
        return (self.heads + self.kv_heads) * self.head_size

    @property
    def code_bytes(self) -> int:
        """Of one operand of the main product."""
        return 1 if self.op.rows else self.item_bytes

    @property
    def packs_nibbles(self) -> bool:
        return self.op.grid.bits == 4

    @property
    def group_shift(self) -> int:
        return self.group_size.bit_length() - 1

    @property
    def aligned(self) -> bool:
        """Whether every row of x and of the weights starts at a multiple of 16 bytes."""
        return self.k % (32 if self.packs_nibbles else 16) == 0

    @property
    def converts_weights(self) -> bool:
        """Whether the tensor cores need the weights in another type than the stored one."""
        return self.packs_nibbles or not self.op.rows

    @property
    def fits_registers(self) -> bool:
        """Whether a product can take the weights through registers, as fragments.cuh does."""
        return self.aligned and self.item_bytes == 2

    @property
    def converts_in_registers(self) -> bool:
        return self.converts_weights and self.fits_registers

    @property
    def copies_weights(self) -> bool:
        """Whether each call first writes the weights out, in a form that the tensor cores can read."""
        return (self.converts_weights and not self.fits_registers) or not self.aligned

    @property
    def copies_outliers(self) -> bool:
        return bool(self.spare_slots or self.outliers % 8 or (self.outliers and self.item_bytes == 4))

    @property
    def weight_only_rows(self) -> int:
        """Up to this many tokens, activations stay float and the decode kernel does the whole product."""
        rows = 64 if self.converts_weights and not self.fits_registers else 16
        per_row = self.n * max(self.k, 768)  # A shorter row leaves warps idle.
        while not self.fusion.changes_input and rows < 256 and 2 * rows * per_row <= _CHEAPER_THAN_A_LAUNCH:
            rows *= 2
        return rows

    @property
    def sizes(self) -> dict[str, int]:
        widths = {name: getattr(self, name) for name in ("lead_width", "modulation_width", "gate_width")}
        widths |= {"K-lead_width": self.k - self.lead_width, "R": self.rotary_size, **head_sizes(vars(self))}
        return layer_sizes(self.n, self.k, self.outliers, self.group_size) | widths

    def widths(self) -> dict[str, int]:
        """The last dimension of each input and output that has a row for every token."""
        tensors = (tensor for tensor in self.op.tensors.values() if tensor.shape[0] == TOKENS)
        return {tensor.name: self.sizes[str(tensor.shape[-1])] for tensor in tensors}

    @property
    def defines(self) -> dict[str, object]:
        """The parameters of common.cuh and codes.cuh."""
        return {"DTYPE": self.type_name, "ROWS": self.op.rows.name.upper() if self.op.rows else "UNROUNDED"}

    @property
    def weight_defines(self) -> dict[str, object]:
        """The parameters of weights.cuh."""
        grid = self.op.grid
        return {"WEIGHT_FORMAT": f'"weights_{grid.name}.cuh"', "WEIGHT_BITS": grid.bits, "GROUPED": grid.grouped}
