"""A Gaussian process that predicts a config's speed from every measurement, at any shape."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fa4opt.knobs import Config, Knob, Value

Vector = NDArray[np.float64]

# In percent of the speed: how much one knob is expected to matter, and a measurement to err.
# A knob's effect is the sum of one at similar shapes, one at this shape, and one in this run.
SHARED_EFFECT, OWN_EFFECT, RUN_EFFECT, INTERACTION, NOISE = 2.5, 1.5, 0.8, 1.2, 0.25
INTERACTING = 1.5  # configs that differ in more knobs than its square share no interaction
ADDITIVE = 12  # a length at which knobs' effects only add up
POLISH = 0.3  # of the effect of another knob
SHAPE_LENGTH, SAME_SHAPE = 8, 1  # in `Workload.coordinates`
GENTLE = 10  # a larger loss is counted on a logarithmic scale, since only the best configs matter
VAGUE = 0.1  # of its loss: so much less does a slow config tell about the fast ones
_IGNORED, _APART = 1e9, 1e-3  # lengths


class Series(NamedTuple):
    """One shape's measurements in one run."""

    offset: Sequence[float]  # of its coordinates from those of the shape that is being tuned
    configs: Sequence[Config]
    gains: Sequence[float | None]  # 100 times the log of the speed-up; None where it failed


class Surrogate:
    def __init__(self, knobs: Sequence[Knob], doubts: Callable[[Knob], list[float]]) -> None:
        """`doubts` scale the expected size of a knob's effects."""
        self._codes = {knob.name: _codes(knob) for knob in knobs}
        self._lengths = [ADDITIVE / doubt for knob in knobs for doubt in doubts(knob)]

    def fit(
        self, series: Sequence[Series], prior: Callable[[Config], float], pending: Sequence[Config]
    ) -> None:
        """The first series is that of the shape that is being tuned. A `pending` config is taken to
        turn out as predicted, which sends the next proposal elsewhere."""
        self._prior, self._axes = prior, len(series[0].offset)
        rows, residuals, errors = [], [], []
        for number, each in enumerate(series):
            rows.append(self._rows(each.configs, each.offset, number))
            losses = _losses(each.gains)
            residual = -losses - self._priors(each.configs)
            residuals.append(residual - residual[losses.argmin()])
            errors.append(NOISE + VAGUE * losses)
        known, values, error = np.vstack(rows), np.concatenate(residuals), np.concatenate(errors)
        self._fit(known, values, error)
        seen = self._own_rows(configs := [*series[0].configs, *pending])
        expected = self._process.predict(seen)
        self._best = float((expected + self._priors(configs)).max())
        if pending:
            new = slice(-len(pending), None)
            error = np.append(error, [NOISE] * len(pending))
            self._fit(np.vstack([known, seen[new]]), np.append(values, expected[new]), error)

    def hopes(self, configs: Sequence[Config]) -> Vector:
        """By how many percent each is expected to improve on the best, where a loss counts as 0."""
        from scipy.special import ndtr

        mean, spread = self._process.predict(self._own_rows(configs), return_std=True)
        spread = np.maximum(spread, 1e-6)
        z = (mean + self._priors(configs) - self._best) / spread
        hopes: Vector = spread * (z * ndtr(z) + np.exp(-z * z / 2) / math.sqrt(2 * math.pi))
        return hopes

    def _fit(self, rows: Vector, values: Vector, errors: Vector) -> None:
        from sklearn.gaussian_process import GaussianProcessRegressor  # which takes over a second

        process = GaussianProcessRegressor(self._kernel(), alpha=errors**2, optimizer=None)
        self._process = process.fit(rows, values)

    def _priors(self, configs: Sequence[Config]) -> Vector:
        return np.array([*map(self._prior, configs)])

    def _kernel(self) -> Any:
        from sklearn.gaussian_process.kernels import RBF

        def term(size: float, knobs: list[float], shape: float, series: float) -> Any:
            return size**2 * RBF(knobs + [shape] * self._axes + [series])

        # The third term also gives each series a level of its own.
        return (
            term(SHARED_EFFECT * ADDITIVE, self._lengths, SHAPE_LENGTH, _IGNORED)
            + term(OWN_EFFECT * ADDITIVE, self._lengths, SAME_SHAPE, _IGNORED)
            + term(RUN_EFFECT * ADDITIVE, self._lengths, _IGNORED, _APART)
            + term(INTERACTION, [INTERACTING] * len(self._lengths), SHAPE_LENGTH, _IGNORED)
        )

    def _own_rows(self, configs: Sequence[Config]) -> Vector:
        return self._rows(configs, [0] * self._axes, 0)

    def _rows(self, configs: Sequence[Config], offset: Sequence[float], series: int) -> Vector:
        return np.hstack([self._encode(configs), np.tile([*offset, series], (len(configs), 1))])

    def _encode(self, configs: Sequence[Config]) -> Vector:
        columns = [np.empty((len(configs), 0))]
        for name, (places, codes) in self._codes.items():
            columns.append(codes[[places.get(config.get(name, ""), 0) for config in configs]])
        return np.hstack(columns)


def _codes(knob: Knob) -> tuple[dict[Value, int], Vector]:
    """Each value's row, and the rows. Two choices lie 1 apart. So do numbers that are a few steps
    apart, and neighbours lie closer."""
    values = knob.allowed
    count = len(values)
    if isinstance(knob.plain, str):
        codes = np.eye(count) / math.sqrt(2)
    else:
        codes = np.tri(count, count - 1, -1) / (count - 1) ** 0.25
    return {value: row for row, value in enumerate(values)}, codes * (POLISH if knob.polish else 1)


def _losses(gains: Sequence[float | None]) -> Vector:
    """Below the best. A failure counts as somewhat worse than the worst."""
    known = [gain for gain in gains if gain is not None]
    losses = max(known) - np.array([min(known) - GENTLE if g is None else g for g in gains])
    softened: Vector = GENTLE * np.log1p(losses / GENTLE)
    return softened
