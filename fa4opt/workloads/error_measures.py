"""Error measures. They scale with the truth, so that small outputs are held as tightly as large."""

from collections.abc import Iterable

import torch

BLOCK_ROWS = 64
_TINY = 1e-60  # a squared norm below which a row counts as zeros
_HUGE = 1e30  # stands for NaN and infinity, which JSON lacks


def error_ratios(
    result: torch.Tensor, truth: torch.Tensor, even: bool = False, least: float | None = None
) -> tuple[float, float]:
    """The error's norm over the floor's, for the whole tensor and for its worst block of rows.

    The floor is the error of rounding the truth to the result's type, or eps/4 of the truth's norm
    if that is larger. `least` takes the place of eps/4.

    With `even`, each row counts relative to its own size. Otherwise the large outputs of a short
    request would hide the errors of a long one in the same block.
    """
    parts = (result.double() - truth, truth.to(result.dtype).double() - truth, truth)
    rows = torch.stack([part.square().sum(-1).flatten() for part in parts])
    if even:
        rows = rows / rows[2].clamp(min=_TINY)
    error, rounding, size = _block_sums(rows).sqrt()
    floor = torch.maximum(rounding, size * (least or torch.finfo(result.dtype).eps / 4))
    # An error of exactly twice the floor is common, and float64's own noise must not decide it.
    ratios = _finite(torch.where(error == 0, 0, error / floor).round(decimals=10))
    return float(ratios[0]), float(ratios[1:].max())


def error_share(result: torch.Tensor, truth: torch.Tensor, even: bool = False) -> float:
    """The error's norm as a share of the truth's, to three digits. `even` is as above."""
    error, size = ((result.double() - truth).square().sum(-1), truth.square().sum(-1))
    if even:
        error, size = error / size.clamp(min=_TINY), size / size.clamp(min=_TINY)
    share = _finite((error.sum() / size.sum().clamp(min=_TINY)).sqrt())
    return float(f"{share:.3g}")


def relative_error(parts: Iterable[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]) -> float:
    """The error's norm over a yardstick's, in the worst block of rows or in all of them.

    Each part is some rows of the result, of the truth and of the yardstick. The yardstick's error
    counts as at least eps/4 of the truth's norm.
    """
    squares = []
    for result, truth, yardstick in parts:
        rounding = truth * torch.finfo(result.dtype).eps / 4
        errors = (result.double() - truth, yardstick.double() - truth, rounding)
        squares.append(torch.stack([each.square().sum(-1).flatten() for each in errors]))
    sums = _block_sums(torch.cat(squares, 1))
    return float(_finite(sums[0] / sums[1:].amax(0).clamp(min=_TINY)).max().sqrt())


def sum_error(result: torch.Tensor, terms: torch.Tensor, dtype: torch.dtype) -> float:
    """The worst error of sums along the last axis, over that of rounding each term to `dtype`."""
    floor = terms.square().sum(-1).clamp(min=_TINY).sqrt() * torch.finfo(dtype).eps / 4
    return float(_finite((result.double() - terms.sum(-1)).abs() / floor).max())


def lse_error(result: torch.Tensor, truth: torch.Tensor, large: float = 1) -> float:
    """Absolute, but divided by the truth's size in units of `large` where that is over 1. Minus
    infinity must match exactly."""
    error = (result.double() - truth).abs() / (truth.abs() / large).clamp(min=1)
    return float(_finite(torch.where(result == truth, 0, error)).max())


def count_non_finite(tensor: torch.Tensor) -> int:
    return tensor.numel() - int(tensor.isfinite().count_nonzero())


def _block_sums(rows: torch.Tensor) -> torch.Tensor:
    """Along the last axis: the whole, and then each block. Rows that fill none join the last."""
    cut = max(0, rows.shape[1] // BLOCK_ROWS - 1) * BLOCK_ROWS
    blocks = rows[:, :cut].reshape(len(rows), cut // BLOCK_ROWS, BLOCK_ROWS).sum(2)
    return torch.cat([rows.sum(1, keepdim=True), blocks, rows[:, cut:].sum(1, keepdim=True)], 1)


def _finite(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(nan=_HUGE).clamp(max=_HUGE)
