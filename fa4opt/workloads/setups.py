"""How the inputs of one of the gate's cases of attention are laid out and drawn."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from fa4opt.workloads.attention import Attention
from fa4opt.workloads.interfaces import Mode

Values = Literal["normal", "stairs", "sunken", "needles", "sharp"]  # the last two in FP8 only
Layout = Literal["dense", "fenced", "packed", "interleaved", "transposed", "far"]
# What lies where no request looks. With "nan", unused rows and keys are NaN and the unused entries
# of the page table point to them. With "garbage", those entries point to no page at all.
Unused = Literal["finite", "nan", "garbage"]
# What shares a descale. "tensor" has two zero strides and "head" one. "request" gives each KV head
# of each request its own, in a transposed table. With "none" the three arguments are None.
Granularity = Literal["tensor", "head", "request", "none"]


@dataclass(frozen=True)
class Setup:
    name: str
    workload: Attention
    values: Values = "normal"
    layout: Layout = "dense"
    mode: Mode = "once"
    scale: float = 1.0  # times the usual one
    descales: Granularity = "tensor"
    capture: Callable[[], list[Any]] | None = None  # loads the user's Q, K and V
    timed_only: bool = False  # it has no truth, which is most of the work of a large case

    # Of ragged batches:
    unused: Unused = "finite"
    padding: tuple[int, int] = (0, 0)  # rows before the first start and after the last
    # Query starts to overwrite, by index. A request has queries only if its start is at least 0,
    # from there to the lesser of the next start and Q's rows.
    starts: tuple[tuple[int, int], ...] = ()
    clear_padding: bool = False
    shared_pages: bool = False  # every second request begins with the pages of the one before
    kept_keys: int = 0  # before the window, whose pages are not freed

    # Of the backward pass:
    d_lse: bool = False  # LSE has a gradient, as it always does where the workload says `-lse`
    empty_lse: float = -float("inf")  # of a row that sees nothing; some forward kernels give +inf
