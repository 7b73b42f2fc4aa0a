"""Each installed peer gives the right answer on ragged batches, in every mode."""

from itertools import product

import pytest

from fa4opt.core.errors import RunFailed
from fa4opt.worker.peers import MODES
from fa4opt.worker.peers.choice import choose
from fa4opt.worker.rotation import Rotation
from fa4opt.workloads import parse_workload

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *product(("upstream", "fa3", "flashinfer"), ("decode-small", "6x100..900-h32kv8")),
        ("fa3", "mixed-light-invariant"),
    ],
)
def test_no_mode_of_a_peer_is_wrong(name, shape):
    workload = parse_workload(shape)
    try:
        MODES[name](workload)
    except RunFailed as error:
        pytest.skip(str(error))
    problem = workload.target_case().problem(0, "cuda")
    report = choose(name, workload, problem, Rotation(workload, problem)).report
    assert not [why for why in report.refused.values() if "wrong" in why]
    assert all(us > workload.floor_us / 2 for us in report.tried_us.values())
