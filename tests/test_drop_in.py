"""flash-attn 2's and FA3's functions on the host, with stand-ins for the kernels."""

import pytest
import torch

from fa4opt.core.errors import BadInput
from fa4opt.flash import attention_backward, fa2, fa3, merge_attention
from tests.gpu.test_drop_in import (  # noqa: F401 (pytest collects these here too)
    test_a_cache_of_an_odd_head_size_is_appended_to,
    test_a_page_table_is_indexed_and_padded_as_a_dense_cache_is,
    test_a_ring_of_two_parts_gives_the_results_and_gradients_of_the_whole,
    test_alibi_follows_a_soft_cap,
    test_fa3s_packed_heads_are_split,
    test_flash_attn_2_takes_the_lengths_of_paged_keys_from_their_starts,
    test_flash_attn_2s_dense_functions_train_at_any_head_size,
    test_fp8_under_chunks_is_appended_to_and_descaled,
    test_queries_and_new_keys_are_turned_to_their_positions,
    test_unused_queries_get_zeros_and_move_the_mask,
)
from tests.test_flash import bindings, dense, device  # noqa: F401 (fixtures)

TABLE = torch.ones(9, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, k, v: fa2.flash_attn_func(q, k, v, 0.1), "`dropout_p`"),
        (lambda q, k, v: fa2.flash_attn_func(q[..., :59], k[..., :64], v[..., :59]), "size = 59"),
        (lambda q, k, v: fa2.flash_attn_qkvpacked_func(q), r"qkv must be .*length, 3, heads"),
        (lambda q, k, v: fa2.flash_attn_with_kvcache(q, k, v, block_table=1), "block_table must"),
        (lambda q, k, v: fa2.flash_attn_with_kvcache(q, k, v, rotary_cos=TABLE), "need new keys"),
        (lambda q, k, v: fa2.flash_attn_with_kvcache(q, k, v, k, v, TABLE, None, 0), "rotary_sin"),
        (lambda q, k, v: fa3.flash_attn_qkvpacked_func(q, num_heads_q=5), "does not split"),
        (lambda q, k, v: attention_backward(q, q, k, v, q, q[..., 0].float()), "`lse` must be"),
        (lambda q, k, v: merge_attention([q, q], [q[..., 0]] * 2), "heads, length"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(BadInput, match=message):
        call(*dense()[1])


def test_a_part_that_saw_no_key_adds_nothing_to_a_merge_or_to_its_gradients():
    outs, lses = torch.randn(3, 1, 4, 2, 8), torch.randn(3, 1, 4, 2)
    outs[0], lses[0], lses[:, :, 3] = torch.nan, -torch.inf, -torch.inf
    out, lse = fa3.flash_attn_combine(outs.requires_grad_(), lses.requires_grad_())
    weights = lses[1:, :, :3].exp()
    expected = (outs[1:, :, :3] * weights[..., None]).sum(0) / weights.sum(0)[..., None]
    torch.testing.assert_close((out[:, :3], lse[:, :3]), (expected, weights.sum(0).log()))
    assert not out[:, 3].any() and (lse[:, 3] == -torch.inf).all()
    assert all(each.isfinite().all() for each in torch.autograd.grad(out.sum(), (outs, lses)))
