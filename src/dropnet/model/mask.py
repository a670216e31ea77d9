"""Which scores a graph sets to exactly 0, which means unknown, and when."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from dropnet.arrays import Decisions, Scores

GATE_THRESHOLD = 0.5  # A gate is shut below it. It is part of the graph, so no option moves it.


@dataclass(frozen=True)
class Mask:
    """All by column of the scores."""

    colours: Sequence[int] = ()  # unknown on a crop without colour
    gates: Mapping[int, Sequence[int]] = field(default_factory=dict)  # unknown if the key is shut

    @property
    def columns(self) -> list[int]:
        """Those that may be unknown."""
        return sorted({*self.colours}.union(*self.gates.values()))

    def behind_shut_gates(self, scores: Scores) -> Decisions:
        shut = np.zeros(scores.shape, np.bool_)
        for gate, columns in self.gates.items():
            shut[:, list(columns)] |= scores[:, [gate]] < GATE_THRESHOLD
        return shut
