"""The batches that continuous batching with chunked prefill forms from a server's requests.

Requests are admitted in order of arrival, while the step's tokens, the limit on requests and the
cache allow. How many run together depends on how long a step takes, which is worked out from an
H100's best rates. That only decides which batches there are, and is never reported as a time.
"""

import heapq
import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from fa4opt.core.cards import BestOnH100
from fa4opt.core.errors import BadInput
from fa4opt.workloads.attention import QUERIES_PER_READ
from fa4opt.workloads.classes import SizeClass, Step, class_name
from fa4opt.workloads.mix import Foreign, Mix
from fa4opt.workloads.models import Served
from fa4opt.workloads.requests import Request
from fa4opt.workloads.sample import TUNING, UNSEEN, evenly_by_weight
from fa4opt.workloads.traffic import BLOCK_TOKENS, Requests, Traffic, read_traffic

CACHE_BYTES = 50e9  # what the weights leave of an H100's memory
FREE_TOKENS = 300  # a step's products take as long for this many tokens as reading its weights
LAUNCH_KEYS = 3000  # are read in about the time of a launch
STRETCHES, STRETCH_REQUESTS = 8, 3000  # of a longer file, only these are followed
MAX_RUNS = 500_000
MINOR_SHARE, MINOR_BATCHES = 0.01, 2  # a class with less of the time keeps only so many


class _Run(NamedTuple):
    """Steps in a row that have the same requests."""

    step: Step
    steps: int
    cost: float  # of one, in keys read
    prompts: list[Request]


class _Engine:
    def __init__(self, requests: Requests, traffic: Traffic, served: Served) -> None:
        self._requests, self._traffic, self._served = requests, traffic, served
        keys = min(8192, served.longest)
        calls = served.calls_of([(1, keys)]).items()
        token_bytes = max(1, sum(getattr(call, "cache_bytes", 0) * n for call, n in calls) / keys)
        self._capacity = CACHE_BYTES / (token_bytes * served.own_caches)
        self._ms_a_key = token_bytes / BestOnH100.BYTES_PER_US / 1000
        self._step = 0
        # For each request: the step at which it has ended, its keys less the step, and its tokens.
        self._decoding: list[tuple[int, int, int]] = []

    def decoding(self, offset: int) -> list[Request]:
        """The requests that decode in a step of the last run. The order is that of no length."""
        return [(1, base + self._step + offset) for _, base, _ in self._decoding]

    def runs(self, order: Sequence[int]) -> Iterator[_Run]:
        requests, traffic = self._requests, self._traffic
        decoding = self._decoding = []
        cache: OrderedDict[int, None] = OrderedDict()
        most = min(traffic.max_requests, traffic.max_batched_tokens)
        now, held, bases, head, done = 0.0, 0, 0, 0, None  # `done` of the head's prompt, if begun

        def arrival() -> float:
            return requests.arrivals[order[head]] * 1000 / requests.per_second

        def has_room() -> bool:
            fits = not held or held + sum(self._lengths(order[head])) <= self._capacity
            return fits and len(decoding) + len(prompts) < most

        while head < len(order) or decoding:
            if not decoding and done is None:
                now = max(now, arrival())
            prompts: list[Request] = []
            ready, budget = [], traffic.max_batched_tokens - len(decoding)
            while budget and head < len(order):
                tokens, generated = self._lengths(order[head])
                if done is None:
                    if arrival() > now or not has_room():
                        break
                    done = min(tokens - 1, self._cached(cache, requests.blocks(order[head])))
                    held += tokens + generated
                chunk = min(budget, tokens - done)
                budget, done = budget - chunk, done + chunk
                prompts.append((chunk, done))
                if done == tokens:
                    ready.append((tokens, generated))
                    head, done = head + 1, None

            count, queries = len(decoding), sum(chunk for chunk, _ in prompts)
            cost: float = LAUNCH_KEYS + bases + count * self._step
            cost += sum(k + q * (k - q / 2) / QUERIES_PER_READ for q, k in prompts)
            ms = traffic.step_ms * max(1, (count + queries) / FREE_TOKENS) + cost * self._ms_a_key
            steps = 1 if prompts else decoding[0][0] - self._step
            if not prompts and head < len(order) and has_room():
                steps = min(steps, max(1, math.ceil((arrival() - now) / ms)))
            longest = max((chunk for chunk, _ in prompts), default=1)
            step = _step_of(count + len(prompts), count + queries, longest)
            yield _Run(step, steps, cost + count * (steps - 1) / 2, prompts)

            now, self._step = now + steps * ms, self._step + steps
            for tokens, generated in ready:  # the prompt's last step gave the first token
                base = tokens + 1 - self._step
                heapq.heappush(decoding, (self._step + generated - 1, base, tokens + generated))
                bases += base
            while decoding and decoding[0][0] <= self._step:
                _, base, tokens = heapq.heappop(decoding)
                bases, held = bases - base, held - tokens

    def _lengths(self, index: int) -> tuple[int, int]:
        """Tokens in and out. Generation ends at the model's limit."""
        tokens, generated = self._requests.tokens_in[index], self._requests.tokens_out[index]
        most = 1 if self._served.pools else self._served.longest - tokens
        return tokens, max(1, min(generated, most))

    def _cached(self, cache: OrderedDict[int, None], blocks: Sequence[int]) -> int:
        """The tokens of a prompt that are in the cache, which then has them all."""
        hits = next((n for n, block in enumerate(blocks) if block not in cache), len(blocks))
        for block in reversed(blocks):  # so that a prompt's end is evicted before its start
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) * BLOCK_TOKENS > self._capacity:
            cache.popitem(last=False)
        return hits * BLOCK_TOKENS


@lru_cache(maxsize=4096)
def _step_of(requests: int, total_queries: int, max_queries: int) -> Step:
    return SizeClass.of(requests, total_queries, max_queries).step


def read_load(served: Served, traffic: Traffic) -> Mix:
    """Some batches of each class, each with the calls that it stands for."""
    requests, mix = read_traffic(traffic.file), Mix(notes=list(served.mix.notes))
    stretches = _stretches(requests, served.longest, traffic, mix.notes)
    engine = _Engine(requests, traffic, served)

    def runs() -> Iterator[_Run]:
        for stretch in stretches:
            yield from engine.runs(stretch)

    every = [run._replace(prompts=[]) for run in islice(runs(), MAX_RUNS)]
    if len(every) == MAX_RUNS:
        raise BadInput(
            f"{traffic.file} takes over {MAX_RUNS:,} different steps. Raise --max-batched-tokens, "
            "or give a part of it."
        )
    picks = _picks(every)
    for number, run in enumerate(runs()):
        for offset, steps in picks.get(number, ()):
            for call, layers in served.calls_of([*engine.decoding(offset), *run.prompts]).items():
                name = run.step.name if isinstance(call, Foreign) else class_name(call)
                mix.add(call, max(1, round(steps * layers)), name=name)
    mix.sampled = set(mix.calls)
    return mix


def _picks(runs: Sequence[_Run]) -> dict[int, list[tuple[int, float]]]:
    """By the number of a run: which of its steps are kept, and for how many each stands."""
    by_class: defaultdict[Step, list[int]] = defaultdict(list)
    for number in sorted(range(len(runs)), key=lambda number: runs[number].cost):
        by_class[runs[number].step].append(number)
    total, picks = sum(run.steps * run.cost for run in runs), defaultdict(list)
    for numbers in by_class.values():
        times = [runs[number].steps * runs[number].cost for number in numbers]
        count = TUNING + UNSEEN if sum(times) >= MINOR_SHARE * total else MINOR_BATCHES
        if sum(runs[number].steps for number in numbers) <= count:
            for number in numbers:
                picks[number] = [(offset, 1.0) for offset in range(runs[number].steps)]
            continue
        for index, into in evenly_by_weight(times, count):
            run = runs[numbers[index]]
            offset = min(run.steps - 1, int(into * run.steps))
            picks[numbers[index]].append((offset, sum(times) / count / run.cost))
    return picks


def _stretches(
    requests: Requests, longest: int, traffic: Traffic, notes: list[str]
) -> list[list[int]]:
    """The requests to follow, in order of arrival."""
    order = [index for index, tokens in enumerate(requests.tokens_in) if 0 < tokens <= longest]
    order.sort(key=requests.arrivals.__getitem__)
    unfit = f"no tokens in, or more than the model's {longest:,}"
    if not order:
        raise BadInput(f"each request in {traffic.file} has {unfit}")
    seconds = (requests.arrivals[order[-1]] - requests.arrivals[order[0]]) / requests.per_second
    notes.append(
        f"The batches are formed from {len(order):,} requests over {seconds:,.1f} s, with up to "
        f"{traffic.max_batched_tokens:,} tokens and {traffic.max_requests:,} requests in a step, "
        f"and {traffic.step_ms:g} ms for the weights."
    )
    if left_out := len(requests) - len(order):
        notes.append(f"Requests with {unfit}, were left out ({left_out:,}).")
    if requests.ignored:
        notes.append(f"These columns were ignored: {', '.join(requests.ignored)}.")
    if len(order) <= STRETCHES * STRETCH_REQUESTS:
        return [order]
    notes.append(f"{STRETCHES} evenly spread stretches of {STRETCH_REQUESTS:,} stand for them all.")
    gap = (len(order) - STRETCH_REQUESTS) // (STRETCHES - 1)
    return [order[n * gap : n * gap + STRETCH_REQUESTS] for n in range(STRETCHES)]
