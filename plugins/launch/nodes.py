"""The kind of node that launches each family of ops."""

from mixq_onnx.ops import Attention, CachedAttention, Experts, Linear, Op
from mixq_onnx.ops.distance_scores import DistanceScores
from mixq_onnx.ops.join import JoinStreams
from mixq_onnx.ops.lookup import Lookup, Positions
from mixq_onnx.ops.norm import Norm
from mixq_onnx.ops.packing import MoveRows, TokenOrder
from mixq_onnx.ops.pool import Pool
from mixq_onnx.ops.rope_table import RopeTable
from mixq_onnx.ops.route import Route
from mixq_onnx.ops.steps import LastPositions, LastToken, SwitchedPositions
from mixq_onnx.plugins.launch.attention_node import AttentionNode
from mixq_onnx.plugins.launch.cached_attention import CachedAttentionNode
from mixq_onnx.plugins.launch.distance_scores import DistanceScoresNode
from mixq_onnx.plugins.launch.ends import LookupNode, NormNode, PoolNode, PositionsNode, RopeTableNode
from mixq_onnx.plugins.launch.experts_node import ExpertsNode
from mixq_onnx.plugins.launch.join import JoinNode
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.node import Node
from mixq_onnx.plugins.launch.packing import MoveRowsNode, TokenOrderNode
from mixq_onnx.plugins.launch.route import RouteNode
from mixq_onnx.plugins.launch.steps import StepNode

_KINDS: dict[type[Op], type[Node]] = {
    Linear: LinearNode,
    Experts: ExpertsNode,
    Route: RouteNode,
    Attention: AttentionNode,
    CachedAttention: CachedAttentionNode,
    JoinStreams: JoinNode,
    DistanceScores: DistanceScoresNode,
    TokenOrder: TokenOrderNode,
    MoveRows: MoveRowsNode,
    Lookup: LookupNode,
    Positions: PositionsNode,
    RopeTable: RopeTableNode,
    Norm: NormNode,
    Pool: PoolNode,
    **dict.fromkeys((LastPositions, LastToken, SwitchedPositions), StepNode),
}


def node_kind(op: Op) -> type[Node]:
    return _KINDS[type(op)]
