"""Working out the sizes of a cache whose declaration leaves them open, as ONNX Runtime GenAI's does."""

from mixq_onnx.data.filling import CacheSize
from mixq_onnx.data.roles import Role, role_of
from mixq_onnx.data.settings import Settings
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.walk import all_graphs, all_nodes, attributes


def cache_sizes(model: Model, settings: Settings) -> dict[str, CacheSize]:
    """Return the sizes of each cache input: from the attention node that reads it, or from the configuration."""
    caches = [value.name for value in model.inputs if role_of(value.name) is Role.CACHE]
    stated = settings.head_size() if caches else None
    sizes = dict.fromkeys(caches, CacheSize(stated)) if stated else {}
    widths = _widths(model) if caches else {}
    for node in all_nodes(model.proto.graph):
        if node.op_type in ("GroupQueryAttention", "MultiHeadAttention") and (stated or node.input[0] in widths):
            given = attributes(node)
            is_packed = not any(node.input[1:2])  # The first input then holds the keys and values too.
            heads = given["num_heads"] + (2 * given.get("kv_num_heads", given["num_heads"]) if is_packed else 0)
            window = given.get("local_window_size", 0) if given.get("sliding_window_cache") else 0
            size = CacheSize(widths.get(node.input[0], 0) // heads or stated or 0, max(window, 0))
            sizes |= {name: size for name in node.input if name in caches}
    return sizes


def _widths(model: Model) -> dict[str, int]:
    """Return the last dimension of each value of three axes that declares it, and of each product with a weight."""
    graphs = list(all_graphs(model.proto.graph))
    columns = {tensor.name: tensor.dims[1] for graph in graphs for tensor in graph.initializer if len(tensor.dims) == 2}
    products = (node for node in all_nodes(model.proto.graph) if node.op_type == "MatMul" and node.input[1] in columns)
    declared = ((value.name, value.type.tensor_type.shape.dim) for graph in graphs for value in graph.value_info)
    widths = {name: dims[2].dim_value for name, dims in declared if len(dims) == 3 and dims[2].dim_value > 0}
    return widths | {node.output[0]: columns[node.input[1]] for node in products}
