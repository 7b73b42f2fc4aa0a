"""How the architectures that fa4opt reads differ."""

from dataclasses import asdict, replace

from fa4opt.binary.cubin import Cubin
from fa4opt.binary.sass import architecture
from fa4opt.core.cards import ARCHS, Arch
from fa4opt.core.errors import BadInput


class Target(Arch):
    @property
    def zero_uniform(self) -> int:
        """The number of URZ. Blackwell has more uniform registers, and UR63 is one of them."""
        return 255 if self.blackwell else 63

    @property
    def unrated(self) -> tuple[str, ...]:
        """Pipes whose load is not counted. A Blackwell product takes its shape from a register,
        and there is no source for the rates of the packed arithmetic."""
        return ("tensor", "FMA", "ALU", "shared memory") if self.blackwell else ()


def target_of(cubin: Cubin) -> Target:
    name = architecture(cubin)
    if not (arch := ARCHS.get(name.rstrip("af") + "a")):
        raise BadInput(f"{cubin.name} is for {name}; fa4opt reads binaries for {', '.join(ARCHS)}")
    return Target(**asdict(replace(arch, name=name)))
