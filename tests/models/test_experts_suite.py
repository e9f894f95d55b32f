"""The contenders of `mixq bench --suite experts` compute the same thing."""

import pytest
from support.graphs import run

from mixq_onnx import MixQError
from mixq_onnx.models.benchmarks import experts
from mixq_onnx.models.benchmarks.report import least_cosine
from mixq_onnx.support.progress import silent


@pytest.mark.parametrize("clamp", [None, (1.702, 1.0, 2.0)])
@pytest.mark.parametrize(("contender", "least"), [("w8a8", 0.999), ("w4a16", 0.95), ("qmoe", 0.95)])
def test_each_contender_agrees_with_fp16(contender, least, clamp):
    mixture = experts.Mixture(6, 2, 64, 128, clamp)
    (expected,), (actual,) = (run(mixture.model(name).to_proto(), [mixture.feed(5)]) for name in ("moe", contender))
    assert min(map(least_cosine, actual, expected)) > least


def test_an_unknown_name_is_refused():
    with pytest.raises(MixQError, match="but no mixtral"):
        list(experts.rows(["mixtral"], silent))
