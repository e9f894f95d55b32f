"""A seeded few of the generated attention graphs. tests/many_attention_graphs.py tries any number."""

import pytest
from support.attention_trials import trial


@pytest.mark.parametrize("seed", [*range(60), 954242195, 954243403])
def test_a_graph_is_rewritten_rightly_or_refused(seed):
    assert trial(seed) != "nothing to compare"
