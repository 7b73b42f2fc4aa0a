"""What autograd does on the host, with stand-ins for the kernels."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fa4opt
from fa4opt.core.errors import BadInput
from fa4opt.flash import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from fa4opt.huggingface import attention as huggingface
from fa4opt.kernel import Kernel
from fa4opt.runtime.choices import Card
from fa4opt.runtime.reach import reachable
from fa4opt.workloads import parse_workload
from tests import ragged_stand_in
from tests.gpu.test_training import (  # noqa: F401 (pytest collects these here too)
    causal_attention,
    leaves,
    starts_of,
    test_a_transformers_model_trains_on_the_kernel,
    test_an_expanded_or_transposed_d_out_and_packed_qkv_are_honoured,
    test_autocast_casts_float32_operands,
    test_checkpointing_gives_the_same_gradients,
    test_dense_gradients,
    test_dense_tensors_with_a_number_of_keys_for_each_request,
    test_empty_tensors_have_zero_gradients,
    test_lse_and_sinks_have_gradients_under_a_window_and_a_cap,
    test_packed_gradients_are_zero_where_no_request_looks,
    test_padding_has_no_effect_on_any_gradient,
    test_reentrant_checkpointing_of_padded_rows_changes_no_gradient,
    test_requests_that_overlap_get_no_plausible_gradient,
    test_rows_that_see_no_key_have_zero_gradients,
    test_second_derivatives_dropout_and_bias_are_refused_by_name,
    test_the_operators_pass_opcheck,
    test_training_compiles_into_one_graph,
)
from tests.test_profiles import profile


@pytest.fixture(autouse=True)
def bindings(monkeypatch, kernel):
    torch.manual_seed(0)
    monkeypatch.setattr(huggingface, "refusal", lambda *_: None)
    return ragged_stand_in.install(monkeypatch, kernel)


@pytest.fixture
def device():
    return "cpu"


def test_a_dispatch_mode_sees_the_operators_and_changes_no_gradient():
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), named=None):
            seen.add(operator.name())
            return operator(*arguments, **named or {})

    inputs, seen = leaves((1, 8), (1, 8)), set()
    direct = torch.autograd.grad(causal_attention(*inputs).sum(), inputs)
    with Watching():
        watched = torch.autograd.grad(causal_attention(*inputs).sum(), inputs)
    assert {"fa4opt::forward", "fa4opt::backward"} <= seen
    assert all(map(torch.equal, direct, watched))


def test_each_way_to_ask_selects_the_deterministic_kernel(bindings):
    def is_deterministic(out):
        out.sum().backward()
        return bindings[-1][0].backward and bindings[-1][0].deterministic

    inputs = leaves((1, 8), (1, 8))
    assert not is_deterministic(causal_attention(*inputs))
    assert is_deterministic(causal_attention(*inputs, deterministic=True))
    assert is_deterministic(flash_attn_func(*inputs, deterministic=True)[0])
    out = causal_attention(*inputs)
    torch.use_deterministic_algorithms(True)
    try:
        assert is_deterministic(out)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("shift, step", [(0, 1), (1, 1), (0, 2)])
def test_a_hook_may_give_back_saved_tensors_at_other_addresses_and_strides(shift, step):
    def moved(saved):
        memory = saved.new_empty(shift + step * saved.numel())
        return memory[shift::step].view(saved.shape).copy_(saved.detach())

    inputs = leaves((1, 8), (1, 8))
    expected = torch.autograd.grad(causal_attention(*inputs).sum(), inputs)
    with torch.autograd.graph.saved_tensors_hooks(moved, lambda saved: saved):
        out = causal_attention(*inputs)
    assert all(map(torch.equal, expected, torch.autograd.grad(out.sum(), inputs)))


def test_a_repeated_layout_has_gradients_only_where_they_are_wanted():
    inputs = leaves((1, 8), (1, 8))
    for _ in range(2):
        with torch.no_grad():
            assert not causal_attention(*inputs).requires_grad
        assert causal_attention(*inputs).requires_grad
        assert not causal_attention(*(each.detach() for each in inputs)).requires_grad
        assert causal_attention(inputs[0].detach(), *inputs[1:]).requires_grad


def test_a_repeated_layout_is_still_refused_once_its_slopes_need_gradients():
    inputs = leaves((1, 32), (1, 32))
    slopes = torch.ones(inputs[0].shape[2])
    causal_attention(*inputs, alibi_slopes=slopes)
    with pytest.raises(BadInput, match="`alibi_slopes` gets no gradient"):
        causal_attention(*inputs, alibi_slopes=slopes.requires_grad_())


def test_an_operand_that_is_changed_between_the_passes_is_refused():
    q, k, v = (each * 1 for each in leaves((1, 8), (1, 8)))
    out = causal_attention(q, k, v)
    k.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_cache_has_no_gradient():
    with pytest.raises(BadInput, match="forward-only"):
        flash_attn_with_kvcache(*leaves())


def test_a_profile_counts_both_passes(tmp_path):
    def model():
        for _ in range(2):
            fa4opt.attention(*leaves((1, 8), (1, 9)), causal=True, window=4).sum().backward()
        starts = starts_of([6, 6])
        inputs = leaves((12,), (12,))
        out, _ = flash_attn_varlen_func(*inputs, None, starts, starts, 6, deterministic=True)
        out.sum().backward()

    mix = profile(tmp_path / "trace.json", model)
    calls = {"b1s9q8h8kv2w4-lse": 2, "b1s9q8h8kv2w4-bwd": 2, "2x6-h8kv2-noncausal-lse": 1}
    calls["2x6-h8kv2-noncausal-bwd-deterministic"] = 1
    assert dict(mix.calls) == {parse_workload(key): count for key, count in calls.items()}


def test_a_profile_counts_upstreams_backward_by_its_forward_call(tmp_path):
    class FlashAttnFunc(torch.autograd.Function):
        forward = staticmethod(lambda _, q, *rest: q * 2)
        backward = staticmethod(lambda _, d_out: (d_out, *[None] * 24))

    def model():
        mask, modes = (True, (None, None), None, 0.0), (1, None, True)
        rest = (*[None] * 7, False, False, None, None, None)
        FlashAttnFunc.apply(*leaves(), None, None, None, *mask, *modes, *rest).sum().backward()

    keys = "b2s133q70h8kv2-causal", "b2s133q70h8kv2-causal-bwd-deterministic"
    assert [*profile(tmp_path / "trace.json", model).calls] == [*map(parse_workload, keys)]


def test_a_bundle_for_training_holds_both_passes_dense_and_packed(kernel, monkeypatch):
    monkeypatch.setattr("fa4opt.runtime.reach.REQUESTS", [4])
    monkeypatch.setattr("fa4opt.runtime.reach.DENSE_LENGTHS", [1024])
    choices = reachable([parse_workload("b4s2048-causal-bwd")], [], [Card(kernel, "H100", 0)])
    kinds = {(each.kernel.reference, type(each.workload).__name__) for each in choices}
    assert kinds >= {("backward", "Shape"), ("backward", "Batch"), ("hopper", "Shape")}
    assert all(each.workload.lse != each.workload.backward for each in choices)


def test_upstream_stands_for_its_backward_on_backward_shapes():
    shape = parse_workload("b4s2048h32kv8-causal-bwd")
    upstream = Kernel.here("upstream", [shape])
    config = upstream.default(shape)
    assert upstream.stages(shape, config) == ("prepare", "main", "round_dq", "round_dkv")
    assert "tile_n=128" in upstream.recipe(shape, config)
    with pytest.raises(BadInput, match="upstream refuses this config"):
        upstream.check(shape, config | {"tile_n": 80})
    with pytest.raises(BadInput, match="--kernel backward"):
        Kernel.here("hopper", [shape]).require_supported(shape)
