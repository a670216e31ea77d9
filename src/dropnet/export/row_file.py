"""Keeps an array that grows with the user's data out of memory."""

import tempfile
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dropnet.arrays import Indices
from dropnet.files import writing


class RowFile:
    """Rows in a temporary file that has no name, so that even a killed process leaves nothing."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (It lives as long as this object.)
        weakref.finalize(self, self._file.close)
        self._count, self._row = 0, np.empty(0)

    def append(self, rows: NDArray[Any]) -> None:
        self._row = np.empty_like(rows[0], order="C")
        with writing(tempfile.gettempdir()):
            self._file.seek(self._count * self._row.nbytes)
            self._file.write(rows.tobytes())
            self._file.flush()
        self._count += len(rows)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, rows: slice | Indices) -> NDArray[Any]:
        numbers = range(self._count)[rows] if isinstance(rows, slice) else rows.tolist()
        found = np.empty((len(numbers), *self._row.shape), self._row.dtype)
        for number, row in zip(numbers, found, strict=True):
            self._file.seek(number * row.nbytes)
            self._file.readinto(row.data)
        return found
