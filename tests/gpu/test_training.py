"""Gradients through the public functions, against autograd on attention written out in float64.

The tests share heads, type and mask, so that few binaries are built. Those that take `device` also
run on the CPU, from tests/test_training.py.
"""

import warnings
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fa4opt
from fa4opt.core.errors import BadInput
from fa4opt.flash import flash_attn_func, flash_attn_varlen_func
from fa4opt.huggingface import attention as huggingface
from fa4opt.runtime.call import UNBOUNDED, Options
from fa4opt.runtime.operators import backward_operator, forward_operator
from tests.gpu import test_flash
from tests.gpu.test_flash import int32, starts_of

pytestmark = pytest.mark.gpu

HEADS, KV_HEADS, SIZE = 8, 2, 128
LENGTHS = [(0, 5), (150, 200), (1, 130), (3, 0), (5, 2), (40, 40), (0, 0)]
causal_attention = partial(fa4opt.attention, causal=True)
device = test_flash.device


def leaves(queries=(2, 70), keys=(2, 133), dtype=torch.bfloat16, size=SIZE, size_v=SIZE):
    sizes = (*queries, HEADS, size), (*keys, KV_HEADS, size), (*keys, KV_HEADS, size_v)
    return [torch.randn(each, dtype=dtype, requires_grad=True) for each in sizes]


def written_out(q, k, v, sinks=None, window=0, softcap=0, scale=None):
    """Causal attention on (..., length, heads, size). Rows that see nothing give 0."""
    k, v = (each.double().repeat_interleave(HEADS // KV_HEADS, -2) for each in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q.double(), k)
    scores = scores * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    queries, keys = scores.shape[-2:]
    seen = torch.ones(queries, keys).tril(keys - queries)
    weights = scores.exp() * (seen.triu(keys - queries - window + 1) if window else seen)
    total = weights.sum(-1) + (1e-100 if sinks is None else sinks.double().exp()[:, None])
    return torch.einsum("...hqk,...khd->...qhd", weights / total[..., None], v), total.log()


def each_request(q, k, v, rows, keys, sinks=None):
    outs = [written_out(q[r], k[c], v[c], sinks)[0] for r, c in zip(rows, keys, strict=True)]
    return torch.cat([*outs, q.new_zeros(len(q) - rows[-1].stop, *q.shape[1:])])


def slices(starts, lengths):
    return [slice(a, a + n) for a, n in zip(starts.tolist(), lengths, strict=False)]


def assert_same_gradients(ours, truth, inputs, tolerance=0.01):
    """Each is a result or a tuple of them."""
    ours, truth = (each if isinstance(each, tuple) else (each,) for each in (ours, truth))
    slopes = [torch.randn(each.shape).to(each.dtype) for each in ours]
    mine = torch.autograd.grad(ours, inputs, slopes)
    exact = torch.autograd.grad(truth, inputs, [each.double() for each in slopes])
    for result, expected in zip((*ours, *mine), (*truth, *exact), strict=True):
        error = (result.double() - expected.double()).norm()
        assert result.shape == expected.shape and error <= tolerance * expected.double().norm()
    return mine


@pytest.mark.parametrize("scale", [None, -0.05, 0])
def test_dense_gradients(device, scale):
    inputs = leaves()
    ours = causal_attention(*inputs, softmax_scale=scale)
    assert_same_gradients(ours, written_out(*inputs, scale=scale)[0], inputs)


def test_lse_and_sinks_have_gradients_under_a_window_and_a_cap(device):
    inputs = [*leaves(dtype=torch.float16, size=64, size_v=64), torch.randn(HEADS).requires_grad_()]
    changes = {"learnable_sink": inputs[3], "softcap": 2.0, "window_size": (49, 0)}
    call = partial(flash_attn_func, *inputs[:3], return_lse=True, **changes)
    assert_same_gradients(call(), written_out(*inputs, 50, 2.0), inputs, 0.002)
    assert_same_gradients(call()[1], written_out(*inputs, 50, 2.0)[1], [*inputs[:2], inputs[3]])


def test_rows_that_see_no_key_have_zero_gradients(device):
    inputs = leaves((2, 200), (2, 50))
    dq, *_ = assert_same_gradients(causal_attention(*inputs), written_out(*inputs)[0], inputs)
    assert not dq[:, :150].any()


@pytest.mark.parametrize("empty", [((0, 4), (0, 4)), ((2, 0), (2, 4)), ((2, 4), (2, 0))])
def test_empty_tensors_have_zero_gradients(device, empty):
    inputs, sinks = leaves(*empty), torch.randn(HEADS, requires_grad=True)
    out, lse = causal_attention(*inputs, sinks=sinks, return_lse=True)
    (out.sum() + lse.sum()).backward()
    assert not any(each.grad.any() for each in inputs)
    assert (sinks.grad == lse.numel() / HEADS).all()


def test_an_expanded_or_transposed_d_out_and_packed_qkv_are_honoured(device):
    qkv = torch.randn(2, 70, HEADS + 2 * KV_HEADS, SIZE, dtype=torch.bfloat16, requires_grad=True)
    inputs = qkv[:, :, :HEADS], qkv[:, :, HEADS:-KV_HEADS], qkv[:, :, -KV_HEADS:]
    for order in ((3, 2, 1, 0), (0, 2, 1, 3)):
        ours, truth = causal_attention(*inputs), written_out(*inputs)[0]
        assert_same_gradients(ours.permute(order), truth.permute(order), [qkv])
    (ours,), (truth,) = (
        torch.autograd.grad(out.sum(), qkv)
        for out in (causal_attention(*inputs), written_out(*inputs)[0])
    )
    assert (ours - truth).float().norm() < 0.01 * truth.float().norm()


@pytest.mark.parametrize("unused", [0, 3])
def test_packed_gradients_are_zero_where_no_request_looks(device, unused):
    queries, keys = zip(*LENGTHS, strict=True)
    starts = starts_of(queries), starts_of([count + unused for count in keys])
    inputs = leaves((sum(queries) + 9,), (int(starts[1][-1]) + 7,))
    rows, seen = slices(starts[0], queries), slices(starts[1], keys)
    with torch.no_grad():
        inputs[0][-9:] = torch.nan
        for each in inputs[1:]:
            each[-7:] = torch.nan
            for used in seen:
                each[used.stop : used.stop + unused] = torch.nan
    lengths = {"seqused_k": int32(keys)} if unused else {}
    ours, _ = flash_attn_varlen_func(*inputs, None, *starts, 150, causal=True, **lengths)
    assert_same_gradients(ours, each_request(*inputs, rows, seen), inputs)


@pytest.mark.parametrize("used", [None, 20], ids=["all keys", "some keys"])
@pytest.mark.parametrize(
    "starts",
    [
        [7, 40, 190],
        [0, 40, 190, -1, -1],
        [0, 40, 190, 0, 0],
        [0, 40, 190, 100],
        [-1, -1, 9, 40, 190],
        [0, 40, -1, 70, 190],
        [0, 40, -1, -1, 70, 190, -(2**31)],
        [0, 40, 2**31 - 1],
    ],
    ids=str,
)
def test_padding_has_no_effect_on_any_gradient(device, starts, used):
    rows, sinks = 200, torch.randn(HEADS, requires_grad=True)
    spans = [slice(a, min(b, rows)) for a, b in pairwise(starts) if 0 <= a < b]
    real = torch.zeros(rows, dtype=torch.bool)
    for span in spans:
        real[span] = True
    inputs, d_out = leaves((rows,), (rows,)), torch.randn(rows, HEADS, SIZE).bfloat16()
    with torch.no_grad():
        for each in (*inputs, d_out):
            each[~real] = torch.nan
    lengths = used and int32([used if 0 <= a < b else 0 for a, b in pairwise(starts)])
    layout = {"cu_seqlens_q": int32(starts), "cu_seqlens_k": int32(starts), "seqused_k": lengths}
    out, lse = flash_attn_varlen_func(
        *inputs, **layout, causal=True, learnable_sink=sinks, return_lse=True
    )
    assert not out[~real].any() and lse[:, ~real].isneginf().all()
    d_lse = torch.where(real, 0.0, torch.nan).expand_as(lse)
    ours = torch.autograd.grad((out, lse), [*inputs, sinks], (d_out, d_lse))

    q, k, v = inputs
    truth = torch.cat([written_out(q[s], k[s][:used], v[s][:used], sinks)[0] for s in spans])
    exact = torch.autograd.grad(truth, [*inputs, sinks], d_out[real].double())
    for mine, expected in zip(ours, exact, strict=True):
        assert (mine - expected).float().norm() < 0.02 * expected.float().norm()
    assert not any(each[~real].any() for each in ours[:3])


@pytest.mark.parametrize(
    ("starts", "used"), [([100, 200, 0, 100], None), ([0, 100, 200], [150, 100])], ids=str
)
def test_requests_that_overlap_get_no_plausible_gradient(device, starts, used):
    inputs, starts = leaves((200,), (200,)), int32(starts)
    lengths = {"seqused_k": used and int32(used), "causal": True}
    out, _ = flash_attn_varlen_func(*inputs, None, starts, starts, **lengths)
    assert all(each.isnan().any() for each in torch.autograd.grad(out.sum(), inputs))


def test_reentrant_checkpointing_of_padded_rows_changes_no_gradient(device, monkeypatch):
    def attend(*operands):
        options = {"causal": True, "deterministic": True}
        return flash_attn_varlen_func(*operands, None, starts, starts, 40, **options)[0]

    def gradients(out):
        weight = torch.ones(SIZE, dtype=torch.bfloat16, requires_grad=True)
        (out @ weight).sum().backward()
        return [weight.grad, *(each.grad.clone() for each in inputs)]

    def dirty(size, dtype, device):
        return partial(torch.full, size, 77, dtype=dtype, device=device)

    inputs, starts = leaves((90,), (90,)), starts_of([40, 30])
    monkeypatch.setattr("fa4opt.runtime.tensors.allocator", dirty)
    expected = gradients(attend(*inputs))
    for each in inputs:
        each.grad = None
    assert all(
        map(torch.equal, expected, gradients(checkpoint(attend, *inputs, use_reentrant=True)))
    )


def test_dense_tensors_with_a_number_of_keys_for_each_request(device):
    inputs, used = leaves(), [133, 90]
    ours = flash_attn_varlen_func(*inputs, seqused_k=int32(used), causal=True, return_lse=True)
    q, k, v = inputs
    truths = (written_out(q[i], k[i, :count], v[i, :count]) for i, count in enumerate(used))
    assert_same_gradients(ours, tuple(map(torch.stack, zip(*truths, strict=True))), inputs)


def test_autocast_casts_float32_operands(device):
    inputs = leaves(dtype=torch.float32)
    for attend in (causal_attention, lambda *qkv: flash_attn_func(*qkv, causal=True)[0]):
        with autocast():
            out = attend(*inputs)
        gradients = assert_same_gradients(out, written_out(*inputs)[0], inputs)
        assert (out.dtype, gradients[0].dtype) == (torch.bfloat16, torch.float32)


def autocast():
    """`torch.autocast` switches itself off where there is no GPU."""
    with warnings.catch_warnings(action="ignore"):
        context = torch.autocast("cuda", torch.bfloat16)
    context._enabled = True
    return context


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(device, reentrant):
    inputs, attend = leaves(), partial(causal_attention, deterministic=True)
    expected = torch.autograd.grad(attend(*inputs).square().sum(), inputs)
    checkpoint(attend, *inputs, use_reentrant=reentrant).square().sum().backward()
    assert all(map(torch.equal, expected, (each.grad for each in inputs)))


def test_training_compiles_into_one_graph(device):
    def model(q, k, v, starts):
        out, lse = causal_attention(q * 2, k, v, return_lse=True, deterministic=True)
        rows = (each.flatten(0, 1) for each in (out, k, v))
        options = {"causal": True, "deterministic": True}
        out, _ = flash_attn_varlen_func(*rows, None, starts, starts, q.shape[1], **options)
        return out, lse

    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for length in (40, 70):
        inputs, starts = leaves((2, length), (2, length)), starts_of([length] * 2)
        assert_same_gradients(compiled(*inputs, starts), model(*inputs, starts), inputs, 0)


def test_second_derivatives_dropout_and_bias_are_refused_by_name(device):
    inputs = leaves()
    (dq,) = torch.autograd.grad(causal_attention(*inputs).sum(), inputs[0], create_graph=True)
    with pytest.raises(BadInput, match="second derivatives"):
        dq.sum().backward()
    with pytest.raises(BadInput, match="dropout"):
        causal_attention(*inputs, dropout_p=0.1)
    with pytest.raises(BadInput, match="bias"):
        causal_attention(*inputs, bias=torch.zeros(1))
    with pytest.raises(BadInput, match="forward-only with `out`"):
        flash_attn_func(*inputs, out=torch.empty_like(inputs[0]))


def llama(implementation, dtype=torch.bfloat16):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 99, "head_dim": SIZE}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    config = LlamaConfig(**sizes, **heads, num_hidden_layers=1, attn_implementation=implementation)
    return LlamaForCausalLM(config).to(dtype).train()


def assert_trains_like_float32(model, tokens, **given):
    """`model` holds the gradients of these inputs."""
    exact = llama("sdpa", torch.float32)
    exact(tokens, **given).loss.backward()
    for mine, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        assert (mine.grad - theirs.grad).norm() < 0.03 * theirs.grad.norm()


@pytest.mark.parametrize("batch", ["full", "padded", "packed"])
def test_a_transformers_model_trains_on_the_kernel(device, batch, monkeypatch):
    tokens = torch.randint(99, (2, 40))
    given = {"use_cache": False, "labels": tokens.clone()}
    if batch == "padded":
        given["attention_mask"] = torch.ones_like(tokens)
        given["attention_mask"][0, :8] = 0
        given["labels"][0, :9] = -100
    elif batch == "packed":
        given["position_ids"] = torch.arange(40).expand(2, -1) % 23
    monkeypatch.setattr(huggingface, "_warned", [])
    model = llama(fa4opt.register_transformers())
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        model.gradient_checkpointing_enable()
    model(tokens, **given).loss.backward()
    assert not huggingface._warned
    assert_trains_like_float32(model, tokens, **given)


def test_a_compiled_transformers_model_trains_on_the_kernel(device):
    def backend(graph, inputs):
        targets.extend(node.target for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("inductor" if device == "cuda" else "eager")(
            graph, inputs
        )

    targets, tokens = [], torch.randint(99, (2, 40))
    weights = torch.float32 if device == "cuda" else torch.bfloat16
    model = llama(fa4opt.register_transformers(), weights)
    torch.compiler.reset()
    with autocast():
        loss = torch.compile(model, fullgraph=True, backend=backend)(tokens, labels=tokens).loss
    loss.backward()
    assert torch.ops.fa4opt.forward.default in targets
    assert_trains_like_float32(model, tokens, labels=tokens)


@pytest.mark.parametrize("packed", [False, True])
def test_the_operators_pass_opcheck(device, packed):
    inputs = leaves((45,), (45,)) if packed else leaves((2, 40), (2, 40))
    starts = [starts_of([30, 15]) for _ in range(2 if packed else 0)]
    fields = "q k v query_starts key_starts" if packed else "q k v"
    options = Options("fa4", True, UNBOUNDED, 0, 0.0, True, deterministic=True, max_queries=40)
    rest = fields, None, True, *options
    tests = ["test_schema", "test_autograd_registration", "test_faketensor"]
    tests += ["test_aot_dispatch_dynamic"] if device == "cuda" else []
    torch.library.opcheck(forward_operator, (inputs + starts, *rest), test_utils=tests)
    tensors = [each.detach() for each in inputs] + starts
    out, lse = forward_operator(tensors, *rest)
    arguments = out, lse, out * 2, lse * 2, tensors, *rest
    torch.library.opcheck(backward_operator, arguments, test_utils=tests)


def step(inputs, d_out, starts=None):
    if starts is None:
        return torch.autograd.grad(causal_attention(*inputs), inputs, d_out)
    out, _ = flash_attn_varlen_func(*inputs, None, starts, starts, len(d_out), causal=True)
    return torch.autograd.grad(out, inputs, d_out)


def assert_near(these, those):
    for mine, theirs in zip(these, those, strict=True):
        assert (mine - theirs).float().norm() < 0.002 * theirs.float().norm()


@pytest.mark.usefixtures("device")
def test_a_graph_of_both_passes_is_replayed_with_other_values_and_lengths():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        inputs, starts = leaves((3000,), (3000,)), starts_of([1000] * 3)
        d_out = torch.randn_like(inputs[0])
        step(inputs, d_out, starts)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            replayed = step(inputs, d_out, starts)
        for lengths in ([1000] * 3, [2999, 0, 1], [5, 700, 1200]):
            starts.copy_(starts_of(lengths))
            d_out.normal_()
            graph.replay()
            assert_near(replayed, step(inputs, d_out, starts))


@pytest.mark.usefixtures("device")
def test_a_transformers_model_trains_in_a_graph(monkeypatch):
    monkeypatch.setattr(huggingface, "_warned", [])
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        model, tokens = llama(fa4opt.register_transformers()), torch.randint(99, (2, 40))
        model(tokens, labels=tokens).loss.backward()
        model.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            model(tokens, labels=tokens).loss.backward()
        tokens.random_(99)
        graph.replay()
        assert not huggingface._warned
        assert_trains_like_float32(model, tokens, labels=tokens)


@pytest.mark.usefixtures("device")
def test_two_streams_do_not_share_sums():
    runs = []
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            inputs = leaves((4, 1500), (4, 1500))
            d_out = torch.randn_like(inputs[0])
            runs.append((stream, inputs, d_out, step(inputs, d_out), []))
        torch.cuda.synchronize()
    for stream, inputs, d_out, _, results in runs * 10:
        with torch.cuda.stream(stream):
            results.append(step(inputs, d_out))
    torch.cuda.synchronize()
    for *_, expected, results in runs:
        for result in results:
            assert_near(result, expected)


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("packed", [False, True])
def test_the_deterministic_mode_repeats_its_bits_100_times_under_load(packed):
    size, starts = ((6000,), starts_of([2500, 3, 1700, 1797])) if packed else ((3, 2000), None)
    inputs = leaves(size, size)
    d_out, load = torch.randn_like(inputs[0]), torch.cuda.Stream()
    ballast = torch.randn(2048, 2048, dtype=torch.bfloat16)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        first = step(inputs, d_out, starts)
        for run in range(100):
            with torch.cuda.stream(load):
                for _ in range(run % 4 * 10):
                    ballast @ ballast
            assert all(map(torch.equal, first, step(inputs, d_out, starts)))
    finally:
        torch.use_deterministic_algorithms(False)
