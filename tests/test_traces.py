"""Analysis, files and export, on real recorded traces."""

import json
import random
import subprocess
import sys
import zipfile
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace as Perfetto
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent

import fa4opt
from fa4opt.core.errors import BadInput
from fa4opt.spec import Labels
from fa4opt.trace.counters import METRICS, parse_report
from fa4opt.trace.diff import diff
from fa4opt.trace.export import write_perfetto
from fa4opt.trace.file import load_trace, save_trace
from fa4opt.trace.plan import plans
from fa4opt.trace.recorded import open_trace
from fa4opt.trace.summary import summarize
from fa4opt.trace.tables import take, without_overlap
from tests.conftest import EXPERIMENTS, ROOT, TRACES

PLAIN, TUNED = (TRACES / f"b8s8192-{name}.fa4trace" for name in ("plain", "tuned"))
SMALL = TRACES / "faults" / "long-with-long.fa4trace"
FAULTS = {
    row["fault"]: row for row in json.loads((EXPERIMENTS / "faults.json").read_text())["faults"]
}
CAUSES = {
    "one-stage": ("stall", "wait V", "kv_stages"),
    "no-persistence": ("waves", "one CTA a tile", "persistence"),
    "linear-order": ("pairing", "long with long", "tile_order"),
    "heavy-emulation": ("pipe", "issue", "exp_emu_ratio"),
    "no-overlap": ("stall", "tensor idle", "overlap"),
    "long-with-long": ("pairing", "long with long", "tile_order"),
    "narrow-blocks": ("stall", "tensor idle", "tile_n"),
    "unstaged-output": ("boundary", "store", "store_columns"),
}


@pytest.mark.parametrize("fault", CAUSES)
def test_a_planted_fault_is_the_top_finding_and_its_fix_gained_within_the_bound(fault):
    top = summarize(load_trace(TRACES / "faults" / f"{fault}.fa4trace")).findings[0]
    change, timing = top.suggestions[0].change, FAULTS[fault]["timing"]
    assert (top.kind, top.cause, *change) == CAUSES[fault]
    assert change == FAULTS[fault]["change"]
    assert 0 < timing["low_pct"] < timing["high_pct"] < top.bound_pct


def test_the_recordings_show_their_kinds_in_order_of_their_bounds():
    kinds = set()
    for path in TRACES.rglob("*.fa4trace"):
        findings = [e for e in summarize(load_trace(path)).findings if e.cause != "cannot tell"]
        findings = [each for each in findings if each.expected_pct is None]
        assert all(a.worth_pct >= b.worth_pct for a, b in pairwise(findings))
        kinds |= {finding.kind for finding in findings}
    dense = {"stall", "pipe", "waves", "imbalance", "pairing", "boundary"}
    assert kinds == dense | {"standby", "merge", "ramp", "bandwidth", "splits"}


@pytest.mark.parametrize("path", [PLAIN, TUNED])
def test_the_b8s8192_traces_are_whole_cheap_and_small(path):
    trace = load_trace(path)
    fidelity, summary = trace.fidelity, summarize(trace)
    assert (fidelity.bit_identical, fidelity.dropped, fidelity.corrupt) == (True, 0, 0)
    assert fidelity.overhead_pct <= 5
    assert path.stat().st_size < 2e6
    assert sorted(trace.tiles["tile"]) == list(range(8192))
    assert [lane.name for lane in summary.roles] == ["producer", "consumer 1", "consumer 2"]
    # The iterations that the trace saw must account for the time that the timer measured.
    consumer, grid = summary.roles[1], summary.grid
    laps = 8192 * -(-8192 // trace.header.config["tile_n"]) / grid.sms
    assert laps * consumer.iteration_cycles / grid.ghz / 1e6 == pytest.approx(summary.ms, rel=0.05)


def split(trace, plan):
    """What each launch of a plan would have recorded, had they all run exactly alike."""
    launches = []
    for sites in plan:
        roles = trace.header.program.roles
        lanes = {
            w: r
            for w, r in trace.header.lanes.items()
            if {s.id for s in roles[r].waits} & set(sites)
        }
        kept = np.isin(trace.events["site"], [0, 255, *sites]) & np.isin(
            trace.events["warp"], list(lanes)
        )
        header = trace.header.but(probed=tuple(sites), lanes=lanes)
        launches.append(replace(trace, header=header, events=take(trace.events, kept)))
    return replace(launches[0], later=tuple(launches[1:]))


def test_merged_launches_give_the_iteration_that_one_launch_gives(tmp_path, inline_cli):
    trace = load_trace(SMALL)
    whole, every = summarize(trace), list(plans(trace.header.program, Labels(), "roles"))
    assert [len(plan) for plan in every] == [1, 2, 4]
    for plan in every[1:]:
        assert {site for sites in plan for site in sites} == set(trace.header.probed)
        save_trace(split(trace, plan), tmp_path / "merged.fa4trace")
        merged = summarize(load_trace(tmp_path / "merged.fa4trace"))
        for mine, theirs in zip(merged.roles, whole.roles, strict=True):
            assert mine.by_phase() == pytest.approx(theirs.by_phase(), abs=0.5)
            assert mine.steady_share == pytest.approx(theirs.steady_share, abs=0.001)
        assert [f.cause for f in merged.findings] == [f.cause for f in whole.findings]
    screen = inline_cli("show", "merged.fa4trace").stdout
    assert "worst of 4 merged launches" in screen
    assert "split by merged means" in screen


def test_a_diff_accounts_for_all_of_the_change_although_tiles_differ():
    a, b = (summarize(load_trace(path)) for path in (PLAIN, TUNED))
    found = diff(a, b)
    assert found.knobs["tile_n"] == (64, 128)
    assert (found.delta_pct < -30, found.within_noise, found.warnings) == (True, False, ())
    for role in found.roles:
        total = sum(row.delta_us for row in (*role.phases, *found.scheduling))
        assert total == pytest.approx(1000 * (b.ms - a.ms), rel=0.002)


def test_a_trace_differs_from_itself_only_by_noise_and_from_another_card_with_a_warning():
    a = summarize(load_trace(SMALL))
    same = diff(a, a)
    assert same.within_noise
    assert all(row.within_noise for role in same.roles for row in role.phases)
    other = diff(a, a.but(device="NVIDIA H200", shape="b1s1"))
    assert [warning.split(":")[0] for warning in other.warnings] == [
        "The cards differ",
        "The shapes differ",
    ]


def test_every_view_says_when_records_were_dropped(inline_cli):
    cli = inline_cli
    trace = load_trace(SMALL)
    header = trace.header.but(fidelity=trace.fidelity.but(dropped=1234))
    save_trace(replace(trace, header=header), cli.folder / "t.fa4trace")
    for words in (["show"], ["show", "--grid"], ["show", "--export", "t.pftrace"], ["diff", SMALL]):
        assert "1,234 records were dropped" in cli(*words, "t.fa4trace").stdout
    assert b"1,234 records were dropped" in (cli.folder / "t.pftrace").read_bytes()


def test_the_pandas_table_covers_each_warps_time_without_gaps():
    spans = fa4opt.load_trace(str(SMALL)).to_pandas()
    assert {"wait K slot", "QK", "softmax", "store"} <= set(spans["name"])
    one = spans[(spans["role"] == "consumer 2") & (spans["cta"] == spans["cta"].iloc[0])]
    assert (one["start"] + one["cycles"]).tolist()[:-1] == one["start"].tolist()[1:]
    assert len(load_trace(SMALL).to_pandas("tiles")) == 256


def test_perfetto_gets_every_span_and_no_overlap_on_a_track(tmp_path):
    trace = load_trace(SMALL)
    write_perfetto(trace, tmp_path / "t.pftrace")
    packets = Perfetto.FromString((tmp_path / "t.pftrace").read_bytes()).packet
    tracks = {p.track_descriptor.uuid: [] for p in packets if p.HasField("track_descriptor")}
    for packet in (p for p in packets if p.HasField("track_event")):
        tracks[packet.track_event.track_uuid].append((packet.timestamp, packet.track_event.type))
    spans = sum(len(trace.to_pandas(table)) for table in ("spans", "tiles", "ctas"))
    assert sum(map(len, tracks.values())) == 2 * spans
    for events in tracks.values():
        assert [ns for ns, _ in events] == sorted(ns for ns, _ in events)
        assert all(kind == TrackEvent.TYPE_SLICE_BEGIN for _, kind in events[::2])


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 20)), max_size=20))
def test_spans_that_overlap_are_all_kept_on_separate_tracks(given_spans):
    spans = [(start, start + length, "") for start, length in given_spans]
    layers = without_overlap(spans)
    assert sorted(span for layer in layers for span in layer) == sorted(spans)
    assert all(a[1] <= b[0] for layer in layers for a, b in pairwise(layer))


def rewritten(tmp_path, change):
    with zipfile.ZipFile(SMALL) as old, zipfile.ZipFile(tmp_path / "t", "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name == "header.json" else old.read(name))
    return tmp_path / "t"


def test_a_trace_cannot_name_a_folder_to_load_code_from(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "spec.py").write_text("open('loaded', 'w').close()")
    monkeypatch.chdir(tmp_path)
    renamed = rewritten(tmp_path, lambda text: json.dumps(json.loads(text) | {"kernel": "mine"}))
    assert open_trace(renamed).header.advice == load_trace(SMALL).header.advice
    assert not (tmp_path / "loaded").exists()


def test_advice_on_a_knob_that_is_gone_is_left_out_and_the_rest_keeps_its_figures(tmp_path):
    trace = load_trace(SMALL)
    gone = trace.header.advice[0].but(change={"pv_wait": "after_exp"})
    save_trace(trace.with_header(advice=(gone, *trace.header.advice)), tmp_path / "t")
    advice = open_trace(tmp_path / "t").header.advice
    assert not any("pv_wait" in each.change for each in advice)
    assert any(each.recovers for each in advice)


def test_foreign_and_newer_files_are_refused_by_name(tmp_path):
    with pytest.raises(BadInput, match="not an fa4opt trace"):
        load_trace(ROOT / "README.md")
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as archive:
        archive.writestr("data.pkl", "x")
    with pytest.raises(BadInput, match="not an fa4opt trace"):
        load_trace(tmp_path / "other.zip")
    with pytest.raises(BadInput, match=r"format 2.*Upgrade"):
        load_trace(rewritten(tmp_path, lambda _: b'{"format": 2}'))


def test_a_truncated_or_damaged_file_is_refused_or_reads_the_same(tmp_path):
    data, chance, expected = SMALL.read_bytes(), random.Random(0), load_trace(SMALL)
    for attempt in range(200):
        changed = bytearray(data[: chance.randrange(len(data))] if attempt % 2 else data)
        if not attempt % 2:
            changed[chance.choice([chance.randrange(len(data)), -chance.randrange(1, 300)])] ^= 0x55
        (tmp_path / "t").write_bytes(changed)
        try:
            trace = load_trace(tmp_path / "t")
        except BadInput as error:
            assert str(tmp_path / "t") in str(error)
        else:
            assert not attempt % 2
            assert np.array_equal(trace.events["start"], expected.events["start"])


def test_a_header_with_any_one_number_changed_is_summarized_or_refused(tmp_path):
    chance, refused = random.Random(0), 0

    def numbers(node):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            if isinstance(value, dict | list):
                yield from numbers(value)
            elif type(value) in (int, float):
                yield node, key

    def change(text):
        header = json.loads(text)
        part = chance.choice([header, *({"loops": r["loops"]} for r in header["program"]["roles"])])
        node, key = chance.choice(list(numbers(part)))
        node[key] = chance.choice([-1, 0, 3, 200, 10**6])
        return json.dumps(header)

    for _ in range(50):
        try:
            assert summarize(load_trace(rewritten(tmp_path, change))).roles
        except BadInput:
            refused += 1
    assert refused


MEASURE = """
import sys, time
from fa4opt.trace.file import load_trace
from fa4opt.trace.summary import summarize
start = time.process_time()
summarize(load_trace(sys.argv[1]))
print(time.process_time() - start, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def test_large_traces_open_quickly_in_little_memory(tmp_path):
    trace, cost = load_trace(TUNED), {}
    for events in (10**6, 10**7):
        copies, ctas = -(-events // len(trace.events["cta"])), len(trace.ctas["cta"])

        def repeated(table, copies=copies, ctas=ctas):
            shift = np.repeat(np.arange(copies) * ctas, len(table["cta"]))
            return {n: np.tile(c, copies) + shift * (n == "cta") for n, c in table.items()}

        tables = {name: repeated(getattr(trace, name)) for name in ("ctas", "tiles", "events")}
        save_trace(replace(trace, later=(), **tables), tmp_path / "t")
        done = subprocess.run(
            [sys.executable, "-c", MEASURE, tmp_path / "t"],
            cwd=ROOT,
            capture_output=True,
            check=True,
        )
        cost[events] = tuple(map(float, done.stdout.split()))
    print(cost)
    assert cost[10**6][0] < 2
    assert cost[10**7][0] < 12 * 2
    assert cost[10**7][1] * 1024 < 2e9


def test_counters_are_read_or_their_absence_explained():
    report = f'==PROF== Connected\n"Metric Name","Metric Value"\n"{METRICS["tensor"]}","84.94"\n'
    assert parse_report(report).percent_of_peak == {"tensor": 84.94}
    assert "may not read" in parse_report("==ERROR== ERR_NVGPUCTRPERM - no permission").missing
    assert "LibraryNotLoaded" in parse_report("==ERROR== LibraryNotLoaded\nbye").missing
    assert load_trace(TUNED).header.counters.percent_of_peak.keys() == METRICS.keys()
