"""The kernels compile to the very binaries that were timed for the published figures."""

import pytest

from fa4opt.commands.benchmarking import Bench
from fa4opt.kernel import Kernel
from fa4opt.runtime import tuned
from fa4opt.workloads import parse_workload
from tests.conftest import EXPERIMENTS, RELEASED


def identities(builder, kernel, configs):
    variants = [(parse_workload(shape), config) for shape, config in configs.items()]
    builds = [builder.submit(kernel, *variant) for variant in variants]
    return {
        variant[0].key: build.result().identity(kernel.launch(*variant, 132))
        for variant, build in zip(variants, builds, strict=True)
    }


# Every kind of binary would take minutes, so each suite but the first is checked at one shape.
@pytest.mark.parametrize(
    ("suite", "name", "part"),
    [
        ("core", "hopper", ""),
        ("latent", "latent", "h128p64-fp8-"),  # tests/test_latent.py builds this one too
        ("serving", "serving", "1x1over32768"),
        ("fp8", "fp8", "1x1over131072"),
        ("invariant", "serving", "1x1over32768"),
        ("backward", "backward", "b8s8192h16kv16d128-bf16-bwd"),
    ],
)
def test_a_benchmark_timed_what_ships(builder, suite, name, part):
    kernel, rows = Kernel.named(name), Bench.read(EXPERIMENTS / "bench" / f"{suite}.json").rows
    timed = {row.shape: row.identity for row in rows if part in row.shape}
    configs = {shape: tuned.config_for(kernel, parse_workload(shape)) for shape in timed}
    assert timed and identities(builder, kernel, configs) == timed


def test_a_stored_config_still_compiles_to_the_binary_that_was_judged(builder, kernel):
    entries = tuned.Store.read(RELEASED / "0.1.0" / "shipped.json").entries[::4]
    configs = {entry.shape: kernel.read_stored(entry.config) for entry in entries}
    assert identities(builder, kernel, configs) == {each.shape: each.identity for each in entries}
