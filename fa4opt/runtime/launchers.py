"""Finds the binaries for a call's kernel and config, and binds them."""

import sys
import warnings
from functools import cache, lru_cache
from itertools import takewhile
from pathlib import Path
from traceback import walk_stack

import torch

from fa4opt.build.artifact import Artifact
from fa4opt.build.builder import Builder, cached_artifact
from fa4opt.core.environment import arch_of, require_arch
from fa4opt.core.paths import PACKAGE
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config, split_settings
from fa4opt.runtime import tuned
from fa4opt.runtime.binaries import Binaries
from fa4opt.runtime.bundle import active_bundle
from fa4opt.runtime.choices import (
    EXACT_QUERIES,
    AsRagged,
    Card,
    Choice,
    Overrides,
    choose_backward,
    choose_dense,
    choose_ragged,
    rounded,
)
from fa4opt.runtime.loader import bind_artifact
from fa4opt.runtime.packing import Launch
from fa4opt.runtime.upstream_call import upstream_launch
from fa4opt.spec import default_kernel
from fa4opt.workloads.dense import Shape
from fa4opt.workloads.features import Features
from fa4opt.workloads.ragged import Batch

# Choosing takes ten times as long as a launch, so new layouts of one class share a choice.
_shared = lru_cache(maxsize=4096)
# A bundle's dense kernel reads its lengths from the tensors, and has tiles of a multiple of this
# many rows. So its launch for queries that are padded to this is also right for the true ones.
TILE_STEP = 64

Lengths = tuple[int, int, int]  # the batch, the queries and the keys

_in_use = Binaries()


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


def dense_launcher(
    features: Features, lengths: Lengths, device: torch.device, knobs: str
) -> Launch | AsRagged:
    """A dense kernel's bound function, or else the ragged call that the shape runs as."""
    file = card_of(device).tuned_file  # a bundle's, whose configs never change
    if file and not knobs and (features, lengths) not in _dense_shapes_in(file):
        batch, rows, keys = lengths
        lengths = batch, rows + -rows % TILE_STEP if rows > EXACT_QUERIES else rows, rounded(keys)
    return _dense_launcher(features, lengths, device, knobs)


@cache
def _dense_shapes_in(file: Path) -> frozenset[tuple[Features, Lengths]]:
    """Making a `Shape` to look for would take longer than a launch."""
    shapes = (each for each in tuned.workloads_in(file) if isinstance(each, Shape))
    return frozenset((s.features, (s.batch, s.seqlen_q, s.seqlen_k)) for s in shapes)


@_shared
def _dense_launcher(
    features: Features, lengths: Lengths, device: torch.device, knobs: str
) -> Launch | AsRagged:
    shape = Shape.of(features, *lengths)
    chosen = choose_dense(shape, card := card_of(device), _overrides(knobs))
    return _bound(chosen, card.sms, exactly=bool(knobs)) if isinstance(chosen, Choice) else chosen


@_shared
def ragged_launcher(
    call: AsRagged, device: torch.device, knobs: str = "", idle_sms: int = 0
) -> Launch:
    """A ragged kernel's bound function, which is right for any batch of this class."""
    card, batch = card_of(device), call.sizes.applied_to(call.features)
    if not (choice := choose_ragged(batch, card, _overrides(knobs) or call.tuned_config)):
        return upstream_launch(batch, knobs, idle_sms)
    return _bound(choice, max(1, card.sms - idle_sms), exactly=bool(knobs))


@_shared
def backward_launcher(workload: Shape | Batch, device: torch.device) -> Launch:
    return _bound(choose_backward(workload, card := card_of(device)), card.sms, exactly=False)


def _overrides(knobs: str) -> Overrides:
    return tuple(split_settings(knobs.split()).items())


def _bound(choice: Choice, sms: int, exactly: bool) -> Launch:
    """With `exactly`, the caller asked for this config, so no other may take its place."""
    choice.kernel.check(choice.workload, choice.config)
    bundle = active_bundle()
    config, artifact = bundle.serving(choice, exactly) if bundle else _built(choice, exactly)
    return bind_artifact(choice.kernel, artifact, choice.workload, config, sms)


def _built(choice: Choice, exactly: bool) -> tuple[Config, Artifact]:
    """A compile stalls a model for seconds, so a binary that is in use runs a new length too."""
    kernel, workload, config, entry = choice
    artifact = _in_use.find(choice) or cached_artifact(kernel, workload, config)
    if not (artifact or exactly) and (stand_in := _in_use.stand_in(choice)):
        if entry and entry.shape == workload.key:
            _warn(
                f"the tuned config for {workload.key} is not compiled yet, so another that is "
                f"runs in its place. Run `fa4opt build --shape {workload.key}` ahead of time."
            )
        return stand_in
    if not artifact:
        with Builder(kernel.arch, jobs=1) as builder:
            artifact = builder.build(kernel, workload, config)
    if not exactly:
        _in_use.add(choice, artifact)
    if entry and tuned.is_stale(entry, kernel, artifact, workload, config):
        _warn(
            f"the tuned config for {workload.key} is stale: it now compiles to another binary "
            "than the one that was gated and timed. Run `fa4opt tuned --recheck`."
        )
    return config, artifact


def _warn(text: str) -> None:
    """At the line that called fa4opt."""
    files = (frame.f_code.co_filename for frame, _ in walk_stack(sys._getframe()))
    own = list(takewhile(lambda file: file.startswith(str(PACKAGE)), files))
    warnings.warn(text, stacklevel=len(own) + 1)
