"""What FP8 adds to the gate's cases, for dense shapes and ragged batches alike."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from fa4opt.workloads.gate import NONZERO_MEAN

if TYPE_CHECKING:
    from fa4opt.workloads.dense_cases import DenseCase
    from fa4opt.workloads.ragged_cases import RaggedCase

LONG_KEYS = 131_072

# What shares a descale. "tensor" has two zero strides and "head" one. "request" gives each KV head
# of each request its own, in a transposed table. With "none" the three arguments are None.
Granularity = Literal["tensor", "head", "request", "none"]

Case = TypeVar("Case", "DenseCase", "RaggedCase")


def with_descales(usual: list[Case], small: Case, long: Any, target: Any) -> list[Case]:
    """The usual cases with a descale for each request and head, and then FP8's own.

    `small` has several requests and KV heads, and the workload `long` has `LONG_KEYS` keys.
    """
    kind = type(small)
    return [
        each if each.workload == target else replace(each, descales="request") for each in usual
    ] + [
        replace(small, name="descales by tensor, with zero strides", descales="tensor"),
        replace(small, name="descales by head", descales="head"),
        replace(small, name="no descales", descales="none"),
        replace(small, name="sharp scores", values="sharp"),
        kind(f"{LONG_KEYS:,} keys with a few that matter", long, values="needles"),
        kind(NONZERO_MEAN, target, values="needles"),
    ]
