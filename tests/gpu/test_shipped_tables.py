"""The shipped tables' configs, as today's kernels compile them."""

import pytest

from fa4opt.kernel import Kernel
from fa4opt.runtime import tuned
from fa4opt.workloads import parse_workload
from tools.retune import KERNELS, MAX_ERROR

pytestmark = pytest.mark.gpu

WINNERS = [each for each in tuned.stores()["shipped"] if each.kernel in KERNELS and each.measured]


@pytest.mark.parametrize("entry", WINNERS, ids=lambda entry: entry.title)
def test_a_winner_passes_the_whole_gate(runner, entry):
    own, workload = runner.with_kernel(Kernel.named(entry.kernel)), parse_workload(entry.shape)
    report = own.gate(workload, own.kernel.read_stored(entry.config), thorough=True)
    assert not report.held_to(MAX_ERROR.get(entry.kernel)).failure
