"""What is known of each architecture and each card. No other module states such a fact."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Arch:
    name: str
    blackwell: bool
    sms: int  # of its usual card, for choices that are made with no card at hand
    exp2_cycles: int  # for which one warp's MUFU.EX2 holds its quarter of the SM
    l2_bytes: int
    shared_bytes: int = 227 * 1024  # the most for one CTA
    # Limits that none of its cards can pass, where they are known.
    sm_flops_per_cycle: int | None = None  # in 16-bit types; FP8 doubles it
    highest_hz: float | None = None
    cache_bytes_per_s: float | None = None  # for reading 400 MB of caches, L2's help included

    @property
    def capability(self) -> int:
        return int(self.name.removeprefix("sm_").removesuffix("a"))

    @property
    def zero_uniform(self) -> int:
        """The number of URZ. Blackwell has more uniform registers, and UR63 is one of them."""
        return 255 if self.blackwell else 63

    @property
    def unrated(self) -> tuple[str, ...]:
        """Pipes whose load is not counted. A Blackwell product takes its shape from a register,
        and there is no source for the rates of the packed arithmetic."""
        return ("tensor", "FMA", "ALU", "shared memory") if self.blackwell else ()


SM90 = Arch(
    "sm_90a",
    blackwell=False,
    sms=132,
    exp2_cycles=8,
    l2_bytes=50 * 2**20,
    sm_flops_per_cycle=4096,
    highest_hz=1.98e9,
    cache_bytes_per_s=5.6e12,  # a GH200's 4.9 TB/s, and the eighth that its L2 could hold
)
# B200 has H100's special function units (together.ai/blog/flashattention-4), and B300 doubles their
# rate for exp2 (NVIDIA's blog, "Making Softmax More Efficient with NVIDIA Blackwell Ultra").
SM100 = Arch("sm_100a", blackwell=True, sms=148, exp2_cycles=8, l2_bytes=126 * 2**20)
SM103 = Arch("sm_103a", blackwell=True, sms=148, exp2_cycles=4, l2_bytes=126 * 2**20)
ARCHS = {arch.name: arch for arch in (SM90, SM100, SM103)}

# Bytes a second, from NVIDIA's data sheets, by words in the card's name. The first match counts.
MEMORY_RATES = {
    "H100 80GB HBM3": 3.35e12,
    "H100 NVL": 3.9e12,
    "H100 PCIe": 2.0e12,
    "NVIDIA H200": 4.8e12,
    "NVIDIA B200": 8.0e12,
}


class BestOnH100:
    """The best that attention kernels have been measured at, on an H100 80GB HBM3."""

    BYTES_PER_US = 3.1e6
    FLOPS_PER_US = 850e6
    FP8_FLOPS_PER_US = 1500e6
    LAUNCH_US = 4  # to launch a kernel and bring memory up to its full rate
    SHARE_OF_MEMORY_RATE = 0.925
