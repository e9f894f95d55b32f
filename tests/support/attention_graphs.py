"""Attention graphs drawn from a seed, with sizes that coincide, masks of every kind, and cross attention."""

from dataclasses import dataclass

import numpy as np
from support.attending import HEADS_FIRST, Net
from support.graphs import info

VOCABULARY = 12


@dataclass(frozen=True)
class Sequence:
    """One sequence that the model takes. A dimension is a size, a name, or None."""

    name: str
    length: int | str | None
    has_ids: bool
    mask: str
    mask_type: type

    @property
    def real(self):
        """The mask's value at a real token."""
        return int("padding" not in self.mask)


class AttentionGraph(Net):
    """`source` is the model. `token_axes` gives the sequence and the axis of each output that has a row per token."""

    def __init__(self, seed):
        super().__init__(seed=seed)
        self.heads, self.head_size = self.pick((1, 8), (2, 4), (4, 4), (2, 2), (3, 2))
        self.width = self.heads * self.head_size
        coinciding = (self.width, self.width, self.heads, self.head_size, 3 * self.width, 5)
        self.batch = self.pick("batch", "batch", "batch", None, 1, 1, 2, self.width)
        length = self.pick("tokens", "tokens", None, self.pick(*coinciding), self.pick(*coinciding, 1))
        self.sequences = [self._sequence("input", length, "attention_mask", "mask", "src_key_padding_mask", "keep")]
        if self.chance(0.35):
            other = self.pick(length, length, "targets", self.pick(*coinciding))
            self.sequences.append(self._sequence("decoder_input", other, "decoder_attention_mask", "target_mask"))
        self.opset = self.pick(14, 17, 17, 23)
        self.oddness = self.pick(0, 0.1, 0.4)  # the chance of each thing that no exporter writes
        self.token_axes, self._results = {}, {}
        self.stacks_masks = False
        self._build()
        self.source = self.model(self._inputs(), self._results, self.opset, 10)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, probability):
        return self.random.random() < probability

    def _sequence(self, stem, length, *mask_names):
        has_ids, mask_type = self.chance(0.3), self.pick(np.int64, np.int64, np.int32, bool, np.float32)
        return Sequence(f"{stem}_{'ids' if has_ids else 'embeds'}", length, has_ids, self.pick(*mask_names), mask_type)

    def _inputs(self):
        inputs = {}
        for sequence in self.sequences:
            tokens = [self.batch, sequence.length]
            inputs[sequence.name] = info(sequence.name, tokens, np.int64) if sequence.has_ids else [*tokens, self.width]
            inputs[sequence.mask] = info(sequence.mask, tokens, sequence.mask_type)
        return inputs

    def _build(self):
        first, *others = self.sequences
        x, masking = self._embedded(first), self._masking(first, first)
        for _ in range(self.pick(0, 1, 1) if others else self.pick(1, 1, 2, 3)):
            if self.chance(self.oddness):
                masking = self._masking(first, first)
            x = self._layer(x, x, masking, first)
        for target in others:
            y = self._embedded(target)
            if self.chance(0.5):
                y = self._layer(y, y, self._masking(target, target), target)
            if self.chance(0.3):
                self._head(x, first)
            self._head(self._layer(y, x, self._masking(target, first), target), target)
        for _ in range(0 if others else self.pick(1, 1, 2)):
            self._head(x, first)

    def _extent(self, sequence, axis=1):
        """A size as exporters give it: a number if it is fixed, or else read from the input."""
        dim = (self.batch, sequence.length)[axis]
        return dim if isinstance(dim, int) else self.size(sequence.name, axis)

    def _positions(self, sequence):
        length = self._extent(sequence)
        return self.ints(np.arange(length)) if isinstance(length, int) else self.count(length)

    def _embedded(self, sequence):
        x = sequence.name
        if sequence.has_ids:
            x = self.op("Gather", self.constant(5 * self.values(VOCABULARY, self.width)), x)
        if isinstance(sequence.length, int) and self.chance(0.5):
            return self.op("Add", x, self.weight(*self.pick((), (1,)), sequence.length, self.width))
        if self.chance(0.3):
            return self.op("Add", x, self.op("Gather", self.weight(64, self.width), self._positions(sequence)))
        return x

    def _flags(self, sequence):
        """[batch, tokens] in the mask's own type where that is a number, and 1 at the real tokens."""
        if sequence.real:
            return sequence.mask
        return self.op("Not", self.cast(sequence.mask, bool))

    def _odd_flags(self, sequence):
        """Something of a mask's shape that is not the mask of this sequence."""
        flags, other = self._flags(sequence), self.pick(*self.sequences)
        choices = [
            lambda: self.op("Slice", flags, *map(self.ints, ([-1], [-99], [self.pick(0, 1)], [-1]))),
            lambda: self.op("Less", self.op("CumSum", self.cast(flags, np.int64), self.ints(1)), self.ints(3)),
            lambda: self.op("Unsqueeze", self.op("Greater", self._positions(sequence), self.ints(0)), self.ints([0])),
        ]
        if sequence.real:  # a "padding mask" may have either sense, so there the graph alone tells what is padding
            choices.append(lambda: self.op("Not", self.cast(flags, bool)))
        if other.length == sequence.length:
            choices += [lambda: self._flags(other)] * 3
        if sequence.has_ids:
            choices.append(lambda: self.op("Greater", sequence.name, self.ints(2)))
        if isinstance(sequence.length, int):
            shape = self.batch if isinstance(self.batch, int) else 1, sequence.length
            choices.append(lambda: self.constant(self.random.random(shape) < 0.6))
            choices += [lambda: self.op("Transpose", flags)] * (self.batch == sequence.length)
        return self.pick(*choices)()

    def _triangle(self, queries, keys):
        rows = self.op("Unsqueeze", self._positions(queries), self.ints([1]))
        if self.chance(self.oddness):
            return self.op(self.pick("Less", "GreaterOrEqual"), self._positions(keys), rows)
        if self.chance(0.5):
            return self.op("LessOrEqual", self._positions(keys), rows)
        sizes = self._extent(queries), self._extent(keys)
        if all(isinstance(size, int) for size in sizes):
            return self.constant(np.tri(*sizes, dtype=bool))
        return self.cast(self.op("Trilu", self.op("Expand", self.scalar(1), self.vector(*sizes)), upper=0), bool)

    def _masking(self, queries, keys):
        """Return the steps from the scores to the Softmax, each as an op and its operands, with None for the scores."""
        masks = []
        if self.chance(0.9):
            flags = self._odd_flags(keys) if self.chance(self.oddness) else self._flags(keys)
            masks.append(self.op("Unsqueeze", flags, self.ints([1, 2])))
            if self.chance(0.2):
                shape = self.vector(self._extent(keys, 0), 1, self._extent(queries), self._extent(keys))
                masks[0] = self.op("Expand", masks[0], shape)
        if self.chance(0.3 if queries is keys else self.oddness):
            masks.append(self._triangle(queries, keys))
        if self.chance(self.oddness / 2):
            masks.append(self.op("Unsqueeze", self._flags(queries), self.ints([1, 3])))
        if len(masks) > 1 and self.chance(0.5):
            join = "Or" if self.chance(self.oddness) else "And"
            masks[:2] = [self.op(join, *(self.cast(mask, bool) for mask in masks[:2]))]
        steps = [self._hiding(masks[index]) for index in self.random.permutation(len(masks))]
        self.stacks_masks |= len(steps) > 1
        if self.chance(self.oddness / 2) and isinstance(keys.length, int):
            steps.append(("Add", None, self.weight(self.heads, 1, keys.length)))
        if self.chance(0.1):
            steps.append(("Max", None, self.scalar(self.pick(self.lowest, self.lowest, -1e4, -1e9))))
        return steps

    def _hiding(self, visible):
        lowest = self.lowest if self.opset < 23 else -1e30  # ONNX Runtime's Attention op reads the lowest as -inf
        fill = -3 if self.chance(self.oddness / 2) else self.pick(-1e4, -1e9, lowest, -np.inf)
        kind = self.pick("chosen", "replaced", "filled", *["multiplied", "subtracted"] * bool(np.isfinite(fill)))
        if kind == "chosen":
            return "Add", None, self.bias(self.cast(visible, bool), fill)
        if kind == "replaced" and self.chance(0.5):
            return "Where", self.cast(visible, bool), None, self.scalar(fill)
        if kind == "replaced":
            return "Where", self.op("Equal", self.cast(visible, np.int64), self.ints(0)), self.scalar(fill), None
        hidden = self.op("Sub", self.scalar(1), self.cast(visible))
        if kind == "filled":
            return "Add", None, self.op("Where", self.cast(hidden, bool), self.scalar(fill), hidden)
        if kind == "multiplied":
            return "Add", self.op("Mul", hidden, self.scalar(fill)), None
        return "Sub", None, self.op("Mul", hidden, self.scalar(-fill))

    def _masked(self, scores, masking):
        for op, *operands in masking:
            scores = self.op(op, *(operand or scores for operand in operands))
        return scores

    def _dense(self, x, n=None):
        n = n or self.width
        product = self.op("MatMul", x, self.constant(self.values(self.width, n) * np.float32(4 / self.width**0.5)))
        return self.op("Add", product, self.weight(n)) if self.chance(0.7) else product

    def _layer(self, x, memory, masking, sequence):
        x = self.op("Add", x, self._dense(self._attention(x, memory, masking)))
        if self.opset >= 17 and self.chance(0.5):
            x = self.op("LayerNormalization", x, self.weight(self.width), self.weight(self.width))
        elif self.chance(0.5):
            x = self.norm(x, self.width, self.opset, centred=self.chance(0.5))
        if self.chance(0.5):
            x = self.op("Add", x, self._dense(self.op("Tanh", self._dense(x))))
        return self._disturbed(x, sequence) if self.chance(self.oddness) else x

    def _attention(self, x, memory, masking):
        if x == memory and self.chance(0.2):
            names = [f"part{next(self.counter)}" for _ in "qkv"]
            operands = self.op("Split", self._dense(x, 3 * self.width), self.ints([self.width] * 3), axis=2, out=names)
        else:
            operands = [self._dense(source) for source in (x, memory, memory)]
        if self.opset >= 23 and self.chance(0.5) and all(op in ("Add", "Sub") for op, *_ in masking):
            square = self.op("Expand", self.scalar(0), self.vector(1, 1, self.size(x, 1), self.size(memory, 1)))
            mask = [self._masked(square, masking)] if masking else []
            counts = {"q_num_heads": self.heads, "kv_num_heads": self.heads}
            return self.op("Attention", *operands, *mask, is_causal=int(self.chance(0.2)), **counts)
        by_head = self.ints([0, 0, self.heads, self.head_size])
        q, k, v = (self.op("Transpose", self.op("Reshape", value, by_head), perm=HEADS_FIRST) for value in operands)
        y = self._in_the_batch(q, k, v, masking) if self.chance(0.2) else self._by_head(q, k, v, masking)
        return self.op("Reshape", self.op("Transpose", y, perm=HEADS_FIRST), self.ints([0, 0, self.width]))

    def _by_head(self, q, k, v, masking):
        weights = self.op("Softmax", self._masked(self.scores(q, k), masking), axis=-1)
        return self.op("MatMul", self.guard(weights) if self.chance(0.5) else weights, v)

    def _in_the_batch(self, q, k, v, masking):
        """As BART's older exports do, with [batch * heads, tokens, size]."""
        batch, queries, keys = self.size(q, 0), self.size(q, 2), self.size(k, 2)
        rows = self.op("Mul", batch, self.ints(self.heads))
        q, k, v = (self.op("Reshape", value, self.vector(rows, -1, self.head_size)) for value in (q, k, v))
        scores = self.op("MatMul", self.op("Mul", q, self.scalar(0.4)), self.op("Transpose", k, perm=[0, 2, 1]))
        scores = self._masked(self.op("Reshape", scores, self.vector(batch, self.heads, queries, keys)), masking)
        weights = self.op("Softmax", self.op("Reshape", scores, self.vector(rows, queries, keys)), axis=-1)
        return self.op(
            "Reshape", self.op("MatMul", weights, v), self.vector(batch, self.heads, queries, self.head_size)
        )

    def _weights(self, sequence):
        """[batch, tokens, 1] in float."""
        flags = self._odd_flags(sequence) if self.chance(self.oddness) else self._flags(sequence)
        return self.op("Unsqueeze", self.cast(flags), self.ints([2]))

    def _swapped(self, x):
        return self.op("Transpose", x, perm=[0, 2, 1])

    def _disturbed(self, x, sequence):
        """Return a value of the same shape, from nodes of which most mix tokens and some only seem to."""

        def convolved(x, size):
            kernel = self.weight(self.width, self.width, size)
            return self._swapped(self.op("Conv", self._swapped(x), kernel, pads=[size // 2] * 2))

        choices = [
            lambda: convolved(x, self.pick(1, 3)),
            lambda: convolved(self.op("Mul", x, self._weights(sequence)), 3),
            lambda: self.op("Mul", x, self._weights(sequence)),
            lambda: self.op("Where", self.cast(self._weights(sequence), bool), x, self.scalar(2)),
            lambda: self.op("Tanh", self.op("CumSum", x, self.ints(self.pick(0, 1, 2)))),
            lambda: self.op("Softmax", x, axis=self.pick(0, 1, 2)),
            lambda: self.op("Slice", x, *map(self.ints, ([-1], [-99], [self.pick(0, 1, 2)], [-1]))),
            lambda: self.op("Reshape", self._dense(self.op("Flatten", x, axis=2)), self.op("Shape", x)),
            lambda: self.op("Add", x, self.op("Reshape", self._swapped(x), self.op("Shape", x))),
        ]
        if isinstance(length := sequence.length, int):
            choices.append(lambda: self.op("MatMul", self.weight(length, length), x))
            choices.append(lambda: self.op("Add", x, self.weight(length, self.pick(1, self.width))))
            choices += [lambda: self.op("Add", x, self._swapped(x))] * (length == self.width)
            choices += [lambda: self.op("Add", x, self.op("Transpose", x, perm=[1, 0, 2]))] * (length == self.batch)
        return self.pick(*choices)()

    def _head(self, x, sequence):
        """Add an output."""

        def total(value):
            return self.op("ReduceSum", value, self.ints([1]), keepdims=0)

        def mean():
            count = self.op("Max", total(self._weights(sequence)), self.scalar(1e-9))
            return self.op("Div", total(self.op("Mul", x, self._weights(sequence))), count)

        def attention_pooling():
            scores = self.op("Add", self._dense(x, 1), self.bias(self.cast(self._weights(sequence), bool), -1e9))
            return self.op("Flatten", self.op("MatMul", self._swapped(self.op("Softmax", scores, axis=1)), x))

        make, rank, token_axis = self.pick(
            *[(lambda: self.op("Identity", x), 3, 1)] * 4,
            (lambda: self.op("Squeeze", self._dense(x, 1), self.ints([2])), 2, 1),
            (lambda: self._swapped(x), 3, 2),
            (lambda: self._disturbed(x, sequence), 3, 1),
            (lambda: self.op("Gather", x, self.ints(self.pick(0, 0, -1)), axis=1), 2, None),
            (lambda: total(x), 2, None),
            (mean, 2, None),
            (attention_pooling, 2, None),
        )
        name = self.op("Identity", make(), out=f"output{len(self._results)}")
        self._results[name] = [None] * rank
        if token_axis:
            self.token_axes[name] = sequence, token_axis
