"""Every tactic that the tuner or the defaults can choose for today's models ends, and gives the right answer.

This compiles thousands of kernels, so give it many cores: pytest -n 16 --dist=load tests/plugins/test_every_tactic.py
"""

import faulthandler
import sys
from itertools import pairwise

import pytest
from support.gpu import needs_gpu, skip_unless
from support.todays_layers import MODELS, block_of, other_forms, tactics_of

from mixq_onnx.ops import SCHEMES
from mixq_onnx.plugins.launch.compiler import architecture_for
from mixq_onnx.plugins.launch.driver import current_gpu
from mixq_onnx.plugins.launch.program import Program
from mixq_onnx.plugins.launch.trial import Trial, TrialLayer

pytestmark = needs_gpu

NODES = dict.fromkeys(
    [*(node for model in MODELS for scheme in SCHEMES for node in block_of(model, scheme)), *other_forms()]
)
LIMIT_S = 60  # for one call


@pytest.mark.parametrize("node", NODES, ids=lambda node: "{op_type}-{n}-{k}-{dtype}".format(**vars(node.spec)))
def test_at_both_ends_of_its_range_of_rows(node, request):
    skip_unless(89 if node.needs_fp8 else 80)
    request.addfinalizer(faulthandler.cancel_dump_traceback_later)
    layer, architectures = TrialLayer(node), (80, architecture_for(current_gpu().capability))
    for below, bound in pairwise((0, *node.row_bounds)):
        trials = {rows: Trial(layer, rows) for rows in (below + 1, bound)}
        for tactic in tactics_of(node, bound, architectures):
            program = Program.for_rows(node, bound, tactic)
            for rows, trial in trials.items():
                faulthandler.dump_traceback_later(LIMIT_S, exit=True, file=sys.__stderr__)
                assert trial.find_fault(program) is None, f"{tactic} at {rows} rows"
