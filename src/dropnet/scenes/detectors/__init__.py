"""Finds people or faces, and frames them as the attribute model's crops were framed."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dropnet.arrays import Floats, InputSize
from dropnet.errors import DropnetError
from dropnet.runners.onnx_runtime import open_session
from dropnet.scenes.detectors.layouts import open_layout
from dropnet.scenes.detectors.network import Network
from dropnet.scenes.detectors.proof import proven
from dropnet.scenes.detectors.tiles import Tiled
from dropnet.scenes.detectors.weights import NotADetector, find_file, hash_of
from dropnet.scenes.detectors.yunet import LONGEST_SIDE, YuNet, is_yunet

__all__ = ["LEAST_CONFIDENCE", "MOST_TILES", "Detector", "Framing", "NotADetector", "open_detector"]

MOST_TILES = 16
LEAST_CONFIDENCE = 0.05


@dataclass(frozen=True)
class Framing:
    """How a detected box becomes the box of a crop."""

    margin: float  # added to each side, as a share of the box
    lift: float = 0  # how far the crop's centre lies above the box's, as a share of its height

    def with_margin(self, margin: float | None) -> "Framing":
        """The lift is kept within the margin, so that no chin is cut off."""
        return self if margin is None else Framing(margin, min(self.lift, margin))

    def around(self, xyxy: Floats, size: InputSize) -> Floats:
        """Adds the margin, and widens a box that is narrower than the model's input."""
        x1, y1, x2, y2 = xyxy.T
        x, y = (x1 + x2) / 2, (y1 + y2) / 2 - self.lift * (y2 - y1)
        down = (y2 - y1) * (0.5 + self.margin)
        across = np.maximum((x2 - x1) * (0.5 + self.margin), down * size.width / size.height)
        return np.column_stack([x - across, y - down, x + across, y + down])


# benchmarks/detection.py chose the framings.
_FRAMINGS = {"person": Framing(margin=0.02), "face": Framing(margin=0.2, lift=0.05)}
_MIN_CONFIDENCES = {"person": 0.5, "face": 0.7}


@dataclass(frozen=True)
class Detector:
    """A network that finds one subject, and how its boxes are used."""

    subject: str
    network: Network
    sha256: str
    min_confidence: float
    framing: Framing
    tiles: int | None = None
    has_default_confidence: bool = False  # Then a model may take weaker boxes in photographs.
    has_default_margin: bool = False  # Then a model may have its own.
    coarse_network: Network | None = None  # It is faster, and less sure of small people.


def open_detector(
    subject: str,
    where: str | None = None,
    *,
    device: str = "cpu",
    min_confidence: float | None = None,
    margin: float | None = None,
    tiles: int | None = None,
) -> Detector:
    """Loads the detector at `where`, or the subject's default one."""
    if min_confidence is not None and not LEAST_CONFIDENCE <= min_confidence <= 1:
        raise DropnetError(
            f"--min-confidence must be from {LEAST_CONFIDENCE} to 1, not {min_confidence:g}."
        )
    if margin is not None and not 0 <= margin <= 2:
        raise DropnetError(f"--margin is a share of the box from 0 to 2, not {margin:g}.")
    if tiles is not None and not 1 <= tiles <= MOST_TILES:
        raise DropnetError(f"--tiles must be from 1 to {MOST_TILES}, not {tiles}.")
    file = find_file(where, subject)
    digest = hash_of(file)
    try:
        network, coarse = _open_networks(file, subject, device, tiles)
    except DropnetError:  # The device's fault, and not the file's.
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise NotADetector(
            f"{where or 'The default file'} is not a {subject} detector that dropnet runs (YOLOX, "
            f"YOLOv5 and later, RT-DETR, or YuNet for faces): {str(error).strip()}"
        ) from error
    framing = _FRAMINGS[subject].with_margin(margin)
    least, defaults = (
        min_confidence or _MIN_CONFIDENCES[subject],
        (min_confidence is None, margin is None),
    )
    return Detector(subject, network, digest, least, framing, tiles, *defaults, coarse)


def _open_networks(file: Path, subject: str, device: str, tiles: int | None) -> tuple[Tiled, Tiled]:
    session = open_session(file, device)
    if not is_yunet(session):
        layout = open_layout(file, session, subject, device)
        tiled = Tiled(layout, max(layout.size), tiles)
        return tiled, replace(tiled, overview=layout.coarse())
    if subject != "face":
        raise ValueError("YuNet finds faces")
    tiled = Tiled(proven([YuNet(file.read_bytes())], subject), LONGEST_SIDE, tiles or 1)
    return tiled, tiled
