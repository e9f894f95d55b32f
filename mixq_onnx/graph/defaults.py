"""This module handles inputs that have a default, which is an initializer of the same name."""

from collections.abc import Collection
from dataclasses import replace

from mixq_onnx.graph.model import Model
from mixq_onnx.graph.walk import drop
from mixq_onnx.support.errors import MixQError


def requiring(model: Model, names: Collection[str]) -> Model:
    """Return a model in which these inputs must be fed, so that no pass takes their defaults for constants.

    The defaults are only set aside: they are back when the model, or any model made of it, is saved or handed out.
    """
    if folded := [name for name in names if all(value.name != name for value in model.proto.graph.input)]:
        raise MixQError(
            f"{model.name} has no input '{folded[0]}', which the samples set. "
            "Quantizing takes a default for a constant unless a sample of --calib sets that input."
        )
    withheld = tuple(tensor for tensor in model.proto.graph.initializer if tensor.name in names)
    if not withheld:
        return model
    model = replace(model.copy(), withheld=model.withheld + withheld)
    graph = model.proto.graph
    drop(graph.initializer, names)
    return model
