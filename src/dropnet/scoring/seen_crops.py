"""The crops that trained a model, by their fingerprints. Scores on them flatter the model.

With the fingerprints, anyone who has a file can tell whether it trained the model. So a model
folder only lists them, and they stay in its maker's cache unless that user copies them in.
"""

import io
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dropnet.arrays import Indices
from dropnet.errors import DropnetError
from dropnet.files import cache_folder, sha256, writable_cache, write_atomically
from dropnet.model.spec import ModelFile
from dropnet.model_folder import ModelFolder

_NAME = "fingerprints.npz"
_CACHED = "fingerprints"  # Each file there is named by its hash.


def _none() -> NDArray[np.uint32]:
    return np.zeros(0, np.uint32)


@dataclass(frozen=True)
class SeenCrops:
    network: NDArray[np.uint32] = field(default_factory=_none)  # from `dropnet train`
    heads: NDArray[np.uint32] = field(default_factory=_none)  # from `dropnet extend`

    @classmethod
    def of(cls, model: ModelFolder) -> "SeenCrops":
        """Empty for a model folder that lists none, and, with a warning, if they are not here."""
        if not (file := model.spec.fingerprints):
            return cls()
        if (content := _read(model, file)) is None:
            logging.getLogger("dropnet").warning(
                "It is not known here which crops trained %s. Leave those out yourself, since "
                "they would flatter it. Or copy %s from the dropnet cache of whoever made the "
                "model to %s",
                *(model.name, f"{_CACHED}/{file.sha256}.npz", model.path / file.name),
            )
            return cls()
        with np.load(io.BytesIO(content)) as arrays:
            return cls(_unpacked(arrays["network"]), _unpacked(arrays["heads"]))

    def __len__(self) -> int:
        return len(self.network) + len(self.heads)

    def all(self) -> NDArray[np.uint32]:
        return np.union1d(self.network, self.heads)

    def to_bytes(self) -> bytes:
        content = io.BytesIO()
        np.savez_compressed(content, network=_packed(self.network), heads=_packed(self.heads))
        return content.getvalue()

    def keep(self, log: Callable[[str], None]) -> ModelFile:
        """Stores them in the cache, and returns their entry for a spec."""
        file = ModelFile(_NAME, sha256(content := self.to_bytes()))
        try:
            write_atomically(writable_cache(_CACHED) / f"{file.sha256}.npz", content)
        except (DropnetError, OSError) as error:
            log(f"eval and calibrate will not know which crops trained this model. {error}")
        return file


def _read(model: ModelFolder, file: ModelFile) -> bytes | None:
    if (model.path / file.name).exists():
        return model.read(file)
    with suppress(DropnetError, OSError):
        content = (cache_folder() / _CACHED / f"{file.sha256}.npz").read_bytes()
        if sha256(content) == file.sha256:
            return content
    return None


def unseen_rows(
    model: ModelFolder,
    fingerprints: NDArray[np.uint32],
    log: Callable[[str], None],
    known: SeenCrops | None = None,
) -> Indices:
    """The rows of the crops that did not train the model. Refuses if there is none."""
    known = SeenCrops.of(model) if known is None else known
    rows = np.flatnonzero(~np.isin(fingerprints, known.all()))
    if seen := len(fingerprints) - len(rows):
        if not len(rows):
            raise DropnetError(
                f"All of these {seen:,} crops trained {model.name}, so its scores on them say "
                "nothing about new crops. Label crops that it has not seen."
            )
        log(f"{seen:,} of {len(fingerprints):,} crops trained {model.name}, and are left out.")
    return rows


def _packed(fingerprints: NDArray[np.uint32]) -> NDArray[np.uint8]:
    """The gaps between sorted values, by byte plane. The high planes compress to almost nothing."""
    gaps = np.diff(np.unique(fingerprints), prepend=0).astype("<u4")
    return np.ascontiguousarray(gaps.view(np.uint8).reshape(-1, 4).T)


def _unpacked(planes: NDArray[Any]) -> NDArray[np.uint32]:
    return np.ascontiguousarray(planes.T).view("<u4").cumsum(dtype=np.uint32)
