"""Binaries for the tracer's tests. Each is built and read once for all tests."""

import random
from functools import cache

from fa4opt.binary.buffer import Layout
from fa4opt.binary.splice import splice
from fa4opt.build.builder import Builder
from fa4opt.kernel import Kernel
from fa4opt.runtime.tuned import config_for
from fa4opt.trace.decode import decode
from fa4opt.trace.probing import read_binary
from fa4opt.workloads import parse_workload
from tests.conftest import FAST, ROOT
from tests.walker import Spliced, noting_moves

UPSTREAM = Kernel.named("upstream")
SERVING = Kernel.named("serving")
TRITON = Kernel.named(str(ROOT / "examples" / "triton"))
TURNS = {"exp_emu_ratio": 0.25, "rescale_threshold": 8, "persistence": "dynamic"}
TURNS |= {"tile_order": "lpt"}
PAIRED = {"persistence": "static", "two_cta": True, "pack_gqa": True}
# The code is that of the builds in other tests, on smaller grids.
BUILDS = {
    "plain": (UPSTREAM, "sm_100a", "b1s256h1-causal", {}),
    "dynamic": (UPSTREAM, "sm_100a", "b1s256h4-causal", TURNS),
    "paired": (UPSTREAM, "sm_103a", "b3s1100h8kv2-lse", PAIRED),
    "hopper": (Kernel.named("hopper"), "sm_90a", "b1s256h1-causal", FAST),
    "decode": (SERVING, "sm_90a", "2x1over300-h32kv8d128p16", None),
    "mixed": (SERVING, "sm_90a", "1x300over300+2x1over300-h32kv8d128p16", None),
    "triton": (TRITON, "sm_90a", "b1s100h1d64-causal", {}),
}
ADDRESS = 0x7F12_FFFF_FC00  # the buffer straddles a multiple of 4 GiB


def build_of(name):
    kernel, arch, shape, change = BUILDS[name]
    kernel = kernel.for_arch(arch)
    workload = parse_workload(shape)
    if change is None:
        return kernel, workload, config_for(kernel, workload)
    return kernel, workload, kernel.info.plain | change


@cache
def artifact_of(name):
    with Builder(BUILDS[name][1], jobs=1) as builder:
        return builder.build(*build_of(name))


def binary_of(name):
    return read_binary(artifact_of(name), BUILDS[name][0])


def check_splice(binary, launches=4):
    """Probe every wait that can be, check the result, and return the sites that walks recorded."""
    sites = [site.id for site in binary.program.sites.values() if not site.unprobed]
    block, chance, seen = binary.cubin.block or (256, 1, 1), random.Random(0), set()
    layout = Layout(grid=(1, 1, 1), block=block, capacity=64, recorded_ctas=1, warp_shift=0)
    with noting_moves():
        spliced = Spliced(binary, splice(binary, sites, layout, ADDRESS, shift=3))
    spliced.check_kept()
    assert spliced.tags() == set(sites)
    for _ in range(launches):
        buffer = spliced.launch(layout.grid, block, ADDRESS, layout.size, chance)
        decoded = decode(buffer, layout, binary.program, sites, max_events=10**6)
        assert not decoded.corrupt
        seen |= set(decoded.events["site"].tolist())
    return seen


def loop_sites(binary):
    return {site for role in binary.program.roles for loop in role.loops for site in loop.spine}
