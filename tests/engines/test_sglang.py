"""SGLang's own layers, pools and page tables around our backend, held to its own reference."""

import os
from importlib.util import find_spec

import pytest
import torch

from fa4opt.core.errors import BadInput
from tests.engines.conftest import do_without

pytestmark = pytest.mark.skipif(not find_spec("sglang"), reason="needs SGLang; run .ci/engines")


@pytest.fixture(scope="module")
def kit(entry_points):
    """What SGLang ships for testing a backend."""
    os.environ["TRITON_INTERPRET"] = "1"  # it fills its page tables with Triton kernels
    do_without("compressed_tensors", "dill", "sgl_kernel", "torchvision")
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
    monkeypatch.setattr(
        theirs.FlashAttentionBackend, "_maybe_init_local_attn_builder", lambda *_: None
    )
    with torch.no_grad():
        yield


def fixture_of(kit, mode="DECODE", page_size=1, window=None, **more):
    from sglang.srt.model_executor.forward_mode import ForwardMode

    case = kit.DenseAttentionCase(
        "case", "fa4opt", ForwardMode[mode], 8, 2, page_size, (0, 17, 33), (20, 1, 5), window
    )
    return kit.build_dense_attention_fixture(None, case, head_dim=64, device="cpu", **more)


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
def test_an_fp8_cache_is_read_with_the_layers_scales(kit, bindings, mode):
    fixture = fixture_of(kit, mode, dtype=torch.bfloat16)
    runner, layer = fixture.runner, fixture.actual_module.attn
    pool, fp8 = runner.token_to_kv_pool, torch.float8_e4m3fn
    layer.k_scale, layer.v_scale = torch.tensor(0.25), torch.tensor(0.0625)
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


def test_deterministic_inference_is_batch_invariant(kit, bindings):
    from sglang.srt.runtime_context import get_exec

    fixture = fixture_of(kit)
    with get_exec().deterministic.override(enable_deterministic_inference=True):
        kit.run_dense_fixture_eager(restarted(fixture))
    assert [workload.batch_invariant for workload, *_ in bindings] == [True] * 3


def test_what_is_not_supported_is_refused_at_start_up(kit):
    from sglang.srt.configs.model_config import AttentionArch

    fixture = fixture_of(kit)
    fixture.actual_module.attn.is_cross_attention = True
    with pytest.raises(BadInput, match="does not support cross-attention"):
        restarted(fixture)
    fixture.runner.kv_cache_dtype = torch.float8_e5m2
    fixture.runner.model_config.attention_arch = AttentionArch.MLA
    with pytest.raises(BadInput, match=r"latent attention \(MLA\), a KV cache of torch.float8"):
        restarted(fixture)
