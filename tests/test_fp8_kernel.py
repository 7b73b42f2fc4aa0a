"""What the FP8 kernel takes and refuses, and what it compiles to. tests/gpu runs it."""

from dataclasses import replace
from itertools import product

import pytest

from fa4opt.binary.cubin import Cubin
from fa4opt.binary.sass import disassemble
from fa4opt.core.errors import BadInput
from fa4opt.kernel import Kernel, kernel_for
from fa4opt.knobs import with_needs
from fa4opt.workloads import parse_workload

FP8 = Kernel.named("fp8")
DECODE = parse_workload("8x1over512..4096-h32kv8p16-fp8")
PREFILL = parse_workload("8x256..4096-h32kv8p16-fp8")


@pytest.mark.parametrize("shape", ["b2s4096-fp8", "b2q1s4096-fp8kv", DECODE.key, PREFILL.key])
def test_fp8_workloads_choose_it(shape):
    assert kernel_for([parse_workload(shape)]).info.name == "fp8"


@pytest.mark.parametrize("batch", [DECODE, PREFILL], ids=["decode", "prefill"])
def test_every_head_size_and_group_has_a_fast_default_that_keeps_p_in_fp16(batch):
    sizes = [(size, size) for size in range(32, 257, 16)] + [(192, 128), (64, 256)]
    flags = (False, True)
    for (size, size_v), group, invariant, wide in product(sizes, (1, 7, 128), flags, flags):
        features = {"head_dim": size, "head_dim_v": size_v, "batch_invariant": invariant}
        workload = replace(batch, heads=group, kv_heads=1, wide_queries=wide, **features)
        config = FP8.default(workload)
        assert FP8.allows(workload, config) and config["early_launch"], workload.key
        assert config["pv_type"] == "fp16"


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ("4x100-d72-fp8", "", "head sizes from 32 to 256 in steps of 16, not 72"),
        ("4x100-h130kv1-fp8", "", "up to 128 heads to a KV head"),
        ("4x100-fp8", "pv_type=fp8 lazy_max=off rescale_threshold=9", "512, and e4m3 ends at 448"),
        ("4x100-fp8", "pv_type=fp8 rescale_threshold=8", "Try lazy_max=off"),
        ("4x100-fp8-invariant", "pv_type=fp8", "Try pv_type=fp16"),
        ("4x100-fp8", "converted_stages=4", "KiB of shared memory"),
        ("4x100", "", "bf16"),
    ],
)
def test_a_refusal_names_the_limit(shape, settings, message):
    workload = parse_workload(shape)
    with pytest.raises(BadInput, match=message):
        FP8.check(workload, FP8.default(workload) | FP8.read_settings(settings.split()))


def test_a_search_that_turns_to_an_e4m3_product_also_flushes_it():
    config = with_needs(FP8.info.knobs, FP8.default(PREFILL), {"pv_type": "fp8"})
    assert FP8.allows(PREFILL, config)
    assert config["flush_blocks"] > 0


def test_an_fp16_product_is_never_flushed():
    config = FP8.default(PREFILL)
    flushed = config | {"flush_blocks": 4}
    assert FP8.canonical(PREFILL, flushed) == config
    assert FP8.code_parameters(PREFILL, flushed) == FP8.code_parameters(PREFILL, config)


def test_the_consumers_keep_their_uniform_registers(builder):
    """One divergent branch makes ptxas move every descriptor by R2UR."""
    artifact = builder.build(FP8, PREFILL, FP8.default(PREFILL))
    opcodes = [each.opcode for each in disassemble(Cubin.read(artifact.cubin)).values()]
    products = [index for index, opcode in enumerate(opcodes) if "GMMA" in opcode]
    moves = sum(opcode.startswith("R2UR") for opcode in opcodes[products[0] : products[-1]])
    assert {opcodes[index][:5] for index in products} == {"QGMMA", "HGMMA"}
    assert moves < len(products) / 2
