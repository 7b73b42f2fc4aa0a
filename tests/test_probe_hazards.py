"""Random walks through spliced code, checking the scheduling rules that the hardware does not."""

import itertools
import random
import re

import pytest

from fa4opt.binary.buffer import Layout
from fa4opt.binary.cubin import Cubin
from fa4opt.binary.encode import wait_mask
from fa4opt.binary.flow import flow_graph
from fa4opt.binary.program import TILE
from fa4opt.binary.reader import Binary
from fa4opt.binary.sass import disassemble
from fa4opt.binary.splice import splice
from fa4opt.runtime.tuned import config_for
from fa4opt.trace.plan import plans
from fa4opt.workloads import parse_workload

LAYOUT = Layout(grid=(132, 1, 1), block=(384, 1, 1), capacity=1000, recorded_ctas=132)
ALU_LATENCY, UNIFORM_LATENCY, SCOREBOARD_DELAY = 5, 6, 2


def walk(code, graph, cursor, start, chance):
    """Follow one path, and return the site in each record that it stores."""
    at, now, leaving = start, 0, False
    written, being_read, tags, sites, advanced = {}, {}, {}, [], -99
    store = re.compile(rf"\[R(\d+)\.U32\+UR{cursor.base}\+0x38\], R(\d+)")
    for _ in range(20_000):
        each = code[at]
        for register, (board, issued) in list(being_read.items()):
            if wait_mask(each.word) >> board & 1 and now - issued >= SCOREBOARD_DELAY:
                del being_read[register]
        if match := store.fullmatch(each.operands):
            offset, stamps = map(int, match.groups())
            for register in (offset, stamps, stamps + 1):
                assert now - written.pop(register) >= ALU_LATENCY, hex(at)
                being_read[register] = (each.word >> 113 & 7, now)
            sites.append(tags.pop(stamps))
        elif each.operands.startswith(f"UR{cursor.room}, "):
            advanced = now
        elif result := re.match(r"R(\d+), (.*)", each.operands):
            register, rest = int(result[1]), result[2]
            assert register not in being_read, hex(at)
            written[register] = now
            assert f"UR{cursor.room}" not in rest or now - advanced >= UNIFORM_LATENCY, hex(at)
            if tag := re.fullmatch(rf"R{register}, (0x\w+), 0x8|({TILE:#x})", rest):
                tags[register] = int(tag[1] or tag[2], 16)
        onward = list(graph.successors(at))
        leaving |= "GLOBALTIMER" in each.operands  # an exit probe runs only if its exit is taken
        if not onward or (leaving and each.name == "EXIT"):
            return sites
        at, now = chance.choice(onward), now + each.stall
    return sites


@pytest.mark.parametrize(
    ("shape", "tried"), [("b8s8192", (0, 1)), ("b32s1024-causal", (0,)), ("b4s8192h32d64", (0, -1))]
)
def test_each_plan_stores_its_records_in_order_and_without_a_hazard(kernel, builder, shape, tried):
    workload, chance = parse_workload(shape), random.Random(0)
    artifact = builder.build(kernel, workload, config_for(kernel, workload))
    binary = Binary(Cubin.read(artifact.cubin), kernel.info.labels)
    hops = {(s.start, s.end) for role in binary.program.roles for s in role.stretches}
    every = list(plans(binary.program, binary.labels, "roles"))
    for plan in (every[index] for index in tried):
        for sites in plan:
            code, stored = disassemble(splice(binary, sites, LAYOUT, 0)), set()
            graph, cursor = flow_graph(code), binary.spare.cursor()
            for start in (at for at, each in code.items() if each.name == "USETMAXREG"):
                for _ in range(25):
                    path = walk(code, graph, cursor, start, chance)
                    path = [site for site in path if site != TILE]
                    stored |= set(path)
                    assert len(plan) > 1 or set(itertools.pairwise(path)) <= hops
            assert stored == set(sites)
