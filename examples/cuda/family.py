"""The problem: several copies of one matrix, each times its own factor."""

from typing import Any

from fa4opt.workloads.function import function_family


def inputs(copies: int, rows: int, columns: int) -> Any:
    import torch

    return torch.randn(rows, columns), torch.randn(copies)


FAMILY = function_family(
    "scaled",
    inputs,
    reference=lambda matrix, factors: factors[:, None, None] * matrix,
    tolerances={"out": 1e-6},
    cost=lambda copies, rows, columns: (copies * rows * columns, 4 * (copies + 1) * rows * columns),
    also_check=[(1, 1, 4), (5, 101, 260)],  # in part of a cluster, and in part of a tile
)
