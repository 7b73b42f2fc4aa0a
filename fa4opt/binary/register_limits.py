"""Finds registers for probes: those that another role, or the SM itself, leaves unused."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fa4opt.binary.encode import with_immediate
from fa4opt.binary.flow import Code, Region
from fa4opt.binary.registers import ENTRY_REGISTERS, Spare

STEP, FEWEST, MOST = 8, 24, 256  # what setmaxnreg can grant
SM_QUARTER = 512  # registers for each lane in a quarter of an SM, which holds up to 16 warps
PROBE_REGISTERS = 4  # that a wait's probe needs
PROBE_SETS = 3  # probes that follow each other closely need not wait if each has its own registers
FREE = 32  # so up to this many cost no occupancy


def rebalance_registers(
    regions: Sequence[Region], warps: Mapping[int, Sequence[int]], at_launch: int, spare: Spare
) -> list[Region] | None:
    """A producer's and a consumer's regions, if the one can give the other a step."""
    if len(regions) != 2 or not all(warps.get(region.start) for region in regions):
        return None
    donor, needy = regions
    if spare.unused(needy) or needy.registers + STEP > MOST:
        return None
    donors, takers = (len(warps[region.start]) for region in regions)
    left = (donors + takers) * at_launch - takers * (needy.registers + STEP)
    donor = replace(donor, registers=min(donor.registers, left // donors // STEP * STEP))
    if donor.registers < FEWEST or not spare.fits(donor) or not spare.unused(donor):
        return None
    return [donor, replace(needy, registers=needy.registers + STEP)]


def roomier(region: Region, threads: int | None, spare: Spare) -> Region:
    """A kernel of one role, with more registers if it has none to spare and as many of its CTAs
    then fit on an SM."""
    if region.registers < ENTRY_REGISTERS:
        return replace(region, registers=FREE)
    if not threads or (spare.unused(region) and spare.cursor()):
        return region

    def ctas(registers: int) -> int:
        warps = 4 * (SM_QUARTER // max(FREE, -(-registers // STEP) * STEP))
        return warps // -(-threads // 32)

    wanted = (region.registers + sets * PROBE_REGISTERS for sets in range(PROBE_SETS, 0, -1))
    wanted = (min(count, MOST - 1) for count in wanted) if not spare.cursor() else wanted
    fitting = (count for count in wanted if count < MOST and ctas(count) == ctas(region.registers))
    return replace(region, registers=next(fitting, region.registers))


def with_register_limits(code: Code, regions: Sequence[Region]) -> Code:
    """The code with each role asking for its region's registers."""
    changed = dict(code)
    for region in regions:
        old = code[region.start]
        changed[region.start] = replace(
            old,
            word=with_immediate(old.word, region.registers),
            operands=" ".join([*old.operands.split()[:-1], hex(region.registers)]),
        )
    return changed
