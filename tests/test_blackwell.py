"""Reading and splicing upstream's Blackwell binaries. Nothing here runs on a GPU."""

import pytest

from fa4opt.binary.cubin import Cubin
from fa4opt.binary.inspection import inspect
from fa4opt.binary.sass import disassemble
from tests.foreign import artifact_of, binary_of, check_splice, loop_sites

WARPS = {
    "softmax": tuple(range(8)),
    "correction": (8, 9, 10, 11),
    "MMA": (12,),
    "epilogue": (13,),
    "load": (14,),
    "idle": (15,),
}


def roles_of(name):
    return {role.name: role for role in inspect(binary_of(name)).roles}


@pytest.mark.parametrize("name", ["plain", "paired"])
def test_roles_are_named_from_their_instructions_and_placed_on_their_warps(name):
    assert not binary_of(name).labels.roles
    assert {name: role.warps for name, role in roles_of(name).items()} == WARPS


def test_main_loops_are_found_and_barriers_in_registers_are_named():
    roles, sites = roles_of("plain"), binary_of("plain").program.sites
    laps = {n: [(sites[s.start].name, s.does) for s in r.main_loop] for n, r in roles.items()}
    assert laps["softmax"][0] == ("wait S", ("max", "exp", "convert"))
    assert laps["softmax"][1][0] == "wait stats slot"
    assert laps["load"] == [("wait KV slot", ("load",))] * 2
    assert laps["correction"] == [("wait barrier", ("rescale?",))] * 2
    assert {wait for wait, does in laps["MMA"] if "MMA" in does} >= {"wait P", "wait rest of P"}


def test_only_pipes_with_a_known_rate_are_counted():
    b200, b300 = (roles_of(name)["softmax"].pipes for name in ("plain", "paired"))
    assert b200.keys() == b300.keys() == {"exp2", "issue"}
    # A thread has a row of 128 scores, and one more exponential rescales it.
    assert (b200["exp2"], b300["exp2"]) == (129 * 8, 129 * 4)


@pytest.mark.parametrize("name", ["plain", "paired"])
def test_splicing_keeps_every_instruction_and_target_and_records_without_a_hazard(name):
    binary = binary_of(name)
    assert sum(each.name == "CALL" for each in binary.code.values()) >= 2
    assert binary.cubin.jump_targets or name == "paired"
    assert binary.spare.crowded  # the MMA warp uses every uniform register
    assert loop_sites(binary) <= check_splice(binary, launches=3)


def test_a_role_with_no_unused_register_borrows():
    binary = binary_of("paired")
    (correction,) = (role for role in binary.program.roles if role.name == "correction")
    for site in correction.waits:
        wait = binary.waits[site.id]
        (choice,) = binary.spare.temporaries(wait, binary.roles.around(wait.head))
        assert choice.borrowed


def test_a_wait_that_one_elected_thread_runs_gets_no_probe_and_the_reason():
    unprobed = [site.unprobed for site in binary_of("paired").program.sites.values()]
    assert [*filter(None, unprobed)] == ["only some threads run it"] * 2


def test_the_second_form_of_the_code_can_be_left_out():
    binary = binary_of("plain")
    bare = binary.cubin.without_capsule()
    assert bare.without_capsule() is None
    assert disassemble(bare) == binary.code


def test_inspect_says_that_blackwell_has_not_run(inline_cli):
    cli = inline_cli
    screen = cli("inspect", artifact_of("plain").cubin, "--splice", "out.cubin").stdout
    assert "Splicing sm_100a code is not yet run on hardware" in screen
    assert "softmax  192 registers, warps 0-7 (2 warpgroups)" in screen
    assert "Not counted on sm_100a: tensor" in screen
    assert len(Cubin.read(cli.folder / "out.cubin").code) > len(binary_of("plain").cubin.code)
