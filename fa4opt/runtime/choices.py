"""Chooses a kernel and a config from what the host knows of a call. This needs no GPU."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from fa4opt.core.errors import BadInput
from fa4opt.kernel import Kernel, kernel_for
from fa4opt.knobs import Config, Value, read_config
from fa4opt.runtime import tuned
from fa4opt.spec import DEFAULT_KERNEL, default_kernel
from fa4opt.workloads import Workload, parse_workload
from fa4opt.workloads.classes import NOMINAL_KEYS, SizeClass
from fa4opt.workloads.dense import Shape
from fa4opt.workloads.features import Features
from fa4opt.workloads.ragged import Batch, parse_batch

EXACT_QUERIES = 16  # kernels for decoding are sized by the very number

Overrides = tuple[tuple[str, Value], ...]


class Card(NamedTuple):
    kernel: Kernel  # the usual one for its architecture
    name: str
    sms: int
    tuned_file: Path | None = None  # in place of the user's own


def rounded(length: int) -> int:
    """Up to two or three times a power of two, unless it is as short as a decoding step's."""
    if length <= EXACT_QUERIES:
        return length
    step = 1 << ((length - 1).bit_length() - 2)
    return -(-length // step) * step


class Choice(NamedTuple):
    kernel: Kernel
    workload: Workload
    config: Config
    entry: tuned.Tuned | None = None  # where the config came from


class AsRagged(NamedTuple):
    """A class of ragged calls. A dense call may run as one, so that its cache can grow freely."""

    features: Features
    sizes: SizeClass
    tuned_config: Overrides = ()  # of a dense shape in this very class


def choose_dense(shape: Shape, card: Card, overrides: Overrides = ()) -> Choice | AsRagged:
    if shape.variant:
        is_step = shape.seqlen_q <= EXACT_QUERIES
        return as_ragged(shape) if is_step else _choose_variant(shape, card, overrides)
    kernel, ragged = card.kernel, ragged_kernel(card.kernel.arch, shape.dtype)
    if kernel.takes(shape):
        config, entry = tuned.choose(kernel, shape, card.name, card.tuned_file)
        asked_for = overrides and all(knob in kernel.info.plain for knob, _ in overrides)
        tuned_for = entry and entry.shape == shape.key and not overrides
        if asked_for or tuned_for or not (ragged and ragged.is_default_for(shape)):
            config = _overridden(kernel, shape, config, overrides)
            return Choice(kernel, shape, config, None if overrides else entry)
    call = as_ragged(shape)
    if ragged and not overrides:
        config, entry = tuned.choose(ragged, shape, card.name, card.tuned_file)
        timed = entry and parse_workload(entry.shape)
        if isinstance(timed, Shape) and as_ragged(timed) == call:
            return call._replace(tuned_config=tuple(config.items()))
    return call


def choose_ragged(batch: Batch, card: Card, overrides: Overrides = ()) -> Choice | None:
    """None means that flash-attn-4 itself takes the ragged calls on this card."""
    if batch.variant:
        return _choose_variant(batch, card, overrides)
    kernel = ragged_kernel(card.kernel.arch, batch.dtype)
    if batch.latent:
        (kernel := latent_kernel()).require_arch(card.kernel.arch)
    if kernel is None and batch.dtype == "fp8":
        raise BadInput(f"there is no FP8 kernel for {card.kernel.arch}; it needs a Hopper GPU")
    if kernel is None and default_kernel(card.kernel.arch) != DEFAULT_KERNEL:
        return None
    kernel = kernel or card.kernel
    kernel.require_supported(batch)
    config, _ = tuned.choose(kernel, batch, card.name, card.tuned_file)
    return Choice(kernel, batch, _overridden(kernel, batch, config, overrides))


def _choose_variant(workload: Shape | Batch, card: Card, overrides: Overrides = ()) -> Choice:
    kernel = _variant_kernel(workload.variant, workload.backward)
    try:
        kernel.require_arch(card.kernel.arch)
        kernel.require_supported(workload)
    except BadInput as error:
        raise BadInput(
            f"with a mask or score function, ALiBi or a two-sided window, {error}"
        ) from None
    config, entry = tuned.choose(kernel, workload, card.name, card.tuned_file)
    config = _overridden(kernel, workload, config, overrides)
    return Choice(kernel, workload, config, None if overrides else entry)


@cache
def _variant_kernel(variant: str, backward: bool) -> Kernel:
    return kernel_for([Shape(1, NOMINAL_KEYS, NOMINAL_KEYS, variant=variant, backward=backward)])


def choose_backward(workload: Shape | Batch, card: Card) -> Choice:
    if workload.variant:
        return _choose_variant(workload, card)
    kernel = backward_kernel(card.kernel.arch)
    kernel.require_arch(card.kernel.arch)
    kernel.require_supported(workload)
    return Choice(kernel, workload, *tuned.choose(kernel, workload, card.name, card.tuned_file))


@cache
def backward_kernel(arch: str) -> Kernel:
    """The one for this architecture. If it has none, another's is left to say so."""
    plain = Shape(1, NOMINAL_KEYS, NOMINAL_KEYS, backward=True)
    kernel = kernel_for([plain], arch)
    return kernel if kernel.takes(plain) else kernel_for([plain])


@cache
def latent_kernel() -> Kernel:
    return kernel_for([parse_batch("1x1over64-p64-mla")])


def as_ragged(shape: Shape) -> AsRagged:
    sizes = SizeClass.of(shape.batch, shape.batch * shape.seqlen_q, shape.seqlen_q)
    return AsRagged(shape.features, sizes)


@cache
def ragged_kernel(arch: str, dtype: str = "bf16") -> Kernel | None:
    plain = Batch(((1, NOMINAL_KEYS),), dtype=dtype)
    kernel = kernel_for([plain], arch)
    return kernel if kernel.takes(plain) else None


def _overridden(kernel: Kernel, workload: Workload, config: Config, overrides: Overrides) -> Config:
    return kernel.overridden(workload, config, read_config(kernel.info.knobs, dict(overrides)))
