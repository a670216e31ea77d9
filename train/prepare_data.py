"""Prepares the label tables and the folders on which the shipped models train.

    python train/prepare_data.py SETS OUT

SETS holds the public sets, and docs/models.md lists them. OUT/pedestrian and OUT/face each get a
label table for every labelled set, a folder `unlabelled` and a folder `negatives`. The tables give
all sets one vocabulary, and they fix which crops are held out.
"""

import csv
import hashlib
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import scipy.io
from PIL import Image

from dropnet.data import LabelledCrops, read_data_set
from dropnet.data.split import training_and_validation
from dropnet.model.spec import DataSource

Columns = dict[str, np.ndarray]  # labels by attribute: 1, 0, or NaN for unknown

MARKET_COLOURS = {
    "upper": ["black", "white", "red", "purple", "yellow", "gray", "blue", "green"],
    "lower": ["black", "white", "pink", "purple", "yellow", "gray", "blue", "green", "brown"],
}
MORE_COLOURS = ["upper_brown", "upper_orange", "upper_pink", "lower_red"]
MARKET = [
    *("female", "long_hair", "short_sleeves", "short_lower", "pants"),
    *("hat", "backpack", "bag", "handbag", "age_young", "age_teenager", "age_adult", "age_old"),
    *(f"{half}_{colour}" for half, colours in MARKET_COLOURS.items() for colour in colours),
]
AGE_BANDS = {"age_0_12": 0, "age_13_19": 13, "age_20_39": 20, "age_40_59": 40, "age_60_up": 60}
GROUPS = ("upper", "lower", "age", "facing")
LAST_ANIMAL = "n02655020"  # ImageNet numbers its animals first.

CCP = DataSource(
    "Clothing Co-Parsing", "Yang, Luo and Lin 2014", "Web photographs under their authors' rights"
)
UTKFACE = DataSource("UTKFace", "Zhang, Song and Qi 2017", "Non-commercial research only")
ALL_AGE = DataSource("All-Age-Faces", "Cheng et al. 2019", "No licence is stated")


def write_table(
    file: Path,
    sources: Iterable[DataSource],
    paths: Sequence[Path],
    splits: Sequence[str],
    labels: Columns,
    identities: Sequence[str] | None = None,
) -> None:
    columns = {"image": [path.absolute() for path in paths], "split": splits}
    if identities and any(identities):
        columns["identity"] = identities
    for name, values in labels.items():
        group, _, member = name.partition("_")
        heading = f"{group}={member}" if group in GROUPS else f"label:{name}"
        if not np.isnan(values).all():
            columns[heading] = np.where(np.isnan(values), "", np.where(values == 1, "1", "0"))
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="", encoding="utf-8") as stream:
        table = csv.writer(stream)
        table.writerows(["# data", source.name, source.credit, source.terms] for source in sources)
        table.writerows([list(columns), *zip(*columns.values(), strict=True)])


def link(folder: Path, paths: Iterable[Path]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, path in enumerate(paths):
        (folder / f"{number:06}{path.suffix.lower()}").hardlink_to(path)


def draw(path: Path) -> float:
    """Returns a number from 0 to 1 that depends on the file's name alone."""
    return int(hashlib.md5(path.name.encode()).hexdigest()[:6], 16) / 16**6


def any_of(*columns: np.ndarray) -> np.ndarray:
    stacked = np.stack(columns)
    return np.where((stacked == 1).any(0), 1, np.where((stacked == 0).all(0), 0, np.nan))


def positives_only(column: np.ndarray) -> np.ndarray:
    return np.where(column == 1, 1, np.nan)


def joined(parts: Sequence[LabelledCrops]) -> tuple[list[Path], list[str], Columns, list[str]]:
    """Returns the paths, splits, labels and identities of a training and a validation part."""
    labels = np.concatenate([part.labels for part in parts]).T
    return (
        [path for part in parts for path in part.paths],
        ["train"] * len(parts[0]) + ["val"] * len(parts[1]),
        dict(zip(parts[0].vocabulary.attributes, labels, strict=True)),
        [identity for part in parts for identity in part.identities],
    )


def more_from_market(own: Columns) -> Columns:
    more = {"child": own["ageyoung"], "senior": own["ageold"]}
    more["any_bag"] = any_of(own["backpack"], own["bag"], own["handbag"])
    for name in MORE_COLOURS:  # A garment that has one of Market's colours has no other.
        half = name.partition("_")[0]
        named = any_of(*(own[half + colour] for colour in MARKET_COLOURS[half]))
        more[name] = np.where(named == 1, 0, np.nan)
    return more


def more_from_peta(own: Columns) -> Columns:
    bags = positives_only(any_of(own["backpack"], own["bag"]))
    return {
        "child": own["personalless15"],
        "senior": own["personallarger60"],
        "any_bag": np.where(own["carryingnothing"] == 1, 0, bags),
        "glasses": positives_only(own["accessorysunglasses"]),
        "sunglasses": own["accessorysunglasses"],
        "jeans": own["lowerbodyjeans"],
        "suit": own["upperbodysuit"],
        "boots": own["footwearboots"],
        "scarf": own["accessorymuffler"],
        "logo": own["upperbodylogo"],
        "plaid": own["upperbodyplaid"],
        "stripes": any_of(own["upperbodythinstripes"], own["upperbodythickstripes"]),
        "plastic_bag": own["carryingplasticbags"],
        "luggage": any_of(own["carryingluggagecase"], own["carryingsuitcase"]),
        "bald": own["hairbald"],
        "gray_hair": any_of(own["hairgrey"], own["hairwhite"]),
    }


def more_from_pa100k(own: Columns) -> Columns:
    return {
        "child": own["ageless18"],
        "senior": own["ageover60"],
        "any_bag": any_of(own["backpack"], own["bag"], own["handbag"]),
        "glasses": own["glasses"],
        "boots": own["boots"],
        "logo": own["upperlogo"],
        "plaid": own["upperplaid"],
        "stripes": own["upperstride"],
        "long_coat": own["longcoat"],
    } | {f"facing_{side}": own[side] for side in ("front", "side", "back")}


def street_fashion(folder: Path, out: Path) -> None:
    """Clothing Co-Parsing lists the garments in each photo, whose sides are background."""
    names = scipy.io.loadmat(folder / "label_list.mat", simplify_cells=True)["label_list"]
    paths, outfits = [], []
    (out / "ccp").mkdir(parents=True)
    for photo in sorted(folder.glob("photos/*.jpg")):
        [file] = folder.glob(f"annotations/*/{photo.stem}.mat")
        tags = scipy.io.loadmat(file)
        outfits.append({names[n] for n in np.unique(tags.get("tags", tags.get("groundtruth")))})
        with Image.open(photo) as image:
            margin = max(image.width - int(0.45 * image.height), 0) // 2
            paths.append(out / "ccp" / photo.name)
            image.reduce(2, (margin, 0, image.width - margin, image.height)).save(
                paths[-1], quality=92
            )

    def wears(*garments: str) -> np.ndarray:
        return np.array([not outfit.isdisjoint(garments) for outfit in outfits], float)

    trousers = positives_only(wears("pants", "jeans", "shorts"))
    labels = {name: wears(name) for name in ("hat", "sunglasses", "boots", "scarf")} | {
        "glasses": wears("glasses", "sunglasses"),
        "any_bag": wears("bag", "purse"),
        "jeans": positives_only(wears("jeans")),
        "suit": positives_only(wears("suit")),
        "pants": np.where(wears("dress", "skirt"), 0, trousers),
        "short_lower": np.where(wears("shorts"), 1, np.where(wears("pants", "jeans"), 0, np.nan)),
    }
    splits = ["val" if draw(path) < 0.1 else "train" for path in paths]
    write_table(out / "ccp.csv", [CCP], paths, splits, labels)


def pedestrians(sets: Path, out: Path) -> None:
    further = {"market1501": more_from_market, "peta-train": more_from_peta}
    for name, more in (further | {"pa100k": more_from_pa100k}).items():
        parts = training_and_validation([read_data_set(sets / name)], 0.1, 0)
        paths, splits, own, identities = joined(parts)
        labels = {key: own[key] for key in MARKET + MORE_COLOURS if key in own}
        labels |= more({key.lower().replace("_", ""): column for key, column in own.items()})
        write_table(out / f"{name}.csv", parts[0].sources, paths, splits, labels, identities)
    street_fashion(sets / "ccp", out)
    photos = ("stanford40", "flickr8k-224", "idenprof", "har", "pennfudan", "hardhat", "capston2")
    link(out / "unlabelled/photos", (p for n in photos for p in images(sets / "cut" / n)))
    link(out / "unlabelled/cuhk03", images(sets / "cuhk03")[::2])
    faces = images(sets / "all-age-faces")[::30] + images(sets / "utkface")[::80]
    negatives(sets, out, faces)


def aged_faces(file: Path, source: DataSource, rows: list[tuple[Path, int, bool]]) -> None:
    """Each row has a path, an age and whether the face is labelled male."""
    paths, ages, male = zip(*rows, strict=True)
    bands = np.digitize(ages, list(AGE_BANDS.values())) - 1
    labels = {"male": np.where(np.array(ages) < 6, np.nan, male)}  # An infant's sex does not show.
    labels |= {name: (bands == band).astype(float) for band, name in enumerate(AGE_BANDS)}
    splits = [("test", "val", "train")[np.digitize(draw(path), (0.1, 0.16))] for path in paths]
    write_table(file, [source], paths, splits, labels)


def faces(sets: Path, out: Path) -> None:
    for name in ("celeba-hq", "celeba-aligned", "celeba-64-whole", "celeba-64-tight"):
        data = read_data_set(sets / name)
        validation = data.validation.take(np.arange(min(len(data.validation), 1500)))
        paths, splits, labels, _ = joined([data.train, validation])
        labels["male"][len(data.train) :] = np.nan  # Ordinary faces alone set its threshold.
        write_table(out / f"{name}.csv", data.train.sources, paths, splits, labels)

    named = [path for path in images(sets / "utkface") if path.name.count("_") == 3]
    digests = [hashlib.md5(path.read_bytes()).digest() for path in named]
    copies = Counter(digests)  # UTKFace repeats some faces under other labels.
    single = [path for path, digest in zip(named, digests, strict=True) if copies[digest] == 1]
    rows = [(p, int(p.name.split("_")[0]), p.name.split("_")[1] == "0") for p in single]
    aged_faces(out / "utkface.csv", UTKFACE, rows)
    rows = [(p, int(p.stem[6:]), int(p.stem[:5]) > 7380) for p in images(sets / "all-age-faces")]
    aged_faces(out / "all-age-faces.csv", ALL_AGE, rows)

    link(out / "unlabelled/photos", images(sets / "cut/faces"))
    people = images(sets / "market1501/bounding_box_train")[::30] + images(sets / "ccp/photos")[::8]
    negatives(sets, out, people)


def negatives(sets: Path, out: Path, other_subject: list[Path]) -> None:
    flickr = (sets / "mirflickr/no_person.txt").read_text().split()
    link(out / "negatives/flickr", (sets / "mirflickr" / name for name in flickr[:6000]))
    things = images(sets / "caltech101")
    without_people = (p for p in things if not p.parent.name.startswith(("Faces", "BACKGROUND")))
    link(out / "negatives/things", (path for path in without_people if draw(path) < 0.5))
    small = images(sets / "tiny-imagenet")
    link(out / "negatives/animals", [p for p in small if p.name[:9] <= LAST_ANIMAL][::5])
    scenes = images(sets / "cut/scenes") + images(sets / "cut/things")
    link(out / "negatives/scenes", scenes + other_subject)


def images(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    sets, out = map(Path, sys.argv[1:])
    pedestrians(sets, out / "pedestrian")
    faces(sets, out / "face")
