"""FP8 workloads, and their gate, proved on a CPU kernel that rounds as Hopper does."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from fa4opt.core.errors import BadInput
from fa4opt.runtime import lasting
from fa4opt.worker import gate
from fa4opt.workloads import parse_workload
from fa4opt.workloads.cases import LONG_KEYS
from fa4opt.workloads.gate import FP8_FLOOR
from fa4opt.workloads.saved_inputs import read_saved_inputs
from fa4opt.workloads.suites import read_suite

from .fp8_stand_in import E4M3, StandIn

DECODE = "3x2over40..300-h4kv2d32w600p16-fp8-sinks-lse-invariant"
WIDE = "3x2over40..300-h2kv2d32-fp8kv"
DENSE = "b2s100h2d32-fp8-causal-lse"
SLOW = ("131,072", "600", "more tiles", "alone", "in chunks")


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(lasting, "KEPT_PROGRESSIONS", 0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def cases_of(shape):
    return {case.name: case for case in parse_workload(shape).hard_cases(False)}


def judged(case, kernel):
    return gate.run_case(case, case.problem(7, "cpu"), kernel.bind(case.workload))


@pytest.mark.parametrize("shape", [DECODE, WIDE, DENSE])
def test_a_kernel_that_rounds_its_weights_to_e4m3_passes(shape):
    for name, case in cases_of(shape).items():
        if not any(word in name for word in SLOW):
            assert judged(case, StandIn()).failure() is None, name


def test_the_floor_is_what_rounding_to_e4m3_costs():
    weights = torch.linspace(0, 8, 100_000).exp2()
    cost = (weights.to(E4M3).float() / weights - 1).square().mean().sqrt()
    assert cost == pytest.approx(FP8_FLOOR, rel=0.01)


@pytest.mark.parametrize(
    ("shape", "kernel", "case"),
    [
        (DECODE, StandIn("strides ignored"), "descales by tensor, with zero strides"),
        (DECODE, StandIn("strides ignored"), "descales by head"),
        (DECODE, StandIn("first request's descales"), "a few requests"),
        (DENSE, StandIn("first request's descales"), "grouped heads"),
        (DECODE, StandIn(largest_weight=1024), "a few requests"),
        (WIDE, StandIn("Q rounded"), "sharp scores"),
    ],
)
def test_each_fault_is_rejected(shape, kernel, case):
    assert "rounding floor" in judged(cases_of(shape)[case], kernel).failure()


@pytest.mark.parametrize(
    ("kernel", "passes"),
    [
        (StandIn(flush_keys=512), True),
        (StandIn(flush_keys=16384), False),
        (StandIn(largest_weight=1), False),  # the other keys' weights round to zero
    ],
)
def test_long_contexts_reject_a_kernel_that_loses_keys(kernel, passes):
    case = cases_of("1x1over100-h1d32p16-fp8")["131,072 keys with a few that matter"]
    assert case.workload.max_keys == LONG_KEYS
    one = replace(case.workload, requests=((1, LONG_KEYS),), heads=1, kv_heads=1)
    assert (judged(replace(case, workload=one), kernel).failure() is None) == passes


def test_inputs_of_zero_mean_hide_the_accumulators_loss():
    case = parse_workload("1x4over16384-h1d32p16-fp8").target_case()
    never_flushed = StandIn(flush_keys=16384)
    assert judged(case, never_flushed).failure() is None
    assert judged(replace(case, values="needles"), never_flushed).failure()


def test_a_users_16_bit_tensors_are_quantized_by_head_for_an_fp8_shape(tmp_path):
    saved = {
        name: torch.randn(2, 70, 2, 32).half() * torch.tensor([[0.1], [3]]).half() for name in "qkv"
    }
    save_file(saved, tmp_path / "qkv.safetensors")
    (inputs,) = read_saved_inputs(
        [tmp_path / "qkv.safetensors"], [parse_workload("b2s70h2d32-fp8")]
    )
    problem = inputs.case().problem(0, "cpu")
    real = problem.given.k.float() * problem.given.k_descale[:, None, :, None]
    torch.testing.assert_close(real, saved["k"].float(), rtol=1 / 16, atol=1e-4)
    assert judged(inputs.case(), StandIn()).failure() is None


def test_wide_queries_have_a_text_form_and_count_as_16_bits():
    narrow, wide = (parse_workload(f"4x100-h8kv8-{flag}") for flag in ("fp8", "fp8kv"))
    assert wide == replace(narrow, wide_queries=True) == parse_workload(wide.key)
    assert parse_workload("4x100-h8-fp8kv8") == narrow
    assert wide.bytes - narrow.bytes == 400 * 8 * 128
    with pytest.raises(BadInput, match="both fp16 and fp8kv"):
        parse_workload("b1s64-fp16-fp8kv")


def test_the_fp8_suites_are_the_fp8_rows_and_the_core_shapes():
    rows = [each for each in read_suite("model").workloads if each.dtype == "fp8"]
    assert list(read_suite("fp8").workloads) == rows and len(rows) == 4
    core = [replace(each, dtype="fp8") for each in read_suite("core").workloads]
    assert list(read_suite("fp8-core").workloads) == core
