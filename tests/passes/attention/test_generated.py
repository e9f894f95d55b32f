"""A seeded few of the generated attention graphs. tests/many_attention_graphs.py tries any number.

A graph that is left alone gives right answers too, so each seed is listed under what must become of its blocks.
A change that rightly fuses more, or that draws other graphs, moves seeds in this table.
"""

import pytest
from support.attention_trials import trial

SEEDS = {
    "fused": [7, 13, 17, 19, 21, 32, 39, 40, 44, 47, 48, 52, 53, 55, 954242195],
    "fused fused": [2, 3, 4, 9, 16, 28, 31, 33, 35, 58],
    "fused fused fused": [34, 954243403],
    "lengths": [0, 5, 24],
    "lengths lengths": [8],
    "lengths lengths lengths": [18, 22, 23],
    "unpadded": [1, 6, 11, 14, 27, 54],
    "unpadded unpadded": [30],
    "unpadded fused": [41, 46, 49],
    "unpadded unpadded fused": [15],
    "fused unpadded fused": [12, 20],
    "lengths unpadded fused": [57],
    "fused declined": [29],
    "declined fused": [36],
    "declined fused fused": [43],
    "fused declined fused": [56],
    "declined declined lengths": [42],
    "declined lengths declined": [45],
    "refused": [10, 25, 26, 37, 38, 50, 51, 59],
}


@pytest.mark.parametrize(("seed", "blocks"), [(seed, blocks) for blocks, seeds in SEEDS.items() for seed in seeds])
def test_a_graph_is_rewritten_rightly_and_as_far_as_it_can_be(seed, blocks):
    assert trial(seed) == blocks
