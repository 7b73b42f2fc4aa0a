"""The serving kernel passes the whole gate, for each kind of batch and each path in its code."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from fa4opt.binary.cubin import Cubin
from fa4opt.device.tools import SANITIZER, check_memory, find_tool
from fa4opt.kernel import Kernel
from fa4opt.runtime.loader import bind_artifact
from fa4opt.runtime.tuned import config_for
from fa4opt.workloads import parse_workload
from fa4opt.workloads.lists import read_mix

pytestmark = pytest.mark.gpu

KERNEL = Kernel.named("serving")
DECODE, DRAFT, MIXED = "4x1over300..900", "4x5over300..900", "2x200over700+4x1over300..900"

CASES = {
    "decode": (f"{DECODE}-h32kv8p16", ""),
    "decode, 12 heads a group, 16 queries": ("4x16over900-h24kv2p64-fp16-lse", ""),
    "decode with everything": (f"{DRAFT}-h14kv2d64w200p16-sinks-softcap30-lse", ""),
    "decode from single keys": (f"{DECODE}-h8kv2d40p1-lse", ""),
    "decode with a window in one block": (f"{DECODE}-h64kv8d64w128p16-sinks", ""),
    "decode at 256": (f"{DECODE}-h16kv2d256p16", ""),
    "decode, 71 heads a group": (f"{DRAFT}-h71kv1d32-noncausal", ""),
    "mixed": (f"{MIXED}-h32kv8p16", ""),
    "mixed, packed": (f"{MIXED}-h16kv16", ""),
    "mixed, fp16": (f"{MIXED}-h14kv2p24-fp16-lse", ""),
    "mixed with everything": (f"{MIXED}-h24kv2d64w200p16-sinks-softcap30-lse", ""),
    "mixed from pages of 3": (f"{MIXED}-h8kv2d136w300p3", ""),
    "mixed from single keys": (f"{MIXED}-h32kv8p1", ""),
    "mixed at 192 and 128": (f"{MIXED}-h4kv4d192dv128-lse", ""),
    "mixed at 256": (f"{MIXED}-h4kv2d256w500p256", ""),
    "images": ("4x100..600-h4kv4d72-noncausal", ""),
    "invariant decode": (f"{DRAFT}-h8kv2w900p16-sinks-lse-invariant", ""),
    "invariant mixed": (f"{MIXED}-h8kv2w900p16-sinks-lse-invariant", ""),
    "short turns": ("6x40over8000..40000-h32kv8p16", ""),
    "a turn whose pieces share their merge": ("1x64over100000-h8kv1p16", ""),
    "whole waves, split tiles and decodes": (
        "1x700+1x1100over13000+90x1over200..7000-h28kv4p16",
        "item_keys=256 split_prefix=2 split_keys=256 split_percent=0 split_team=8 "
        "least_piece_keys=128 merge_rows=128",
    ),
    "chained tiles": (f"{MIXED}-h32kv8p16", "chain_tiles=on share_keys=1024"),
    "plain": (f"{MIXED}-h8kv2p16-lse", None),
    "one consumer for prefill": (
        f"{MIXED}-h8kv2-lse",
        "tile_m=64 tile_n=80 kv_stages=3 store_columns=0 early_exps=0 short_boxes=off "
        "head_team=8 share_keys=512 share_sms=100 exp_emu_ratio=0.25 code_shift=3",
    ),
    "one stage": (
        f"{MIXED}-h8kv2p32",
        "tile_n=192 kv_stages=1 q_stages=1 overlap=off l2_fetch_bytes=256 l2_group_mb=4",
    ),
}


def variant(name):
    shape, settings = CASES[name]
    workload = parse_workload(shape)
    if settings is None:
        return workload, KERNEL.info.plain
    return workload, KERNEL.default(workload) | KERNEL.read_settings(settings.split())


@pytest.fixture(scope="module")
def serving(runner):
    for name in CASES:
        runner.builder.submit(KERNEL, *variant(name))
    return runner.with_kernel(KERNEL)


@pytest.mark.parametrize("name", CASES)
def test_it_passes_the_whole_gate(serving, name):
    report = serving.gate(*variant(name), thorough=True, companions=False)
    assert report.failure is None
    assert report.cases >= 20


def test_an_invariant_request_has_the_same_bits_in_the_decode_and_the_mixed_binary(serving):
    batch = parse_workload("6x5over100..30000-h8kv2w900p16-sinks-lse-invariant")
    problem, results = batch.target_case().problem(0, "cuda"), []
    for name, sms in (("invariant decode", serving.environment.sms), ("invariant mixed", 50)):
        workload, config = variant(name)
        artifact = serving.builder.build(KERNEL, workload, config)
        bind_artifact(KERNEL, artifact, workload, config, sms)(*problem.arguments)
        assert problem.errors().block_ratio < 2
        results.append([output.clone() for output in problem.outputs])
    assert all(map(torch.equal, *results))


@pytest.mark.skipif(not find_tool(SANITIZER), reason=f"needs {SANITIZER}")
def test_the_suites_binaries_pass_the_memory_check(serving):
    rows = [
        row for row in read_mix([], [Path("serving"), Path("model")]).workloads if KERNEL.takes(row)
    ]
    builds = {row: serving.builder.submit(KERNEL, row, config_for(KERNEL, row)) for row in rows}
    distinct = {build.result().cubin: row for row, build in builds.items()}

    def check(cubin):
        row = distinct[cubin]
        variant = serving.variant(row, config_for(KERNEL, row))
        return check_memory(variant, row, Cubin.read(cubin).kernel)

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(check, distinct)) == {"memcheck found no error"}
