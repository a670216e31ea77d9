"""The arrays that cross functions. N counts crops, and A attributes."""

from typing import Annotated, Any, Literal, Protocol, TypeAlias

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

Pixels: TypeAlias = NDArray[np.uint8]  # [H, W, 3], RGB
Crops: TypeAlias = NDArray[np.uint8]  # [N, H, W, 3], RGB
Floats: TypeAlias = NDArray[np.floating[Any]]
Scores: TypeAlias = Floats  # [N, A], probabilities
Embeddings: TypeAlias = NDArray[np.float32]  # [N, D], the features that a classifier reads
Labels: TypeAlias = NDArray[np.float32]  # [N, A]: 1, 0, or NaN for unknown
Decisions: TypeAlias = NDArray[np.bool_]  # [N, A]
Indices: TypeAlias = NDArray[np.intp]
Side = Annotated[int, Meta(ge=16, le=1024)]


class Rows(Protocol):
    """An array, or a file that stands in for one which is too large for memory."""

    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice | Indices, /) -> NDArray[Any]: ...


class InputSize(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The size of the crops that a network takes."""

    height: Side
    width: Side
    resize: Literal["area", "linear"] = "area"  # How a crop is shrunk. "linear" is much faster.


def row_bytes(matrix: NDArray[Any]) -> list[bytes]:
    """The bytes of each row."""
    whole_row = f"V{matrix.shape[1] * matrix.itemsize}"
    rows: list[bytes] = np.ascontiguousarray(matrix).view(whole_row).ravel().tolist()
    return rows
