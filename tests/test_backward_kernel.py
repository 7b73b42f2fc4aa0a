"""What the backward kernel takes and refuses, and what it compiles to. tests/gpu runs it."""

from dataclasses import replace
from importlib import import_module
from itertools import product

import pytest

from fa4opt.agent.change import unpaired_in
from fa4opt.binary.cubin import Cubin
from fa4opt.binary.sass import disassemble
from fa4opt.core.errors import BadInput
from fa4opt.kernel import Kernel
from fa4opt.spec import load_spec
from fa4opt.workloads import parse_workload

BACKWARD = Kernel.named("backward")


@pytest.mark.parametrize("shape", ["b2s900-bwd", "4x100-softcap30-bwd-deterministic"])
def test_every_pair_of_head_sizes_has_a_fast_default(shape):
    for size, size_v in product(range(32, 257, 8), repeat=2):
        workload = replace(parse_workload(shape), head_dim=size, head_dim_v=size_v)
        config = BACKWARD.default(workload)
        assert BACKWARD.allows(workload, config) and config["pingpong"], workload.key
        assert BACKWARD.allows(workload, BACKWARD.info.plain), workload.key


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ("b2s900d36-bwd", "", "head sizes from 32 to 256 in steps of 8, not 36"),
        ("b2s900d264-bwd", "", "not 264"),
        ("b2s8192-bwd", "tile_m=96", "registers for fragments.*Try tile_m=80"),
        ("b2s900d256-bwd", "dv_apart=off", "Try dv_apart=on"),
        ("b2s8192-bwd", "k_stages=2", "KiB of shared memory.*Try k_stages=1"),
        ("b2s900-softcap30-bwd", "fold_statistics=on", "before their cap"),
    ],
)
def test_a_refusal_names_the_limit(shape, settings, message):
    workload = parse_workload(shape)
    with pytest.raises(BadInput, match=message):
        config = BACKWARD.default(workload) | BACKWARD.read_settings(settings.split())
        BACKWARD.check(workload, config)


@pytest.mark.parametrize("shape", ["b2s900", "4x100-p16-bwd"])
def test_it_takes_no_forward_pass_and_no_pages(shape):
    with pytest.raises(BadInput):
        BACKWARD.check(parse_workload(shape), BACKWARD.info.plain)


def split_of(shape):
    workload = parse_workload(shape)
    config = BACKWARD.default(workload)
    knobs = BACKWARD.launch(workload, config, 132).arguments
    plan = load_spec(BACKWARD.folder).plan(workload, config)
    rows, keys = workload.max_queries, workload.max_keys
    if workload.ragged:
        rows, keys = workload.total_queries, workload.total_keys
    sizes = workload.request_count, rows, workload.group, keys, workload.kv_heads
    parts = import_module("fa4opt_kernels.backward.parts")
    return parts.split_of(plan, knobs, 132, workload.window, *sizes)


def test_a_long_call_with_one_kv_head_has_tiles_for_several_waves():
    split = split_of("long-sharded-backward")
    assert split.tiles * split.parts >= 4 * 132 and split.relayed == 24576 // 128
    assert split_of("b64s1024h32kv8-causal-bwd").relayed == 0


def test_short_tiles_are_not_split_into_more_waves_than_that_saves():
    assert split_of("1x1967-h8-bwd").parts <= 2
    split = split_of("1x338-h56kv8-bwd")
    assert 66 < split.tiles * split.parts <= 132


def test_lengths_and_counts_are_not_compiled_in():
    shapes = ("3x70-h8kv2w5-softcap2-bwd", "90x16over9000-h35kv5w999-softcap50-bwd")
    one, other = (
        [
            BACKWARD.for_stage(stage).code_parameters(workload, BACKWARD.default(workload))
            for stage in ("prepare", "main")
        ]
        for workload in map(parse_workload, shapes)
    )
    assert one == other


@pytest.mark.parametrize("shape", ["b8s8192-bwd", "b4s8192h8d256-causal-bwd"])
def test_the_tightest_defaults_keep_their_products_asynchronous(builder, shape):
    """Short of registers, ptxas silently waits after every tensor instruction."""
    workload = parse_workload(shape)
    built = builder.build(BACKWARD, workload, BACKWARD.default(workload))
    opcodes = [each.opcode for each in disassemble(Cubin.read(built.cubin)).values()]
    waits = sum(opcode.startswith("WARPGROUP.DEPBAR") for opcode in opcodes)
    assert 0 < waits <= 5 < sum(opcode.startswith("HGMMA") for opcode in opcodes)
    assert unpaired_in(built) == ()
