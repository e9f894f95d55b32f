"""`mixq_onnx.build`: a TensorRT engine in which every MixQ node is a plugin layer."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mixq_onnx.errors import MixQError
from mixq_onnx.files import StrPath, atomic_write, check_writable
from mixq_onnx.graph.load import ModelSource, load_model
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.save import save_model
from mixq_onnx.plugins.launch.checks import checked_nodes
from mixq_onnx.plugins.tensorrt import library
from mixq_onnx.plugins.tensorrt.profiles import Range, ShapesArgument, profile_for
from mixq_onnx.progress import Progress, silent


@dataclass(frozen=True, kw_only=True)
class Engine:
    """docs/tensorrt.md describes the fields."""

    file: Path | None
    library: str
    plugin_layers: int
    architectures: tuple[int, ...]
    shapes: dict[str, Range]
    serialized: memoryview = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "serialized"}
        return {**fields, "file": self.file and str(self.file), "bytes": self.serialized.nbytes}


def build(
    model: ModelSource,
    output: StrPath | None = None,
    *,
    shapes: ShapesArgument = (),
    architectures: Iterable[int] = (),
    tune: bool = True,
    progress: Progress = silent,
) -> Engine:
    """Build a TensorRT engine. The arguments are the options of `mixq build`.

    `shapes` maps an input's name to its smallest, typical and largest shape, or is a list of `--shape` strings.
    """
    loaded = load_model(model)
    if output is not None:
        check_writable(output, loaded.files)
    profile = profile_for(loaded.inputs, shapes, loaded.name)
    nodes = checked_nodes(prepare(loaded))
    trt = library.load_plugins()
    from mixq_onnx.plugins.tensorrt.plugin import building
    from mixq_onnx.plugins.tensorrt.state import Targets

    targets = Targets(tuple(architectures), tune)
    compiled_for = targets.architectures(any(node.needs_fp8 for _, node in nodes))
    log = library.log()
    log.errors.clear()
    with building(targets) as context, _as_file(loaded) as path:
        progress("Parsing", 0, 1)
        builder = _builder(trt, log)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, log)
        if not parser.parse_from_file(str(path)):
            raise MixQError(f"TensorRT can't read {loaded.name}: {_causes(context.errors, parser, log)}")
        plugin_layers = _count_plugins(trt, network, [proto.name for proto, _ in nodes], loaded.name)
        progress("Parsing", 1, 1)
        progress("Building", 0, 1)
        serialized = builder.build_serialized_network(network, _config(builder, profile))
        if serialized is None or context.errors:
            raise MixQError(f"TensorRT can't build {loaded.name}: {_causes(context.errors, parser, log)}")
        progress("Building", 1, 1)
    if output is not None:
        with atomic_write(output) as file:
            file.write(serialized)
    return Engine(
        file=None if output is None else Path(output),
        library=f"{trt.__name__} {trt.__version__}",
        plugin_layers=plugin_layers,
        architectures=tuple(compiled_for),
        shapes=profile,
        serialized=memoryview(serialized),
    )


@contextmanager
def _as_file(model: Model) -> Iterator[Path]:
    """The parser takes more than 2 GiB only from a file."""
    with tempfile.TemporaryDirectory() as folder:
        yield model.files[0] if model.files else save_model(prepare(model), Path(folder, "model.onnx"))[0]


def _builder(trt: Any, log: Any) -> Any:
    if not hasattr(trt, "Builder"):
        raise MixQError(f"{trt.__name__} only runs engines: install mixq-onnx with its `tensorrt` or `rtx` extra")
    try:
        return trt.Builder(log)
    except TypeError as error:  # how its bindings report a null pointer
        raise MixQError(f"{trt.__name__} can't start on this machine: {' '.join(log.errors) or error}") from error


def _config(builder: Any, ranges: dict[str, Range]) -> Any:
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name, shapes in ranges.items():
        profile.set_shape(name, *shapes)
    if ranges:
        config.add_optimization_profile(profile)
    return config


def _count_plugins(trt: Any, network: Any, names: list[str], model: str) -> int:
    """TensorRT silently takes a node's function if it finds no plugin."""
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    plugins = [layer.name for layer in layers if layer.type == trt.LayerType.PLUGIN_V3]
    if len(plugins) < len(names):
        missed = next(name for name in names if name not in plugins)
        raise MixQError(
            f"{model}: TensorRT made plugin layers of only {len(plugins)} of {len(names)} MixQ nodes; "
            f"'{missed}' fell back to its ONNX function"
        )
    return len(plugins)


def _causes(raised: list[MixQError], parser: Any, log: Any) -> str:
    parsing = [parser.get_error(index) for index in range(parser.num_errors)]
    causes = [*map(str, raised)] or [f"node '{e.node_name()}': {e.desc()}" for e in parsing] or log.errors
    return "\n".join(list(dict.fromkeys(causes))[:5])
