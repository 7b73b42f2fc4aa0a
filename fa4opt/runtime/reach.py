"""The binaries that a workload's calls can reach, as their lengths change."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from fa4opt.core.errors import BadInput
from fa4opt.runtime.binaries import code_of
from fa4opt.runtime.choices import (
    EXACT_QUERIES,
    AsRagged,
    Card,
    Choice,
    SizeClass,
    as_ragged,
    choose_backward,
    choose_dense,
    choose_ragged,
)
from fa4opt.workloads import Workload
from fa4opt.workloads.dense import Shape
from fa4opt.workloads.ragged import Batch

REQUESTS = [2**n for n in range(10)]
QUERIES = [*range(1, EXACT_QUERIES + 1), *(2**n for n in range(5, 18))]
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
    sizes: dict[Shape | Batch, list[Workload]] = {}
    for each in workloads:
        sizes.setdefault(_features(each), []).append(each)
    for each in tuned_for:
        if isinstance(each, Shape | Batch):
            sizes.get(_features(each), []).append(each)
    found: dict[object, Choice] = {}
    for card, (features, known) in product(cards, sizes.items()):
        for choice in _choices(features, known, card):
            found.setdefault(code_of(choice), choice)
    return list(found.values())


def _features(workload: Workload) -> Shape | Batch:
    """The same workload with its sizes taken out. A paged call is always a ragged one."""
    if isinstance(workload, Shape) and not workload.page_size:
        return replace(workload, batch=1, seqlen_q=1, seqlen_k=1, rising=False)
    if isinstance(workload, Shape | Batch):
        return replace(workload.as_batch(), requests=((1, 1),), rising=False)
    raise BadInput(f"{workload.key} is not attention, so no call of a model can reach it")


def _choices(features: Shape | Batch, known: Sequence[Workload], card: Card) -> Iterator[Choice]:
    if features.backward:
        yield from _training_choices(features, known, card)
        return
    calls: dict[AsRagged, None] = {}
    if isinstance(features, Shape):
        for shape in (*(each for each in known if isinstance(each, Shape)), *_shapes(features)):
            if isinstance(chosen := choose_dense(shape, card), Choice):
                yield chosen
            else:
                calls[chosen] = None
        features = as_ragged(features).features  # a padded batch of these is a ragged call
    for sizes in (*_classes_of(known), *_classes()):
        calls[AsRagged(features, sizes)] = None
    for call in calls:
        if choice := choose_ragged(call.sizes.applied_to(call.features), card, call.tuned_config):
            yield choice


def _training_choices(
    features: Shape | Batch, known: Sequence[Workload], card: Card
) -> Iterator[Choice]:
    """The backward pass, and the forward one that leaves it LSE."""
    plain = replace(features, lse=False)
    if isinstance(plain, Shape):
        sized = [replace(each, lse=False) for each in known if isinstance(each, Shape)]
        for shape in (*sized, *_shapes(plain)):
            yield choose_backward(shape, card)
    batch = plain.as_batch()  # a padded batch of dense tensors is a packed call
    for sizes in dict.fromkeys((*_classes_of(known), *_classes())):
        yield choose_backward(sizes.for_training(batch), card)
    forward: dict[str, Any] = {"backward": False, "deterministic": False, "lse": True}
    known = [replace(each, **forward) for each in known if isinstance(each, Shape | Batch)]
    yield from _choices(replace(features, **forward), known, card)


def _shapes(features: Shape) -> Iterator[Shape]:
    for batch, keys in product(DENSE_BATCHES, DENSE_LENGTHS):
        for queries in (keys, 1, *(n for n in (128, 192, 512, 2048) if n < keys)):
            yield replace(features, batch=batch, seqlen_q=queries, seqlen_k=keys)


def _classes() -> Iterator[SizeClass]:
    for requests, longest in product(REQUESTS, QUERIES):
        others = (longest >> n for n in range(0, longest.bit_length(), 2))
        for other in {1, *others}:
            yield SizeClass.of(requests, longest + other * (requests - 1), longest)


def _classes_of(workloads: Iterable[Workload]) -> Iterator[SizeClass]:
    for each in workloads:
        if isinstance(each, Shape | Batch):
            yield SizeClass.of(each.request_count, each.total_queries, each.max_queries)
