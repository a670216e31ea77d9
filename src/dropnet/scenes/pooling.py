"""One row of scores from the many crops of one person."""

import numpy as np

from dropnet.arrays import Floats


class Pool:
    """The mean of the scores, in constant memory."""

    def __init__(self) -> None:
        self.count = 0
        self._total: Floats = np.zeros(())

    def add(self, scores: Floats) -> None:
        self.count += 1
        self._total = self._total + scores.astype(np.float64)

    def scores(self) -> Floats:
        return self._total / self.count
