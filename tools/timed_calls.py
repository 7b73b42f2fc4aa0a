"""Times paged batches through the function that vLLM calls, for `load_study.py`.

It runs on whichever fa4opt is on the path, so it uses only what earlier releases have too. Each
line on stdin names a method of `Calls`, and is answered by a line on stdout.
"""

import json
import math
import sys
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from fa4opt.build.builder import Builder
from fa4opt.flash.vllm import flash_attn_varlen_func
from fa4opt.runtime import choices
from fa4opt.runtime.launchers import card_of
from fa4opt.workloads import parse_workload

POOL_BYTES = 2**31  # of pages. Each launch draws its own from them, and so finds L2 cold
BURST_US, MAX_LAUNCHES = 300, 16
CYCLES_PER_US = 2000
SEEN = 512  # elements of each output that the sides compare


class Calls:
    def build(self, shapes: list[str]) -> None:
        """All that will be chosen is compiled first, so that no other binary stands in for it."""
        self._batches: list[Any] = [*map(parse_workload, shapes)]
        card, size_class = card_of(torch.device("cuda", 0)), vars(choices)["SizeClass"]
        with Builder(card.kernel.arch) as builder:
            builds = []
            for batch in self._batches:
                sizes = size_class.of(len(batch.requests), batch.total_queries, batch.max_queries)
                nominal = sizes.applied_to(getattr(batch, "features", batch))
                choice = choices.choose_ragged(nominal, card)
                assert choice
                builds.append(builder.submit(*choice[:3]))
            for each in builds:
                each.result()

    def capture(self) -> tuple[str, list[list[float]]]:
        """Returns the card's name, and some of each batch's output."""
        torch.manual_seed(0)
        draw = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
        rows = max(each.total_queries * each.heads * each.head_dim for each in self._batches)
        self._pool, self._q, self._out = draw(POOL_BYTES // 2), draw(rows), draw(rows)
        self._sinks = draw(max(each.heads for each in self._batches)).float()
        self._graphs, outputs, memory = [], [], torch.cuda.graph_pool_handle()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            for batch in self._batches:
                count = max(1, min(MAX_LAUNCHES, round(BURST_US / batch.floor_us)))
                calls, graph = self._calls(batch, count), torch.cuda.CUDAGraph()
                out = calls[0]().flatten()
                outputs.append(out[:: max(1, len(out) // SEEN)].float().tolist())
                graph.capture_begin(memory)
                for call in calls:
                    call()
                graph.capture_end()
                graph.replay()
                self._graphs.append((batch, graph, calls))
        torch.cuda.synchronize()
        return torch.cuda.get_device_name(), outputs

    def time(self) -> list[float]:
        """The milliseconds of one call of each batch."""
        spans = []
        for batch, graph, calls in self._graphs:
            # After arithmetic the card rests for as long, which keeps it under its power cap.
            rest = 0 if batch.memory_bound else batch.floor_us * len(calls)
            torch.cuda._sleep(int(CYCLES_PER_US * (100 + rest)))
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            spans.append((start, end, len(calls)))
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / launches for start, end, launches in spans]

    def _calls(self, batch: Any, count: int) -> list[Any]:
        queries, keys = zip(*batch.requests, strict=True)
        page = (batch.page_size, batch.kv_heads, 2 * batch.head_dim)  # as vLLM lays it out
        pages = len(self._pool) // math.prod(page)
        cache = self._pool[: pages * math.prod(page)].view(pages, *page)
        size = (sum(queries), batch.heads, batch.head_dim)
        q, out = (each[: math.prod(size)].view(size) for each in (self._q, self._out))
        whole = partial(torch.tensor, dtype=torch.int32, device="cuda")
        table = (count, len(keys), -(-max(keys) // batch.page_size))
        call = partial(
            flash_attn_varlen_func,
            q,
            cache[..., : batch.head_dim],
            cache[..., batch.head_dim :],
            max_seqlen_q=max(queries),
            cu_seqlens_q=whole([0, *accumulate(queries)]),
            max_seqlen_k=max(keys),
            seqused_k=whole(keys),
            causal=True,
            window_size=[batch.window - 1, 0] if batch.window else [-1, -1],
            softcap=batch.softcap,
            s_aux=self._sinks[: batch.heads] if batch.sinks else None,
            out=out,
        )
        # The pages in use differ, as far as the pool has enough.
        used = torch.arange(table[2], device="cuda") < -(-whole(keys)[:, None] // batch.page_size)
        places = used.expand(table).flatten().cumsum(0) % pages
        tables = torch.randperm(pages, device="cuda", dtype=torch.int32)[places].view(table)
        return [partial(call, block_table=each.clone()) for each in tables]


if __name__ == "__main__":
    calls = Calls()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(calls, method)(*arguments)), flush=True)
