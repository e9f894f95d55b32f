"""What every MixQ op answers for itself, so that no pass or runtime has to know it by name."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, ClassVar, Self

import numpy as np
from onnx import FunctionProto, helper

from mixq_onnx.ops.builder import DOMAIN, Builder
from mixq_onnx.ops.schema import TOKENS, Schema, Tensor

NAMESPACE = ""

Spellings = Mapping[str, Mapping[Any, str]]
"""For each of a family's options, every value that it can have, and the part of the op type that stands for it."""


def switch(word: str) -> dict[bool, str]:
    """Return the spellings of an option that is on or off."""
    return {False: "", True: word}


class Op(ABC):
    """A family is a subclass, and a frozen dataclass whose fields are its options.

    It gives the schema, and defines the op twice: by a NumPy reference and by an ONNX function. Each combination of
    options needs a function of its own, and so has an op type of its own: the prefix, and then each option's spelling.
    """

    prefix: ClassVar[str]
    spellings: ClassVar[Spellings]
    is_plugin: ClassVar[bool] = True
    """Whether TensorRT has it as a plugin layer. If not, an engine gets the nodes of `lower`."""

    def __post_init__(self) -> None:
        """Refuse options that no op type spells. A family adds its rules for options that don't go together."""
        for option, values in self.spellings.items():
            if getattr(self, option) not in values:
                raise ValueError(f"no {self.prefix} has the {option} {getattr(self, option)!r}")

    @cached_property
    def name(self) -> str:
        """The op type."""
        return self.prefix + "".join(values[getattr(self, option)] for option, values in self.spellings.items())

    @classmethod
    def named(cls, op_type: str) -> Self | None:
        """Return the op of this family that an op type spells, if there is one."""
        return _parse(cls, op_type) if op_type.startswith(cls.prefix) else None

    @classmethod
    def variants(cls) -> Iterator[Self]:
        """Yield the op for each combination of options that go together."""
        for values in product(*cls.spellings.values()):
            with suppress(ValueError):
                yield cls(**dict(zip(cls.spellings, values, strict=True)))

    @property
    @abstractmethod
    def schema(self) -> Schema: ...

    @property
    @abstractmethod
    def version(self) -> str:
        """That of the format with which the op came."""

    @property
    @abstractmethod
    def min_opset(self) -> int: ...

    @abstractmethod
    def function(self, opset: int) -> FunctionProto: ...

    def lower(self, b: Builder, inputs: Sequence[str]) -> Sequence[str]:
        """Add the nodes that stand for an op that is no plugin, and return their outputs."""
        raise NotImplementedError(f"{self.name} is a plugin")

    def fixed_sizes(self, options: Mapping[str, Any]) -> dict[str, int]:
        """Return those of the schema's sizes that follow from a node's attributes."""
        return {}

    def output_shapes(
        self, shapes: Mapping[str, Sequence[Any]], options: Mapping[str, Any], constant: Callable[[int], Any] = int
    ) -> dict[str, list[Any]]:
        """Return each output's dimensions, from the inputs' shapes by name and the node's attributes.

        A dimension may be of any kind, such as a symbol, and `constant` makes one of a number. It is None where neither
        an input nor an attribute gives it.
        """
        sizes: dict[str | int, Sequence[Any]] = {
            name: [constant(size)] for name, size in self.fixed_sizes(options).items()
        }
        for tensor in sorted(self.schema.inputs, key=lambda tensor: not tensor.stored):
            if tensor.name in shapes:
                sizes = tensor.axes_of(shapes[tensor.name]) | sizes
        return {out.name: [dim for axis in out.shape for dim in sizes.get(axis, [None])] for out in self.schema.outputs}

    @cached_property
    def token_inputs(self) -> tuple[str, ...]:
        """The inputs that have a row for each token, if the op works token by token. Otherwise there are none."""
        by_token = all(tensor.shape[0] == TOKENS for tensor in self.schema.outputs)
        return tuple(tensor.name for tensor in self.schema.inputs if by_token and tensor.shape[0] == TOKENS)

    def with_count(self) -> Self | None:
        """Return the form that skips the rows after the real tokens, or None if the op has none.

        That is the op itself, or one with a further input that says how many tokens are real.
        """
        return None

    def _function_of(self, b: Builder, results: Iterable[str]) -> FunctionProto:
        """Return the function whose nodes are the builder's, and whose outputs are copies of the results."""
        # Concat only copies. ONNX Runtime would merge a final Cast into a spelled-out LayerNorm, and then fail to load.
        return self._function_with(b, [b("Concat", value, axis=0) for value in results])

    def _function_with(self, b: Builder, outputs: Sequence[str], *domains: str) -> FunctionProto:
        """Return the function with these very outputs, whose nodes may also be of these domains."""
        opsets = [helper.make_opsetid("", b.opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        attributes = ["plugin_namespace", "plugin_version", "dtype", *self.options]
        return helper.make_function(DOMAIN, self.name, self.inputs, outputs, b.nodes, opsets, attributes)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The inputs, and then the outputs."""
        return {tensor.name: tensor for tensor in (*self.schema.inputs, *self.schema.outputs)}

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(tensor.name for tensor in self.schema.inputs)

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(tensor.name for tensor in self.schema.outputs)

    @cached_property
    def stored(self) -> tuple[str, ...]:
        return tuple(tensor.name for tensor in self.schema.inputs if tensor.stored)

    @cached_property
    def takes_length(self) -> bool:
        """Whether it has an input that is a length, which is then its second."""
        return any(tensor.is_length for tensor in self.schema.inputs)

    @cached_property
    def options(self) -> dict[str, type[int] | type[float]]:
        """The type of each of the schema's attributes."""
        return dict(self.schema.attributes)

    def input_types(self, dtype: int) -> dict[str, int]:
        return {tensor.name: tensor.type_in(dtype) for tensor in self.schema.inputs}

    def output_types(self, dtype: int) -> dict[str, int]:
        return {tensor.name: tensor.type_in(dtype) for tensor in self.schema.outputs}

    def attributes(self, options: Mapping[str, float], dtype: np.dtype) -> dict[str, Any]:
        """Return every attribute of a node."""
        return {
            "plugin_namespace": NAMESPACE,
            "plugin_version": self.version,
            "dtype": helper.np_dtype_to_tensor_dtype(np.dtype(dtype)),
            **{name: kind(options[name]) for name, kind in self.options.items()},
        }


@lru_cache(maxsize=4096)
def _parse(family: type[Op], op_type: str) -> Any:
    by_text = [{text: value for value, text in values.items()} for values in family.spellings.values()]
    pattern = family.prefix + "".join(f"({'|'.join(texts)})" for texts in by_text)
    if not (match := re.fullmatch(pattern, op_type)):
        return None
    values = [texts[text] for texts, text in zip(by_text, match.groups(), strict=True)]
    try:
        return family(**dict(zip(family.spellings, values, strict=True)))
    except ValueError:
        return None
