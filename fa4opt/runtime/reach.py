"""The binaries that a workload's calls can reach, as their lengths change."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from fa4opt.core.errors import BadInput
from fa4opt.runtime.binaries import code_of
from fa4opt.runtime.choices import (
    EXACT_QUERIES,
    AsRagged,
    Card,
    Choice,
    choose_backward,
    choose_dense,
    choose_ragged,
)
from fa4opt.workloads import Workload
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.classes import TURN_QUERIES, SizeClass
from fa4opt.workloads.dense import Shape
from fa4opt.workloads.features import Features

REQUESTS = [2**n for n in range(10)]
QUERIES = [*range(1, EXACT_QUERIES + 1), *TURN_QUERIES, *(2**n for n in range(7, 18))]
# Lengths between the powers of two can leave a last tile that changes what a kernel prefers.
DENSE_LENGTHS = [size << n for n in range(5, 18) for size in (2, 3)]
DENSE_BATCHES = [1, 4, 16, 64]


def reachable(
    workloads: Sequence[Workload], tuned_for: Sequence[Workload], cards: Sequence[Card]
) -> list[Choice]:
    """One choice for each binary that calls with these workloads' features come to.

    It asks the runtime's own chooser about a grid of sizes, and about the sizes that were tuned.
    A size off the grid that would come to yet another binary runs on one of these.
    """
    known: dict[tuple[Features, bool], list[Attention]] = {}
    for each in workloads:
        if not isinstance(each, Attention):
            raise BadInput(f"{each.key} is not attention, so no call of a model can reach it")
        known.setdefault(_kind(each), []).append(each)
    for each in tuned_for:
        if isinstance(each, Attention):
            known.get(_kind(each), []).append(each)
    found: dict[object, Choice] = {}
    for card, ((features, dense), sized) in product(cards, known.items()):
        for choice in _choices(features, dense, sized, card):
            found.setdefault(code_of(choice), choice)
    return list(found.values())


def _kind(workload: Attention) -> tuple[Features, bool]:
    """Its features, and whether its calls are dense. A paged call is always a ragged one."""
    dense = isinstance(workload, Shape) and not workload.page_size
    return replace(workload.features, rising=False), dense


def _choices(
    features: Features, dense: bool, known: Sequence[Attention], card: Card
) -> Iterator[Choice]:
    """A padded batch of dense tensors is a ragged call, so every kind reaches those."""
    lengths = [(w.batch, w.seqlen_q, w.seqlen_k) for w in known if isinstance(w, Shape)]
    lengths = [*lengths, *_dense_lengths()] if dense else []
    own = (SizeClass.of(w.request_count, w.total_queries, w.max_queries) for w in known)
    classes = dict.fromkeys((*own, *_classes()))
    if features.backward:
        features = replace(features, lse=False)
        for each in lengths:
            yield choose_backward(Shape.of(features, *each), card)
        for sizes in classes:
            yield choose_backward(sizes.for_training(features), card)
        features = replace(features, backward=False, deterministic=False, lse=True)
    calls: dict[AsRagged, None] = {}
    for each in lengths:
        if isinstance(chosen := choose_dense(Shape.of(features, *each), card), Choice):
            yield chosen
        else:
            calls[chosen] = None
    for call in calls | dict.fromkeys(AsRagged(features, sizes) for sizes in classes):
        if choice := choose_ragged(call.sizes.applied_to(call.features), card, call.tuned_config):
            yield choice


def _dense_lengths() -> Iterator[tuple[int, int, int]]:
    for batch, keys in product(DENSE_BATCHES, DENSE_LENGTHS):
        for queries in (keys, 1, *(n for n in (128, 192, 512, 2048) if n < keys)):
            yield batch, queries, keys


def _classes() -> Iterator[SizeClass]:
    for requests, longest in product(REQUESTS, QUERIES):
        others = (longest >> n for n in range(0, longest.bit_length(), 2))
        for other in {1, *others}:
            yield SizeClass.of(requests, longest + other * (requests - 1), longest)
