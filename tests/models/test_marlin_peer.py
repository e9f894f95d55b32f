"""Marlin as a peer of the linear suite. No test looks at how fast anything is."""

import pytest
from support.gpu import needs_gpu

torch = pytest.importorskip("torch")

from mixq_onnx.models.benchmarks import marlin_peer  # noqa: E402
from mixq_onnx.models.benchmarks.marlin_peer import MarlinFormat, MarlinPeer  # noqa: E402


@pytest.mark.parametrize(("form", "rows_in_a_group"), [(MarlinFormat(4, True), 128), (MarlinFormat(8, False), 256)])
def test_a_word_has_the_codes_of_neighbouring_rows_from_its_low_bits_up(form, rows_in_a_group):
    weight = (torch.randn(256, 64, generator=torch.Generator().manual_seed(0)) * 0.02).half()
    words, scales, rounded = form.round_weights(weight)
    assert (words.dtype, words.is_contiguous()) == (torch.int32, True)
    codes = torch.stack([words >> shift & (1 << form.bits) - 1 for shift in range(0, 32, form.bits)], 1)
    steps = scales.repeat_interleave(rows_in_a_group, 0)
    assert torch.equal((codes.reshape(256, 64) - 2 ** (form.bits - 1)) * steps, rounded)
    assert ((rounded - weight).abs() <= 0.6 * steps).all()


def test_it_is_a_peer_only_where_it_is_installed_and_has_a_kernel(monkeypatch):
    monkeypatch.setattr(marlin_peer, "find_spec", lambda name: None)
    assert MarlinFormat.for_layer("w4a16", 4096, 4096) is None
    monkeypatch.setattr(marlin_peer, "find_spec", lambda name: name == "vllm")
    assert MarlinFormat.for_layer("w4a8", 4096, 11008) == MarlinFormat(4, grouped=True, rounds_tokens=True)
    for layer in [("fp8", 4096, 4096), ("w4a16", 4100, 4096), ("w4a16", 4096, 4000), ("w4a8", 4096, 128)]:
        assert MarlinFormat.for_layer(*layer) is None


@needs_gpu
@pytest.mark.parametrize("scheme", ["w4a16", "w4a8", "w8a16"])
def test_each_way_to_run_it_gives_the_right_answer(scheme):
    pytest.importorskip("vllm")
    peer = MarlinPeer(MarlinFormat.for_layer(scheme, 1024, 2048), 1024, 2048)
    assert min(peer.microseconds(m) for m in (1, 70)) > 0  # It raises an error for a wrong answer.
