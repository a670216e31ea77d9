"""Writes the scores and vectors of a whole batch as text, without a Python object for each number.

A score always has five decimals, so every record's text is the same template with other digits.
That takes a seventh of the time that building and encoding a dictionary does.
"""

from collections.abc import Iterator

import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from dropnet.arrays import Decisions, Scores, row_bytes
from dropnet.model.thresholds import SCORE_DECIMALS

_DIGIT = b"\0"  # Marks a digit's place in a template. In a name, JSON would escape it.
_THREE_DIGITS = np.array([list(b"%03d" % number) for number in range(1000)], np.uint8)
DECISION, SCORE = Raw(_DIGIT), Raw(_DIGIT + b"." + _DIGIT * SCORE_DECIMALS)


class TextNumbers:
    """The `Numbers` of a text format. Its two templates hold a `DECISION` or a `SCORE` for each
    attribute.
    """

    def __init__(self, vector: bytes, scores: bytes) -> None:
        self._vector, self._scores = _Template(vector), _Template(scores)

    def __call__(self, decisions: Decisions, scores: Scores) -> Iterator[tuple[Raw, Raw]]:
        whole = np.rint(scores * 10**SCORE_DECIMALS).astype(np.int32)
        digits = _THREE_DIGITS.take(np.stack(np.divmod(whole, 1000), axis=2), axis=0)
        vectors = self._vector.filled(decisions.view(np.uint8) + ord("0"))
        return zip(vectors, self._scores.filled(digits), strict=True)


class _Template:
    def __init__(self, text: bytes) -> None:
        self._text = np.frombuffer(text, np.uint8)
        self._places = np.flatnonzero(self._text == ord(_DIGIT))

    def filled(self, digits: NDArray[np.uint8]) -> Iterator[Raw]:
        """One text for each row of `digits`."""
        texts = np.tile(self._text, (len(digits), 1))
        texts[:, self._places] = digits.reshape(len(digits), len(self._places))
        return map(Raw, row_bytes(texts))
