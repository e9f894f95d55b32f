"""This module holds `mixq_onnx.build`, which makes what a GPU runtime loads from a quantized model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, overload

from mixq_onnx.execution.verification.loading import for_tensorrt
from mixq_onnx.graph.branches import constant_switches, take_branches
from mixq_onnx.graph.load import ModelSource, load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.passes.outside import find_outside
from mixq_onnx.plugins.tensorrt.profiles import ShapesArgument
from mixq_onnx.sources.locate import locate
from mixq_onnx.sources.request import Request
from mixq_onnx.storage.origins import origin_of
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import StrPath
from mixq_onnx.support.keywords import checking_keywords
from mixq_onnx.support.progress import Progress, silent

if TYPE_CHECKING:
    from mixq_onnx.execution.folder import ModelFolder
    from mixq_onnx.plugins.tensorrt.builder import Engine


@overload
def build(
    model: ModelSource,
    output: StrPath | None = None,
    *,
    runtime: Literal["tensorrt"] = "tensorrt",
    shapes: ShapesArgument = (),
    branches: Mapping[str, bool] | None = None,
    revision: str | None = None,
    architectures: Iterable[int] = (),
    tune: bool = True,
    tensorrt_include: StrPath | None = None,
    progress: Progress = silent,
) -> "Engine": ...
@overload
def build(
    model: ModelSource,
    output: StrPath,
    *,
    runtime: Literal["onnxruntime"],
    genai: bool | None = None,
    revision: str | None = None,
    architectures: Iterable[int] = (),
    tune: bool = True,
    progress: Progress = silent,
) -> "ModelFolder": ...
@checking_keywords
def build(
    model: ModelSource,
    output: StrPath | None = None,
    *,
    runtime: str = "tensorrt",
    genai: bool | None = None,
    shapes: ShapesArgument = (),
    branches: Mapping[str, bool] | None = None,
    revision: str | None = None,
    architectures: Iterable[int] = (),
    tune: bool = True,
    tensorrt_include: StrPath | None = None,
    progress: Progress = silent,
) -> "Engine | ModelFolder":
    """Build a TensorRT engine, or a folder for ONNX Runtime. The arguments are the options of `mixq build`.

    `shapes` maps an input's name to its smallest, typical and largest shape, or is a list of `--shape` strings.
    `branches` maps an If's switch to its value, as {"use_cache_branch": True}.
    """
    settings = shapes, branches or {}, architectures, tune, tensorrt_include
    return build_for(runtime, model, revision, output, *settings, progress, genai=genai)


def build_for(
    runtime: str,
    source: ModelSource,
    revision: str | None,
    output: StrPath | None,
    shapes: ShapesArgument,
    branches: Mapping[str, bool],
    architectures: Iterable[int],
    tune: bool,
    tensorrt_include: StrPath | None,
    progress: Progress,
    other_outputs: Sequence[StrPath | None] = (),
    *,
    genai: bool | None = None,
) -> "Engine | ModelFolder":
    """Do the work of `build`. `other_outputs` are files that the caller will write, which are guarded with ours."""
    if genai and runtime == "tensorrt":
        raise MixQError("--genai needs --runtime onnxruntime")
    found = locate(source, Request(revision=revision), progress, quantized=True)
    if runtime == "tensorrt":
        from mixq_onnx.plugins.tensorrt.builder import build_engine

        model = for_tensorrt(prepare(load_model(found.only_graph("an engine"))), branches)
        engine = build_engine(
            model, output, shapes, architectures, tune, tensorrt_include, progress, other_outputs, branches
        )
        return replace(engine, outside=find_outside(take_branches(model, {**constant_switches(model), **branches})))
    if runtime != "onnxruntime":
        raise MixQError(f"the runtime is tensorrt or onnxruntime, not {runtime!r}")
    if shapes or tensorrt_include:
        raise MixQError("--shape and --tensorrt-include are for TensorRT: the ONNX Runtime ops take any shape")
    if branches:
        raise MixQError("--branch is for TensorRT: ONNX Runtime runs both branches of an If from one model")
    if output is None:
        raise MixQError("a build for ONNX Runtime needs a folder to write")
    from mixq_onnx.execution.folder import build_folder

    graphs = {name: load_model(graph) for name, graph in found.graphs.items()}
    origin = origin_of([*graphs.values()], found.home)
    return build_folder(
        graphs, found.settings, origin, output, architectures, tune, progress, other_outputs, converts=genai
    )
