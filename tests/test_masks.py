"""Transformers' masks as ragged requests, with a stand-in for the kernel."""

import inspect
import warnings
from functools import cache, partial

import pytest
import torch
from torch.nn.functional import pad
from transformers import AttentionInterface, LlamaConfig, StaticCache, masking_utils
from transformers.modeling_flash_attention_utils import _flash_attention_forward

import fa4opt
from fa4opt.core.errors import BadInput
from fa4opt.huggingface import attention as huggingface
from fa4opt.huggingface.pattern import parts_of
from fa4opt.huggingface.ragged import requests_of
from tests import ragged_stand_in, tiny_models
from tests.tiny_models import CACHE

PLACES = torch.arange(24)
BEHIND = PLACES[:, None] - PLACES


@pytest.fixture
def launched(monkeypatch):
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "fa4opt")
        yield tiny_models.stand_in(monkeypatch)


attend = partial(huggingface.attention_forward, torch.nn.Identity())
IMAGES = torch.tensor([[-1] * 6 + [0] * 4 + [-1] * 3 + [1] * 5 + [-1] * 6, [0] * 3 + [-1] * 21])
MAKERS = {
    "causal": masking_utils.create_causal_mask,
    "window": masking_utils.create_sliding_window_causal_mask,
    "chunks": masking_utils.create_chunked_causal_mask,
    "encoder": masking_utils.create_bidirectional_mask,
    "two-sided window": masking_utils.create_bidirectional_sliding_window_mask,
    "images": partial(masking_utils.create_causal_mask, block_sequence_ids=IMAGES),
    "images in a window": partial(
        masking_utils.create_causal_mask,
        or_mask_function=masking_utils.blockwise_overlay(IMAGES),
        and_mask_function=masking_utils.sliding_window_overlay(3),
    ),
}
PADDINGS = {
    "none": PLACES >= 0,
    "left": PLACES >= 5,
    "right": PLACES < 15,
    "both": (PLACES >= 2) & (PLACES < 22),
    "all": PLACES < 0,
}


def masks_by(maker, padding, length=24, **more):
    """Ours and SDPA's."""
    for name in (fa4opt.register_transformers(), "sdpa"):
        config = LlamaConfig(attn_implementation=name, sliding_window=6, attention_chunk_size=7)
        skip = (
            "allow_is_bidirectional_skip"
            if "bidirectional" in str(maker)
            else "allow_is_causal_skip"
        )
        given = (
            {CACHE: None}
            | more
            | ({skip: False} if skip in inspect.signature(maker).parameters else {})
        )
        yield maker(config, torch.zeros(2, length, 1), padding, **given)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("maker", MAKERS)
def test_a_mask_gives_what_sdpa_s_does_in_both_passes(maker, padding, launched):
    real = torch.stack([PADDINGS[padding], PLACES < 23])
    ours, theirs = masks_by(MAKERS[maker], real)
    qkv = [torch.randn(2, heads, 24, 32, requires_grad=True) for heads in (4, 2, 2)]
    sinks = torch.randn(4)
    # Under a window or beside an image, the places of padding get 0, as from FlashAttention.
    rows = real | (maker in ("causal", "encoder"))
    with torch.enable_grad():
        turned = [each.transpose(1, 2) for each in qkv]
        out = attend(*qkv, ours, scaling=0.2, softcap=3.0, s_aux=sinks)[0][rows]
        truth = huggingface.written_out(*turned, theirs, 0.2, 3.0, sinks, 0)[rows]
        results = [(each, *torch.autograd.grad(each.sin().sum(), qkv)) for each in (out, truth)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert launched and ours.written is None
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("maker", ["window", "two-sided window", "images in a window", "written"])
def test_a_mask_that_is_no_set_of_requests_runs_as_a_function(maker, monkeypatch, kernel):
    bindings = ragged_stand_in.install(monkeypatch, kernel)
    monkeypatch.setattr(huggingface, "refusal", lambda *_: None)
    real = torch.stack([(PLACES < 7) | (PLACES > 9), PLACES >= 0])
    ours = theirs = ((torch.rand(24, 24) < 0.5) | (BEHIND == 0))[None, None]
    if maker != "written":
        ours, theirs = masks_by(MAKERS[maker], real)
    qkv = [torch.randn(2, heads, 24, 32).bfloat16() for heads in (4, 2, 2)]
    truth = torch.nn.functional.scaled_dot_product_attention(*qkv, theirs, enable_gqa=True)
    torch.testing.assert_close(attend(*qkv, ours)[0], truth.transpose(1, 2), atol=0.02, rtol=0.01)
    assert bindings[0][0].variant and getattr(ours, "written", None) is None


def test_a_mask_that_a_model_writes_to_is_used_as_it_was_left(launched):
    ours, theirs = masks_by(MAKERS["causal"], PADDING.bool())
    ours[:, :, 8:, :8] = theirs[:, :, 8:, :8] = False
    q = torch.randn(2, 2, 24, 32)
    truth = torch.nn.functional.scaled_dot_product_attention(q, q, q, theirs)
    torch.testing.assert_close(attend(q, q, q, ours)[0], truth.transpose(1, 2))


@pytest.mark.parametrize("maker", ["causal", "window", "chunks", "encoder", "two-sided window"])
def test_the_mask_of_a_million_tokens_fits_in_memory(maker):
    real = torch.arange(2**19).expand(2, -1) < 99_999
    mask = next(masks_by(MAKERS[maker], real, 2**19))
    assert mask.shape == (2, 1, 2**19, 2**19)
    assert requests_of(parts_of(mask)).keys.starts[-1] == 2 * 99_999


@cache
def models(model_type):
    config = tiny_models.small_config("causal", model_type)
    names = fa4opt.register_transformers(), "eager"
    return [tiny_models.build("causal", config, name) for name in names]


def assert_same(mine, theirs):
    assert (mine - theirs).norm() < 1e-4 * theirs.norm()


TOKENS = torch.randint(3, 50, (2, 24), generator=torch.Generator().manual_seed(0))
PADDING = torch.stack([PLACES >= 5, PLACES >= 0]).long()
WITH_SCORE_CHANGES = ["gemma2", "gpt_oss"]


@pytest.mark.parametrize("model_type", [*WITH_SCORE_CHANGES, "mistral"])
def test_a_left_padded_batch_matches_eager_attention(model_type, launched):
    assert_same(*(each(TOKENS, PADDING).logits[:, 5:] for each in models(model_type)))
    assert len(launched) == 4


MARKS = {
    "starts and positions": {"return_flash_attn_kwargs": True},
    "positions": {},
    "positions from 2": {"position_ids_start": 2},
    "starts": {"return_flash_attn_kwargs": True, "return_position_ids": False},
    "seq_idx": {"return_seq_idx": True, "return_position_ids": False},
}


def assert_documents_are_alone(model_type, marks, **more):
    """Rotary positions are relative, so it does not matter where a document's positions start."""
    ours, eager = models(model_type)
    documents, batch = tiny_models.packed([7, 1, 15], **MARKS[marks])
    alone = torch.cat([eager(each).logits for each in documents], 1)
    assert_same(ours(**batch, **more).logits, alone)


@pytest.mark.parametrize("more", [{}, {"use_cache": False}, {"attention_mask": torch.ones(1, 23)}])
@pytest.mark.parametrize("marks", MARKS)
@pytest.mark.parametrize("model_type", [*WITH_SCORE_CHANGES, "llama"])
def test_each_packed_document_is_attended_alone(model_type, marks, more, launched):
    assert_documents_are_alone(model_type, marks, **more)
    assert len(launched) == 4


@pytest.mark.parametrize("model_type", [*WITH_SCORE_CHANGES, "llama"])
def test_calls_that_are_left_to_pytorch_keep_documents_apart_too(model_type, monkeypatch):
    monkeypatch.setattr(huggingface, "_warned", [])
    with pytest.warns(UserWarning, match="float32 tensors on cpu"), torch.inference_mode():
        assert_documents_are_alone(model_type, "positions")
        assert_same(*(each(TOKENS, PADDING).logits[:, 5:] for each in models(model_type)))


def test_each_row_has_its_own_documents_and_a_change_in_place_is_noticed(launched):
    ours, eager = models("llama")
    positions = PLACES.repeat(2, 1)
    for row, length in enumerate((17, 9)):
        positions[row] %= length
        truth = eager(TOKENS, position_ids=positions, use_cache=False).logits
        assert_same(ours(TOKENS, position_ids=positions).logits, truth)


def test_repeated_positions_are_no_documents_in_padding_or_under_a_custom_mask(launched):
    warnings.filterwarnings("ignore", "fa4opt leaves")
    gap = ((PLACES < 9) | (PLACES > 11)).expand(2, -1).long()
    positions = (gap.cumsum(1) - 1) * gap
    assert_same(*(each(TOKENS, gap, positions).logits[:, 12:] for each in models("llama")))

    # Two passages are read apart, and then a question sees both.
    seen = (BEHIND >= 0) & ((PLACES[:, None] // 8 == PLACES // 8) | (PLACES[:, None] >= 16))
    mask = torch.where(seen, 0, torch.finfo().min).expand(2, 1, -1, -1)
    positions = torch.cat([PLACES[:8], PLACES[:16]])[None]
    assert_same(*(each(TOKENS, mask, positions).logits for each in models("llama")))


def test_documents_are_taken_with_an_empty_cache_and_refused_with_a_used_one(launched):
    ours, _ = models("llama")
    cache = {CACHE: StaticCache(ours.config, 64)}
    assert_documents_are_alone("llama", "positions", **cache)
    with pytest.raises(BadInput, match="as many keys as queries"):
        assert_documents_are_alone("llama", "positions", **cache)


@pytest.mark.parametrize("model_type", ["gpt_bigcode", "llama4_text"])
def test_documents_are_alone_in_a_model_that_passes_attention_no_positions(model_type, launched):
    assert_documents_are_alone(model_type, "positions")


@pytest.mark.parametrize("side", [(3, 0), (0, 3)])
def test_documents_are_alone_beside_padding(side, launched):
    ours, eager = models("mistral")
    documents, batch = tiny_models.packed([7, 1, 15])
    tokens, positions = (pad(batch[name], side) for name in ("input_ids", "position_ids"))
    real = pad(torch.ones(1, 23, dtype=torch.bool), side)
    alone = torch.cat([eager(each).logits[0] for each in documents])
    assert_same(ours(tokens, real, positions).logits[real], alone)


def test_documents_are_refused_under_masks_that_ignore_them(launched):
    with pytest.raises(BadInput, match="cannot keep packed documents apart"):
        assert_documents_are_alone("llama4_text", "starts")
    if hasattr(masking_utils, "create_compression_mask"):
        with pytest.raises(BadInput, match="only by `cu_seq_lens_q`"):
            assert_documents_are_alone("glm_moe_dsa", "positions")


@pytest.mark.parametrize(
    ("starts", "key_starts"),
    [
        ([0, 3, 4, 8], None),
        ([0, 3, 4, 8], [0, 2, 4, 8]),
        ([0, 3, 8],) * 2,
        ([0, 4, 7],) * 2,
        ([1, 4, 8],) * 2,
        ([0, 4, 3, 8],) * 2,
    ],
)
def test_starts_that_do_not_divide_the_rows_are_refused(starts, key_starts):
    q, key_starts = torch.zeros(2, 1, 4, 64), key_starts and torch.tensor(key_starts)
    with pytest.raises(BadInput, match="cu_seq_lens_q"):
        attend(q, q, q, None, cu_seq_lens_q=torch.tensor(starts), cu_seq_lens_k=key_starts)


@pytest.mark.parametrize("padding", [None, PADDING])
def test_a_window_that_the_model_leaves_out_of_its_mask_is_refused(padding, launched, monkeypatch):
    ours, _ = models("olmoe")
    monkeypatch.setattr(ours.config, "sliding_window", 12, raising=False)
    ours(TOKENS[:, :12])
    with pytest.raises(BadInput, match="sliding_window"):
        ours(TOKENS, padding)


def test_no_attention_in_transformers_reads_an_argument_that_we_pass_over():
    functions = [*AttentionInterface._global_mapping.values(), _flash_attention_forward]
    read = {name for each in functions for name in inspect.signature(each).parameters}
    assert read & huggingface.HARMLESS == {"max_length_q", "max_length_k"}
