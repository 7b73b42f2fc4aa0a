"""The published measurements are of the binaries that ship, and meet the project's bars."""

import json
from statistics import geometric_mean, median

import pytest

from fa4opt.device.bench import Bench
from fa4opt.kernel import Kernel
from fa4opt.runtime import tuned
from fa4opt.trace.file import load_trace
from fa4opt.trace.summary import summarize
from fa4opt.workloads import parse_workload
from tests.conftest import EXPERIMENTS, RELEASED, TRACES

ENTRIES = tuned.Store.read(EXPERIMENTS / "tuned.json").entries
RELEASED_ENTRIES = tuned.Store.read(RELEASED / "0.1.0" / "shipped.json").entries
SHIPPED = {entry.shape: entry.identity for entry in ENTRIES}


def bench(name):
    return Bench.read(EXPERIMENTS / "bench" / f"{name}.json")


def result(name):
    return json.loads((EXPERIMENTS / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def released(kernel, builder):
    """The identities that release 0.1.0's configs have today. Some figures are of those."""
    variants = [(parse_workload(e.shape), kernel.complete(e.config)) for e in RELEASED_ENTRIES]
    builds = [builder.submit(kernel, *variant) for variant in variants]
    return {
        variant[0].key: build.result().identity(kernel.launch(*variant, 132))
        for variant, build in zip(variants, builds, strict=True)
    }


def test_with_the_newer_knobs_off_the_released_binaries_are_unchanged(released):
    assert released == {entry.shape: entry.identity for entry in RELEASED_ENTRIES}


def test_the_shipped_binaries_beat_the_released_ones_by_three_percent(released):
    rows = result("against-release")["rows"]
    assert {row["shape"]: row["identity"] for row in rows} == SHIPPED
    assert {row["shape"]: row["released"] for row in rows} == released
    assert geometric_mean(1 + row["timing"]["gain_pct"] / 100 for row in rows) >= 1.03


def test_the_benchmarks_timed_the_shipped_binaries(released):
    assert {row.shape: row.identity for row in bench("core").rows} == SHIPPED
    rising = {row.shape.removesuffix("-rising"): row.identity for row in bench("rising").rows}
    assert rising == SHIPPED
    assert {row.shape: row.identity for row in bench("sustained").rows} == released


@pytest.mark.parametrize("name", ["serving", "backward", "fp8"])
def test_a_benchmark_timed_what_the_defaults_compile_to(builder, name):
    kernel, timed = Kernel.named(name), {row.shape: row.identity for row in bench(name).rows}
    if name == "backward":  # all twelve kinds of binary would take minutes
        timed = {shape: identity for shape, identity in timed.items() if "h16kv16d128" in shape}
    if name == "fp8":
        timed |= {row["shape"]: row["identities"]["fa4opt"] for row in result("fp8/speed")["rows"]}
    variants = [(workload, kernel.default(workload)) for workload in map(parse_workload, timed)]
    builds = [builder.submit(kernel, *variant) for variant in variants]
    for variant, build in zip(variants, builds, strict=True):
        assert build.result().identity(kernel.launch(*variant, 132)) == timed[variant[0].key]


@pytest.mark.parametrize(
    ("name", "rows", "mean", "least"),
    [
        ("core", 12, 1.16, 1.0),
        ("rising", 12, 0.95, 0.95),
        ("serving", 12, 1.12, 0.99),
        ("model", 8, 1.15, 1.0),
        ("untuned-serving", 8, 1.08, 0.99),
        ("backward-untuned", 6, 1.04, 0.98),
    ],
)
def test_we_lead_the_fastest_peer_with_fa3_among_them(name, rows, mean, least):
    found = bench(name)
    assert len(found.rows) == rows and all(row.us["fa3"] for row in found.rows)
    assert found.geomean_speedup >= mean
    assert min(row.against_fastest.speedup for row in found.rows) >= least


def test_the_backward_pass_leads_in_both_modes():
    rows = {row.shape: row for row in bench("backward").rows}
    pairs = [(row, rows[f"{key}-deterministic"]) for key, row in rows.items() if key[-3:] == "bwd"]
    assert len(pairs) == 12 and all(row.us["fa3"] and row.us["cudnn"] for row, _ in pairs)
    leads = [row.against_fastest.speedup for row, _ in pairs]
    assert geometric_mean(leads) >= 1.08 and min(leads) >= 1
    assert geometric_mean(row.against_fastest.speedup for _, row in pairs) >= 1.15
    assert geometric_mean(fixed.us["fa4opt"] / free.us["fa4opt"] for free, fixed in pairs) <= 1.1


def test_fp8_leads_the_engines_kernels_with_less_error():
    times = [row.us for row in bench("fp8").rows]
    leads = [min(us["vllm"], us["flashinfer"]) / us["fa4opt"] for us in times]
    assert len(leads) == 4 and geometric_mean(leads) >= 1.25 and min(leads) >= 1.05
    rows = result("fp8/lengths")["rows"]
    errors = [row[case] for row in rows for case in ("normal", "needles")]
    assert rows[-1]["keys"] == 2**17 and all(each["fa4opt"] <= each["vllm"] for each in errors)


def test_six_of_eight_expected_gains_hold_on_faults_that_were_held_out():
    rows = result("faults-held-out")["faults"]
    ratios = [row["expected_pct"] / row["timing"]["gain_pct"] for row in rows]
    assert len(ratios) == 8 and sum(1 / 1.5 <= ratio <= 1.5 for ratio in ratios) >= 6


def test_other_peoples_kernels_agree_with_the_hardwares_counter():
    rows = result("foreign").values()
    assert len(rows) == 9
    for row in rows:
        assert abs(row["tensor_pct"] - row["counters"]["percent_of_peak"]["tensor"]) <= 5
        assert all(row["iterations"].values()) and not row["fidelity"]["corrupt"]
        assert row["fidelity"]["overhead_pct"] <= 3


def test_a_diff_places_a_small_change_and_seldom_marks_a_kernel_against_itself():
    diffs = result("small-changes")["diffs"]
    unchanged = [each for each in diffs if not each["settings"]]
    assert len(unchanged) == 20 and sum(bool(each["marked"]) for each in unchanged) <= 2
    reordered = (each for each in diffs if each["settings"] == ["tile_order=linear"])
    small = min(reordered, key=lambda each: each["delta_pct"])
    assert small["interval_pct"][0] > 0 and small["delta_pct"] <= 1
    phases = {name: us for name, us in small["marked"].items() if ", outside the loop:" not in name}
    assert max(phases, key=phases.get) == "idle at the end" and phases["idle at the end"][0] > 0


def test_the_untuned_benchmark_has_no_tuned_shape():
    rows = bench("untuned").rows
    assert len(rows) == 8 and not SHIPPED.keys() & {row.shape for row in rows}


@pytest.mark.parametrize(("level", "typical", "most"), [("roles", 2, 3.5), ("grid", 0.5, 0.5)])
def test_probes_in_the_shipped_binaries_cost_little(released, level, typical, most):
    rows = result("overhead")["traces"]
    rows = [row for row in rows if row["level"] == level]
    assert {row["shape"]: row["identity"] for row in rows} == released
    costs = [row["fidelity"]["overhead_pct"] for row in rows]
    assert median(costs) <= typical and max(costs) <= most
    assert all(row["fidelity"]["bit_identical"] for row in rows)
    assert level == "grid" or all(row["covers_main_loops"] for row in rows)


@pytest.mark.parametrize("path", sorted(TRACES.glob("others/*")), ids=lambda path: path.stem)
def test_other_kernels_have_records_from_their_main_loops(path):
    summary = summarize(load_trace(path))
    assert (summary.fidelity.bit_identical, summary.fidelity.corrupt) == (True, 0)
    assert any(lane.computes and lane.iterations for lane in summary.roles)
