"""The inputs that dense attention is gated on. They depend on the shape, never on a config."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from fa4opt.workloads import Mode, Problem
from fa4opt.workloads.dense import Shape
from fa4opt.workloads.fp8_cases import LONG_KEYS, Granularity, with_descales

if TYPE_CHECKING:
    from fa4opt.workloads.saved_inputs import SavedInputs

Values = Literal["normal", "stairs", "sunken", "needles", "sharp"]  # the last two in FP8 only
Layout = Literal["dense", "fenced", "packed", "transposed", "far"]


@dataclass(frozen=True)
class DenseCase:
    name: str
    workload: Shape
    values: Values = "normal"
    layout: Layout = "dense"
    mode: Mode = "once"
    capture: "SavedInputs | None" = None  # the user's values, in place of drawn ones
    descales: Granularity = "tensor"

    def problem(self, seed: int, device: str) -> Problem:
        from fa4opt.workloads.dense_problem import DenseProblem
        from fa4opt.workloads.fp8_problem import Fp8DenseProblem

        kind = Fp8DenseProblem if self.workload.dtype == "fp8" else DenseProblem
        return kind(self, seed, device)


def hard_cases(target: Shape, thorough: bool) -> list[DenseCase]:
    def case(name: str, sizes: tuple[int, int, int, int, int], **how: Any) -> DenseCase:
        names = ("batch", "seqlen_q", "seqlen_k", "heads", "kv_heads")
        changed: dict[str, Any] = dict(zip(names, sizes, strict=True))
        return DenseCase(name, replace(target, rising=False, **changed), **how)

    def length(size: int) -> DenseCase:
        # Short lengths get a larger batch, so that the error is pooled over at least 64 rows.
        return case(f"length {size}", (max(2, 64 // size), size, size, 2, 2), layout="fenced")

    # An odd number of query blocks at every tile size, and several times more tiles than SMs.
    crowded = (7, 520, 520, 27, 9)
    cases = [
        case("scores that rise and fall", (3, 192, 1600, 10, 10), values="stairs"),
        case("one key far below zero", (32, 1, 1, 2, 2), values="sunken"),
        case("more queries than keys", (8, 5, 2, 2, 2), layout="fenced"),
        case("grouped heads", (2, 200, 333, 4, 2)),
        case("more tiles than SMs", crowded),
        *map(length, (1, 129, 193)),
    ]
    if target.window:
        long = replace(target, batch=2, seqlen_q=400, seqlen_k=900, heads=2, kv_heads=2)
        cases += [
            DenseCase(f"a window of {width}", replace(long, window=width), layout="fenced")
            for width in (1, 100, 128, 2**20)
        ]
    if thorough:
        edges = [tile + step for tile in range(64, 257, 16) for step in (-1, 0, 1)]
        cases += [
            *(edge for edge in map(length, edges) if edge not in cases),
            case("whole tiles without keys", (2, 700, 150, 2, 1), layout="fenced"),
            case("one query", (8, 1, 1000, 8, 2), layout="fenced"),
            case("long keys", (1, 64, 32768, 2, 1)),
            case("packed QKV", (2, 300, 300, 4, 2), layout="packed"),
            case("transposed", (2, 300, 260, 4, 2), layout="transposed"),
            case("offsets past 2^31", (2, 200, 200, 2, 2), layout="far"),
            case("replayed graph", crowded, mode="graph"),
            case("two streams", crowded, mode="streams"),
            DenseCase("repeated launches", target, mode="repeat"),
        ]
    if target.dtype == "fp8":
        long = replace(target, batch=1, seqlen_q=256, seqlen_k=LONG_KEYS, heads=4, kv_heads=2)
        long = replace(long, window=target.window and LONG_KEYS)
        return with_descales(cases, case("", (3, 200, 333, 6, 3)), long, target)
    return cases
