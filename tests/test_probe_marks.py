"""Probes at lines of source, and those that count branches. The walker's times are made up."""

import random

import numpy as np
import pytest

from fa4opt.binary.blocks import with_counters
from fa4opt.binary.buffer import Layout
from fa4opt.binary.list_code import list_code
from fa4opt.binary.splice import splice
from fa4opt.core.errors import BadInput
from fa4opt.trace.census import as_run, tally
from fa4opt.trace.decode import passed_sites
from fa4opt.trace.record import Options
from tests.conftest import ROOT
from tests.foreign import ADDRESS, binary_of, check_splice
from tests.walker import Spliced, noting_moves

SOFTMAX = (ROOT / "kernels" / "lib" / "softmax.py").read_text().splitlines()
EXP = next(n for n, line in enumerate(SOFTMAX, 1) if "return ptx.exp2(x)" in line)


def test_a_probe_at_a_line_is_spliced_into_each_use_and_keeps_the_main_loop():
    plain = binary_of("hopper")
    binary = plain.with_probes([f"lib/softmax.py:{EXP}"])
    marks = {site.id for site in binary.program.sites.values() if site.kind == "probe"}
    assert {binary.program.sites[site].name for site in marks} == {f"probe softmax.py:{EXP}"}
    before, after = (each.program.roles[-1].loops[0].spine for each in (plain, binary))
    assert len(marks) > 1 and len(after) == len(before) + 1
    check_splice(binary, launches=1)


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("softmax.py:1", "no code here. The nearest"),
        ("nowhere.py:3", "It comes from .*softmax.py"),
        ("0x8", "no instruction starts there"),
    ],
)
def test_a_probe_with_no_place_is_refused_with_the_cause(place, cause):
    with pytest.raises(BadInput, match=cause):
        binary_of("hopper").with_probes([place])


@pytest.mark.parametrize("given", [{"probes": ("x.py",)}, {"probes": ("0x10",), "level": "grid"}])
def test_a_probe_that_cannot_be_meant_is_refused_before_any_build(given):
    with pytest.raises(BadInput, match="--probe"):
        Options(**given)


def test_passes_are_counted_for_each_visit_of_their_own_stretch():
    sites = np.array([0, 1, 9, 9, 9, 2, 1, 2, 9, 255, 0, 1, 9, 2, 255])
    counts = tally(sites, {9: 0x40})
    assert (counts[1, 2], counts[2, 1], counts[2, 255]) == ({0x40: 1.333}, {0x40: 0}, {0x40: 0.5})


def test_counting_probes_are_safe_and_a_branch_that_is_taken_adds_its_work():
    binary = binary_of("hopper")
    counting, firsts = with_counters(binary)
    layout = Layout(grid=(1, 1, 1), block=binary.cubin.block, capacity=999, recorded_ctas=1)
    with noting_moves():
        cubin = splice(counting, [*binary.program.probeable, *firsts], layout, ADDRESS)
    (spliced := Spliced(counting, cubin)).check_kept()
    buffer = spliced.launch(layout.grid, layout.block, ADDRESS, layout.size, random.Random(1))
    listing = list_code(binary, {}, tally(passed_sites(buffer, layout), firsts))
    pairs = zip(
        *(p.roles[-1].stretches for p in (binary.program, as_run(binary, listing))), strict=True
    )
    assert any(ran.work.fma > known.work.fma and ran.work.branched > 0 for known, ran in pairs)
