"""What the serving kernel takes and refuses, and what it compiles to. tests/gpu runs it."""

from dataclasses import replace
from itertools import product

import pytest

from fa4opt.binary.cubin import Cubin
from fa4opt.binary.sass import disassemble
from fa4opt.commands.recording import record
from fa4opt.core.errors import BadInput
from fa4opt.kernel import Kernel, kernel_for
from fa4opt.runtime import tuned
from fa4opt.workloads import parse_workload

SERVING = Kernel.named("serving")
DECODE = parse_workload("8x1over512..4096-h32kv8p16")
PREFILL = parse_workload("8x256..4096-h32kv8p16")


@pytest.mark.parametrize("batch", [DECODE, PREFILL], ids=["decode", "prefill"])
def test_every_head_size_and_group_has_a_fast_default(batch):
    sizes = [(size, size) for size in range(32, 257, 8)] + [(192, 128), (64, 256), (512, 256)]
    for (size, size_v), group, invariant in product(sizes, (1, 7, 128), (False, True)):
        features = {"head_dim": size, "head_dim_v": size_v, "batch_invariant": invariant}
        workload = replace(batch, heads=group, kv_heads=1, **features)
        config = SERVING.default(workload)
        assert SERVING.allows(workload, config) and config["early_launch"], workload.key


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ("4x100-d36", "", "head sizes from 32 to 256 in steps of 8, not 36"),
        ("4x100-d264", "", "not 264"),
        ("4x100-h130kv1", "", "up to 128 heads to a KV head"),
        ("4x1over99-h71kv1", "tile_m=64", "Try tile_m=128"),
        ("4x1over99-d256", "tile_m=64", "Try tile_m=128"),
        ("4x100", "kv_stages=3", "KiB of shared memory.*Try kv_stages=2"),
        ("4x100-invariant", "rescale_threshold=8", "Try rescale_threshold=0"),
        ("4x100-invariant", "tile_n=64", "Try tile_n=128"),
        ("4x100-fp8", "", "fp8"),
    ],
)
def test_a_refusal_names_the_limit(shape, settings, message):
    workload = parse_workload(shape)
    with pytest.raises(BadInput, match=message):
        SERVING.check(workload, SERVING.default(workload) | SERVING.read_settings(settings.split()))


@pytest.mark.parametrize("shape", ["4x100-d512", "4x1over99-d512p16-fp8", "b1s99d512-sinks"])
def test_a_head_size_that_no_kernel_takes_is_given_as_the_reason(shape):
    workload = parse_workload(shape)
    with pytest.raises(BadInput, match=r"head sizes .*, not 512"):
        kernel_for([workload]).require_supported(workload)


def test_a_feature_that_the_backward_pass_lacks_is_given_as_the_reason():
    workload = parse_workload("4x1over512-p16-bwd")
    with pytest.raises(BadInput, match="the backward kernel does not support page_size"):
        kernel_for([workload]).require_supported(workload)


@pytest.mark.parametrize(
    ("shape", "name"),
    [
        ("b1s16384q128h32kv8", "serving"),
        ("b8s4096q40h32kv8", "serving"),
        ("b8s4096q128h32", "hopper"),
        ("b1s2048h2", "hopper"),
    ],
)
def test_it_takes_the_dense_calls_that_would_leave_the_dense_kernel_idle(shape, name):
    assert kernel_for([parse_workload(shape)], "sm_90a").info.name == name


def test_lengths_and_counts_are_not_compiled_in():
    config = SERVING.default(DECODE)
    one, other = (
        SERVING.code_parameters(parse_workload(shape), config)
        for shape in ("3x1over70-h8kv2w5p16-softcap2", "90x16over9000-h20kv5w999p48-softcap50")
    )
    assert one == other


def test_a_tuned_config_serves_only_batches_of_its_kind(tmp_path, monkeypatch):
    monkeypatch.setenv("FA4OPT_TUNED", str(tmp_path / "tuned.json"))
    monkeypatch.setattr(tuned, "_shipped", tuple)
    config = SERVING.default(DECODE) | {"kv_stages": 3}
    blank = dict.fromkeys(("device", "identity", "toolchain", "time"), "")
    tuned.save(tuned.Tuned(kernel="serving", shape=DECODE.key, config=config, **blank))
    assert tuned.config_for(SERVING, parse_workload("64x2over300-h32kv8p16")) == config
    for other in (PREFILL, replace(DECODE, head_dim=64), parse_workload("4x16over300-h32kv4p16")):
        assert tuned.choose(SERVING, other) == (SERVING.default(other), None)


def test_the_consumers_keep_their_uniform_registers(builder):
    """One divergent barrier makes ptxas move every descriptor by R2UR, which costs a prefill 8%."""
    artifact = builder.build(SERVING, PREFILL, SERVING.default(PREFILL))
    opcodes = [each.opcode for each in disassemble(Cubin.read(artifact.cubin)).values()]
    products = [index for index, opcode in enumerate(opcodes) if opcode.startswith("HGMMA")]
    moves = sum(opcode.startswith("R2UR") for opcode in opcodes[products[0] : products[-1]])
    assert moves < len(products) / 2
    assert not any(
        opcode.startswith(("LDL", "STL")) for opcode in opcodes[products[0] : products[-1]]
    )


def test_record_takes_the_knobs_of_the_shapes_own_kernel(tmp_path):
    with pytest.raises(BadInput, match="tile_m cannot be '32'; it takes 64, 128, 192"):
        record(tmp_path / "pool.json", shape="decode-small", axes=["tile_m=32"])
