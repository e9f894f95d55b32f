"""Driving the real plugin class with TensorRT's own descriptors, in the order in which TensorRT does it.

This needs no builder, so it also works with the lean runtime.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mixq_onnx.ops import NAMESPACE, known_op
from mixq_onnx.plugins.launch.resident import Placed
from mixq_onnx.plugins.tensorrt import library


def description(shape: tuple[int, ...]) -> Any:
    trt = library.module()
    tensor = trt.PluginTensorDesc()
    tensor.dims = trt.Dims(shape)
    return tensor


def _creator(op_type: str, version: str) -> Any:
    return library.register_plugins([known_op(op_type)]).get_plugin_registry().get_creator(op_type, version, NAMESPACE)


def configured(op_type: str, attributes: Mapping[str, Any], largest: list[tuple[int, ...]]) -> tuple[Any, int]:
    """The plugin as the builder has it, and the workspace that it asks for."""
    trt, creator = (
        library.module(),
        _creator(op_type, attributes.get("plugin_version", known_op(op_type).version)),
    )
    kinds = {field.name: field.type for field in creator.field_names}
    values = {
        name: np.array([attributes[name]], np.float32 if kind == trt.PluginFieldType.FLOAT32 else np.int64)
        for name, kind in kinds.items()
    }
    fields = [trt.PluginField(name, values[name], kind) for name, kind in kinds.items()]
    plugin = creator.create_plugin(op_type, trt.PluginFieldCollection(fields), trt.TensorRTPhase.BUILD)
    inputs = [trt.DynamicPluginTensorDesc() for _ in largest]
    for tensor, shape in zip(inputs, largest, strict=True):
        tensor.desc, tensor.min, tensor.max = description(shape), trt.Dims(shape), trt.Dims(shape)
    plugin.configure_plugin(inputs, [])
    return plugin, plugin.get_workspace_size(inputs, [])


def deserialized(plugin: Any) -> Any:
    """Return the plugin as a loaded engine has it, made from a copy of its serialized fields."""
    trt = library.module()
    stored = {field.name: (field.data.tobytes(), field.type) for field in plugin.get_fields_to_serialize()}
    arrays = {name: np.frombuffer(content, np.uint8) for name, (content, _) in stored.items()}
    fields = [trt.PluginField(name, arrays[name], kind) for name, (_, kind) in stored.items()]
    name, version = plugin.plugin_name, plugin.plugin_version
    return _creator(name, version).create_plugin(name, trt.PluginFieldCollection(fields), trt.TensorRTPhase.RUNTIME)


def reloaded(plugin: Any) -> Any:
    """Return the plugin as an execution context has it."""
    return deserialized(plugin).attach_to_context(None)


def arguments(placed: Placed, shapes: list[tuple[int, ...]], stream: int) -> tuple:
    """Those of `enqueue`, for inputs of these shapes."""
    addresses = [buffer.address for buffer in placed.buffers.values()]
    described = [*map(description, shapes)], [*map(description, placed.output_shapes.values())]
    return *described, addresses[: len(shapes)], addresses[len(shapes) :], placed.workspace.address, stream
