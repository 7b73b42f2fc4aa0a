"""SGLang's own layers, pools and page tables around our backend, held to its own reference.

Where there is a GPU, they run on it with the real kernels, and with SGLang's CUDA graphs.
"""

import unittest
from functools import partial, partialmethod
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from fa4opt.core.errors import BadInput
from fa4opt.flash import merge_attention
from fa4opt.runtime import launchers, layouts
from tests import ragged_stand_in
from tests.engines.conftest import do_without

pytestmark = pytest.mark.skipif(not find_spec("sglang"), reason="needs SGLang; run .ci/engines")


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_graphs = pytest.mark.skipif(DEVICE == "cpu", reason="captures CUDA graphs")
SIZES = {"head_dim": 64, "device": DEVICE}


@pytest.fixture
def bindings(monkeypatch, kernel):
    torch.manual_seed(0)
    if DEVICE == "cpu":
        return ragged_stand_in.install(monkeypatch, kernel)
    made, bind = [], launchers._bound

    def bound(choice, sms, exactly):
        made.append((choice.workload, choice.config, sms))
        return bind(choice, sms, exactly)

    monkeypatch.setattr(launchers, "_bound", bound)
    monkeypatch.setattr(launchers, "ragged_launcher", launchers.ragged_launcher.__wrapped__)
    monkeypatch.setattr(layouts, "_kept", {})
    monkeypatch.setattr(layouts, "_latest", {})
    return made


@pytest.fixture(scope="module")
def kit(entry_points):
    """What SGLang ships for testing a backend."""
    do_without("compressed_tensors", "datasets", "dill", "sgl_kernel", "torchvision")
    from sglang.srt.plugins import load_plugins
    from sglang.test.kits.attention_unittest.attention_methods import dense_attention

    load_plugins()
    dense_attention._SWA_DECODE_EXTEND_WINDOW |= {"fa4opt"}  # its windows are those of FA3
    return dense_attention


@pytest.fixture(autouse=True)
def on_hopper(kit, bindings, monkeypatch):
    from sglang.srt.layers.attention import flashattention_backend as theirs

    monkeypatch.setattr(theirs, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(theirs, "current_device_index", lambda: 0)
    # The kit marks a model with a window as one with chunks, which real configs do not.
    chunks = theirs.FlashAttentionBackend._maybe_init_local_attn_builder
    monkeypatch.setattr(
        theirs.FlashAttentionBackend,
        "_maybe_init_local_attn_builder",
        lambda backend, runner: runner.attention_chunk_size and chunks(backend, runner),
    )
    monkeypatch.setattr(  # it is a CUDA kernel of SGLang's
        theirs, "merge_state_v2", lambda a, s, b, t: merge_attention([a, b], [s.T, t.T])
    )
    with torch.no_grad():
        yield


def case_of(kit, mode, page_size=1, window=None, cached=(0, 17, 33), new=(20, 1, 5)):
    from sglang.srt.model_executor.forward_mode import ForwardMode

    return kit.DenseAttentionCase(
        "case", "fa4opt", ForwardMode[mode], 8, 2, page_size, cached, new, window
    )


def fixture_of(kit, mode="DECODE", page_size=1, window=None, **more):
    case = case_of(kit, mode, page_size, window)
    return kit.build_dense_attention_fixture(None, case, **SIZES, **more)


def restarted(fixture):
    """The backend as it starts with the layer in the model."""
    fixture.runner.model = fixture.actual_module
    fixture.backend = type(fixture.backend)(fixture.runner)
    return fixture


def test_the_command_line_offers_it(kit):
    from sglang.srt.arg_groups import choices

    assert "fa4opt" in choices.ATTENTION_BACKEND_CHOICES
    assert "fa4opt" in choices.RADIX_SUPPORTED_DETERMINISTIC_ATTENTION_BACKEND


@pytest.mark.parametrize("mode", ["DECODE", "EXTEND"])
@pytest.mark.parametrize(("page_size", "window"), [(1, None), (16, 6)])
def test_it_matches_sglangs_reference(kit, bindings, recorded, mode, page_size, window):
    fixture = restarted(fixture_of(kit, mode, page_size, window))
    assert len(bindings) == 2, "decoding and prefill are ready before the first request"
    out = kit.run_dense_fixture_eager(fixture)
    torch.testing.assert_close(out, kit.expected_dense_fixture_output(fixture), atol=2e-3, rtol=0)
    (features,) = {workload.key.partition("-")[2] for workload, *_ in bindings}
    decode, extend = "1x1over34+1x1over18+1x1over1", "1x20over20+1x5over38+1x1over18"
    assert recorded() == [f"{decode if mode == 'DECODE' else extend}-{features},1"]


@pytest.mark.parametrize("mode", ["DECODE", "EXTEND"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_fp8_cache_is_read_with_the_layers_scales(kit, bindings, mode, dtype):
    fixture = fixture_of(kit, mode, dtype=dtype)
    runner, layer = fixture.runner, fixture.actual_module.attn
    pool, fp8 = runner.token_to_kv_pool, torch.float8_e4m3fn
    layer.k_scale, layer.v_scale = torch.tensor([0.25, 0.0625], device=DEVICE)
    for buffers, scale in ((pool.k_buffer, layer.k_scale), (pool.v_buffer, layer.v_scale)):
        buffers[0] = (buffers[0] / scale).to(fp8).view(torch.uint8)
    pool.dtype, pool.store_dtype = fp8, torch.uint8
    runner.kv_cache_dtype, runner.kv_cache_dtype_str = fp8, "fp8_e4m3"
    out = kit.run_dense_fixture_eager(restarted(fixture)).float()
    truth = kit.expected_dense_fixture_output(fixture).float()
    assert (out - truth).norm() < 0.07 * truth.norm()
    assert {workload.key.partition("-")[2] for workload, *_ in bindings} == {
        "h8kv2d64p1-fp8-causal"
    }


def test_a_graph_reads_buffers_that_sglang_refills(kit, recorded):
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

    fixture = restarted(fixture_of(kit, page_size=16, disable_cuda_graph=False))
    backend, batch = fixture.backend, fixture.forward_batch
    backend.init_cuda_graph_state(3, 3)
    lengths = batch.seq_lens.clone()
    batch.seq_lens.fill_(backend.get_cuda_graph_seq_len_fill_value())
    backend.init_forward_metadata_out_graph(batch, in_capture=True)
    captured = backend.forward_metadata
    batch.seq_lens.copy_(lengths)
    backend.init_forward_metadata_out_graph(batch)
    backend.init_forward_metadata_in_graph(batch)
    assert backend.forward_metadata is captured and captured.scheduler_metadata is None
    with forward_context(ForwardContext(attn_backend=backend)):
        out = fixture.actual_module(fixture.input_hidden, batch)
    torch.testing.assert_close(out, kit.expected_dense_fixture_output(fixture), atol=2e-3, rtol=0)
    assert len(recorded()) == 1


def assert_masked(kit, fixture, seen_by):
    """`seen_by` is of a request, its queries and its keys."""
    case, places = fixture.case, torch.arange(64, device=DEVICE)
    lengths = enumerate(zip(case.prefix_lens, case.seq_lens, strict=True))
    masks = [
        seen_by(row, places[cached:keys, None], places[:keys]) for row, (cached, keys) in lengths
    ]
    hidden = fixture.prefix_hidden, fixture.input_hidden
    truth = kit.dense_attention_reference_with_custom_mask(
        fixture.reference_module, case, *hidden, masks
    )
    out = kit.run_dense_fixture_eager(restarted(fixture))
    torch.testing.assert_close(out, truth, atol=2e-3, rtol=0)


@pytest.mark.parametrize("mode", ["DECODE", "EXTEND"])
def test_chunked_local_attention(kit, mode):
    fixture = fixture_of(kit, mode)
    fixture.runner.model_config.is_local_attention_model = True
    fixture.runner.attention_chunk_size, fixture.actual_module.attn.use_irope = 16, True
    assert_masked(kit, fixture, lambda _, q, k: (k <= q) & (k // 16 == q // 16))


@pytest.mark.parametrize("reach", [None, 6])
def test_an_encoder_sees_both_ways(kit, bindings, reach):
    from sglang.srt.layers.radix_attention import AttentionType

    fixture = fixture_of(kit, "EXTEND", window=reach)
    fixture.actual_module.attn.attn_type = AttentionType.ENCODER_ONLY
    assert_masked(kit, fixture, lambda _, q, k: (q - k).abs() <= (reach or 99))
    assert len({workload.features for workload, *_ in bindings}) == 1


@pytest.mark.parametrize(("version", "window"), [(3, None), (4, None), (4, 6)])
def test_gemma_s_image_tokens_see_each_other(kit, version, window):
    """Gemma 4's do so only in its layers with a window."""
    fixture, spans = fixture_of(kit, "EXTEND", window=window), [(3, 11), (2, 9), (30, 36)]
    fixture.runner.model_config.hf_config.model_type = f"gemma{version}"
    if version == 4:
        fixture.runner.model_config.hf_text_config.use_bidirectional_attention = "vision"

        def as_the_model_does(*_):
            metadata = fixture.backend.forward_metadata
            metadata.image_token_ranges, metadata.image_mask_sliding_layers_only = [], True

        fixture.actual_module.register_forward_pre_hook(as_the_model_does)
    images = [SimpleNamespace(is_image=lambda: True, offsets=[span]) for span in spans]
    fixture.forward_batch.mm_inputs = [SimpleNamespace(mm_items=[image]) for image in images]

    def seen_by(n, q, k):
        together = (q >= spans[n][0]) & (k <= spans[n][1]) & (version == 3 or bool(window))
        return ((k <= q) | together) & (q - k <= (window or 99))

    assert_masked(kit, fixture, seen_by)


@pytest.mark.parametrize(("model_type", "replays"), [("gemma3", False), ("llava", True)])
def test_a_prefill_with_images_stays_out_of_a_causal_graph(kit, monkeypatch, model_type, replays):
    """It is SGLang's own runner that decides, from what it read of the backend as it started."""
    from sglang.srt.model_executor.runner import prefill_cuda_graph_runner as theirs

    fixture = fixture_of(kit, "EXTEND")
    fixture.runner.model_config.hf_config.model_type = model_type
    monkeypatch.setattr(theirs.BaseCudaGraphRunner, "__init__", lambda *_: None)
    runner = object.__new__(theirs.PrefillCudaGraphRunner)
    with pytest.raises(AttributeError, match="'model'"):  # the rest would capture its graphs
        runner.__init__(SimpleNamespace(attn_backend=restarted(fixture).backend))
    vars(runner).update(_is_full_backend=True, _capture_req_slots=1, prefill_backend_name="full")
    unused = "_qwen_bcg_hc_sidechannel", "_qwen_bcg_mtp_draft", "_capture_chunked_prefix"
    vars(runner).update(dict.fromkeys((*unused, "max_context_size", "max_seq_len")))
    step = dict.fromkeys(("num_tokens", "input_embeds", "replace_embeds", "prefix_lens"))
    step |= dict.fromkeys(("is_target_verify", "capture_hidden_mode", "return_logprob"))
    assert runner.can_replay_locally(batch_size=1, **step)
    assert runner.can_replay_locally(batch_size=1, contains_mm_inputs=True, **step) == replays


@pytest.fixture(params=[1, 2], ids=["chain", "tree"])
def topk(request, kit, monkeypatch):
    """The kit's own settings have no speculation."""
    from sglang.srt.layers.attention import flashattention_backend as theirs
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    settings, extend = theirs.get_spec, theirs.FlashAttentionBackend.forward_extend

    class Settings:
        speculative_eagle_topk = request.param

        def __getattr__(self, name):
            return getattr(settings(), name)

    def as_eagle(backend, q, k, v, layer, batch, *more, **named):
        batch.spec_algorithm = SpeculativeAlgorithm.EAGLE
        return extend(backend, q, k, v, layer, batch, *more, **named)

    monkeypatch.setattr(theirs, "get_spec", Settings)
    monkeypatch.setattr(theirs.FlashAttentionBackend, "forward_extend", as_eagle)
    return request.param


@pytest.mark.parametrize("graph", [False, True])
def test_drafts_are_verified(kit, topk, graph, monkeypatch):
    """With `graph`, from the buffers that a graph would read."""
    from sglang.test.kits.attention_unittest.runner_modes import (
        speculative_target_verify_runner as runs,
    )

    if graph:  # the kit then writes the cache again as if its pages were in order
        in_order = partial(kit.build_dense_attention_fixture, loc_layout="contiguous")
        monkeypatch.setattr(runs, "build_dense_attention_fixture", in_order)
    case = case_of(kit, "TARGET_VERIFY", cached=(4, 17, 33), new=(3, 3, 3))
    run = runs.run_dense_spec_verify_cuda_graph_case if graph else runs.run_dense_spec_verify_case
    run(unittest.TestCase(), case, topk=topk, **SIZES)


def test_a_tree_counts_the_sinks_once(kit, topk, monkeypatch):
    from fa4opt.engines import sglang as ours

    with_sinks, extend, attend = [], ours.Backend.forward_extend, ours.flash_attn_with_kvcache
    faint = torch.full((8,), -30.0, device=DEVICE)  # the kit's reference has none
    monkeypatch.setattr(ours.Backend, "forward_extend", partialmethod(extend, sinks=faint))
    monkeypatch.setattr(
        ours, "flash_attn_with_kvcache", lambda **a: with_sinks.append("sinks" in a) or attend(**a)
    )
    test_drafts_are_verified(kit, topk, False, monkeypatch)
    assert with_sinks == [True, False][:topk]


def test_a_draft_s_steps_each_get_our_backend(kit):
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    fixture = fixture_of(kit)
    drafts = DraftBackendFactory(fixture.runner, 1, 3)
    steps = drafts.create_decode_backend().attn_backends
    assert [each.speculative_step_id for each in steps] == [0, 1]
    assert {type(each) for each in (*steps, drafts.create_draft_extend_backend())} == {
        type(fixture.backend)
    }


@needs_graphs
def test_a_draft_s_graph_gives_what_its_eager_steps_do(kit, topk):
    from sglang.test.kits.attention_unittest.runner_modes import speculative_draft_runner as runs

    case = case_of(kit, "DECODE", cached=(4, 17, 33))
    runs.run_dense_eagle_draft_cuda_graph_runner_case(unittest.TestCase(), case, topk=topk, **SIZES)


def test_deterministic_inference_is_batch_invariant(kit, bindings):
    from sglang.srt.runtime_context import get_exec

    fixture = fixture_of(kit)
    with get_exec().deterministic.override(enable_deterministic_inference=True):
        kit.run_dense_fixture_eager(restarted(fixture))
    assert [workload.batch_invariant for workload, *_ in bindings] == [True] * 3


def test_what_is_not_supported_is_refused_at_start_up(kit):

    fixture = fixture_of(kit)
    fixture.actual_module.attn.is_cross_attention = True
    with pytest.raises(BadInput, match="does not support cross-attention"):
        restarted(fixture)
    fixture.runner.kv_cache_dtype = torch.float8_e5m2
    with pytest.raises(BadInput, match=r"a KV cache of torch.float8"):
        restarted(fixture)
