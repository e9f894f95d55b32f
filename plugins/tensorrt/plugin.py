"""The Python plugin, which adapts any node's program to IPluginV3. plugin.cc is its twin for C++ programs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from mixq_onnx.ops import NAMESPACE, Op, known_op
from mixq_onnx.plugins.launch.node import Node
from mixq_onnx.plugins.launch.nodes import node_kind
from mixq_onnx.plugins.launch.program import Program
from mixq_onnx.plugins.launch.targets import Targets
from mixq_onnx.plugins.tensorrt import library
from mixq_onnx.plugins.tensorrt.scratch import SCRATCH_VERSION, scratch_length
from mixq_onnx.plugins.tensorrt.state import State, make_state
from mixq_onnx.support.errors import MixQError

trt = library.module()

_STATE = "state"


@dataclass
class BuildContext:
    """TensorRT makes the plugins itself, and only logs what they raise."""

    targets: Targets = library.DEFAULT_TARGETS
    errors: list[MixQError] = field(default_factory=list)


_contexts = [BuildContext()]
_creators: dict[tuple[Op, str], "Creator"] = {}  # the registry doesn't keep them alive


@contextmanager
def building(targets: Targets) -> Iterator[BuildContext]:
    _contexts.append(BuildContext(targets))
    try:
        yield _contexts[-1]
    finally:
        _contexts.pop()


class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):  # type: ignore[name-defined]
    def __init__(self, op_type: str, version: str, options: Mapping[str, Any], state: State | None = None) -> None:
        for interface in Plugin.__bases__:
            interface.__init__(self)
        self._op, self.options, self._context = known_op(op_type), options, _contexts[-1]
        self._kind, types = node_kind(self._op), self._op.input_types(options["dtype"])
        self._types = [*map(library.data_type, (types | self._op.output_types(options["dtype"])).values())]
        self._has_scratch = version == SCRATCH_VERSION
        if self._has_scratch:
            self._types.append(trt.DataType.INT32)
        self.plugin_name, self.plugin_version, self.plugin_namespace = op_type, version, NAMESPACE
        self.num_outputs = len(self._types) - len(self._op.inputs)
        self._state, self._most_rows = state, 0
        self._node = state.node if state else None
        self._from_engine = state is not None
        self._program: Program | None = None

    def get_capability_interface(self, kind: Any) -> "Plugin":
        return self

    def clone(self) -> "Plugin":
        twin = Plugin(self.plugin_name, self.plugin_version, self.options, self._state)
        twin._node, twin._most_rows, twin._context = self._node, self._most_rows, self._context
        twin._from_engine = self._from_engine
        return twin

    def destroy(self) -> None:
        """Let go of the kernels. TensorRT calls this when it is done with the plugin."""
        self._program = self._state = None

    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        return self._types[len(self._op.inputs) :]

    def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Sequence[Any], builder: Any) -> list[Any]:
        shapes = {name: [dims[i] for i in range(len(dims))] for name, dims in zip(self._op.inputs, inputs, strict=True)}
        results, outputs = [*self._op.output_shapes(shapes, self.options, builder.constant).values()], []
        if self._has_scratch:
            fixed = {name: [*map(_constant_or_unknown, shape)] for name, shape in shapes.items()}
            with self._reporting():
                results.append([scratch_length(self._kind.of(self.plugin_name, self.options, fixed), shapes, builder)])
        for shape in results:
            outputs.append(trt.DimsExprs(len(shape)))
            for axis, size in enumerate(shape):
                outputs[-1][axis] = size
        return outputs

    def supports_format_combination(self, position: int, tensors: Sequence[Any], input_count: int) -> bool:
        described = tensors[position].desc
        return bool(described.format == trt.TensorFormat.LINEAR and described.type == self._types[position])

    def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        with self._reporting():
            node, size = self._largest(inputs)
            self._node, self._most_rows = node, max(self._most_rows, node.bounds(node.rows(size))[-1])
            self._state = self._program = None

    def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
        with self._reporting():
            node, size = self._largest(inputs)
            return 0 if self._has_scratch else node.workspace_bytes(size)

    def get_fields_to_serialize(self) -> Any:
        self._serialized = np.frombuffer(self._ready_state().content, np.uint8)  # the field only points to it
        self._fields = [trt.PluginField(_STATE, self._serialized, trt.PluginFieldType.UNKNOWN)]
        return trt.PluginFieldCollection(self._fields)

    def attach_to_context(self, resources: Any) -> "Plugin":
        twin = self.clone()
        if twin._from_engine:  # A builder may have no GPU.
            twin._program = twin._ready_state().program()
        return twin

    def set_tactic(self, tactic: int) -> None:
        """TensorRT would time tactics at one shape only, so the plugin offers none and keeps its own for each M."""

    def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._program = self._program or self._ready_state().program()

    def enqueue(
        self,
        input_descriptions: Sequence[Any],
        output_descriptions: Sequence[Any],
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        if not self._program:
            raise MixQError(f"{self.plugin_name} was run before TensorRT gave it its shapes")
        shapes = {name: input_descriptions[position].dims[:] for name, position in self._program.varying.items()}
        if self._has_scratch:
            *outputs, workspace = outputs
        self._program.run(shapes, (*inputs, *outputs), workspace, stream)

    def _largest(self, inputs: Sequence[Any]) -> tuple[Node, Any]:
        shapes = {name: tuple(tensor.max) for name, tensor in zip(self._op.inputs, inputs, strict=True)}
        if any(size < 0 for shape in shapes.values() for size in shape):
            raise MixQError(f"TensorRT knows no upper bound for the input of a {self.plugin_name}")
        node = self._node or self._kind.of(self.plugin_name, self.options, shapes)
        size = node.size(shapes)
        too_large, limit = node.excess(size)
        if too_large:
            raise MixQError(limit)
        return node, size

    def _ready_state(self) -> State:
        with self._reporting():
            if not self._node:
                raise MixQError(f"{self.plugin_name} was not configured")
            self._state = self._state or State(make_state(self._node, self._most_rows, self._context.targets))
            return self._state

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except MixQError as error:
            self._context.errors.append(error)
            raise


def _constant_or_unknown(dimension: Any) -> int:
    return dimension.get_constant_value() if dimension.is_constant() else -1


class Creator(trt.IPluginCreatorV3One):  # type: ignore[name-defined]
    def __init__(self, op: Op, version: str) -> None:
        trt.IPluginCreatorV3One.__init__(self)
        self.name, self.plugin_version, self.plugin_namespace = op.name, version, NAMESPACE
        self._names = ("dtype", *op.options)
        kinds = (
            trt.PluginFieldType.FLOAT32 if op.options.get(n) is float else trt.PluginFieldType.INT64
            for n in self._names
        )
        fields = [trt.PluginField(name, np.empty(0), kind) for name, kind in zip(self._names, kinds, strict=True)]
        self.field_names = trt.PluginFieldCollection(fields)

    def create_plugin(self, name: str, fields: Any, phase: Any) -> Plugin:
        given = {field.name: field.data for field in fields}
        if _STATE in given:
            state = State(given[_STATE].tobytes())
            options = {name: asdict(state.node.spec)[name] for name in self._names}
            return Plugin(self.name, self.plugin_version, options, state)
        return Plugin(self.name, self.plugin_version, {name: given[name].item() for name in self._names})


def register(op: Op) -> None:
    """Give TensorRT the op's creators, with a workspace and with a scratch output, unless it has them already."""
    for version in (op.version, SCRATCH_VERSION):
        if (op, version) not in _creators:
            creator = Creator(op, version)
            if not trt.get_plugin_registry().register_creator(creator, NAMESPACE):
                raise MixQError(f"TensorRT already has another plugin named {op.name}")
            _creators[op, version] = creator
