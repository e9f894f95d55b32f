"""Small mixtures of experts: as graphs in each form, and as the tensors of a stored node."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from support.graphs import Builder, info

from mixq_onnx.ops import DOMAIN, Packed
from mixq_onnx.ops.experts import DOWN, UP
from mixq_onnx.plugins.launch.experts_node import ExpertsNode

HIDDEN, INNER, EXPERTS, TOP_K = 64, 96, 4, 2
CLAMP = {"alpha": 1.702, "beta": 1.0, "limit": 1.5}


def with_runtime_ops(model):
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def moe_op(b, x, name="moe", *, experts=EXPERTS, width=2, third=False, biased=True, router_bias=None, **options):
    """Add a router and ONNX Runtime's MoE op, which is a normalized, interleaved SwiGLU unless `options` differ."""
    logits = b.op("Reshape", b.linear(x, HIDDEN, experts, name=f"{name}_router"), b.ints([-1, experts]))
    logits = logits if router_bias is None else b.op("Add", logits, b.constant(np.array(router_bias, b.dtype)))
    shapes = [(width * INNER, HIDDEN), (HIDDEN, INNER), *[(INNER, HIDDEN)] * third]
    stored = [
        tensor
        for number, shape in enumerate(shapes, 1)
        for tensor in (
            b.weight(experts, *shape, name=f"{name}.fc{number}"),
            b.weight(experts, shape[0]) if biased else "",
        )
    ]
    usual = {"k": TOP_K, "normalize_routing_weights": 1, "activation_type": "swiglu", "swiglu_fusion": 1}
    return b.op("MoE", x, logits, *stored, name=name, domain="com.microsoft", **usual | options)


def moe_model(blocks=1, dtype=np.float32, **options):
    """Return x [batch, tokens, HIDDEN] through blocks of a layer and an MoE op, named moe0, moe1 and so on."""
    b, x, shape = Builder(dtype), "x", ["batch", "tokens", HIDDEN]
    for number in range(blocks):
        inner = b.op("Tanh", b.linear(x, HIDDEN, HIDDEN, name=f"fc{number}"))
        x = b.op("Add", x, moe_op(b, inner, f"moe{number}", **options))
    return with_runtime_ops(b.model({"x": shape}, {x: shape}))


def silu(b, x):
    return b.op("Mul", x, b.op("Sigmoid", x))


def highest(b, scores):
    return b.op("TopK", scores, b.ints([TOP_K]), out=["shares", "ids"])


def corrected(*, grouped=True, barred=-np.inf, summed=2, scores_again=lambda b, x: x):
    """Return a router like DeepSeek-V3's, which keeps one of two groups."""

    def choose(b, scores):
        merits = b.op("Add", scores, b.constant(np.array([0.1, -0.2, 0, 0.05], np.float32)))
        if grouped:
            best, _ = b.op("TopK", b.op("Reshape", merits, b.ints([-1, 2, 2])), b.ints([summed]), out=["best", "a"])
            sums = b.op("ReduceSum", best, b.ints([-1]), keepdims=0)
            _, kept = b.op("TopK", sums, b.ints([1]), out=["b", "kept"])
            ones = b.op("Expand", b.constant(np.float32(1)), b.op("Shape", kept))
            marks = b.op("ScatterElements", b.op("ConstantOfShape", b.op("Shape", sums)), kept, ones, axis=1)
            spread = b.op("Expand", b.op("Unsqueeze", marks, b.ints([2])), b.ints([1, 2, 2]))
            mask = b.op("Cast", b.op("Reshape", spread, b.ints([-1, 4])), to=TensorProto.BOOL)
            merits = b.op("Where", mask, merits, b.constant(np.float32(barred)))
        _, ids = highest(b, merits)
        return b.op("GatherElements", scores_again(b, scores), ids, axis=1), ids

    return choose


def gathered_model(form="left", activation=silu, *, gated=True, sum_axis=1, weighting=lambda b, x: x, choose=highest):
    """Return x [tokens, HIDDEN] through stacks that are gathered by [tokens, TOP_K] ids, behind a sigmoid router.

    The weights are on the "left" or the "right" of a MatMul, "transposed" once gathered, or in an "einsum".
    """
    b = Builder()
    scores = b.op("Sigmoid", b.linear("x", HIDDEN, EXPERTS, name="router"))
    shares, ids = choose(b, scores)

    def layer(rows, n, k, name):
        weights = b.op("Gather", b.weight(EXPERTS, *((k, n) if form == "right" else (n, k))), ids)
        if form == "einsum":
            vector = "tk" if rows == "x" else "tek"
            return b.op("Einsum", weights, rows, equation=f"tenk,{vector}->ten", name=name)
        rows, axis = b.op("Unsqueeze", rows, b.ints([1])) if rows == "x" else rows, b.ints([3 if form == "left" else 2])
        weights = b.op("Transpose", weights, perm=[0, 1, 3, 2]) if form == "transposed" else weights
        operands = [weights, b.op("Unsqueeze", rows, axis)]
        return b.op("Squeeze", b.op("MatMul", *operands[:: 1 if form == "left" else -1], name=name), axis)

    inner = activation(b, layer("x", INNER, HIDDEN, "gate"))
    inner = b.op("Mul", layer("x", INNER, HIDDEN, "up"), inner) if gated else inner
    results = b.op("Add", layer(inner, HIDDEN, INNER, "down"), b.op("Gather", b.weight(EXPERTS, HIDDEN), ids))
    if form == "right":  # Some exports weight a flat list of the pairs.
        flat = b.op("Mul", b.op("Reshape", results, b.ints([-1, HIDDEN])), b.op("Reshape", shares, b.ints([-1, 1])))
        weighted = b.op("Reshape", flat, b.ints([-1, TOP_K, HIDDEN]))
    else:
        weighted = b.op("Mul", results, b.op("Unsqueeze", weighting(b, shares), b.ints([2])))
    b.op("ReduceSum", weighted, b.ints([sum_axis]), keepdims=0, out="y")
    return b.model({"x": ["tokens", HIDDEN]}, {"y": ["rows", HIDDEN]})


def packed_experts(op, dtype, experts=EXPERTS, hidden=HIDDEN, inner=INNER, outliers=(8, 3), top_k=TOP_K, group=32):
    """Return random stored tensors, in which each expert has outlier columns and gains of its own."""
    random, arrays, grid = np.random.default_rng(0), {}, {"group_size": group} if op.layer.grid.grouped else {}
    shapes = {UP: (op.prologue.width * inner, hidden), DOWN: (hidden, inner)}
    for (side, (n, k)), count in zip(shapes.items(), outliers, strict=True):
        layers = [
            op.layer.pack(
                random.standard_normal((n, k), np.float32) / np.float32(k**0.5),
                random.normal(0, 0.1, n),
                np.sort(random.choice(k, count, replace=False)),
                dtype,
                gain=random.uniform(0.5, 1, k),
                grid_options=grid,
            )
            for _ in range(experts)
        ]
        arrays |= {f"{side}_{role}": np.stack([x.arrays[role] for x in layers]) for role in op.layer.stored}
    return Packed(arrays, {"top_k": top_k, **grid, **{name: CLAMP[name] for name in op.prologue.options}})


def routed_tokens(packed, *leading, seed=1):
    """Return a feed in which each token has different experts, chosen at random."""
    random, gains, top_k = np.random.default_rng(seed), packed.arrays["up_column_gain"], packed.options["top_k"]
    return {
        "x": random.standard_normal((*leading, gains.shape[1])).astype(gains.dtype),
        "ids": np.argsort(random.random((*leading, len(gains))))[..., :top_k].copy(),
        "shares": random.uniform(0.1, 1, (*leading, top_k)).astype(gains.dtype),
    }


def experts_node(op, packed):
    options = {"dtype": helper.np_dtype_to_tensor_dtype(packed.dtype), **packed.options}
    return ExpertsNode.of(op.name, options, {role: array.shape for role, array in packed.arrays.items()})


def experts_model(op, packed, opset=13, leading=("tokens",)):
    """Return the model of one stored node."""
    feed = routed_tokens(packed, 1)
    options = op.attributes(packed.options, feed["x"].dtype)
    values = [info(name, [*leading, x.shape[-1]], x.dtype) for name, x in (feed | {"y": feed["x"]}).items()]
    node = helper.make_node(op.name, op.inputs, op.outputs, "experts", domain=DOMAIN, **options)
    stored = [numpy_helper.from_array(array, name) for name, array in packed.arrays.items()]
    graph = helper.make_graph([node], "experts", values[:-1], values[-1:], stored)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(DOMAIN, 1)]
    return helper.make_model(graph, opset_imports=opsets, functions=[op.function(opset)], ir_version=10)


def routing_case(op, experts, top_k, groups):
    """Return a router's stored tensors and its attributes. Only half of the groups are kept."""
    correction = np.random.default_rng(2).uniform(-0.2, 0.2, experts).astype(np.float32)
    options = {"experts": experts, "top_k": top_k, "factor": 2.5, "groups": groups, "top_groups": -(-groups // 2)}
    options |= {"epsilon": 0.01, "least_sum": 0.3}
    return {"correction": correction} if op.corrected else {}, {name: options[name] for name in op.options}
