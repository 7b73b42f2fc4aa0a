"""Findings and diffs name the line of a fault that tools/source_faults.py planted, on an H200."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from fa4opt.binary.loops import within_products
from fa4opt.commands.showing import diff
from fa4opt.trace.file import load_trace, save_trace
from fa4opt.trace.summary import summarize
from tests.conftest import ROOT

RECORDINGS = ROOT / "tests" / "recordings"
SOUND, SLOW_EXP = RECORDINGS / "b4s4096.fa4trace", RECORDINGS / "dense-slow-exp.fa4trace"


@pytest.mark.parametrize(
    ("fault", "cause", "code", "measured_pct"),
    [
        ("dense-slow-exp", "FMUL", "ex2.approx.f32", 3.3),
        ("dense-drained", "early wait", "self.products.wait()", 5.7),
        ("dense-late-turn", "late turn", "self.turn.give()", 28.5),
        ("dense-always-mask", "ISETP", "blocks.hide(", 4.5),
        ("dense-one-load", "wait for its own load", "cute.copy(", 9.8),
        ("dense-unfused", "FADD", "ptx.multiply(", 58.1),  # most of it in spills
        ("backward-fence", "fence", "fence_acq_rel_gpu", 72.8),  # most of it in serial products
    ],
)
def test_a_fault_is_blamed_on_its_line_with_about_its_cost(fault, cause, code, measured_pct):
    findings = summarize(load_trace(RECORDINGS / f"{fault}.fa4trace")).findings
    blamed = next(each for each in findings[:3] if each.expected_pct)
    assert blamed.cause == cause and code in blamed.source.text
    assert 1 / 1.5 <= blamed.expected_pct / measured_pct <= 1.5
    assert blamed.expected_pct <= blamed.bound_pct


def test_no_line_of_the_sound_kernel_is_blamed():
    findings = summarize(load_trace(SOUND)).findings
    assert all(each.source and each.expected_pct is None for each in findings)


def test_a_diff_names_the_edited_line_and_the_new_finding():
    found, _ = diff(SOUND, SLOW_EXP)
    first = found.lines[0]
    assert first.edited and first.part == "loop" and "ex2.approx.f32" in first.text
    assert {"FMUL", "FSETP"} <= first.opcodes.keys()
    assert (found.findings[0].kind, found.findings[0].bound_pct[0]) == ("surplus", None)


def test_a_file_that_is_named_after_another_folder_has_not_changed(tmp_path):
    trace = load_trace(SOUND)
    lines = tuple(e.but(file=e.file.replace("lib/", "copy/")) for e in trace.listing.lines)
    assert lines != trace.listing.lines
    save_trace(replace(trace, listing=trace.listing.but(lines=lines)), tmp_path / "copy.fa4trace")
    assert not diff(SOUND, tmp_path / "copy.fa4trace")[0].lines


@pytest.mark.parametrize(("around", "inside"), [("MUFU.EX2", {32, 48, 64}), ("FADD", set())])
def test_a_loop_of_products_is_work_of_a_loop_that_has_the_softmax(around, inside):
    rows = [("NOP", None), (around, None), ("HMMA", None), ("BAR", None), ("BRA", 32), ("BRA", 16)]
    code = {
        16 * n: SimpleNamespace(offset=16 * n, opcode=text, name=text.split(".")[0], target=target)
        for n, (text, target) in enumerate(rows)
    }
    assert within_products(code) == inside
