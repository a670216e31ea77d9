"""What a crop's pixels tell without a network: that it is blank, or has no colour."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from dropnet.arrays import Crops, Indices, Pixels, Scores
from dropnet.model.mask import Mask
from dropnet.model.spec import ModelSpec

MIN_SIDE = 12  # in pixels. A smaller crop is withheld.
# In levels of 255:
_LEAST_CONTRAST = 2  # the standard deviation of a picture that is not blank
LEAST_COLOUR = 1.3  # the root mean square of the chroma that a tint does not explain
MOST_TINT = 48  # the mean chroma of a monochrome picture
# As fractions of the tint, how far compression moves its saturation, and its hue.
SATURATION_NOISE, HUE_NOISE = 0.35, 0.04
TO_LUMA_AND_CHROMA = np.array(
    [[0.299, -0.1687, 0.5], [0.587, -0.3313, -0.4187], [0.114, 0.5, -0.0813]], np.float32
)
LEAST_KNOWN_SCORE = 1e-6  # of an attribute that may be unknown, so that 0 always means unknown


def is_blank(crop: Pixels) -> bool:
    sample = sorted(crop[8::24, 8::24, 1].tobytes())  # Settles nearly every crop.
    if sample[-1] - sample[0] > 16 * _LEAST_CONTRAST:
        return False
    return bool(crop.std(axis=(0, 1)).max() < _LEAST_CONTRAST)


def lacks_colour(crops: Crops) -> NDArray[np.bool_]:
    """Which crops are monochrome: grey, or with one tint throughout, as from a night camera.

    A tint makes chroma a linear function of luma. What is left beyond that line is real colour,
    unless it fits into an ellipse of noise, whose long axis points along the tint.
    """
    count, height, width, _ = crops.shape
    sample = crops.reshape(count, height * width * 3).take(_grid(height, width), axis=1)
    points = TO_LUMA_AND_CHROMA.T @ sample.astype(np.float32)
    means = points.mean(axis=2, keepdims=True)
    points -= means
    luma, chroma, tint = points[:, :1], points[:, 1:], means[:, 1:]
    slope = (chroma * luma).mean(axis=2, keepdims=True) / (luma.var(axis=2, keepdims=True) + 1)
    residual, strength = chroma - slope * luma, np.square(tint).sum(axis=(1, 2))
    total = np.square(residual).sum(axis=1).mean(axis=1)
    along = np.square((residual * tint).sum(axis=1)).mean(axis=1)
    long, short = (LEAST_COLOUR**2 + noise**2 * strength for noise in (SATURATION_NOISE, HUE_NOISE))
    is_noise = total - (SATURATION_NOISE**2 - HUE_NOISE**2) * along / long < short
    monochrome: NDArray[np.bool_] = is_noise & (strength <= MOST_TINT**2)
    return monochrome


def sampled(side: int) -> range:
    """The 16 or so evenly spread rows, or columns, whose pixels `lacks_colour` looks at."""
    return range(2, side, side // 16)


@cache
def _grid(height: int, width: int) -> Indices:
    """For each channel, where the sampled pixels lie in a flattened crop."""
    places = np.arange(height * width * 3).reshape(height, width, 3)
    return places[np.ix_(sampled(height), sampled(width))].reshape(-1, 3).T.copy()


def mask_colours(spec: ModelSpec, crops: Crops, scores: Scores) -> Scores:
    """The scores, with 0 for each colour that a crop cannot show, and for no other colour."""
    return masked(Mask(spec.colour_columns()), crops, scores)


def masked(mask: Mask, crops: Crops, scores: Scores) -> Scores:
    """The scores, with 0 for all that a crop cannot show. The graphs end in this rule."""
    unknown, scores = mask.behind_shut_gates(scores), np.array(scores)
    if mask.colours:
        unknown[:, list(mask.colours)] |= lacks_colour(crops)[:, None]
    scores[:, mask.columns] = np.maximum(scores[:, mask.columns], LEAST_KNOWN_SCORE)
    scores *= ~unknown
    return scores
