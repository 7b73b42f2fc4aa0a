"""The latent kernel passes the whole gate, in each format and on each path in its code."""

import pytest

from fa4opt.kernel import Kernel
from fa4opt.workloads import parse_workload

pytestmark = pytest.mark.gpu

KERNEL = Kernel.named("latent")
DECODE = "4x1over300..900"
CASES = [
    *(f"h16p64-{kind}" for kind in ("bf16", "fp8", "fp8kv", "fp8ds-top2048")),
    *(f"h128p64-{kind}" for kind in ("bf16", "fp8", "fp8ds-top2048", "bf16-top2048")),
    "h8p64-bf16-top2048",
    "h20p48-fp16-sinks",
    "h32p16-fp8",
    "h64p1-fp8kv",
    "h128p16-fp8kv",
    "h16d512p64-fp8ds-top512-extra128-sinks",
    "h128d512p64-fp8ds-top512-extra128-sinks",
    "h64d512p1-bf16-top640-sinks",
]


def variant(case):
    workload = parse_workload(f"{DECODE}-{case}-mla")
    return workload, KERNEL.default(workload)


@pytest.fixture(scope="module")
def latent(runner):
    for case in CASES:
        runner.builder.submit(KERNEL, *variant(case))
    return runner.with_kernel(KERNEL)


@pytest.mark.parametrize("case", CASES)
def test_it_passes_the_whole_gate(latent, case):
    assert latent.gate(*variant(case), thorough=True).failure is None


def test_the_last_piece_merges_for_those_that_give_up(latent):
    workload, config = variant(CASES[0])
    assert latent.gate(workload, config | {"patience": 0}, thorough=True).failure is None
