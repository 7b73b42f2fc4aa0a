"""What `fa4opt.flash` does on the host, with a stand-in for the kernel."""

import inspect

import pytest
import torch

import fa4opt
from fa4opt.core.errors import BadInput
from fa4opt.flash import (
    Plan,
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    vllm,
)
from fa4opt.kernel import Kernel
from fa4opt.runtime import lasting, launchers, layouts, tuned
from fa4opt.runtime.call import Call, Options
from fa4opt.workloads.dense import Shape
from fa4opt.workloads.profiles import read_profile
from fa4opt.workloads.ragged import Batch
from tests import ragged_stand_in
from tests.gpu.test_flash import (  # noqa: F401 (pytest collects these here too)
    DECODE,
    HEADS,
    MIXED,
    Requests,
    int32,
    normal,
    test_a_call_as_vllm_makes_it_leaves_padding_rows_alone,
    test_a_request_has_the_same_bits_alone_and_in_a_batch,
    test_decoding_appends_to_the_cache,
    test_dense_decoding_reads_a_cache_whose_heads_come_first,
    test_nothing_is_appended_after_a_negative_length,
    test_nothing_is_appended_for_a_spare_request,
    test_packed_requests,
    test_ragged_new_keys_are_appended_and_their_padding_is_not,
    test_rows_in_no_request_are_zero_in_an_output_that_we_allocate,
    test_windows_caps_sinks_and_odd_head_sizes_on_dense_tensors,
    with_cache,
)


@pytest.fixture(autouse=True)
def bindings(monkeypatch, kernel):
    torch.manual_seed(0)
    return ragged_stand_in.install(monkeypatch, kernel)


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def upstream():
    from flash_attn.cute import interface

    return interface


def dense(queries=5, keys=9, count=2):
    batch = Requests([(queries, keys)] * count)
    return batch, [torch.stack(part) for part in (batch.qs, batch.ks, batch.vs)]


def paged(lengths=DECODE):
    batch = Requests(lengths)
    k, v, table = batch.paged()
    arguments = {"q": batch.q, "k": k, "v": v, "page_table": table, "cu_seqlens_q": batch.starts}
    return batch, arguments | {"seqused_k": int32(batch.keys), "max_seqlen_q": max(batch.queries)}


@pytest.mark.parametrize("function", [flash_attn_func, flash_attn_varlen_func])
def test_the_arguments_are_upstreams_in_its_order_and_with_its_defaults(function, upstream):
    ours, theirs = (
        [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        for each in (function, getattr(upstream, function.__name__))
        for parameters in [inspect.signature(each).parameters.values()]
    )
    assert ours == theirs


@pytest.mark.parametrize(
    "function", [flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache]
)
def test_each_unsupported_argument_is_refused_by_name(function):
    parameters = inspect.signature(function).parameters
    names = [name for name, each in parameters.items() if each.annotation is None]
    names += {"gather_bwd_recompute_p", "config"} & parameters.keys()
    assert names
    for name in names:
        with pytest.raises(BadInput, match=f"`{name}`"):
            function(*dense()[1], **{name: 1})


@pytest.mark.parametrize("name", ["dropout_p", "cp_world_size", "invented_later"])
def test_vllms_other_arguments_are_refused_by_name(name):
    batch = Requests(DECODE)
    with pytest.raises(BadInput, match=f"`{name}`"):
        vllm.flash_attn_varlen_func(batch.q, batch.q, batch.q, 1, batch.starts, 1, **{name: 2})


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("q", lambda q: q.float().numpy(), "q must be a torch.Tensor, not ndarray"),
        ("k", lambda _: None, "k must be a torch.Tensor, not NoneType"),
        ("seqused_k", torch.Tensor.tolist, "seqused_k must be a torch.Tensor, not list"),
        ("q", torch.Tensor.half, "q, k and v must all be bfloat16 or all float16"),
        ("k", lambda k: k.to(torch.float8_e4m3fn), "v must be torch.float8_e4m3fn, not"),
        ("page_table", torch.Tensor.long, "page_table must be int32, not torch.int64"),
        ("q", lambda q: q[None], r"q must be \(total length, heads, head size\), not \(1, 4,"),
        ("k", lambda k: k[0], r"k must be \(pages, page size, kv heads, head size = 128\)"),
        ("v", lambda v: v[:, :8], "v must be .*page size = 16"),
        ("q", lambda q: q[:, :7], "7 heads cannot share 2 KV heads"),
        ("seqused_k", lambda n: n[:3], r"seqused_k must be \(requests = 4\), not \(3,\)"),
        ("page_table", lambda table: table[0], "page_table must be .*requests = 4"),
        ("seqused_k", lambda n: n.to("meta"), "must be on one CUDA device; got .*meta"),
        ("q", torch.Tensor.requires_grad_, "forward-only"),
        ("out", lambda _: normal(4, HEADS, 64), "out must be .*head size = 128"),
        ("learnable_sink", lambda _: torch.zeros(2), "learnable_sink .* each of the 8 heads"),
        ("cu_seqlens_k", lambda _: int32([0] * 5), "`page_table` together with `cu_seqlens_k`"),
        ("max_seqlen_q", lambda _: 0, "max_seqlen_q is 0"),
        ("max_seqlen_q", float, "max_seqlen_q must be an integer"),
        ("window_size", lambda _: 4, "window_size must be a pair"),
        ("softcap", lambda _: -1.0, "softcap must be from 0"),
        ("softmax_scale", lambda _: "0.1", "softmax_scale must be a number"),
        ("config", lambda _: {"tile": 1}, "tile"),
    ],
)
def test_bad_input_gets_a_clear_error_even_after_a_good_call(name, spoil, message):
    _, arguments = paged([(1, 2)] * 4)
    flash_attn_varlen_func(**arguments)
    with pytest.raises(BadInput, match=message):
        flash_attn_varlen_func(**arguments | {name: spoil(arguments.get(name))})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`k` needs `cache_seqlens`"),
        ({"cache_seqlens": 8}, "would have 10 keys"),
        ({"cache_seqlens": 1, "v": None}, "`k` needs `v`"),
        ({"cache_seqlens": 1, "attention_chunk": -1}, "cannot be negative"),
        ({"cache_seqlens": 1, "config": {"tile": 1}}, "tile"),
    ],
)
def test_a_refused_call_leaves_the_cache_alone(options, message):
    q, k, v = dense()[1]
    before, new = k.clone(), normal(2, 2, 2, 128)
    with pytest.raises(BadInput, match=message):
        flash_attn_with_kvcache(q, k, v, **{"k": new, "v": new} | options)
    assert torch.equal(k, before)


def test_attention_names_a_wrong_type_and_a_window_with_no_mask():
    q, k, v = dense()[1]
    with pytest.raises(BadInput, match=r"v must be a torch\.Tensor, not list"):
        fa4opt.attention(q, k, [])
    with pytest.raises(BadInput, match="needs a causal mask"):
        fa4opt.attention(q, k, v, window=3)


@pytest.mark.parametrize(
    ("queries", "options", "features"),
    [
        (5, {}, {"causal": False}),
        (5, {"window_size": (-1, 0)}, {}),
        (5, {"window_size": (None, 4)}, {"causal": False}),
        (5, {"window_size": (0, 3), "causal": True}, {"window": 1}),
        (1, {"window_size": (3, -1)}, {"window": 4}),
        (5, {"softmax_scale": -0.1}, {"causal": False, "scale": -0.1}),
        (20, {"softmax_scale": 0, "causal": True}, {"scale": 0}),
    ],
)
def test_masks_and_scales_mean_what_they_do_upstream(queries, options, features):
    batch, operands = dense(queries)
    batch.assert_right(*flash_attn_func(*operands, return_lse=True, **options), **features)


@pytest.mark.parametrize("queries", [5, 20])
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
        lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
        lambda t: t.transpose(2, 3).contiguous().transpose(2, 3),
        lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    ],
    ids=["heads-first", "lengths-first", "column-major", "misaligned"],
)
def test_any_strides_are_honoured_in_inputs_and_out(view, queries):
    batch, operands = dense(queries)
    q, k, v, given = map(view, [*operands, torch.zeros_like(operands[0])])
    out, lse = flash_attn_func(q, k, v, causal=True, return_lse=True, out=given)
    assert out is given
    batch.assert_right(out, lse)


def test_strided_lengths_and_no_bound_on_the_queries():
    batch, arguments = paged(MIXED)
    for name in ("cu_seqlens_q", "seqused_k", "page_table"):
        arguments[name] = torch.stack([arguments[name]] * 2, -1)[..., 0]
    for bound in (None, torch.tensor(1)):
        arguments["max_seqlen_q"] = bound
        batch.assert_right(*flash_attn_varlen_func(**arguments, causal=True, return_lse=True))


def test_several_new_keys_after_one_length_for_all_in_a_larger_cache():
    batch, (q, k, v) = dense(3, 9)
    cache = torch.cat([batch.dense([3, 3])] * 2)
    batch.assert_right(*with_cache(q, *cache.chunk(2, -1), k[:, 6:], v[:, 6:], cache_seqlens=6))


def test_results_have_upstreams_form_and_empty_calls_launch_nothing(bindings):
    q, k, v = dense()[1]
    sinks = torch.randn(HEADS)
    out, lse = flash_attn_func(q, k[:, :0], v[:, :0], learnable_sink=sinks, return_lse=True)
    assert not out.any() and torch.equal(lse, sinks[:, None].expand(2, HEADS, 5))
    out, lse = flash_attn_varlen_func(q[0, :0], k[0], v[0], None, int32([0]), int32([0]))
    assert (out.shape, lse, bindings) == ((0, HEADS, 128), None, [])
    assert flash_attn_with_kvcache(q, k, v).shape == q.shape


def test_dense_calls_go_to_the_kernel_that_suits_them(bindings):
    for queries, options in [
        (17, {}),
        (16, {}),
        (17, {"softcap": 1}),
        (1, {"config": {"tile_n": 64}}),
    ]:
        fa4opt.attention(*dense(queries)[1], **options)
    assert [type(workload) for workload, *_ in bindings] == [Shape, Batch, Batch, Shape]


def test_configs_follow_only_what_the_host_knows(bindings):
    for lengths in (DECODE, [(1, 7)] * 3, [(150, 200), (1, 9)]):
        flash_attn_varlen_func(**paged(lengths)[1])
    assert bindings[0] == bindings[1]
    assert [queries for queries, _ in bindings[2][0].requests] == [256, 1]


def test_a_config_tuned_for_dense_decoding_serves_a_growing_cache(bindings, monkeypatch, tmp_path):
    monkeypatch.setenv("FA4OPT_TUNED", str(tmp_path / "mine.json"))
    stamp = {"kernel": "serving", "device": "H100", "identity": "", "toolchain": "", "time": ""}
    tuned.save(tuned.Tuned(shape="b2s8q1h8kv2", config={"code_shift": 5}, **stamp))
    for queries, keys in [(1, 8), (1, 9), (4, 9)]:
        fa4opt.attention(*dense(queries, keys)[1])
    assert [config["code_shift"] == 5 for _, config, _ in bindings] == [True, True, False]


def test_a_plan_serves_each_layer_and_still_checks_it():
    batch, arguments = paged(MIXED)
    q, k, v = (arguments.pop(name) for name in "qkv")
    plan = Plan(**arguments, causal=True, return_lse=True)
    batch.assert_right(*plan(q, k, v))
    sinks, out = normal(HEADS), torch.empty_like(q)
    _, lse = plan(q, k.clone(), v.clone(), out=out, learnable_sink=sinks, softmax_scale=0.05)
    batch.assert_right(out, lse, sinks=sinks, scale=0.05)
    with pytest.raises(BadInput, match="bfloat16"):
        plan(q.float(), k, v)
    torch.compiler.reset()
    compiled = torch.compile(lambda *each: plan(*each), fullgraph=True, backend="eager")
    batch.assert_right(*compiled(q, k, v))


def test_sm_margin_config_and_num_splits_reach_the_kernel(bindings):
    flash_attn_with_kvcache(*dense()[1], sm_margin=8, config={"code_shift": 2}, num_splits=1)
    [(batch, config, sms)] = bindings
    assert (batch.batch_invariant, config["code_shift"], sms) == (True, 2, 124)


def test_only_so_many_index_tensors_are_kept(monkeypatch):
    monkeypatch.setattr(lasting, "lasting_tensor", lambda _, values: int32(list(values)))
    monkeypatch.setattr(lasting, "_progressions", {})
    monkeypatch.setattr(lasting, "_tables", {})
    monkeypatch.setattr(lasting, "KEPT_PROGRESSIONS", 1)
    made = [lasting.progression(torch.device("cpu"), 2, step, 3) for step in (5, 0, 5, 0)]
    assert [each.tolist() for each in made] == [[2, 7, 12], [2, 2, 2]] * 2
    assert made[0] is made[2] and made[1] is not made[3]


def test_a_growing_cache_seldom_waits_for_an_upload(monkeypatch):
    uploads = []
    monkeypatch.setattr(lasting, "lasting_tensor", lambda _, v: uploads.append(1) or int32(v))
    monkeypatch.setattr(lasting, "_progressions", {})
    monkeypatch.setattr(lasting, "_tables", {})
    monkeypatch.setattr(lasting, "KEPT_PROGRESSIONS", 10_000)
    cpu = torch.device("cpu")
    for keys in (*range(600), 2**29):
        assert lasting.progression(cpu, keys, 0, 3).tolist() == [keys] * 3
        assert lasting.progression(cpu, 0, keys, 4).tolist() == [0, keys, 2 * keys, 3 * keys]
    assert len(uploads) < 12


def test_a_new_length_is_still_checked_and_gets_its_own_sizes():
    for lengths in ([(20, 30), (3, 9)], [(21, 40), (3, 12)]):
        batch, arguments = paged(lengths)
        out, lse = flash_attn_varlen_func(**arguments, causal=True, return_lse=True)
        assert out.shape == batch.q.shape and lse.shape == (HEADS, len(batch.q))
    flash_attn_varlen_func(**arguments, out=out)
    with pytest.raises(BadInput, match="out must be"):
        flash_attn_varlen_func(**arguments, out=out[1:])
    batch, arguments = paged([(1, 30), (1, 9)])
    flash_attn_varlen_func(**arguments)
    with pytest.raises(BadInput, match="max_seqlen_q is 0"):
        flash_attn_varlen_func(**arguments | {"max_seqlen_q": 0})
    k, starts = normal(9, *arguments["k"].shape[2:]), int32([0, 4, 8])
    packed = {"cu_seqlens_q": batch.starts, "cu_seqlens_k": starts}
    flash_attn_varlen_func(batch.q, k, k, **packed)
    with pytest.raises(BadInput, match="v must be"):
        flash_attn_varlen_func(batch.q, k, k[1:], **packed)


def test_a_profile_of_eager_calls_gives_their_shapes(tmp_path):
    _, (q, k, v) = dense()
    _, arguments = paged([(1, 40)] * 2)
    changes = {"causal": True, "softcap": 30.0}
    with torch.profiler.profile(record_shapes=True) as profile:
        fa4opt.attention(q, k, v, window=4, sinks=torch.ones(HEADS), return_lse=True, **changes)
        flash_attn_func(q, k, v)
        flash_attn_with_kvcache(q, k, v, cache_seqlens=7, causal=True)
        flash_attn_varlen_func(
            **arguments, max_seqlen_k=40, window_size=(7, 0), batch_invariant=True, **changes
        )
    profile.export_chrome_trace(str(tmp_path / "profile.json"))
    mix = read_profile(tmp_path / "profile.json")
    heads = f"h{HEADS}kv{k.shape[2]}d{k.shape[3]}"
    *exact, estimated = mix.calls
    assert [call.key for call in exact] == [
        f"b2s9q5{heads}w4-bf16-causal-sinks-softcap30-lse",
        f"b2s9q5{heads}-bf16",
        f"2x5over7-{heads}-bf16-causal",
    ]
    assert estimated.key.endswith(f"-{heads}w8p16-bf16-causal-softcap30-invariant")
    assert (estimated.request_count, estimated.max_keys) == (2, 40) and estimated in mix.estimated


@pytest.mark.parametrize("dynamic", [False, True])
def test_calls_compile_into_one_graph_and_still_write_in_place(dynamic):
    def step(q, cache, new, lengths, out, sinks, starts):
        k, v = cache.chunk(2, -1)
        options = {"sinks": sinks, "out": out, "window_size": (20, 0), "config": {"code_shift": 2}}
        _, lse = with_cache(q, k, v, new, -new, cache_seqlens=lengths, **options)
        packed = q.flatten(0, 1)
        again, _ = flash_attn_varlen_func(
            packed, k, v, cu_seqlens_q=starts, seqused_k=lengths + 1, max_seqlen_q=q.shape[1]
        )
        return lse, again, fa4opt.attention(q, new, new[..., :64], softcap=3.0, sinks=sinks)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    batch = Requests(DECODE)
    q = batch.q[:, None].clone()
    ours = [q, batch.dense(), normal(4, 1, 2, 128), int32(batch.keys), q * 0, normal(HEADS)]
    theirs = [each.clone() for each in ours]
    results = compiled(*ours, batch.starts), step(*theirs, batch.starts)
    torch.testing.assert_close(*results, atol=0, rtol=0)
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0, equal_nan=True)
    assert ours[4].any()


def test_on_blackwell_ragged_calls_go_to_upstream(monkeypatch, upstream):
    card = launchers.Card(Kernel.named("upstream").for_arch("sm_100a"), "B200", 148)
    monkeypatch.setattr(launchers, "card_of", lambda _: card)
    signature, calls = inspect.signature(upstream._flash_attn_fwd), []
    monkeypatch.setattr(
        upstream, "_flash_attn_fwd", lambda *a, **k: calls.append(signature.bind(*a, **k).arguments)
    )
    _, arguments = paged()
    out, _ = flash_attn_varlen_func(**arguments, window_size=(7, 0), softcap=5.0)
    [call] = calls
    assert all(call[name] is given for name, given in arguments.items()) and call["out"] is out
    assert (call["causal"], call["window_size_left"], call["softcap"]) == (True, 7, 5.0)
    with pytest.raises(BadInput, match="`batch_invariant`"):
        flash_attn_varlen_func(**arguments, batch_invariant=True)


def test_a_call_is_prepared_again_only_if_some_part_of_its_layout_differs():
    q, numbers = torch.zeros(2, 4, 4, 8), iter(range(99))

    def prepare(_):
        return next(numbers)

    def number(sinks):
        options = Options("fa4", True, 0, 0, 0, False)
        return layouts.once_for_layout(prepare, Call(options, None, q, q, q, sinks))

    others = q[:1], q.transpose(1, 2), q.int(), q.to("meta"), None
    found = [(number(q), number(q + 1), number(other)) for other in others]
    assert found == [(0, 0, index + 1) for index in range(len(others))]
