"""Writing launch tables, which is all that the native core knows about a node. runtime/table.cc reads them.

A bundle holds the tables of some nodes and their compiled kernels. It is a sequence of 64-bit words, in which a list or
a string starts with its length. A bundle always travels with the core that reads it, so only today's version is read.
"""

import struct
from collections.abc import Iterable, Mapping
from typing import Any

from mixq_onnx.ops import Op
from mixq_onnx.plugins.launch.arguments import Field, Kind, TensorMap
from mixq_onnx.plugins.launch.compiler import HOPPER, capabilities_of, compile_all
from mixq_onnx.plugins.launch.description import Launch
from mixq_onnx.plugins.launch.expressions import ROWS, Code, Value
from mixq_onnx.plugins.launch.node import Node, Tactic, Tactics
from mixq_onnx.plugins.launch.run import Run

VERSION = 1

Choices = Mapping[Node, Mapping[int, Tactics]]
"""For each node, its tactics by architecture."""


def bundle(
    choices: Choices,
    name: str = "",
    compiled: Mapping[str, bytes] | None = None,
    refused: Iterable[Op] = (),
    runs: Iterable[Run] = (),
) -> bytes:
    """Return the bundle of these nodes. `compiled` has kernels by digest, and any others are compiled now.

    It names the nodes' ops, and also the `refused` ones, for which it need have no table. The nodes of the `runs`
    must be among the choices.
    """
    images, digests = dict(compiled or {}), list[str]()
    for architecture in sorted({architecture for tactics in choices.values() for architecture in tactics}):
        needed = {
            source.digest(architecture): source
            for node, tactics in choices.items()
            for source in node.sources(tactics.get(architecture, {}).values())
        }
        images |= compile_all((source for digest, source in needed.items() if digest not in images), architecture)
        digests += needed
    numbers = {digest: number for number, digest in enumerate(digests)}
    named = dict.fromkeys([*(node.op for node in choices if not node.is_only_in_runs), *refused])
    ops = [(op.name, op.version, len(op.outputs), op.takes_length, _share_a_type(op)) for op in named]
    tables = [_table(node, tactics, numbers) for node, tactics in choices.items()]
    places = {node: place for place, node in enumerate(choices)}
    joined = [_run(run, places) for run in dict.fromkeys(runs)]
    return _words((VERSION, name, ops, [images[digest] for digest in digests], tables, joined))


def _run(run: Run, tables: Mapping[Node, int]) -> tuple:
    steps = [(tables[step.node], [*step.values]) for step in run.steps]
    return run.name, run.inputs, run.outputs, [*run.types], [*run.lengths], steps


def _share_a_type(op: Op) -> bool:
    return len({tensor.element_type for tensor in op.schema.outputs}) == 1


def _table(node: Node, choices: Mapping[int, Tactics], images: Mapping[str, int]) -> tuple:
    spec, size, code = node.spec, node.any_size(), Code()
    shapes, types = node.input_shapes(size), node.op.input_types(spec.dtype) | node.op.output_types(spec.dtype)

    def tensor(name: str, element_type: int, shape: tuple[Value, ...]) -> tuple:
        has_rows = shape[0] is ROWS
        return name, element_type, has_rows, [*map(code.register, shape[1:] if has_rows else shape)]

    values = [(name, kind is float, getattr(spec, name)) for name, kind in {"dtype": int, **node.op.options}.items()]
    attributes = [(name, is_float, _float_bits(value) if is_float else value) for name, is_float, value in values]
    inputs = [tensor(name, types[name], shape) for name, shape in shapes.items()]
    outputs = [tensor(name, types[name], shape) for name, shape in node.outputs_for(shapes).items()]
    excess, limit = node.excess(size)
    registers = tuple(map(code.register, (node.rows(size), node.workspace_bytes(size), excess)))
    bounds = [
        (node.op.inputs.index(name), code.register(end), why) for name, (end, why) in node.value_bounds(size).items()
    ]
    variants = [
        (
            capabilities_of(architecture),
            architecture == HOPPER,  # whether its kernels wait for their inputs, so that launches may overlap
            [(rows, _range(node, tactic, architecture, images)) for rows, tactic in _merged(tactics).items()],
        )
        for architecture, tactics in choices.items()
    ]
    sizes = [*code.instructions], inputs, outputs, registers, node.takes_spare_rows
    return spec.op_type, attributes, sizes, limit, bounds, variants


def _merged(tactics: Tactics) -> Tactics:
    """Join neighbouring ranges that have the same tactic."""
    following = [*tactics.values(), None][1:]
    return {rows: tactic for (rows, tactic), after in zip(tactics.items(), following, strict=True) if tactic != after}


def _range(node: Node, tactic: Tactic, architecture: int, images: Mapping[str, int]) -> tuple:
    code = Code()
    launches = [_launch(launch, images[launch.source.digest(architecture)], code) for launch in node.launches(tactic)]
    return [*code.instructions], launches


def _launch(launch: Launch, image: int, code: Code) -> tuple:
    placed = launch.argument.placed
    scalars = [(at, f.kind.size, code.register(_bits(f))) for at, f in placed if f.kind != Kind.MAP]
    maps = [
        (at, _map(f.value, code))
        for at, f in placed
        if isinstance(f.value, TensorMap) and f.value.matrix.row_bytes != 0
    ]
    grid, zeroed = tuple(map(code.register, launch.grid)), (code.register(launch.zeroed[0]), launch.zeroed[1])
    shape = launch.threads, launch.shared_bytes, code.register(launch.cluster)
    return image, launch.entry, grid, shape, zeroed, launch.argument.size, scalars, maps


def _map(tensor_map: TensorMap, code: Code) -> tuple:
    matrix = tensor_map.matrix
    dimensions = (matrix.row_bytes, 1), (matrix.rows, matrix.pitch), *tensor_map.outer
    box = tensor_map.box_bytes, tensor_map.box_rows, tensor_map.box_layers, 1
    axes = [
        (code.register(size), code.register(stride), code.register(extent))
        for (size, stride), extent in zip(dimensions, box, strict=False)
    ]
    return code.register(matrix.address), axes


def _bits(field: Field) -> Any:
    return _float_bits(field.value) if field.kind == Kind.FLOAT else field.value


def _float_bits(value: Any) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


def _words(value: Any) -> bytes:
    """A tuple is written as its parts, and a list or a string as its length and then its contents."""
    if isinstance(value, str):
        value = value.encode()
    if isinstance(value, bytes):
        return _words(len(value)) + value + bytes(-len(value) % 8)
    if isinstance(value, list):
        return _words((len(value), *value))
    return b"".join(map(_words, value)) if isinstance(value, tuple) else struct.pack("<q", value)
