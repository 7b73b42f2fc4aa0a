"""Delays on a GPU: how long they are, what they show, and the races that they shake out."""

from dataclasses import replace
from statistics import median

import numpy as np
import pytest

from fa4opt.binary.cubin import Cubin
from fa4opt.binary.delays import Delayed
from fa4opt.binary.reader import Binary
from fa4opt.judge.patches.races import race_test
from fa4opt.judge.patches.sources import Sources
from fa4opt.trace import whatif
from fa4opt.trace.phases import Phases
from fa4opt.trace.probing import built_subject
from fa4opt.trace.record import QUICK, record_subject
from fa4opt.workloads import parse_workload
from tests.conftest import FAST, patch_of

pytestmark = pytest.mark.gpu

WORKLOAD = parse_workload("b2s4096")
TRACING = replace(QUICK, rounds=0)


@pytest.fixture(scope="module")
def subject(runner, kernel):
    return built_subject(runner, WORKLOAD, kernel.info.plain | FAST)


@pytest.fixture(scope="module")
def trace(subject):
    return record_subject(subject, TRACING)


def test_probes_find_a_delay_as_long_as_it_is_meant_to_be(subject, trace):
    phases = Phases(subject.binary, trace)
    phase = next(each for each in phases.found if each.in_loop and each.role == "producer")
    delayed, found = Delayed(subject.binary, phases.scratches), {}
    for cycles, cubin in delayed.copies(phase.offset, [0, 80, 1000]):
        binary = Binary(Cubin(cubin), subject.binary.labels)
        (warp,) = record_subject(subject._replace(binary=binary), TRACING).warps("producer")
        found[cycles] = np.median(warp.spans["cycles"][warp.spans["key"] == phase.spans[0]])
    zero = found.pop(0)
    assert [*found] == pytest.approx([spent - zero for spent in found.values()], rel=0.15)


def test_the_launch_waits_for_the_consumers_and_not_for_the_producer(subject, trace):
    found = whatif.measure(subject, trace).header.whatif
    loop = [site for site in found.sites if site.in_loop]
    assert all(site.slack_cycles > 200 for site in loop if site.role == "producer")
    assert median(site.slope for site in loop if site.role == "consumer") > 0.3
    assert all(site.same_output for site in found.sites)
    assert sum(site.points[0].shows for site in found.sites) <= 1  # the delays of zero cycles


def test_random_delays_pass_the_kernel_and_catch_a_wait_that_comes_late(runner, kernel, tmp_path):
    config = kernel.info.plain | FAST
    assert race_test(runner, WORKLOAD, config) == ("random delays showed no race", None)
    wait = "self.k.wait()"
    issue = "self.turn.take()\n        scores = self.products.issue_qk(self.k.slot, half)"
    late = patch_of(("../lib/steps.py", f"{wait}\n        {issue}", f"{issue}\n        {wait}"))
    with Sources(tmp_path, kernel) as sources:
        patched = runner.with_kernel(sources.kernel((sources.store(late),)))
        assert race_test(patched, WORKLOAD, config).failure.reason == "incorrect"
