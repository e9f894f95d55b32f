"""Loading kernels, and turning described launches into driver calls that are ready to be made."""

import ctypes
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from mixq_onnx.plugins.launch.compiler import HOPPER, Source, architecture_for, compile_all
from mixq_onnx.plugins.launch.description import Launch, TensorMap
from mixq_onnx.plugins.launch.driver import Gpu, call, cu

Call = Callable[[], tuple]
"""Returns the driver's status."""

_log = logging.getLogger("mixq_onnx")
_MAP_BYTES = 128
_functions: dict[tuple[int, Source, str], Any] = {}
_modules: dict[tuple[int, Source], Any] = {}


def load(launches: Sequence[Launch], gpu: Gpu, cubins: Mapping[str, bytes] | None = None) -> None:
    """Make these launches' kernels ready in the current context. `cubins` are those that came with an engine."""
    architecture = architecture_for(gpu.capability)
    new = {launch.source for launch in launches if (gpu.context, launch.source) not in _modules}
    missing = [source for source in new if source.digest(architecture) not in (cubins or {})]
    if missing and cubins is not None:
        _log.warning("Compiling MixQ kernels: the engine was built for another GPU or by another release.")
    cubins = {**(cubins or {}), **compile_all(missing, architecture)}
    for source in new:
        _modules[gpu.context, source] = call(cu.cuModuleLoadData, cubins[source.digest(architecture)])
    for launch in launches:
        if (gpu.context, launch.source, launch.entry) not in _functions:
            function = call(cu.cuModuleGetFunction, _modules[gpu.context, launch.source], launch.entry.encode())
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            if launch.shared_bytes:  # other launches of this kernel may ask for more
                call(cu.cuFuncSetAttribute, function, limit, gpu.shared_bytes)
            _functions[gpu.context, launch.source, launch.entry] = function


def bind(launches: Sequence[Launch], gpu: Gpu, stream: int) -> list[Call]:
    """The kernels must be loaded."""
    calls: list[Call] = []
    overlap = gpu.capability == HOPPER and os.environ.get("MIXQ_OVERLAP") != "0"
    for launch in launches:
        if launch.zeroed:
            calls.append(partial(cu.cuMemsetD32Async, launch.zeroed[0], 0, launch.zeroed[1], stream))
        function = _functions[gpu.context, launch.source, launch.entry]
        # The driver reads as many bytes as the kernel's struct has, padding included.
        argument = ctypes.create_string_buffer(b"".join(map(_encoded, launch.maps)) + launch.params + bytes(64))
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(argument))
        config = _config(launch, stream, overlap and not launch.zeroed)
        ready = partial(cu.cuLaunchKernelEx, config, function, ctypes.addressof(arguments), 0)
        ready.__dict__["keeps_alive"] = argument, arguments
        calls.append(ready)
    return calls


def _config(launch: Launch, stream: int, overlap: bool) -> Any:
    attributes = []
    if overlap:
        attributes.append(cu.CUlaunchAttribute())
        attributes[-1].id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attributes[-1].value.programmaticStreamSerializationAllowed = 1
    if launch.cluster > 1:
        attributes.append(cu.CUlaunchAttribute())
        attributes[-1].id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attributes[-1].value.clusterDim
        size.x, size.y, size.z = launch.cluster, 1, 1
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = *launch.grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes, config.hStream = launch.shared_bytes, cu.CUstream(stream)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _encoded(tensor_map: TensorMap | None) -> bytes:
    if tensor_map is None or not tensor_map.matrix.row_bytes:
        return bytes(_MAP_BYTES)
    matrix = tensor_map.matrix
    sizes, strides = zip((matrix.row_bytes, 1), (matrix.rows, matrix.pitch), *tensor_map.outer, strict=True)
    box = (tensor_map.box_bytes, tensor_map.box_rows, tensor_map.box_layers, 1)[: len(sizes)]
    encoded = call(
        cu.cuTensorMapEncodeTiled,
        cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        len(sizes),
        matrix.address,
        [*map(cu.cuuint64_t, sizes)],
        [*map(cu.cuuint64_t, strides[1:])],
        [*map(cu.cuuint32_t, box)],
        [cu.cuuint32_t(1)] * len(sizes),
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{tensor_map.box_bytes}B"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(encoded.getPtr(), _MAP_BYTES)
