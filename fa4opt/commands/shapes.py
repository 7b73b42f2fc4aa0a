"""`shapes`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field, InstanceOf

from fa4opt.core.errors import BadInput
from fa4opt.kernel import Kernel, kernel_for
from fa4opt.workloads import Workload
from fa4opt.workloads.lists import names_a_file, read_mix
from fa4opt.workloads.mix import Coverage, Mix, Share
from fa4opt.workloads.models import Model


class Shapes(Coverage):
    """`shapes` has a row for each workload, with the fields that its family gives it."""

    covered: tuple[Share, ...] = Field(exclude=True)
    mix: InstanceOf[Mix] = Field(exclude=True)

    shapes: tuple[dict[str, Any], ...]
    covered_share: float


def shapes(
    given: Sequence[str], *, kernel: str | None = None, model: Model | None = None
) -> Shapes:
    """Read shapes' texts, tables and profiler traces, and say which calls the kernel takes.

    With no kernel named, a call is supported if any bundled kernel takes it.
    """
    if not (given or model):
        raise BadInput("give a shape, a file of shapes, or --model")
    mix, source = read_mix([], model=model), Kernel.here(kernel)
    for word in given:
        mix.extend(read_mix([], [Path(word)]) if names_a_file(word) else read_mix([word]))

    def check(workload: Workload) -> None:
        (source if kernel else kernel_for([workload], source.arch)).require_supported(workload)

    coverage = mix.coverage(check)
    shares = {each.shape: each.share for each in coverage.covered}
    rows = tuple(
        {"shape": each.key, "name": mix.names.get(each), "requests": None}
        | each.fields()
        | {
            "estimated": each in mix.estimated,
            "calls": mix.calls[each],
            "share": shares.get(each.key),
        }
        for each in mix.workloads
    )
    return Shapes(**dict(coverage), mix=mix, shapes=rows, covered_share=coverage.share)
