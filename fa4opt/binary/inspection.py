"""The part of a diagnosis that the binary gives by itself."""

from functools import partial
from pathlib import Path

from fa4opt.binary.buffer import Layout
from fa4opt.binary.program import Loop, Role, Stretch
from fa4opt.binary.reader import Binary
from fa4opt.binary.splice import obstacle, splice
from fa4opt.core.records import Record, replacing


class RoleReport(Role):
    main_loop: tuple[Stretch, ...]  # one lap, by its shortest path
    pipes: dict[str, float]  # cycles that one warpgroup's lap needs of each


class Inspection(Record):
    path: str
    kernel: str
    code_sha256: str
    instructions: int
    registers: int
    spill_bytes: int
    roles: tuple[RoleReport, ...]
    spliced: str | None = None
    arch: str = ""
    unspliceable: str | None = None  # why its waits cannot be probed
    caveat: str | None = None


def inspect(binary: Binary) -> Inspection:
    roles = []
    for role in binary.program.roles:
        loop = max(role.loops, key=partial(_importance, role), default=None)
        lap, pipes = (role.lap(loop), role.lap_pipes(loop)) if loop else ([], {})
        roles.append(RoleReport(**dict(role), main_loop=tuple(lap), pipes=pipes))
    cubin = binary.cubin
    return Inspection(
        path=str(cubin.name),
        kernel=cubin.kernel,
        code_sha256=cubin.code_sha256,
        instructions=len(binary.code),
        registers=cubin.registers,
        spill_bytes=cubin.frame_bytes,
        roles=tuple(roles),
        arch=binary.target.name,
        unspliceable=obstacle(binary),
        caveat=binary.caveat,
    )


def _importance(role: Role, loop: Loop) -> tuple[float, ...]:
    """The main loop has the most arithmetic. Of two with as much, the longer also masks."""
    lap, pipes = role.lap(loop), role.lap_pipes(loop)
    does = {name.rstrip("?") for stretch in lap for name in stretch.does} - {"mask"}
    return pipes.get("tensor", 0), role.computes(loop), len(does), len(lap), -pipes["issue"]


def write_spliced(binary: Binary, path: Path) -> None:
    """For reading, not for running: its probes point at a null buffer."""
    layout = Layout(grid=(1, 1, 1), block=(1024, 1, 1), capacity=1024, recorded_ctas=1)
    with replacing(path) as draft:
        draft.write_bytes(splice(binary, binary.program.probeable, layout, address=0).data)
