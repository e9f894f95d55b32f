"""The tuner takes no tactic that is wrong, and a kernel that can't go on gives an error."""

import subprocess
import sys
from dataclasses import dataclass

import pytest
from support.gpu import needs_gpu, skip_unless
from support.todays_layers import layer

from mixq_onnx import MixQError
from mixq_onnx.ops import Linear
from mixq_onnx.plugins.launch.portable import Portable
from mixq_onnx.plugins.launch.tuning import Tuner

pytestmark = needs_gpu

NODE = layer(Linear("w8a8"), 2048, 2048)


@dataclass(frozen=True)
class Hasty(Portable):
    """It is the fastest, since it leaves out the last tile of tokens."""

    def launches(self, spec, m, at, multiprocessors):
        return super().launches(spec, m - self.bm, at, multiprocessors)


def test_a_wrong_candidate_is_left_out_with_a_warning(caplog):
    assert Tuner(NODE).find_fastest(256, [Hasty(128, 128), Portable(64, 64)]) == Portable(64, 64)
    assert f"{Hasty(128, 128)} is left out" in caplog.text


def test_with_no_right_candidate_the_build_stops():
    with pytest.raises(MixQError, match="no kernel gives the right answer"):
        Tuner(NODE).find_fastest(256, [Hasty(64, 64)])


UNPREPARED = """
from onnx import TensorProto
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.mixed import Mixed
from mixq_onnx.plugins.launch.tuning import Tuner

class Unprepared(Mixed):
    def launches(self, *arguments):
        return super().launches(*arguments)[1:]  # No launch clears the counters, so no tile is ever ready.

node = LinearNode(LayerSpec("MixQLinearW4A16", TensorProto.FLOAT16, 256, 256, 0))
Tuner(node).find_fastest(2048, [Unprepared(256, 1, 2, late_tokens=True)])
"""
ALONE_AT_A_BARRIER = """
from mixq_onnx.plugins.launch.compiler import architecture_for, compiled
from mixq_onnx.plugins.launch.source import Source
from mixq_onnx.plugins.launch.driver import call, cu, current_gpu

kernel = '''extern "C" __global__ void alone() {
  __shared__ u64 barrier;
  barrier_init(shared_address(&barrier), 1), barrier_wait(shared_address(&barrier), 0);
}'''
source = Source("barriers.cuh", (("DTYPE", "FLOAT16"),), (kernel,))
module = call(cu.cuModuleLoadData, compiled(source, architecture_for(current_gpu().capability)))
call(cu.cuLaunchKernel, call(cu.cuModuleGetFunction, module, b"alone"), 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)
call(cu.cuCtxSynchronize)
"""


@pytest.mark.parametrize(
    ("program", "capability", "message"),
    [
        (UNPREPARED, (90, True), "tuning stopped, since Unprepared"),
        (ALONE_AT_A_BARRIER, (80,), "cuCtxSynchronize failed"),
    ],
    ids=["counter", "barrier"],
)
def test_a_wait_that_would_never_end_traps(program, capability, message):
    skip_unless(*capability)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert f"MixQError: {message}" in done.stderr
    assert "CUDA_ERROR_LAUNCH_FAILED" in done.stderr
