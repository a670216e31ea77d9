"""Corrects for a table in which an attribute is more or less common than where the model will run.

Whoever searches for examples of a rare attribute gets such a table. A prior is the true share.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dropnet.arrays import Indices, Labels
from dropnet.errors import DropnetError
from dropnet.export.adapting import parse_share
from dropnet.scoring.calibration import logit, positive_rates
from dropnet.scoring.linear_probe import Heads

_ROWS = 50_000  # Enough for 50 positives at a prior of 0.1%.

Priors = dict[int, float]  # by column of the new attributes


def parse_priors(texts: Sequence[str], names: Sequence[str]) -> Priors:
    """Reads `VALUE` and `NAME=VALUE` texts. A bare value is for all that are not named."""
    given: dict[str, float] = {}
    for name, value in (parse_share("--prior", text, names) for text in texts):
        if given.setdefault(name, value) != value:
            raise DropnetError(f"There are two priors for {name or 'all attributes'}. Keep one.")
    shares = (given.get(name, given.get("")) for name in names)
    return {column: share for column, share in enumerate(shares) if share}


def shifted(heads: Heads, labels: Labels, priors: Priors) -> Heads:
    """Moves the heads' log odds from the table's priors to these (logit adjustment)."""
    rates = positive_rates(labels)
    wanted = np.array([priors.get(column, rate) for column, rate in enumerate(rates)])
    shifts = logit(wanted) - logit(rates)
    return replace(heads, biases=heads.biases + shifts, held_out=heads.held_out + shifts)


def resampled_rows(labels: Labels, prior: float) -> Indices:
    """Repeats the rows of one attribute's labels [N], so that it is as common as its prior says.

    Thresholds and verdicts then count the false tags that the user will really get.
    """
    rng, count = np.random.default_rng(0), max(_ROWS, len(labels))
    yes, no = (rng.permutation(np.flatnonzero(labels == side)) for side in (1, 0))
    positives = int(np.clip(round(prior * count), 1, count - 1))
    return np.concatenate([np.resize(yes, positives), np.resize(no, count - positives)])
