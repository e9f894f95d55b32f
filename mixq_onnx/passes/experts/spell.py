"""This pass spells a mixture out as ordinary layers, each of which reads only the tokens of its expert.

Calibration, rounding and `compare` then need to know nothing of experts, and a stage holds only some of them. The form
is never stored: its shapes depend on the data, so it could not replay as a CUDA graph.
"""

from collections.abc import Iterable
from functools import partial

from onnx import TensorProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.experts import Mixture, float_mixtures, quantized_mixtures
from mixq_onnx.graph.model import Model, dtype_of
from mixq_onnx.graph.walk import attributes
from mixq_onnx.ops.builder import Builder
from mixq_onnx.ops.experts import DOWN, UP, Pairs
from mixq_onnx.passes.experts.take import take_experts


def spell_float_experts(model: Model) -> Model:
    """Return a prepared model in which each float mixture, of any form, is Gemm nodes."""
    if not float_mixtures(model := take_experts(model).model):
        return model
    editor = Editor(model)
    _spell(editor, float_mixtures(editor.model))
    return editor.settle()


def spell_quantized_experts(model: Model, least_weights: int = 0) -> Model:
    """Return a prepared model in which each stored mixture with so many weights is linear MixQ nodes."""
    if not quantized_mixtures(model):
        return model
    editor = Editor(model)
    _spell(editor, (each for each in quantized_mixtures(editor.model) if each.weights >= least_weights))
    return editor.finish()


def _spell(editor: Editor, mixtures: Iterable[Mixture]) -> None:
    for mixture in mixtures:
        b, (x, ids, shares), nodes = editor.builder(mixture.key), mixture.node.input[:3], []
        pairs, numbers, results = Pairs(b, x, ids, mixture.count), [], []
        for expert in range(mixture.count):
            own = editor.builder(mixture.expert_key(expert))
            number, rows = pairs.of_expert(own, expert)
            inner = _activation(own, mixture, _layer(editor, own, mixture, UP, expert, rows))
            results.append(_layer(editor, own, mixture, DOWN, expert, inner))
            numbers.append(number)
            own.bind({}, mixture.node)
            nodes += own.nodes
        end = editor.builder(mixture.key)
        order, in_order = end("Concat", *numbers, axis=0), end("Concat", *results, axis=0)
        by_pair = end("ScatterND", in_order, end("Unsqueeze", order, [1]), in_order)
        end.rename({pairs.weighted_sum(end, by_pair, shares): mixture.node.output[0]})
        editor.replace(mixture.node, [*b.nodes, *nodes, *end.nodes])


def _layer(editor: Editor, b: Builder, mixture: Mixture, side: str, expert: int, x: str) -> str:
    """Add one layer. `x` must come from the builder's last node, and gets the name that `Mixture.value` gives."""
    key, named, weights = mixture.layer_key(side, expert), partial(mixture.value, side, expert), editor.model.weights
    b.rename({x: named("input")}, len(b.nodes) - 1)

    def entry(role: str) -> str:
        stack, name = mixture.tensors[f"{side}_{role}"], editor.names.fresh(f"{key}.{role}")
        read = partial(weights.entry, stack, expert)
        return editor.add_tensor(weights.computed(name, stack.dims[1:], stack.data_type, read))

    if mixture.op:
        op, given = mixture.op.layer, attributes(mixture.node)
        options = op.attributes(given, dtype_of(given["dtype"]))
        return b(op.name, named("input"), *map(entry, op.stored), name=key, outputs=[named("output")], **options)
    product = b("Gemm", named("input"), entry("weight"), name=key, outputs=[named("product")], transB=1)
    return b("Add", product, entry("bias"), outputs=[named("output")]) if f"{side}_bias" in mixture.tensors else product


def _activation(b: Builder, mixture: Mixture, inner: str) -> str:
    if mixture.element_type == TensorProto.FLOAT:
        return mixture.prologue.body(b, inner)
    return b("Cast", mixture.prologue.body(b, b.fp32(inner)), to=mixture.element_type)
