"""How common each attribute is in each data set, beside how common it is in all of them."""

import numpy as np

from dropnet.arrays import Floats, Indices, Labels
from dropnet.scoring.calibration import logit, positive_rates

_PRIOR_CROPS = 100  # A set of this size has its own priors shrunk halfway toward the overall ones.


def logit_adjustments(labels: Labels, sets: Indices, count: int, strength: float) -> Floats:
    """Returns [sets, A]: how far each data set's prior log odds lie from the overall ones.

    If one set was filmed in summer and another in winter, the background tells the sleeves. Adding
    these to the logits in training leaves the network only what it can see on the person.
    """
    overall, by_set = positive_rates(labels), []
    for own in (labels[sets == number] for number in range(count)):
        positives = np.nansum(own, axis=0) + _PRIOR_CROPS * overall
        by_set.append(logit(positives / ((~np.isnan(own)).sum(axis=0) + _PRIOR_CROPS)))
    return np.asarray(strength * (np.array(by_set) - logit(overall)), np.float32)
