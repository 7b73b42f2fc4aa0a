"""Boolean masks as ragged requests, with a stand-in for the kernel."""

import inspect
import warnings
from functools import cache, partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AttentionInterface, StaticCache
from transformers.modeling_flash_attention_utils import _flash_attention_forward

import fa4opt
from fa4opt.core.errors import BadInput
from fa4opt.huggingface import attention as huggingface
from fa4opt.huggingface.masks import read_mask
from fa4opt.huggingface.step import Origin
from tests import tiny_models


def mask_of(calls, shape):
    """The mask that the kernel would apply."""
    rows = torch.zeros(shape[0] * shape[1], shape[2], dtype=torch.bool)
    for call in calls:
        for request, (start, end) in enumerate(call.query_starts.unfold(0, 2, 1).tolist()):
            first, keys = int(call.first_keys[request]), int(call.key_lengths[request])
            behind = torch.arange(keys - end + start, keys)[:, None] - torch.arange(keys)
            seen = (behind >= 0) & (behind < (call.window or keys)) | (not call.causal)
            assert (call.rows[start:end] // shape[1] == call.owners[request]).all()
            rows[call.rows[start:end], first : first + keys] = seen
    return rows.view(shape)


@given(st.lists(st.tuples(st.integers(-1, 2), st.integers(-1, 2)), min_size=8, max_size=8))
def test_a_mask_is_read_exactly_or_not_at_all(steps):
    first, end = torch.tensor(steps).view(2, 4, 2).cumsum(1).split(1, -1)
    mask = (torch.arange(9) >= first) & (torch.arange(9) < end + 2)
    calls = read_mask(mask)
    assert calls is None or torch.equal(mask_of(calls, mask.shape), mask)


PLACES = torch.arange(24)
BEHIND = PLACES[:, None] - PLACES
DOCUMENTS = torch.tensor([0] * 7 + [1, 2] + [3] * 15)
USUAL = {
    "left padding": (BEHIND >= 0) & (PLACES >= 5),
    "right padding": (BEHIND >= 0) & (PLACES < 15),
    "a window after padding": (BEHIND >= 0) & (BEHIND < 6) & (PLACES >= 5),
    "packed with a window": (BEHIND >= 0) & (BEHIND < 6) & (DOCUMENTS[:, None] == DOCUMENTS),
    "an encoder": (PLACES < 15).expand(24, 24),
    "a static cache": ((BEHIND >= 0) & (PLACES >= 2))[9:10],
}


@pytest.fixture
def launched(monkeypatch):
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "fa4opt")
        yield tiny_models.stand_in(monkeypatch)


attend = partial(huggingface.attention_forward, torch.nn.Identity())


@pytest.mark.parametrize("name", USUAL)
def test_the_usual_masks_reach_the_kernel(name, launched):
    mask = torch.stack([USUAL[name], USUAL[name]])[:, None]
    mask.fa4opt_origin = Origin(padded=True, windowed=True)
    qkv = [torch.randn(2, *size, 32) for size in ((4, mask.shape[2]), (2, 24), (2, 24))]
    sinks = torch.randn(4)
    for _ in range(2):
        out, _ = attend(*qkv, mask, scaling=0.2, softcap=3.0, s_aux=sinks)
        turned = (each.transpose(1, 2) for each in qkv)
        torch.testing.assert_close(out, huggingface.written_out(*turned, mask, 0.2, 3.0, sinks, 0))
        mask[0] = False  # a change in place is noticed
    assert 2 <= len(launched) <= 4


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
    name = "cache" if "cache" in inspect.signature(ours.forward).parameters else "past_key_values"
    cache = {name: StaticCache(ours.config, 64)}
    assert_documents_are_alone("llama", "positions", **cache)
    with pytest.raises(BadInput, match="as many keys as queries"):
        assert_documents_are_alone("llama", "positions", **cache)


def test_documents_are_refused_under_chunks_that_ignore_them(launched):
    with pytest.raises(BadInput, match="cannot keep packed documents apart"):
        assert_documents_are_alone("llama4_text", "starts")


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
