"""What each shipped model is measured on."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import cv2

from dropnet.arrays import Pixels

MARKET, UNSEEN, CELEBA = "Market-1501", "peta-unseen", "CelebA"


@dataclass(frozen=True)
class Copy:
    """One folder of a test set."""

    folder: str
    title: str
    step: int = 1  # One in so many of its crops is scored.


@dataclass(frozen=True)
class Suite:
    sets: dict[str, tuple[Copy, ...]]  # A set's copies are pooled.
    about: str
    sex: str  # the attribute
    sexes: tuple[str, str]  # what its yes and its no mean
    ages: dict[str, tuple[str, int]]  # a group: the data's attribute, and its label there
    sampled: tuple[str, ...]  # the folders whose crops are reframed and shrunk
    heights: tuple[int, ...]
    framings: dict[str, Callable[[Pixels], Pixels]] = field(default_factory=dict)
    photograph_step: int = 1


def cut_tighter(crop: Pixels) -> Pixels:
    rows, columns = (round(0.1 * side) for side in crop.shape[:2])
    return crop[rows : crop.shape[0] - rows, columns : crop.shape[1] - columns]


def pad_looser(crop: Pixels) -> Pixels:
    rows, columns = (round(0.2 * side) for side in crop.shape[:2])
    return cv2.copyMakeBorder(crop, rows, rows, columns, columns, cv2.BORDER_REPLICATE)


def letterboxed(crop: Pixels) -> bytes:
    """Pads a tall crop to a square, and any other to 3 by 2."""
    height, width, _ = crop.shape
    bar = (height - width) // 2 if height > 1.5 * width else (3 * height // 2 - width) // 2
    return _jpeg(cv2.copyMakeBorder(crop, 0, 0, bar, bar, cv2.BORDER_CONSTANT))


def without_colour(crop: Pixels) -> bytes:
    return _jpeg(cv2.cvtColor(cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB))


def _jpeg(crop: Pixels) -> bytes:
    return cv2.imencode(".jpg", crop[:, :, ::-1], [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()


def shrink(crop: Pixels, height: int) -> Pixels:
    if crop.shape[0] <= height:
        return crop
    width = max(round(crop.shape[1] * height / crop.shape[0]), 1)
    return cv2.resize(crop, (width, height), interpolation=cv2.INTER_AREA)


SUITES = {
    "pedestrian": Suite(
        sets={MARKET: (Copy("market1501", MARKET),), UNSEEN: (Copy("peta-unseen", UNSEEN),)},
        about="Market-1501's test part shows other people on the cameras of its training part. "
        "peta-unseen is four of PETA's sources (3DPeS, SARC3D, GRID, VIPeR), whose cameras are in "
        "no training set.",
        sex="female",
        sexes=("female", "male"),
        ages={
            **{age: (f"age_{age}", 1) for age in ("young", "teenager", "adult", "old")},
            "under 15": ("personal_less_15", 1),
            "15 to 30": ("personal_less_30", 1),
            "30 to 45": ("personal_less_45", 1),
            "45 to 60": ("personal_less_60", 1),
            "over 60": ("personal_larger_60", 1),
        },
        sampled=("market1501", "peta-unseen"),
        heights=(64, 48, 32),
        framings={
            "tighter: 10% cut off each side": cut_tighter,
            "looser: 20% added on each side, by repeating the edge": pad_looser,
        },
    ),
    "face": Suite(
        sets={
            CELEBA: (
                Copy("celeba-hq", "CelebA-HQ, 256 px"),
                Copy("celeba-aligned", "The official framing, 178 by 218 px"),
                Copy("celeba-64-whole", "The whole frame, at 64 px"),
                Copy("celeba-64-tight", "The central 108 px, at 64 px"),
            )
        },
        about="CelebA stands for its official test images in four partial copies, pooled. A "
        "photograph may be in several. These are no figures for the whole of CelebA.",
        sex="male",
        sexes=("male", "female"),
        ages={"young": ("young", 1), "not young": ("young", 0)},
        sampled=("celeba-hq",),
        heights=(64, 32, 24, 16),
    ),
}
SUITES["pedestrian-fast"] = SUITES["pedestrian"]
SUITES["pedestrian-large"] = replace(
    SUITES["pedestrian"],
    sets=SUITES["pedestrian"].sets | {MARKET: (Copy("market1501", MARKET, step=4),)},
    about=f"{SUITES['pedestrian'].about} This network is slow, so it is measured on every fourth "
    "crop of Market-1501, and on every third of the ordinary pictures.",
    sampled=(),
    photograph_step=3,
)
SUITES["pedestrian-open"] = replace(
    SUITES["pedestrian-large"],
    sets=SUITES["pedestrian"].sets | {MARKET: (Copy("market1501", MARKET, step=12),)},
    about="No camera of Market-1501, or of peta-unseen (PETA's 3DPeS, SARC3D, GRID and VIPeR), is "
    "in its training set. This network is slow, so it is measured on every twelfth crop of "
    "Market-1501, and on every third of the ordinary pictures.",
)
SUITES["face-open"] = SUITES["face"]
