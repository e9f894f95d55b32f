"""Freed memory goes back to the system."""

import platform
import resource
from pathlib import Path

import pytest

from mixq_onnx.support.heap import trim_heap


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() >> 20


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is trimmed")
def test_gaps_between_live_blocks_are_given_back():
    blocks = [b"x" * (50_000 + number) for number in range(2000)]
    blocks = blocks[::50]
    before = resident_mib()
    trim_heap()
    assert resident_mib() < before - 60
