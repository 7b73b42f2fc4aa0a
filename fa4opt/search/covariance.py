"""How alike the speeds of two measurements are expected to be."""

import numpy as np
from numpy.typing import NDArray
from sklearn.gaussian_process.kernels import Kernel

Matrix = NDArray[np.float64]

# In percent of the speed: how much one knob is expected to matter. Its effect is the sum of one at
# similar shapes, one at this shape, and one in this run.
SHARED_EFFECT, OWN_EFFECT, RUN_EFFECT, INTERACTION = 2.5, 1.5, 0.8, 1.2
INTERACTING = 1.5  # configs that differ in more knobs than its square share no interaction
ADDITIVE = 12  # a length at which knobs' effects only add up
SAME_SHAPE = 1  # in `Workload.coordinates`


class Covariance(Kernel):
    """A row holds a config's codes, one for each of `doubts`, then its shape, then its series."""

    def __init__(self, doubts: Matrix, shape_length: float) -> None:
        self.doubts, self.shape_length = doubts, shape_length

    def __call__(self, rows: Matrix, others: Matrix | None = None) -> Matrix:
        others = rows if others is None else others
        width, scale = len(self.doubts), np.divide(self.doubts, ADDITIVE)
        codes, theirs = rows[:, :width], others[:, :width]
        shapes = _squares(rows[:, width:-1], others[:, width:-1])
        similar = np.exp(-shapes / self.shape_length**2 / 2)
        effects = SHARED_EFFECT**2 * similar + OWN_EFFECT**2 * np.exp(-shapes / SAME_SHAPE**2 / 2)
        effects += RUN_EFFECT**2 * (rows[:, -1:] == others[:, -1])  # and a level for each series
        added = ADDITIVE**2 * np.exp(-_squares(codes * scale, theirs * scale) / 2)
        joint = INTERACTION**2 * np.exp(-_squares(codes, theirs) / INTERACTING**2 / 2)
        whole: Matrix = effects * added + similar * joint
        return whole

    def diag(self, rows: Matrix) -> Matrix:
        return np.full(len(rows), self(rows[:1])[0, 0])

    def is_stationary(self) -> bool:
        return True


def _squares(rows: Matrix, others: Matrix) -> Matrix:
    """Of the distances. One product of matrices is far quicker than a sum for each pair."""
    squares: Matrix = (rows**2).sum(1)[:, None] + (others**2).sum(1) - 2 * rows @ others.T
    return squares
