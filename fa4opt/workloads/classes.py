"""Classes of ragged calls: what the host knows of a batch, and so can choose a config by."""

from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

from fa4opt.variants.store import functions_name
from fa4opt.workloads.attention import MAX_DECODE_QUERIES, Attention
from fa4opt.workloads.families import parse_workload
from fa4opt.workloads.features import Features
from fa4opt.workloads.interfaces import Workload
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.requests import MAX_REQUESTS, starts_with_requests

LONGEST_NAME = 80
NOMINAL_KEYS = 4096  # the true lengths are on the device
# The upper ends of the bands. Engines pad a step to a captured size, and so never across a power
# of two. Kernels for decoding are sized by the very number of queries.
REQUEST_BANDS = (4, 16, 64, 256)
TURN_QUERIES = (24, 32, 48, 64)  # finer, since it matters whether a turn's rows fit one tile
QUERY_BANDS = (*range(1, MAX_DECODE_QUERIES + 1), *TURN_QUERIES, 256, 1024)
MIXED_RATIO = 16  # the other requests of a mixed step have under this part of the longest's queries


class Step(NamedTuple):
    """The sizes that a class stands for. The first two count in the bands."""

    queries: int  # of the longest request
    requests: int
    mixed: bool  # a prompt beside requests that decode

    @property
    def decodes(self) -> bool:
        return self.queries < MAX_DECODE_QUERIES

    @property
    def name(self) -> str:
        queries, requests = _band(QUERY_BANDS, self.queries), _band(REQUEST_BANDS, self.requests)
        kind = "draft" if self.decodes else "mixed" if self.mixed else "prefill"
        return f"{kind} q{queries} b{requests}" if self.queries else f"decode b{requests}"


class SizeClass(NamedTuple):
    """A ragged call's sizes, rounded so that a served model's batches share few launchers."""

    requests: int
    max_queries: int  # an upper bound
    other_queries: int  # the mean of the requests other than the longest

    @classmethod
    def of(cls, requests: int, total_queries: int, max_queries: int) -> "SizeClass":
        longest = max(1, min(max_queries, total_queries))
        others = (total_queries - longest) // max(1, requests - 1)
        if longest > MAX_DECODE_QUERIES:
            longest = next((n for n in TURN_QUERIES if longest <= n), _next_power(longest))
        count = min(MAX_REQUESTS, _next_power(requests))
        return cls(count, longest, min(longest, _nearest_power(others)))

    @property
    def step(self) -> Step:
        mixed = self.requests > 1 and self.other_queries * MIXED_RATIO < self.max_queries
        queries = bisect_left(QUERY_BANDS, self.max_queries)
        return Step(queries, bisect_left(REQUEST_BANDS, self.requests), mixed)

    def applied_to(self, features: Features) -> Batch:
        longest, other = ((n, max(n, NOMINAL_KEYS)) for n in self[1:])
        return Batch.of(features, (longest, *[other] * (self.requests - 1)))

    def for_training(self, features: Features) -> Batch:
        """A request that is trained on has as many keys as queries, as a rule."""
        longest, other = ((n, n) for n in self[1:])
        return Batch.of(features, (longest, *[other] * (self.requests - 1)))


class CallClass(NamedTuple):
    """The ragged calls that share one tuned config. Key lengths play no part in it."""

    features: Features
    step: Step

    @classmethod
    def of(cls, batch: Attention) -> "CallClass":
        sizes = SizeClass.of(batch.request_count, batch.total_queries, batch.max_queries)
        features = batch.features
        if features.variant:  # a call has its file's functions, and values of its own
            features = replace(features, variant=functions_name(features.variant))
        return cls(features, sizes.step)

    @property
    def name(self) -> str:
        """Such as `mixed q257-1024 b17-64 h32kv8d128p16`. Defaults are left out."""
        usual = ("bf16", "causal")
        words = [word for word in self.features.text(causal=True).split("-") if word not in usual]
        return f"{self.step.name} {'-'.join(words)}"


def class_of(workload: Workload) -> CallClass | Workload:
    """The host knows all of any other workload, so that is a class by itself."""
    return CallClass.of(workload) if isinstance(workload, Batch) else workload


def class_name(workload: Workload) -> str:
    return CallClass.of(workload).name if isinstance(workload, Batch) else workload.key


def short_name(key: str) -> str:
    """For messages. A real batch may take a page to write out, so its class is named instead."""
    is_long = len(key) > LONGEST_NAME and starts_with_requests(key)
    return class_name(parse_workload(key)) if is_long else key


def _band(ends: tuple[int, ...], index: int) -> str:
    low = ends[index - 1] + 1 if index else 1
    if index == len(ends):
        return f"{low}+"
    return f"{low}-{ends[index]}" if low < ends[index] else str(low)


def _next_power(size: int) -> int:
    return 1 << max(0, size - 1).bit_length()


def _nearest_power(size: int) -> int:
    return 1 << max(0, (size * 4 // 3).bit_length() - 1)
