"""Finds the binaries for a call's kernel and config, and binds them."""

import warnings
from collections.abc import Hashable
from dataclasses import fields, replace
from functools import cache, lru_cache
from operator import attrgetter

import torch

from fa4opt.build.artifact import Artifact
from fa4opt.build.builder import Builder, cached_artifact
from fa4opt.core.environment import arch_of, require_arch
from fa4opt.core.errors import BadInput
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config
from fa4opt.runtime import tuned
from fa4opt.runtime.binaries import Binaries
from fa4opt.runtime.bundle import active_bundle
from fa4opt.runtime.choices import (
    AsRagged,
    Card,
    Choice,
    Overrides,
    SizeClass,
    choose_dense,
    choose_ragged,
    ragged_kernel,
    rounded,
)
from fa4opt.runtime.loader import bind_artifact
from fa4opt.runtime.packing import Launch, dense_launch
from fa4opt.runtime.upstream_call import upstream_launch
from fa4opt.spec import default_kernel, load_spec
from fa4opt.workloads.dense import Shape
from fa4opt.workloads.ragged import Batch

KEPT_CALLS = 4096
# A bundle's dense kernel reads its lengths from the tensors, and has tiles of a multiple of this
# many rows. So its launch for queries that are padded to this is also right for the true ones.
TILE_STEP = 64

_in_use = Binaries()
_dense_classes: dict[Hashable, "_DenseClass"] = {}
_features_of = attrgetter(*(each.name for each in fields(Shape) if "seqlen" not in each.name))


@cache
def card_of(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    arch = arch_of(properties.major, properties.minor)
    if bundle := active_bundle():
        bundle.require_card(properties.name, arch)
    kernel = Kernel.named(default_kernel(arch)).for_arch(arch)
    require_arch(kernel.info, properties.name, arch)
    tuned_file = bundle.tuned_file if bundle else None
    return Card(kernel, properties.name, properties.multi_processor_count, tuned_file)


@lru_cache(maxsize=KEPT_CALLS)
def dense_launcher(shape: Shape, device: torch.device, overrides: Overrides) -> Launch:
    """A function of `q, k, v, out, lse, scale`, and of `sinks` if the shape has them."""
    card = card_of(device)
    if card.tuned_file and not overrides:  # it serves from a bundle, whose configs never change
        key = device, _features_of(shape), rounded(shape.seqlen_q), rounded(shape.seqlen_k)
        if (alike := _dense_classes.get(key)) is None:
            typical = replace(shape, seqlen_q=key[2], seqlen_k=key[3])
            alike = _dense_classes[key] = _DenseClass(typical, device)
        if launch := alike.bind(shape):
            return launch
    return _dense_launch(choose_dense(shape, card, overrides), device, overrides)


class _DenseClass:
    """Dense calls whose lengths round alike. Choosing a config takes ten times as long as a
    launch, so they share one choice, which is only fitted to each number of tiles."""

    def __init__(self, typical: Shape, device: torch.device) -> None:
        self._card, self._device = card_of(device), device
        self._keys = typical.seqlen_k
        self._chosen = choose_dense(typical, self._card)
        self._tuned_for = tuned.workloads_in(self._card.tuned_file)
        self._ragged: Launch | None = None
        self._served: dict[Overrides, tuple[Config, Artifact]] = {}
        self._by_rows: dict[int, Launch | None] = {}
        if isinstance(self._chosen, Choice) and self._chosen.entry:
            self._borrowed = self._chosen.kernel.read_stored(self._chosen.entry.config)

    def bind(self, shape: Shape) -> Launch | None:
        """None if this shape needs a choice of its own."""
        if shape in self._tuned_for:
            return None
        if isinstance(self._chosen, AsRagged):
            self._ragged = self._ragged or _dense_launch(self._chosen, self._device, ())
            return self._ragged
        rows = -(-shape.seqlen_q // TILE_STEP) * TILE_STEP
        if rows not in self._by_rows and self._chosen.entry:
            padded = replace(shape, seqlen_q=rows, seqlen_k=self._keys)
            self._by_rows[rows] = self._fitted(self._chosen.kernel, padded)
        return self._by_rows.get(rows)

    def _fitted(self, kernel: Kernel, shape: Shape) -> Launch | None:
        spec = load_spec(kernel.folder)  # the kernel has declared these features already
        try:
            wanted = spec.fit(shape, self._borrowed)
            if (served := self._served.get(key := tuple(wanted.items()))) is None:
                served = self._served[key] = _served(Choice(kernel, shape, wanted), exactly=False)
            spec.check(shape, served[0])
        except BadInput:
            return None
        return bind_artifact(kernel, served[1], shape, served[0], self._card.sms)


def _dense_launch(chosen: Choice | AsRagged, device: torch.device, overrides: Overrides) -> Launch:
    if isinstance(chosen, Choice):
        return _bound(chosen, card_of(device).sms, exactly=bool(overrides))
    features, sizes, tuned_config = chosen
    return dense_launch(ragged_launcher(features, sizes, device, overrides, 0, tuned_config))


@lru_cache(maxsize=KEPT_CALLS)
def ragged_launcher(
    features: Batch,
    sizes: SizeClass,
    device: torch.device,
    overrides: Overrides,
    idle_sms: int = 0,
    tuned_config: Overrides = (),
) -> Launch:
    """A function that is right for any batch of this class. The requests of `features` are unused.

    It takes `q, k, v, out, lse, scale, query_starts, key_starts, key_lengths, page_table, sinks`.
    """
    card, batch = card_of(device), sizes.applied_to(features)
    if not (choice := choose_ragged(batch, card, overrides or tuned_config)):
        return upstream_launch(batch, dict(overrides), idle_sms)
    return _bound(choice, max(1, card.sms - idle_sms), exactly=bool(overrides))


def takes(shape: Shape, device: torch.device) -> bool:
    """Whether one of our kernels runs this dense shape on this card."""
    usual = card_of(device).kernel
    ragged = ragged_kernel(usual.arch)
    return usual.takes(shape) or bool(ragged and ragged.takes(shape))


def _bound(choice: Choice, sms: int, exactly: bool) -> Launch:
    config, artifact = _served(choice, exactly)
    return bind_artifact(choice.kernel, artifact, choice.workload, config, sms)


def _served(choice: Choice, exactly: bool) -> tuple[Config, Artifact]:
    """With `exactly`, the caller asked for this config, so no other may take its place."""
    choice.kernel.check(choice.workload, choice.config)
    bundle = active_bundle()
    return bundle.serving(choice, exactly) if bundle else _built(choice, exactly)


def _built(choice: Choice, exactly: bool) -> tuple[Config, Artifact]:
    """A compile stalls a model for seconds, so a binary that is in use runs a new length too."""
    kernel, workload, config, entry = choice
    artifact = _in_use.find(choice) or cached_artifact(kernel, workload, config)
    if not (artifact or exactly) and (stand_in := _in_use.stand_in(choice)):
        if entry and entry.shape == workload.key:
            warnings.warn(
                f"the tuned config for {workload.key} is not compiled yet, so another that is "
                f"runs in its place. Run `fa4opt build --shape {workload.key}` ahead of time.",
                stacklevel=9,
            )
        return stand_in
    if not artifact:
        with Builder(kernel.arch, jobs=1) as builder:
            artifact = builder.build(kernel, workload, config)
    if not exactly:
        _in_use.add(choice, artifact)
    if entry and tuned.is_stale(entry, kernel, artifact, workload, config):
        warnings.warn(
            f"the tuned config for {workload.key} is stale: it now compiles to another binary "
            "than the one that was gated and timed. Run `fa4opt tuned --recheck`.",
            stacklevel=9,
        )
    return config, artifact
