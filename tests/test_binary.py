"""Reading and splicing the real kernel's binary."""

import random

import pytest

from fa4opt.binary.buffer import Layout
from fa4opt.binary.cubin import Cubin
from fa4opt.binary.reader import Binary
from fa4opt.binary.rewrite import shifted
from fa4opt.binary.sass import disassemble
from fa4opt.binary.splice import splice
from fa4opt.core.errors import BadInput
from fa4opt.spec import Labels
from fa4opt.workloads import parse_workload
from tests.conftest import FAST

LAYOUT = Layout(grid=(132, 1, 1), block=(384, 1, 1), capacity=1000, recorded_ctas=132)
ADDRESS = 0x7F12_3456_0000


def read(kernel, builder, change):
    workload = parse_workload("b32s1024-causal")
    artifact = builder.build(kernel, workload, kernel.info.plain | FAST | change)
    return Binary(Cubin.read(artifact.cubin), kernel.info.labels)


@pytest.fixture(scope="module")
def binary(kernel, builder):
    return read(kernel, builder, {})


def loop_names(role):
    (loop,) = role.loops
    names = {site.id: site.name for site in role.waits}
    return [names[site] for site in loop.spine]


def test_roles_waits_and_stretches_are_named(binary):
    producer, consumer = binary.program.roles
    assert (producer.name, consumer.name) == ("producer", "consumer")
    assert loop_names(producer) == ["wait K slot", "wait V slot"]
    assert loop_names(consumer) == ["wait K", "wait turn", "wait V", "wait QK", "wait PV"]
    lap = consumer.lap(consumer.loops[0])
    assert [stretch.phase for stretch in lap] == ["other", "QK", "PV", "softmax", "softmax"]
    assert {"exp", "rescale?"} <= set(lap[-1].does)
    assert lap[-1].lines.startswith("softmax.py:")
    assert not any(site.unprobed for site in binary.program.sites.values())


def test_pipe_loads_follow_from_the_arithmetic(binary, kernel, builder):
    def pipes(each):
        consumer = each.program.roles[1]
        return consumer.lap_pipes(consumer.loops[0])

    assert pipes(binary)["tensor"] == 2 * 64 * 128 * 128 / 2048
    assert pipes(binary)["exp2"] == 64 * 8
    assert pipes(read(kernel, builder, {"exp_emu_ratio": 0.125}))["exp2"] == 56 * 8


def test_without_labels_names_come_from_the_binary(binary):
    producer, consumer = Binary(binary.cubin, Labels()).program.roles
    assert (producer.name, consumer.name) == ("producer", "consumer")
    assert loop_names(consumer)[:2] == ["wait K", "wait barrier"]


@pytest.mark.parametrize(
    ("change", "borrow"), [({}, False), ({}, True), ({"persistence": "off"}, False)]
)
def test_splicing_keeps_every_instruction_and_never_shortens_a_stall(
    kernel, builder, change, borrow
):
    binary = read(kernel, builder, change)
    sites = [site for loop in (r.loops[0] for r in binary.program.roles) for site in loop.sites]
    sites = sites if borrow else list(binary.program.sites)
    spliced = splice(binary, sites, LAYOUT, ADDRESS, shift=3, borrow=borrow)
    new = list(disassemble(spliced).values())

    def text(each):
        return each.guard, each.opcode, each.operands

    position, cycles, places = 0, 0, {}
    for old in (each for each in binary.code.values() if each.name != "NOP"):
        while text(new[position]) != text(old):
            cycles += new[position].stall
            position += 1
        places[old.offset] = (new[position], cycles)
    for old in binary.code.values():
        if (
            old.offset in places
            and old.next in places
            and old.name != "BRA"
            and text(old) != text(binary.code[old.next])
        ):
            assert places[old.next][1] - places[old.offset][1] >= old.stall
    tags = {
        int(e.operands.split(", ")[2], 16)
        for e in new
        if e.name == "LEA" and e.operands.endswith(", 0x8") and ", 0x" in e.operands[:-5]
    }
    assert tags >= set(sites)
    listed = [disassemble(spliced)[at].opcode for at in spliced.listed_offsets()[-1:]]
    assert listed == [binary.code[at].opcode for at in binary.cubin.listed_offsets()[-1:]]


def test_probes_keep_off_the_registers_of_products_in_flight(binary):
    consumer = binary.regions[1]
    operands = set()
    for at in consumer.offsets:
        if (each := binary.code[at]).name == "HGMMA":
            total, a = each.operands.split(", ")[:2]
            operands |= set(range(int(total[1:]), int(total[1:]) + 64))
            operands |= set(range(int(a[1:]), int(a[1:]) + 4)) if a[0] == "R" else set()
    for site in binary.program.roles[1].loops[0].sites:
        for borrow in (False, True):
            for stamps, offset, _ in binary.spare.temporaries(
                binary.waits[site], [consumer], borrow
            ):
                assert not {stamps, stamps + 1, offset} & operands
                assert max(stamps + 1, offset) < consumer.registers - 2


def test_a_site_with_no_free_registers_is_named_with_the_reason(binary, monkeypatch):
    crowded = Binary(binary.cubin, binary.labels)
    monkeypatch.setattr(crowded.spare, "temporaries", lambda *_: [])
    assert {site.unprobed for site in crowded.program.sites.values()} == {
        "no registers are free across it"
    }


def test_a_shift_moves_every_instruction_and_branch_target(binary):
    moved = disassemble(shifted(binary.cubin, binary.code, 5))
    for old in binary.code.values():
        new = moved[old.offset + 80]
        assert (new.opcode, new.target) == (old.opcode, old.target and old.target + 80)


def test_an_unknown_attribute_stops_splicing(binary):
    known = bytes([4, 0x37, 4, 0])
    assert binary.cubin.data.count(known) == 1
    cubin = Cubin(binary.cubin.data.replace(known, bytes([4, 0x7E, 4, 0])))
    with pytest.raises(BadInput, match="unknown attribute 0x7e"):
        cubin.with_code(cubin.code, {at: at for at in binary.code})


def damaged(data, chance):
    """Cut short, or with a few bytes changed where the structure is: the two ends."""
    if chance.random() < 0.25:
        return data[: chance.randrange(len(data))]
    changed = bytearray(data)
    for _ in range(chance.randint(1, 6)):
        changed[chance.choice([chance.randrange(64), -chance.randrange(1, 1700)])] = (
            chance.randrange(256)
        )
    return bytes(changed)


def test_a_damaged_container_is_read_or_clearly_refused(binary):
    chance, refused = random.Random(0), 0
    for _ in range(300):
        try:
            assert Cubin(damaged(binary.cubin.data, chance)).code
        except BadInput:
            refused += 1
    assert refused > 75


def test_damaged_code_is_read_or_clearly_refused(binary):
    chance, start, refused = random.Random(0), binary.cubin.data.index(binary.cubin.code), 0
    for _ in range(12):
        data = bytearray(damaged(binary.cubin.data, chance).ljust(len(binary.cubin.data), b"\0"))
        for _ in range(3):
            data[start + chance.randrange(len(binary.cubin.code))] = chance.randrange(256)
        try:
            assert Binary(Cubin(bytes(data)), Labels()).program.roles
        except BadInput:
            refused += 1
    assert refused


def test_build_and_inspect_need_no_gpu(inline_cli):
    cli = inline_cli
    settings = [f"--set={name}={value}" for name, value in FAST.items()]
    built = cli.json("build", "--shape", "b32s1024-causal", "--from", "plain", *settings)
    assert (built["registers"], built["spill_bytes"]) == (168, 0)
    found = cli.json("inspect", built["cubin"], "--splice", "out.cubin")
    assert found["code_sha256"] == built["code_sha256"]
    assert [role["name"] for role in found["roles"]] == ["producer", "consumer"]
    assert found["roles"][0]["waits"][0]["name"] == "wait K slot"
    assert len(Cubin.read(cli.folder / "out.cubin").code) > 16 * found["instructions"]
    assert "tensor 1,024" in cli("inspect", built["cubin"]).stdout
    assert "not a valid cubin" in cli.error("inspect", built["library"])
