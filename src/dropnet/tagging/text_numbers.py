"""Writes the scores and vectors of a whole batch as text, without a Python object for each number.

A score always has five decimals, so every record's text is the same template with other digits.
That takes a seventh of the time that building and encoding a dictionary does.
"""

import numpy as np
from numpy.typing import NDArray

from dropnet.arrays import Scores, row_bytes
from dropnet.model.thresholds import SCORE_DECIMALS

DIGIT = b"\0"  # Marks a digit's place in a template. In a name, JSON would escape it.
SCORE = DIGIT + b"." + DIGIT * SCORE_DECIMALS
_THREE_DIGITS = np.array([list(b"%03d" % number) for number in range(1000)], np.uint8)


def score_digits(scores: Scores) -> NDArray[np.uint8]:
    """The characters that fill each `SCORE`."""
    whole = np.rint(scores * 10**SCORE_DECIMALS).astype(np.int32)
    return _THREE_DIGITS.take(np.stack(np.divmod(whole, 1000), axis=2), axis=0)


def filled(template: bytes, digits: NDArray[np.uint8]) -> list[bytes]:
    """One text for each row of `digits`, whose characters take the places of each `DIGIT`."""
    text = np.frombuffer(template, np.uint8)
    places = np.flatnonzero(text == ord(DIGIT))
    texts = np.tile(text, (len(digits), 1))
    texts[:, places] = digits.reshape(len(digits), len(places))
    return row_bytes(texts)
