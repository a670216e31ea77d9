"""What a run records of each epoch. Reports read it without PyTorch."""

from msgspec import Struct


class Epoch(Struct, frozen=True):
    training_loss: float
    validation_loss: float
    dropped_share: float  # the fraction of known training labels that were dropped or corrected
    dropped_shares: tuple[float, ...] = ()  # the same by attribute
