"""Layers are rounded at the same time, within a limit on memory."""

import os
import threading
import time

import pytest
from support.graphs import chain, samples
from threadpoolctl import threadpool_limits

import mixq_onnx
from mixq_onnx.support.parallel import Backlog, Workers


def with_cores(monkeypatch, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(count), raising=False)


@pytest.mark.parametrize("effort", ["normal", "high"])
@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_the_bytes_do_not_depend_on_the_threads(monkeypatch, scheme, effort):
    source, results = chain(layers=2, width=1088), []
    for cores in (1, 8):
        with_cores(monkeypatch, cores)
        with threadpool_limits(cores):
            results.append(mixq_onnx.quantize(source, calib=samples(9, 1088), scheme=scheme, effort=effort))
    assert results[0].model == results[1].model
    assert not results[0].warnings


@pytest.mark.parametrize(("limit", "most_at_once"), [(1, 1), (7, 3)])
def test_the_items_in_progress_stay_within_the_limit(monkeypatch, limit, most_at_once):
    with_cores(monkeypatch, 8)
    running, together = set(), threading.Barrier(most_at_once, timeout=30)

    def work(item):
        running.add(item)
        together.wait()
        time.sleep(0.01)
        count = len(running)
        together.wait()
        running.remove(item)
        return item, count

    results = list(Workers(limit).map(work, range(6), lambda _: 2 << 20))
    assert results == [(item, most_at_once) for item in range(6)]


def test_a_backlog_keeps_each_lanes_order_and_holds_the_caller_at_its_limit():
    backlog, done, go = Backlog(limit=3), [], threading.Event()
    slow, quick = backlog.lane(), backlog.lane()
    slow(lambda: go.wait(30) and done.append("first"), 1)
    slow(lambda: done.append("second"), 1)
    quick(lambda: done.append("beside"), 1).result()
    assert done == ["beside"]
    threading.Timer(0.05, go.set).start()
    quick(lambda: None, 3)
    assert done == ["beside", "first", "second"]
    slow(lambda: 1 / 0, 0)
    with pytest.raises(ZeroDivisionError):
        backlog.wait()


def test_a_limit_of_nothing_is_refused():
    with pytest.raises(mixq_onnx.MixQError, match="--max-memory is a number of MiB"):
        mixq_onnx.quantize(chain(), scheme="w8a16", max_memory=0)
