"""Boolean masks as ragged requests, with a stand-in for the kernel."""

import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fa4opt
from fa4opt.runtime import attention, huggingface, masked, tensors
from fa4opt.runtime.masks import read_mask
from tests import ragged_stand_in, tiny_models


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


@pytest.mark.parametrize("name", USUAL)
def test_the_usual_masks_reach_the_kernel(name, monkeypatch):
    ragged_stand_in.take_masks(monkeypatch, launched := [])
    mask = torch.stack([USUAL[name], USUAL[name]])[:, None]
    sizes = (4, mask.shape[2]), (2, 24), (2, 24)
    q, k, v = (torch.randn(2, *size, 32).bfloat16().transpose(1, 2) for size in sizes)
    changes = 0.2, 3.0, torch.randn(4)
    assert masked.masked_attention(q, k, v, mask, *changes) is None, "it is not a model's own"
    masked.share_reading(mask)
    for _ in range(2):
        out = masked.masked_attention(q, k, v, mask, *changes)
        expected = masked.written_out(q.float(), k.float(), v.float(), mask, *changes, 0)
        torch.testing.assert_close(out, expected.bfloat16())
        mask[0] = False  # a change in place is noticed
    assert 2 <= len(launched) <= 4


@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss", "mistral"])
def test_left_padded_and_packed_batches_match_eager_attention(model_type, monkeypatch):
    config = tiny_models.small_config("causal", model_type)
    eager, ours = (
        tiny_models.build("causal", config, name)
        for name in ("eager", fa4opt.register_transformers())
    )
    tokens = torch.randint(3, 50, (2, 24), generator=torch.Generator().manual_seed(0))
    padding = torch.stack([PLACES >= 5, PLACES >= 0]).long()
    packed = {"position_ids": (PLACES % 17).expand(2, -1), "use_cache": False}

    def assert_same(**inputs):
        mine, theirs = (model(tokens, **inputs).logits[:, 5:] for model in (ours, eager))
        assert (mine - theirs).norm() < 1e-4 * theirs.norm()

    monkeypatch.setattr(huggingface, "_warned", [])
    with pytest.warns(UserWarning, match="float32 tensors on cpu"):
        assert_same(attention_mask=padding)
    assert_same()

    ragged_stand_in.take_masks(monkeypatch, launched := [])
    monkeypatch.setitem(tensors.DTYPES, torch.float32, "bf16")
    monkeypatch.setattr(attention, "_refusal", lambda *_: None)
    monkeypatch.setattr(huggingface, "_warned", [])
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "fa4opt")
        assert_same(attention_mask=padding)
        assert len(launched) == config.num_hidden_layers
        if model_type != "gpt_oss":  # it does not build its masks from the positions
            assert_same(**packed)
