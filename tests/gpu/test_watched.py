"""Launches that another tool watches: Nsight Compute's counters, and the capture of a peer."""

import pytest

from fa4opt.commands.tracing import trace, trace_launches
from fa4opt.device.tools import find_tool
from fa4opt.trace.file import load_trace
from fa4opt.trace.record import QUICK

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_tool("ncu"), reason="needs ncu")]

SHAPE = "b8s2048-causal"


def assert_counted(path):
    counters = load_trace(path).header.counters
    print(counters)
    assert 20 < counters.percent_of_peak["tensor"] < 100, counters.missing


def test_counters_are_read_for_our_kernel(tmp_path):
    trace(SHAPE, output=tmp_path / "t.fa4trace", options=QUICK, counters=True)
    assert_counted(tmp_path / "t.fa4trace")


def test_cudnn_is_traced_by_name_with_its_counters(tmp_path):
    path = tmp_path / "t.fa4trace"
    found = trace_launches(peer="cudnn", shape=SHAPE, output=path, options=QUICK, counters=True)
    assert any(lane.computes and lane.iterations for lane in found.kernels[0].roles)
    assert_counted(path)
