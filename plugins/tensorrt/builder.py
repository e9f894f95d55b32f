"""Building a TensorRT engine in which every MixQ node is a plugin layer."""

import math
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from mixq_onnx.graph.branches import constant_switches, copy_for_each_scope, holds_mixq, switches, take_branches
from mixq_onnx.graph.defaults import require_inputs
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.gaps import Outside
from mixq_onnx.graph.model import Model, dtype_of
from mixq_onnx.graph.quantized import mixq_nodes
from mixq_onnx.graph.temporary import as_file
from mixq_onnx.graph.types import static_shape
from mixq_onnx.graph.walk import all_nodes, initializers, is_op
from mixq_onnx.ops import NAMESPACE
from mixq_onnx.ops.builder import is_mixq
from mixq_onnx.plugins.launch.checks import checked_nodes
from mixq_onnx.plugins.launch.node import Node
from mixq_onnx.plugins.tensorrt import library
from mixq_onnx.plugins.tensorrt.flat_outputs import flatten_if_outputs
from mixq_onnx.plugins.tensorrt.native import find_headers, plugin_library
from mixq_onnx.plugins.tensorrt.profiles import Range, ShapesArgument, profile_for, ranges_by_name
from mixq_onnx.plugins.tensorrt.scratch import SCRATCH_VERSION
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import StrPath, atomic_write, check_outputs, output_file, replacing
from mixq_onnx.support.progress import Progress, silent
from mixq_onnx.support.version import WRITTEN_BY
from mixq_onnx.support.wording import listed

_SIZED_BY_DATA = ("NonZero", "NonMaxSuppression", "Compress", "Unique")
_SHAPE_TYPES, _MOST_SHAPE_VALUES = (TensorProto.INT32, TensorProto.INT64), 64  # TensorRT's limits for a shape tensor


@dataclass(frozen=True, kw_only=True)
class Engine:
    """docs/tensorrt.md describes the fields."""

    file: Path | None
    library: str
    plugin_layers: int
    architectures: tuple[int, ...]
    shapes: dict[str, Range]
    serialized: memoryview = field(repr=False, compare=False)
    plugin: str = "python"
    plugin_file: Path | None = None
    notes: tuple[str, ...] = ()
    outside: tuple[Outside, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        fields = {name: str(value) if isinstance(value, Path) else value for name, value in vars(self).items()}
        del fields["serialized"]
        return {**WRITTEN_BY, **fields, "outside": [*map(asdict, self.outside)], "bytes": self.serialized.nbytes}


def build_engine(
    model: Model,
    output: StrPath | None = None,
    shapes: ShapesArgument = (),
    architectures: Iterable[int] = (),
    tune: bool = True,
    tensorrt_include: StrPath | None = None,
    progress: Progress = silent,
    other_outputs: Sequence[StrPath | None] = (),
    branches: Mapping[str, bool] | None = None,
) -> Engine:
    """Build a prepared model: with the C++ plugin if TensorRT's headers are at hand, or else with the Python one."""
    headers = find_headers(tensorrt_include, library.module().__version__)
    file = None if output is None else output_file(output, model.files, ".engine")
    plugin_file = file.with_name(f"{file.name}.plugin.so") if file and headers else None
    check_outputs([file, plugin_file, *other_outputs], model.files)
    given = ranges_by_name(shapes)
    model = replace(
        require_inputs(model, [value.name for value, _ in model.defaults if value.name in given]), withheld=()
    )
    prepared = take_branches(model, {**constant_switches(model), **(branches or {})})
    nodes = {proto.name or proto.output[0]: node for proto, node in checked_nodes(prepared)}
    kept, by_value = {value.name for value in prepared.inputs}, shape_tensors(prepared)
    unused = {value.name for value in model.inputs} - kept
    profile = profile_for(model.inputs, given, model.name, by_value, unused)
    trt, log = library.register_plugins(node.op for node in nodes.values()), library.log()
    from mixq_onnx.plugins.tensorrt.plugin import building

    targets = replace(library.DEFAULT_TARGETS, capabilities=tuple(architectures), tune=tune)
    compiled_for = targets.architectures(any(node.needs_fp8 for node in nodes.values()))
    log.errors.clear()
    builder = _builder(trt, log)
    config = _config(trt, builder, profile, by_value, targets.capabilities, prepared)
    native, namespace = None, NAMESPACE
    if headers:
        native, namespace = plugin_library(targets.choices([*nodes.values()], progress), headers)
        if not builder.get_plugin_registry().load_library(str(native)):
            raise MixQError(f"{trt.__name__} can't load the C++ plugin: {' '.join(log.errors)}")
        config.plugins_to_serialize = [str(native)]
    with building(targets) as context, as_file(_for_parser(prepared, namespace)) as path:
        progress("Parsing", 0, 1)
        network, parser = _parse(trt, builder, path, context.errors, prepared)
        _check_plugins(trt, network, nodes, model.name)
        progress("Parsing", 1, 1)
        progress("Building", 0, 1)
        serialized = builder.build_serialized_network(network, config)
        if serialized is None or context.errors:
            advice = "" if context.errors else _advice(prepared)
            raise MixQError(f"TensorRT can't build {model.name}: {_causes(context.errors, parser, log)}{advice}")
        progress("Building", 1, 1)
    left_out = native if native and not _embeds(memoryview(serialized), native) else None
    if file:
        if left_out and plugin_file:
            with replacing(plugin_file) as draft:
                shutil.copyfile(left_out, draft)
        with atomic_write(file) as stream:
            stream.write(serialized)
    return Engine(
        file=file,
        library=f"{trt.__name__} {trt.__version__}",
        plugin_layers=len(nodes),
        architectures=tuple(compiled_for),
        shapes=profile,
        serialized=memoryview(serialized),
        plugin="c++" if native else "python",
        plugin_file=left_out and (plugin_file or left_out),
        notes=tuple(_notes(model, prepared, branches or {})),
    )


def shape_tensors(prepared: Model) -> list[str]:
    """List the inputs whose values decide a shape. Only TensorRT's parser can tell, so it reads any model in doubt."""
    shapes = (static_shape(v.type) for v in prepared.inputs if v.type.tensor_type.elem_type in _SHAPE_TYPES)
    if not any(shape is not None and math.prod(shape) <= _MOST_SHAPE_VALUES for shape in shapes):
        return []
    trt = library.register_plugins(op for _, op in mixq_nodes(prepared))
    from mixq_onnx.plugins.tensorrt.plugin import building

    library.log().errors.clear()
    builder = _builder(trt, library.log())
    with building(library.DEFAULT_TARGETS) as context, as_file(_for_parser(prepared, NAMESPACE)) as path:
        network, _parser = _parse(trt, builder, path, context.errors, prepared)
        return [tensor.name for tensor in map(network.get_input, range(network.num_inputs)) if tensor.is_shape_tensor]


def _parse(trt: Any, builder: Any, path: Path, raised: list[MixQError], prepared: Model) -> tuple[Any, Any]:
    """Return the network, and the parser, which owns its weights."""
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.log())
    if not parser.parse_from_file(str(path)):
        causes, advice = _causes(raised, parser, library.log()), "" if raised else _advice(prepared)
        raise MixQError(f"TensorRT can't read {prepared.name}: {causes}{advice}")
    return network, parser


def _advice(prepared: Model) -> str:
    """Return the ways around what TensorRT refuses inside an If or a loop."""
    holders = [
        node.op_type for node in prepared.proto.graph.node if is_op(node, "If", "Loop", "Scan") and holds_mixq(node)
    ]
    if not holders:
        return ""
    ways = ["use `mixq export --native`, which needs no plugin"]
    if names := switches(prepared):
        flags = " ".join(f"--branch {name}=true" for name in names)
        ways.insert(0, f"build one engine for each branch, with {flags} and then with false")
    return f"\nTensorRT may refuse MixQ layers inside {holders[0]}. If so, {', or '.join(ways)}."


def _notes(source: Model, built: Model, branches: Mapping[str, bool]) -> Iterator[str]:
    kept = {value.name for value in built.proto.graph.input}
    if gone := [value.name for value in source.inputs if value.name not in kept]:
        yield f"The engine has only one branch, and so does not take {listed(gone)}."
    if computed := [name for name in branches if all(value.name != name for value in source.proto.graph.input)]:
        yield f"The engine no longer checks {listed(computed)}: give it only inputs that take the named branch."
    if constant := [value.name for value, _ in source.defaults if value.name not in branches]:
        yield f"The engine holds the default of {listed(constant)} as a constant. --shape NAME:... keeps it an input."


def _for_parser(prepared: Model, namespace: str) -> Model:
    """Return a copy whose MixQ nodes name the plugins' namespace, and have a scalar for each empty initializer.

    TensorRT would fill an empty one by a kernel with a grid of 0, which is no valid launch. Branches share no weight,
    a node inside an If or a loop gets a scratch output, and such an If gives vectors.
    """
    editor = Editor(prepared)
    flatten_if_outputs(editor)
    empty = {name: tensor for name, tensor in initializers(editor.graph).items() if math.prod(tensor.dims) == 0}
    for node in (node for node in editor.nodes() if is_mixq(node.op_type)):
        node.name, given = node.name or node.output[0], {attribute.name: attribute for attribute in node.attribute}
        given["plugin_namespace"].s = namespace.encode()
        for position, name in enumerate(node.input):
            if name in empty:
                node.input[position] = editor.store(name, np.zeros((), dtype_of(empty[name].data_type)))
        if editor.flow.scope[node.output[0]]:
            given["plugin_version"].s = SCRATCH_VERSION.encode()
            node.output.append(editor.names.fresh(f"{node.name}/scratch"))
    copy_for_each_scope(editor.settle().proto.graph, lambda node: is_mixq(node.op_type))
    return editor.model


def _embeds(engine: memoryview, native: Path) -> bool:
    """Return whether the library is inside the engine. Its first kilobyte holds its size and its sections' places."""
    with native.open("rb") as file:
        return re.search(re.escape(file.read(1024)), engine) is not None


def _builder(trt: Any, log: Any) -> Any:
    if not hasattr(trt, "Builder"):
        raise MixQError(f"{trt.__name__} only runs engines: install mixq-onnx with its `tensorrt` or `rtx` extra")
    try:
        return trt.Builder(log)
    except TypeError as error:  # how its bindings report a null pointer
        raise MixQError(f"{trt.__name__} can't start on this machine: {' '.join(log.errors) or error}") from error


def _config(
    trt: Any,
    builder: Any,
    ranges: dict[str, Range],
    by_value: Collection[str],
    capabilities: Sequence[int],
    model: Model,
) -> Any:
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name, shapes in ranges.items():
        (profile.set_shape_input if name in by_value else profile.set_shape)(name, *shapes)
    if ranges:
        config.add_optimization_profile(profile)
    if library.is_rtx():  # Full TensorRT builds for the GPU that it runs on.
        _set_capabilities(trt, config, sorted(set(capabilities)))
        if not any(node.op_type in _SIZED_BY_DATA for node in all_nodes(model.proto.graph)):
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or a run allocates, and can't be captured
    return config


def _set_capabilities(trt: Any, config: Any, capabilities: Sequence[int]) -> None:
    known = {int(value): value for name, value in trt.ComputeCapability.__members__.items() if name.startswith("SM")}
    if unknown := [capability for capability in capabilities if capability not in known]:
        raise MixQError(
            f"TensorRT-RTX can't build for sm_{unknown[0]}: install the `tensorrt` extra, or use --runtime onnxruntime"
        )
    config.num_compute_capabilities = len(capabilities)
    for index, capability in enumerate(capabilities):
        config.set_compute_capability(known[capability], index)


def _check_plugins(trt: Any, network: Any, nodes: dict[str, Node], model: str) -> None:
    """Make sure that each node became a plugin layer, since TensorRT silently takes its function if it finds none."""
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    plugins = {layer.name: layer for layer in layers if layer.type == trt.LayerType.PLUGIN_V3}
    if len(plugins) < len(nodes):
        missed = next(name for name in nodes if name not in plugins)
        raise MixQError(
            f"{model}: TensorRT made plugin layers of only {len(plugins)} of {len(nodes)} MixQ nodes; "
            f"'{missed}' fell back to its ONNX function"
        )
    for name in filter(plugins.__contains__, nodes):
        spec = nodes[name].spec
        for position, (role, wanted) in enumerate(nodes[name].op.input_types(spec.dtype).items()):
            if (given := plugins[name].get_input(position).dtype) != library.data_type(wanted):
                raise MixQError(f"{model}: the {role} of '{name}' must be {dtype_of(wanted)}, not {given.name}")


def _causes(raised: list[MixQError], parser: Any, log: Any) -> str:
    parsing = [parser.get_error(index) for index in range(parser.num_errors)]
    causes = [*map(str, raised)] or [f"node '{e.node_name()}': {e.desc()}" for e in parsing] or log.errors
    return "\n".join(list(dict.fromkeys(causes))[:5])
