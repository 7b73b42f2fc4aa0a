"""A Gaussian process that predicts a config's speed from every measurement, at any shape."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fa4opt.knobs import Config, Knob

Vector = NDArray[np.float64]
ByKnob = Callable[[Knob], list[float]]

NOISE = 0.25  # percent of the speed, by which a measurement is expected to err
POLISH = 0.3  # of the effect of another knob
SHAPE_LENGTH = 8  # in `Workload.coordinates`
GENTLE = 10  # a larger loss is counted on a logarithmic scale, since only the best configs matter
VAGUE = 0.1  # of its loss: so much less does a slow config tell about the fast ones


class Series(NamedTuple):
    """One shape's measurements in one run."""

    offset: Sequence[float]  # of its coordinates from those of the shape that is being tuned
    configs: Sequence[Config]
    gains: Sequence[float | None]  # 100 times the log of the speed-up; None where it failed


class Surrogate:
    def __init__(self, knobs: Sequence[Knob], doubts: ByKnob) -> None:
        """`doubts` scale the expected size of a knob's effects."""
        self._knobs, self._codes = knobs, [*map(_codes, knobs)]
        self._places = [(k.name, {v: row for row, v in enumerate(k.allowed)}) for k in knobs]
        self._doubts = np.array([doubt for knob in knobs for doubt in doubts(knob)])

    def fit(self, series: Sequence[Series], prior: ByKnob, pending: Sequence[Config]) -> None:
        """The first series is that of the shape that is being tuned. A `pending` config is taken to
        turn out as predicted, which sends the next proposal elsewhere."""
        self._prior, self._axes = [np.array(prior(k)) for k in self._knobs], len(series[0].offset)
        rows, residuals, errors = [], [], []
        for number, each in enumerate(series):
            encoded, priors = self._encode(each.configs, each.offset, number)
            rows.append(encoded)
            losses = _losses(each.gains)
            residual = -losses - priors
            residuals.append(residual - residual[losses.argmin()])
            errors.append(NOISE + VAGUE * losses)
        known, values, error = np.vstack(rows), np.concatenate(residuals), np.concatenate(errors)
        self._fit(known, values, error)
        seen, priors = self._encode([*series[0].configs, *pending], [0] * self._axes)
        expected = self._process.predict(seen)
        self._best = float((expected + priors).max())
        if pending:
            new = slice(-len(pending), None)
            error = np.append(error, [NOISE] * len(pending))
            self._fit(np.vstack([known, seen[new]]), np.append(values, expected[new]), error)

    def hopes(self, configs: Sequence[Config]) -> Vector:
        """By how many percent each is expected to improve on the best, where a loss counts as 0."""
        from scipy.special import ndtr

        rows, priors = self._encode(configs, [0] * self._axes)
        mean, spread = self._process.predict(rows, return_std=True)
        spread = np.maximum(spread, 1e-6)
        z = (mean + priors - self._best) / spread
        hopes: Vector = spread * (z * ndtr(z) + np.exp(-z * z / 2) / math.sqrt(2 * math.pi))
        return hopes

    def _fit(self, rows: Vector, values: Vector, errors: Vector) -> None:
        from sklearn.gaussian_process import GaussianProcessRegressor  # which takes over a second

        from fa4opt.search.covariance import Covariance

        covariance = Covariance(self._doubts, SHAPE_LENGTH)
        process = GaussianProcessRegressor(covariance, alpha=errors**2, optimizer=None)
        self._process = process.fit(rows, values)

    def _encode(
        self, configs: Sequence[Config], offset: Sequence[float], series: int = 0
    ) -> tuple[Vector, Vector]:
        """Their rows, and what the prior expects of each."""
        columns, priors = [], np.zeros(len(configs))
        for (name, places), codes, gains in zip(
            self._places, self._codes, self._prior, strict=True
        ):
            chosen = np.array([places.get(config.get(name, ""), 0) for config in configs])
            columns.append(codes[chosen])
            priors += gains[chosen]
        return np.hstack([*columns, np.tile([*offset, series], (len(configs), 1))]), priors


def _codes(knob: Knob) -> Vector:
    """A row for each value. Two choices lie 1 apart. So do numbers that are a few steps apart, and
    neighbours lie closer."""
    count = len(knob.allowed)
    if isinstance(knob.plain, str):
        codes = np.eye(count) / math.sqrt(2)
    else:
        codes = np.tri(count, count - 1, -1) / (count - 1) ** 0.25
    return codes * (POLISH if knob.polish else 1)


def _losses(gains: Sequence[float | None]) -> Vector:
    """Below the best. A failure counts as somewhat worse than the worst."""
    known = [gain for gain in gains if gain is not None]
    losses = max(known) - np.array([min(known) - GENTLE if g is None else g for g in gains])
    softened: Vector = GENTLE * np.log1p(losses / GENTLE)
    return softened
