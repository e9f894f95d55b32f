"""This module reads the schemas of ONNX's operators and of ONNX Runtime's own: their types and their defaults."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, TypeProto

from mixq_onnx.graph.experts import is_float_experts
from mixq_onnx.graph.model import FLOATS, Model
from mixq_onnx.graph.walk import all_nodes, attributes, is_op, opset_of, subgraphs

_ELEMENT_TYPES = {f"tensor({name.lower()})": number for name, number in TensorProto.DataType.items()}


@dataclass(frozen=True)
class Parameter:
    """A parameter is an operator's input or output. Those of one node with the same `variable` have the same type."""

    variable: str
    allowed: frozenset[int]
    """Its possible element types. UNDEFINED stands for anything that is not a tensor."""


@dataclass(frozen=True)
class Signature:
    """A signature has one parameter for each of a node's inputs and outputs."""

    inputs: Sequence[Parameter]
    outputs: Sequence[Parameter]


def is_standard(node: NodeProto, opset: int) -> bool:
    """Return whether ONNX defines this node. ONNX Runtime puts a few of its own operators in ONNX's domain too."""
    return is_op(node, node.op_type) and onnx.defs.has(node.op_type, opset)


def signature(node: NodeProto, model: ModelProto) -> Signature | None:
    """Return a node's parameters, or None for an unknown operator and for one whose types come from a subgraph."""
    if is_float_experts(node):
        value, ids = Parameter("T", frozenset(FLOATS)), Parameter("ids", frozenset([TensorProto.INT64]))
        return Signature([value, ids, *[value] * (len(node.input) - 2)], [value])
    if is_op(node, node.op_type):
        domain, version = "", opset_of(model)
    else:
        domain, version = node.domain, next((e.version for e in model.opset_import if e.domain == node.domain), 1)
    if any(subgraphs(node)) or not (formal := _formal_signature(domain, node.op_type, version)):
        return None
    if (node.input and not formal.inputs) or (node.output and not formal.outputs):
        return None

    def spread(parameters: Sequence[Parameter], count: int) -> list[Parameter]:
        return [parameters[min(index, len(parameters) - 1)] for index in range(count)]  # the last may be variadic

    return Signature(spread(formal.inputs, len(node.input)), spread(formal.outputs, len(node.output)))


def element_types(model: Model, inferred: Mapping[str, TypeProto]) -> dict[str, int]:
    """Return the element type of each tensor whose type can be known.

    ONNX's inference stops at an operator of ONNX Runtime's. From there, types follow from the operators' signatures.
    """
    known = {name: kind.tensor_type.elem_type for name, kind in inferred.items()}
    known = {name: element_type for name, element_type in known.items() if element_type}
    same: dict[str, list[str]] = defaultdict(list)
    for node in all_nodes(model.proto.graph):
        values = [*node.input, *node.output]
        if all(name in known for name in values if name) or not (found := signature(node, model.proto)):
            continue
        if is_op(node, "Cast"):
            known.setdefault(node.output[0], attributes(node)["to"])
        groups = defaultdict(list)
        for name, parameter in zip(values, [*found.inputs, *found.outputs], strict=True):
            if name:
                groups[parameter.variable].append(name)
                same[name].append(groups[parameter.variable][0])
                same[groups[parameter.variable][0]].append(name)
                if len(parameter.allowed) == 1 and (only := min(parameter.allowed)):
                    known.setdefault(name, only)
    pending = list(known)
    for name in pending:
        for other in same[name]:
            if other not in known:
                known[other] = known[name]
                pending.append(other)
    return known


@cache
def runtime_defaults(domain: str, op_type: str) -> Mapping[str, Any]:
    """Return the attributes to which the schema of one of ONNX Runtime's own operators gives a default."""
    stated = (item for schema in _runtime_schemas()[domain, op_type][:1] for item in schema.attributes.items())
    defaults = {name: AttributeProto.FromString(attribute._default_value) for name, attribute in stated}
    return {name: onnx.helper.get_attribute_value(default) for name, default in defaults.items() if default.type}


@cache
def _formal_signature(domain: str, op_type: str, version: int) -> Signature | None:
    schema: Any
    if onnx.defs.has(op_type, version, domain):
        schema = onnx.defs.get_schema(op_type, version, domain)
        inputs, outputs = ([(p.type_str, p.is_homogeneous) for p in side] for side in (schema.inputs, schema.outputs))
    elif schemas := [s for s in _runtime_schemas()[domain, op_type] if s.since_version <= version]:
        schema = max(schemas, key=lambda schema: schema.since_version)
        inputs, outputs = ([(p.typeStr, p.isHomogeneous) for p in side] for side in (schema.inputs, schema.outputs))
    else:
        return None
    if not all(homogeneous for _, homogeneous in (*inputs, *outputs)):
        return None
    constraints = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}

    def parameter(variable: str) -> Parameter:
        allowed = constraints.get(variable, [variable])
        return Parameter(variable, frozenset(_ELEMENT_TYPES.get(name, TensorProto.UNDEFINED) for name in allowed))

    return Signature(*([parameter(variable) for variable, _ in side] for side in (inputs, outputs)))


@cache
def _runtime_schemas() -> dict[tuple[str, str], list[Any]]:
    from onnxruntime.capi import onnxruntime_pybind11_state as native

    schemas = defaultdict(list)
    # A build of ONNX Runtime may leave this function out. Its own operators then count as unknown.
    for schema in getattr(native, "get_all_operator_schema", list)():
        schemas[schema.domain, schema.name].append(schema)
    return schemas
