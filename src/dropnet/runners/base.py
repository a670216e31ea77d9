from typing import Protocol

from dropnet.arrays import Crops, Scores


class Runner(Protocol):
    """A back end. It takes any number of crops, from any thread."""

    device: str
    precision: str

    def __call__(self, crops: Crops) -> Scores: ...
