"""vLLM's context parallelism for decoding, in which some GPUs share out each request's cache."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from vllm.distributed import parallel_state
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens

from fa4opt.engines.later_keys import of_further_call
from fa4opt.flash import merge_attention
from fa4opt.flash.vllm import flash_attn_varlen_func
from fa4opt.workloads.features import Features

Tensor = torch.Tensor


class Shards(NamedTuple):
    gpus: int
    rank: int
    config: Any  # vLLM's, of parallelism

    def calls(self, layer: Features) -> list[Features]:
        """Over this GPU's share of the cache, and over the step's own keys."""
        heads = layer.heads * self.gpus
        return [
            layer.further_call(heads=heads, causal=False),
            replace(layer, page_size=0, lse=True),
        ]

    def share_of(self, lengths: Tensor) -> Tensor:
        run = self.config.cp_kv_cache_interleave_size
        return get_dcp_local_seq_lens(lengths.clamp(min=0), self.gpus, self.rank, run)

    def attend(self, q: Tensor, own: Any, cache: Any, step: Any, options: Any) -> Tensor:
        """Every GPU's heads attend to this one's share, and vLLM sends each its sum."""
        from vllm.v1.attention.backends import flash_attn as theirs  # their own modules move

        group = parallel_state.get_dcp_group()
        starts, longest = step.query_start_loc, step.max_query_len
        options = options | {"return_softmax_lse": True}
        everyone = group.all_gather(q.contiguous(), dim=1)
        part, part_lse = flash_attn_varlen_func(
            *(everyone, cache[0], cache[1], longest, starts, step.max_seq_len),
            seqused_k=step.cached_here,
            block_table=step.block_table,
            **of_further_call(options),
        )
        by_pairs = self.config.dcp_comm_backend == "a2a"
        combine = theirs.dcp_a2a_lse_reduce if by_pairs else theirs.cp_lse_ag_out_rs
        earlier, earlier_lse = combine(part, part_lse.T, group, return_lse=True)
        new, new_lse = flash_attn_varlen_func(
            q, own[0], own[1], longest, starts, longest, starts, causal=True, **options
        )
        # With no cached key on any GPU, vLLM's sum of log-sum-exps need not be -inf.
        earlier_lse = earlier_lse.T.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        return merge_attention([new, earlier], [new_lse, earlier_lse])[0]
