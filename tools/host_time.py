"""Times the host's share of eager calls from a bundle: the first, new lengths, repeats,
and both passes beside PyTorch's attention.

Run it with no arguments, on an H100. It builds the bundle and then measures in a fresh process
that has no build cache and no `gcc`.
"""

import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median, quantiles
from timeit import timeit
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

SHAPES = ("1x1over900-h24kv8p16", "b1s1024h24kv8-causal", "b1s128h8-causal-bwd")
LONGEST, LENGTHS, REPEATS, ROUNDS = 4096, 400, 4, 20

Call = Callable[[], Any]


class Calls:
    """Each method makes the tensors for one length, and returns the call on them."""

    def __init__(self, device: str) -> None:
        self._device = device
        sizes = (24, 24, 8, 8)
        self._q, self._out, self._k, self._v = (
            torch.randn(LONGEST, heads, 128, dtype=torch.bfloat16, device=device) for heads in sizes
        )
        self._table = self._int32([list(range(LONGEST // 16))])

    def paged_prefill(self, length: int) -> Call:
        pages = (each.view(-1, 16, 8, 128) for each in (self._k, self._v))
        layout = {"page_table": self._table, "seqused_k": self._int32([LONGEST])}
        return self._ragged(length, *pages, **layout)

    def packed_prefill(self, length: int) -> Call:
        starts = self._int32([0, length])
        return self._ragged(length, self._k[:length], self._v[:length], cu_seqlens_k=starts)

    def dense_prefill(self, length: int) -> Call:
        return self._dense(length, length)

    def dense_decoding(self, length: int) -> Call:
        return self._dense(1, length)

    def _ragged(self, length: int, k: Any, v: Any, **layout: Any) -> Call:
        from fa4opt.flash import flash_attn_varlen_func

        layout |= {"cu_seqlens_q": self._int32([0, length]), "max_seqlen_q": length}
        q, out = self._q[:length], self._out[:length]
        return partial(flash_attn_varlen_func, q, k, v, causal=True, out=out, **layout)

    def _dense(self, queries: int, keys: int) -> Call:
        from fa4opt import attention

        tensors = self._q[:queries], self._k[:keys], self._v[:keys]
        return partial(attention, *(each[None] for each in tensors), causal=True)

    def _int32(self, values: list[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)


def microseconds(calls: list[Call]) -> Iterator[list[float]]:
    """For each length, the time of its first call and of its repeats, as in a model's layers."""
    for number, call in enumerate(calls):
        if not number % 20 and torch.cuda.is_initialized():
            torch.cuda.synchronize()  # a full queue would make the host wait for the GPU
        times = []
        for _ in range(1 + REPEATS):
            start = time.perf_counter()
            call()
            times.append(1e6 * (time.perf_counter() - start))
        yield times


def steady_times(calls: Calls) -> dict[str, dict[str, float]]:
    """Prompts have lengths at random, and a cache grows by one key at a time."""
    prompts = random.Random(0).sample(range(17, LONGEST), LENGTHS)
    found = {}
    for kind, lengths in (
        (calls.paged_prefill, prompts),
        (calls.packed_prefill, prompts),
        (calls.dense_prefill, prompts),
        (calls.dense_decoding, range(1000, 1000 + LENGTHS)),
    ):
        times = list(microseconds([kind(length) for length in lengths]))
        new = [each[0] for each in times]
        found[kind.__name__] = {
            "new_us": round(median(new), 1),
            "new_90th_percentile_us": round(quantiles(new, n=10)[-1], 1),
            "repeat_us": round(median(us for each in times for us in each[1:]), 1),
        }
    return found


def beside_pytorch() -> dict[str, float]:
    """Microseconds of a small causal call that trains, in alternating rounds, each at its best."""
    from fa4opt import attention

    ours = [torch.randn(1, 128, 8, 128, dtype=torch.bfloat16, device="cuda") for _ in range(4)]
    contenders: dict[str, tuple[Any, list[torch.Tensor]]] = {
        "fa4opt": (partial(attention, causal=True), ours),
        "pytorch": (partial(sdpa, is_causal=True), [each.transpose(1, 2) for each in ours]),
    }
    calls: dict[str, Call] = {}
    for name, (function, (*tensors, d_out)) in contenders.items():
        leaves = [each.detach().requires_grad_() for each in tensors]
        calls[f"{name}_forward_us"] = forward = partial(function, *leaves)
        calls[f"{name}_both_us"] = partial(_both_passes, forward, leaves, d_out)
    best = dict.fromkeys(calls, math.inf)
    for _ in range(ROUNDS):
        for name, call in calls.items():
            torch.cuda.synchronize()
            best[name] = min(best[name], timeit(call, number=50) / 50)
    return {name: round(1e6 * seconds, 1) for name, seconds in best.items()}


def _both_passes(forward: Call, leaves: list[torch.Tensor], d_out: torch.Tensor) -> Any:
    return torch.autograd.grad(forward(), leaves, d_out)


def measure() -> dict[str, Any]:
    """The first call includes importing fa4opt and checking the bundle, but not starting CUDA."""
    calls = Calls("cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    calls.paged_prefill(1)()
    torch.cuda.synchronize()
    found = {"first_call_s": round(time.perf_counter() - start, 3)} | steady_times(calls)
    return found | beside_pytorch() | {"compiler_loaded": "cutlass" in sys.modules}


def main() -> None:
    if "FA4OPT_BUNDLE" in os.environ:
        print(json.dumps(measure(), indent=1))
        return
    with tempfile.TemporaryDirectory() as folder:
        shapes = [word for shape in SHAPES for word in ("--shape", shape)]
        bundle = f"{folder}/bundle"
        subprocess.run(
            [sys.executable, "-m", "fa4opt", "bundle", *shapes, "-o", bundle], check=True
        )
        bare = {"FA4OPT_BUNDLE": bundle, "FA4OPT_CACHE": f"{folder}/empty", "PATH": ""}
        subprocess.run([sys.executable, __file__], env=os.environ | bare, check=True)


if __name__ == "__main__":
    main()
