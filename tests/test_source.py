"""`show --source`, and the listing that a trace keeps for it."""

import json
import zipfile
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from fa4opt.binary.cubin import Cubin
from fa4opt.binary.list_code import known_sources, list_code
from fa4opt.binary.reader import Binary
from fa4opt.binary.rewrite import shifted
from fa4opt.cli import app
from fa4opt.commands.showing import show_source
from fa4opt.core.errors import BadInput
from fa4opt.trace.file import load_trace, save_trace
from fa4opt.trace.probing import read_binary
from fa4opt.trace.source import RoleCode
from fa4opt.trace.spans import stretch_key
from fa4opt.workloads import parse_workload
from tests.conftest import FAST, RELEASED, ROOT, TRACES

TUNED = TRACES / "b8s8192-tuned.fa4trace"
OLD = RELEASED / "0.1.0" / "plain.fa4trace"
OWN_KERNELS = {spec.parent.name for spec in ROOT.glob("kernels/*/spec.py")} - {"upstream"}


def shown(*words):
    words = ["show", "--source", *map(str, words)]
    return CliRunner().invoke(app, words, env={"COLUMNS": "80"}, catch_exceptions=False).stdout


def loop_of(found, role):
    return [line for line in found.source_lines if (line.role, line.part) == (role, "loop")]


def exponentials(lines):
    return [line for line in lines if any("MUFU.EX2" in each.sass for each in line.instructions)]


def test_a_build_keeps_every_call_and_its_text_at_any_alignment(kernel, builder):
    artifact = builder.build(kernel, parse_workload("b32s1024-causal"), kernel.info.plain | FAST)
    binary = read_binary(artifact, kernel)
    moved = Binary(shifted(Cubin.read(artifact.cubin), binary.code, 3), binary.labels)

    def stacks(binary, opcode):
        listing = list_code(binary, kernel.sources)
        chosen = (each for each in listing.instructions.values() if opcode in each.text)
        return [[listing.lines[index] for index in each.stack] for each in chosen]

    found = stacks(binary, "MUFU.EX2")
    assert len(found) > 100 and found == stacks(moved, "MUFU.EX2")
    for outermost, role, *_, innermost in found:
        assert (outermost.file, role.file, innermost.file) == ("kernel.py", "roles.py", "ptx.py")
        assert "self.take(" in role.text  # the `while` around it is no call


def test_source_is_found_for_a_build_made_elsewhere_but_not_for_a_librarys_namesake():
    sources = {"kernel.py": b"own", "util.py": b"util", "../hopper/kernel.py": b"sibling"}
    files = ["/gone/mine/kernel.py", "/site/hopper/kernel.py", "/site/library/util.py"]
    assert known_sources(files, files[0], sources) == {files[0]: b"own", files[1]: b"sibling"}


def test_a_loops_lines_add_up_to_its_measured_iteration_and_only_waits_count_as_measured():
    found = show_source(TUNED)
    for role in ("producer", "consumer"):
        lanes, lines = [lane for lane in found.roles if lane.role == role], loop_of(found, role)
        steps = [step for lane in lanes for step in lane.steps]
        whole, waits = (
            sum(step.cycles for step in steps if step.kind not in left_out) / len(lanes)
            for left_out in ((), ("work",))
        )
        assert sum(line.cycles for line in lines) == pytest.approx(whole, abs=2)
        assert sum(line.measured for line in lines) == pytest.approx(waits, abs=1)
        measured = [each.sass for line in lines for each in line.instructions if each.measured]
        assert all("SYNCS" in sass or "BAR" in sass for sass in measured) and measured
        assert all(line.instructions for line in lines)


def test_softmax_is_charged_to_the_roles_own_lines_and_depth_opens_its_calls():
    own = exponentials(loop_of(show_source(TUNED), "consumer"))
    assert own and all(line.file == "steps.py" and "self." in line.text for line in own)
    deepest = exponentials(loop_of(show_source(TUNED, depth=99), "consumer"))
    assert any("ptx.exp2(" in line.text for line in deepest)
    assert not {line.file for line in deepest} & {"steps.py", "ptx.py"}


def test_a_whole_tiles_store_goes_to_its_own_line_and_not_to_that_of_a_split_tile():
    lines = show_source(TRACES / "mixed-chunk-tuned.fa4trace").source_lines
    store, deposit = (
        sum(line.cycles for line in lines if call in line.text)
        for call in ("epilogue.store(", "merge.deposit(")
    )
    assert store > deposit > 0


def test_a_stretch_is_shared_out_by_stall_counts():
    trace = load_trace(TUNED)
    role = trace.header.program.roles[-1]
    stretch = max(role.lap(role.loops[0]), key=lambda each: each.work.instructions)
    cycles = {stretch_key(stretch.start, stretch.end): 1000}
    lines = RoleCode(trace.listing, role).lines("loop", cycles, trace.header.program.sites)
    shared = [each for line in lines for each in line.instructions]
    stalls = [max(1, each.stall) for each in shared]
    assert len(shared) == stretch.work.instructions and len(set(stalls)) > 1
    assert sum(each.stall for each in shared) == stretch.work.unhindered
    expected = [1000 * stall / sum(stalls) for stall in stalls]
    assert [each.cycles for each in shared] == pytest.approx(expected, abs=0.001)


def test_the_screen_says_what_is_measured_and_fits_its_width():
    brief, whole = shown(TUNED), shown(TUNED, "--all", "--role", "cons")
    assert "measured  shared line" in brief and "stall counts" in " ".join(brief.split())
    assert "consumer, outside" not in brief and "consumer, outside" in whole
    assert "producer" not in whole and "MUFU.EX2 R" in whole
    assert max(map(len, (brief + whole).splitlines())) <= 80
    assert {"file", "line", "cycles"} <= json.loads(shown(TUNED, "--json"))["source_lines"][
        0
    ].keys()


def test_a_released_trace_shows_its_measured_steps_and_says_what_it_lacks():
    assert "holds no instructions or source text" in shown(OLD) and "shared" not in shown(OLD)
    softmax = max(loop_of(show_source(OLD), "consumer"), key=lambda line: line.cycles)
    assert (softmax.text, softmax.file) == ("softmax", "softmax.py")
    assert softmax.last_line > softmax.line and softmax.measured == softmax.cycles


def test_a_binary_with_no_line_table_still_lists_its_instructions(tmp_path):
    trace = load_trace(TUNED)
    bare = {at: each.but(stack=()) for at, each in trace.listing.instructions.items()}
    listing = trace.listing.but(lines=(), instructions=bare)
    save_trace(replace(trace, listing=listing), path := tmp_path / "bare.fa4trace")
    screen = shown(path, "--all")
    assert "Compile it with -lineinfo" in screen and "HGMMA" in screen


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["--sm", "3"], "takes no --sm"), (["--grid"], "--grid"), (["--role", "x"], "no role 'x'")],
)
def test_options_that_would_be_ignored_are_refused(words, cause):
    with pytest.raises(BadInput, match=cause):
        shown(TUNED, *words)


@pytest.mark.parametrize(
    "damage",
    [
        {"lines": []},
        {"waits": {"1": 7}},
        {"routes": [{"start": 0, "end": 1, "runs": [[0, 2**60]]}]},
    ],
    ids=lambda damage: next(iter(damage)),
)
def test_a_damaged_listing_is_refused(damage, tmp_path):
    path = tmp_path / "damaged.fa4trace"
    with zipfile.ZipFile(TUNED) as whole, zipfile.ZipFile(path, "w") as damaged:
        for name in whole.namelist():
            data = whole.read(name)
            damaged.writestr(
                name, json.dumps(json.loads(data) | damage) if name == "listing.json" else data
            )
    with pytest.raises(BadInput, match=r"not a valid trace: .* does not list"):
        load_trace(path)


def test_shipped_traces_hold_no_code_of_other_peoples_kernels():
    for path in (*TRACES.rglob("*.fa4trace"), *(ROOT / "experiments").rglob("*.fa4trace")):
        if any(name.endswith("listing.json") for name in zipfile.ZipFile(path).namelist()):
            assert load_trace(path).header.kernel in OWN_KERNELS, path
