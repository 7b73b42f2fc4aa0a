"""Shapes of control flow that cuBLAS and the backward passes have, in small kernels of our own."""

import subprocess
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from fa4opt.binary.cubin import Cubin
from fa4opt.binary.encode import nop
from fa4opt.binary.flow import find_waits, flow_graph
from fa4opt.binary.reader import Binary
from fa4opt.binary.rewrite import Insertion
from fa4opt.binary.sass import Instruction
from fa4opt.binary.slots import Deferred, Slots
from fa4opt.spec import Labels
from tests.foreign import check_splice

TRY = "SYNCS.PHASECHK.TRANS64.TRYWAIT"
STORE = "st.volatile.global.u32 [%d], %i;"


def assembled(folder, body):
    (package,) = find_spec("triton").submodule_search_locations
    ptxas = Path(package, "backends", "nvidia", "bin", "ptxas")
    (folder / "k.ptx").write_text(
        ".version 8.5\n.target sm_90a\n.address_size 64\n"
        ".visible .entry k(.param .u64 p, .param .u32 n) .reqntid 128 {"
        ".reg .b32 %n, %i, %j, %w; .reg .b64 %d; .reg .pred %p, %q; .shared .b64 bars[4];"
        "ld.param.u64 %d, [p]; ld.param.u32 %n, [n]; mov.u32 %i, 0; mov.u32 %j, 0;"
        f"mov.u32 %w, %tid.x; shr.u32 %w, %w, 5; {body} ret; }}"
    )
    subprocess.run([ptxas, "-arch=sm_90a", "k.ptx", "-o", "k.cubin"], cwd=folder, check=True)
    return Binary(Cubin.read(folder / "k.cubin"), Labels())


def attempt(barrier):
    return f"mbarrier.try_wait.parity.shared.b64 %q, [bars+{8 * barrier}], 0;"


def wait(barrier):
    return f"W{barrier}: {attempt(barrier)} @!%q bra W{barrier};"


def loop(name, body, counter="%i"):
    step = f"add.u32 {counter}, {counter}, 1; setp.lt.u32 %p, {counter}, %n; @%p bra {name};"
    return f'{name}: .pragma "nounroll"; {body} {step}'


def test_a_barrier_that_is_tried_early_is_waited_for_at_the_branch_on_the_result(tmp_path):
    early = f"{attempt(1)} {STORE} bar.sync 0; @%q bra OPEN; {wait(1)} OPEN: {STORE}"
    binary = assembled(tmp_path, loop("L", early))
    (role,) = binary.program.roles
    assert [(site.kind, site.unprobed) for site in role.waits] == [
        ("barrier", None),
        ("mbarrier", None),
    ]
    assert [each.spine for each in role.loops] == [(1, 2)]  # so every iteration passes it
    assert {1, 2} <= check_splice(binary)


def test_a_jump_into_the_retries_of_an_early_try_starts_the_same_wait():
    lines = [
        ("", "BRA", "`", 0x60),
        ("", "BRA", "!P2, `", 0x60),
        ("", TRY, "P2, [UR6], R4", None),
        ("", "BAR.SYNC", "0x0", None),
        ("P0", "BRA", "`", 0x10),
        ("", "EXIT", "", None),
        ("", TRY, "P2, [UR7], R4", None),
        ("P2", "BRA", "`", 0x20),
        ("", "BRA", "`", 0x60),
    ]
    code = {16 * n: Instruction(16 * n, 0, *line, None, ()) for n, line in enumerate(lines)}
    found, _ = find_waits(code, flow_graph(code))
    assert (found.heads, found.exits) == ((0x10, 0), {0x10: False, 0x70: True})


def test_an_inner_loop_is_found_where_the_outer_one_comes_back_to_the_same_wait(tmp_path):
    inner = loop("INNER", f"{wait(1)} {STORE}")
    binary = assembled(tmp_path, loop("OUTER", f"{STORE} {inner} bar.sync 0;", "%j"))
    assert [each.sites for each in binary.program.roles[0].loops] == [(1,)]


@pytest.mark.parametrize("number", ["", "and.b32 %w, %w, 3;"], ids=["whole", "masked"])
def test_warps_whose_jobs_follow_each_other_in_the_code_are_roles_of_their_own(tmp_path, number):
    jobs = (
        f"setp.ne.u32 %p, %w, {warp}; @%p bra NOT{warp}; {loop(f'L{warp}', wait(warp + 1))} "
        f"NOT{warp}: {STORE}"
        for warp in (0, 1)
    )
    binary = assembled(tmp_path, number + " ".join(jobs))
    roles = binary.program.roles
    assert [(role.warps, len(role.loops)) for role in roles] == [((0,), 1), ((1,), 1)]
    # Both jobs' registers are spared.
    assert binary.roles.around(binary.waits[1].head) == binary.regions


def test_a_record_is_not_put_off_until_threads_that_branched_apart_meet_again():
    lines = [("P0", "BRA", "`", 0x20), ("", "MEMBAR.ALL.GPU", "", None), ("", "BSYNC", "B0", None)]
    code = {16 * n: Instruction(16 * n, 0, *line, None, ()) for n, line in enumerate(lines)}
    edit = SimpleNamespace(at=defaultdict(Insertion))
    Slots(edit, code, flow_graph(code), (), ()).fill({0: [Deferred(nop())]})
    assert [at for at, each in edit.at.items() if each.before] == [0]
