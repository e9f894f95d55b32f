"""This module handles inputs that have a default, which is an initializer of the same name.

Such an input is a setting, as a LoRA adapter is, and no pass may fold it. But some exporters list every weight as an
input. A list that covers most of the initializers' bytes is of that kind, and says nothing of what anyone means
to set.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from mixq_onnx.graph.model import Model, byte_size
from mixq_onnx.graph.types import static_shape
from mixq_onnx.graph.walk import drop, stored_names
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import counted, listed

_MOST_IN_SETTINGS = 2 / 3  # of those bytes. Tools that edit such an export add weights that they don't list.


def settings(model: Model) -> list[str]:
    """List the inputs with a default that are there to be set.

    The model should be as it was loaded, since preparing it turns large Constant nodes into initializers.
    """
    stored = {tensor.name: tensor for tensor in model.proto.graph.initializer}
    inputs = [value for value, _ in model.defaults]
    listed_bytes = sum(byte_size(stored[value.name]) for value in inputs)
    if inputs and listed_bytes > _MOST_IN_SETTINGS * sum(map(byte_size, stored.values())):
        # An exporter lists a weight with its own shape, so an axis of free size still marks a setting.
        inputs = [v for v in inputs if v.type.tensor_type.HasField("shape") and static_shape(v.type) is None]
    return [value.name for value in inputs]


def describe_defaults(source: Model, result: Model) -> Iterator[str]:
    """Yield the notes on what became of the source's inputs with a default."""
    if kept := [tensor.name for tensor in result.withheld if len(tensor.dims) > 1]:
        yield f"A feed may set {listed(kept)} in the place of the default, so the result keeps that unquantized."
    stored, remaining = set(stored_names(source.proto.graph)), {value.name for value in result.proto.graph.input}
    if gone := [v.name for v in source.proto.graph.input if v.name in stored and v.name not in remaining]:
        advice = " To keep one, set it in a sample of --calib." if source.defaults else ""
        yield (
            f"The source lists its weights as inputs, as old exports do. The result has {counted(len(gone), 'input')} "
            f"fewer, such as '{gone[0]}'.{advice}"
        )


def require_inputs(model: Model, names: Collection[str]) -> Model:
    """Return a model in which these inputs must be fed, so that no pass takes their defaults for constants.

    The defaults are only set aside: they are back when the model, or any model made of it, is saved or handed out.
    """
    if folded := [name for name in names if all(value.name != name for value in model.proto.graph.input)]:
        raise MixQError(
            f"{model.name} has no input '{folded[0]}', which the samples set. "
            "Where a model lists its weights as inputs, quantizing keeps only those that a sample of --calib sets."
        )
    withheld = tuple(tensor for tensor in model.proto.graph.initializer if tensor.name in names)
    if not withheld:
        return model
    model = replace(model.copy(), withheld=model.withheld + withheld)
    graph = model.proto.graph
    drop(graph.initializer, names)
    return model


def restore_defaults(model: Model) -> Model:
    """Undo `require_inputs`, once no pass is left to run."""
    restored = replace(model.copy(), withheld=())
    restored.proto.graph.initializer.extend(model.withheld)
    return restored
