"""Prepares the label tables and the folders on which the shipped models train.

    python train/prepare_data.py SETS OUT [pedestrian|face]

SETS holds the public sets, and docs/models.md lists them. OUT/pedestrian and OUT/face each get a
label table for every labelled set, a folder `unlabelled` and a folder `negatives`. The tables give
all sets one vocabulary, and they fix which crops are held out. The folders `val` and `test` hold
what comes from held-out photographs.
"""

import csv
import hashlib
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import scipy.io
from gate_labels import by_face, cut_or_covered
from photographs import Finder, Photograph, draw, images, part_of, save
from PIL import Image

from dropnet.arrays import Floats
from dropnet.data import LabelledCrops, read_data_set
from dropnet.data.split import training_and_validation
from dropnet.data.table.grid import credit_row
from dropnet.images import decode
from dropnet.images.boxes import intersections
from dropnet.model.spec import DataSource

Columns = dict[str, np.ndarray]  # labels by attribute: 1, 0, or NaN for unknown
FaceRow = tuple[Path, int, int, bool]  # the least and the most age, and whether it is labelled male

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
GATES = ("head_visible", "legs_visible")
OF_THE_TORSO = ("female", "short_sleeves", "backpack", "suit", "upper_")
AGE_BANDS = {"age_0_12": 0, "age_13_19": 13, "age_20_39": 20, "age_40_59": 40, "age_60_up": 60}
GROUPS = ("upper", "lower", "age", "facing")
LAST_ANIMAL = "n02655020"  # ImageNet numbers its animals first.

CCP = DataSource(
    "Clothing Co-Parsing", "Yang, Luo and Lin 2014", "Web photographs under their authors' rights"
)
PHOTOS = DataSource(
    "People in photographs",
    "Stanford 40 Actions (Yao et al. 2011), Capston2 (siwookim, on Roboflow), and a public set of "
    "building sites",
    "Research only; web photographs are under their authors' rights",
    labelled_by="YOLOX-Nano and YuNet",
)
HARD_HATS = DataSource(
    "Hard hat workers", "A public set of building sites", "Web photographs; research only"
)
UTKFACE = DataSource("UTKFace", "Zhang, Song and Qi 2017", "Non-commercial research only")
FAIRFACE = DataSource("FairFace", "Kärkkäinen and Joo 2021", "CC BY 4.0")
MASKS = DataSource("Face Mask Detection", "Chandrika Deb 2020", "Web photographs; research only")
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
        table.writerows(map(credit_row, sources))
        table.writerows([list(columns), *zip(*columns.values(), strict=True)])


def link(folder: Path, paths: Iterable[Path]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, path in enumerate(paths):
        (folder / f"{number:06}{path.suffix.lower()}").hardlink_to(path)


def negatives_of(out: Path, part: str, kind: str) -> Path:
    return out / ("negatives" if part == "train" else part) / kind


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
        "sunglasses": own["accessorysunglasses"],
        "jeans": own["lowerbodyjeans"],
        "suit": own["upperbodysuit"],
        "logo": own["upperbodylogo"],
        "stripes": any_of(own["upperbodythinstripes"], own["upperbodythickstripes"]),
        "gray_hair": any_of(own["hairgrey"], own["hairwhite"]),
    }


def more_from_pa100k(own: Columns) -> Columns:
    return {
        "child": own["ageless18"],
        "senior": own["ageover60"],
        "any_bag": any_of(own["backpack"], own["bag"], own["handbag"]),
        "glasses": own["glasses"],
        "logo": own["upperlogo"],
        "stripes": own["upperstride"],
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
    skirt = wears("dress", "skirt") > wears("pants", "jeans", "shorts")
    # Jeans are often listed as pants, and a suit as a blazer, so those are no negatives.
    no_jeans = np.where(skirt | (wears("leggings") > wears("pants", "shorts")), 0, np.nan)
    no_suit = np.where(wears("blazer", "jacket", "coat", "vest") > skirt, np.nan, 0)
    labels = {name: wears(name) for name in ("hat", "sunglasses")} | {
        "glasses": wears("glasses", "sunglasses"),
        "helmet": wears(),
        "any_bag": wears("bag", "purse"),
        "jeans": np.where(wears("jeans"), 1, no_jeans),
        "suit": np.where(wears("suit"), 1, no_suit),
        "pants": np.where(wears("dress", "skirt"), 0, trousers),
        "short_lower": np.where(wears("shorts"), 1, np.where(wears("pants", "jeans"), 0, np.nan)),
    }
    splits = [("val", "test", "train")[np.digitize(draw(path.name), (0.1, 0.3))] for path in paths]
    write_table(out / "ccp.csv", [CCP], paths, splits, labels)


def labelled_boxes(photo: Photograph) -> Floats | None:
    """The people in a photograph of a set that has YOLO's label files."""
    file = photo.path.parents[1] / "labels" / f"{photo.path.stem}.txt"
    if not file.exists():
        return None
    rows = [line.split()[1:] for line in file.read_text().splitlines()]
    if any(len(row) != 4 for row in rows):  # outlines
        return None
    centres, sizes = np.hsplit(np.array(rows, float).reshape(-1, 4), 2)
    return np.hstack([centres - sizes / 2, centres + sizes / 2]) * np.tile(photo.size, 2)


def areas(xyxy: Floats) -> Floats:
    return (xyxy[:, 2:] - xyxy[:, :2]).prod(axis=1)


def people_in(photo: Photograph) -> Floats:
    """The boxes that `--detect` finds, without small ones, or those that the labels deny."""
    xyxy, confidence = photo.found
    xyxy = xyxy[(confidence >= photo.detector.min_confidence) & (xyxy[:, 3] - xyxy[:, 1] >= 48)]
    if (known := labelled_boxes(photo)) is None:
        return xyxy
    shared = intersections(xyxy, known)
    return xyxy[(shared > 0.5 * (areas(xyxy)[:, None] + areas(known) - shared)).any(axis=1)]


def wears_a_helmet(photo: Photograph, box: Floats) -> float:
    """By the one labelled head at the top of the box, in a set with Pascal VOC's label files."""
    file, worn = photo.path.parents[1] / "annotations" / f"{photo.path.stem}.xml", []
    for head in ElementTree.parse(file).iter("object"):
        x1, y1, x2, y2 = (float(edge.text) for edge in head.find("bndbox"))
        x, y = (((x1 + x2) / 2, (y1 + y2) / 2) - box[:2]) / (box[2:] - box[:2])
        if 0 < x < 1 and 0 < y < 0.4 and head.findtext("name") != "person":
            worn.append(head.findtext("name") == "helmet")
    return worn[0] if len(worn) == 1 else np.nan


def shows_several(photo: Photograph) -> bool:
    """Whether it is a scene of several people, and no loose crop of the largest."""
    sizes = np.sort(areas(people_in(photo))) / np.prod(photo.size)
    return len(sizes) > 1 and sizes[-1] < 0.4 and (sizes[-1] < 0.2 or sizes[-2] > sizes[-1] / 2)


def shows_from_afar(photo: Photograph) -> bool:
    return 0 < areas(people_in(photo)).max(initial=0) < 0.15 * np.prod(photo.size)


def empty_region(photo: Photograph) -> Floats | None:
    """An upright box that touches nothing that could be a person."""
    draws, (width, height) = np.random.default_rng(int(draw(photo.path.name) * 2**24)), photo.size
    for _ in range(5):
        tall = draws.uniform(0.25, 0.8) * min(height, 2 * width)
        x, y = draws.random(2) * (width - tall / 2, height - tall)
        if not intersections(
            box := np.array([[x, y, x + tall / 2, y + tall]]), photo.found.xyxy
        ).any():
            return box[0]
    return None


def ordinary_photographs(finder: Finder, out: Path) -> None:
    """People in any pose, scenes of several people, and the things around them."""
    faces, rows, workers = finder.detector("face"), [], []
    for name in ("stanford40", "capston2", "hardhat"):
        paths = images(finder.sets / name)
        for number, photo in enumerate(finder.photographs("person", name, paths)):
            # A video's frames differ only in their numbers, and stay together.
            title = photo.path.name.partition(".rf.")[0]
            video = re.match(r"(youtube|frame|standing|opencv|output|IMG|clip)", title)
            part, stem = "train" if video else part_of(title), f"{name}-{number}"
            for index, box in enumerate(people_in(photo)[:4]):
                folder = out / ("unlabelled" if part == "train" else part) / "people"
                file = save(folder / f"{stem}-{index}.jpg", photo.crop(box))
                if (gates := by_face(decode(file), faces))[0] == 1:
                    rows.append((file, part, stem, *gates))
                if name == "hardhat" and not np.isnan(helmet := wears_a_helmet(photo, box)):
                    workers.append((file, part, stem, helmet))
            if shows_several(photo) or (part == "train" and shows_from_afar(photo)):
                save(negatives_of(out, part, "scenes") / f"{stem}.jpg", photo.pixels)
            if number % 2 and (box := empty_region(photo)) is not None:
                save(negatives_of(out, part, "things") / f"{stem}.jpg", photo.crop(box))
    paths, splits, identities, *gates = zip(*rows, strict=True)
    labels = dict(zip(GATES, np.array(gates, float), strict=True))
    write_table(out / "photos.csv", [PHOTOS], paths, splits, labels, identities)
    paths, splits, identities, helmets = zip(*workers, strict=True)
    labels = {"helmet": np.array(helmets, float)}
    write_table(out / "helmets.csv", [HARD_HATS], paths, splits, labels, identities)
    streets = finder.sets / "pennfudan/data/PennFudanPed"
    notes = sorted(streets.glob("Annotation/*.txt"))
    crowded = (note.stem for note in notes if note.read_text().count("Bounding box") > 1)
    link(out / "test/streets", (streets / f"PNGImages/{stem}.png" for stem in crowded))


def without_people(finder: Finder, out: Path) -> None:
    """Photographs without people, and the boxes in which the detector sees a person there."""
    sets, names = finder.sets, (finder.sets / "mirflickr/no_person.txt").read_text().split()
    flickr = [sets / "mirflickr" / name for name in names]
    tags = (sets / f"mirflickr/annotations/{tag}.txt" for tag in ("dog", "bird"))
    pets = {f"im{number}.jpg" for file in tags for number in file.read_text().split()}
    # Earlier weights trained on the first 6,000, so none of those is held out.
    parts = {p: part_of(p.name) if at >= 6000 else "train" for at, p in enumerate(flickr)}
    for part in ("train", "val", "test"):
        own = [path for path in flickr if parts[path] == part]
        others = [path for path in own if path.name not in pets]
        # They are easy, and all of them would leave the hard negatives few draws.
        link(negatives_of(out, part, "flickr"), others[:: 3 if part == "train" else 1])
        link(negatives_of(out, part, "pets"), (p for p in own if p.name in pets))
    small = [p for p in images(sets / "tiny-imagenet") if p.name[:9] <= LAST_ANIMAL]
    link(out / "negatives/animals", small[::12])
    link(
        out / "test/animals",
        (p for p in images(sets / "imagenet-samples") if p.name[:9] <= LAST_ANIMAL),
    )
    faces = finder.detector("face")
    for photo in finder.photographs("person", "mirflickr", flickr[2000:]):
        part, (xyxy, confidence) = parts[photo.path], photo.found
        least = 0.1 if part == "train" else 0.3  # Few boxes pass the default of 0.5.
        for index, box in enumerate(
            xyxy[(confidence >= least) & (xyxy[:, 3] - xyxy[:, 1] >= 32)][:2]
        ):
            crop = photo.crop(box)
            if not len(faces.network(crop, faces.min_confidence).xyxy):  # Some people have no tag.
                save(
                    negatives_of(out, part, "false-boxes") / f"{photo.path.stem}-{index}.jpg", crop
                )


def hidden_parts(out: Path, tables: Sequence[str], covers: Sequence[Path], count: int) -> None:
    """Cuts and covers whole people. In training, they keep the labels of their torso."""
    sets = [read_data_set(out / f"{name}.csv") for name in tables]
    parts = training_and_validation(sets, 0.1, 0)
    paths, splits, labels, identities = joined(parts)
    draws = np.random.default_rng(0)
    # A set of few people and many crops must not fill the table.
    people = np.concatenate([parts[0].people(), len(paths) + parts[1].people()])
    weights = np.bincount(people)[people] ** -0.5
    rows = np.sort(draws.choice(len(paths), count, p=weights / weights.sum()))
    files, gates = [], []
    for number, row in enumerate(rows):
        cover = decode(covers[draws.integers(len(covers))])
        view, shown = cut_or_covered(decode(paths[row]), cover, draws)
        files.append(save(out / f"cut/{number:05}.jpg", view))
        gates.append(shown)
    splits, identities = ([values[row] for row in rows] for values in (splits, identities))
    kept = {
        name: np.where(np.equal(splits, "train"), values[rows], np.nan)
        for name, values in labels.items()
        if name.startswith(OF_THE_TORSO)
    }
    kept |= zip(GATES, np.transpose(gates), strict=True)
    write_table(out / "cut.csv", parts[0].sources, files, splits, kept, identities)


def surveillance_table(
    folder: Path, more: Callable[[Columns], Columns], out: Path, held_out: float = 0.1
) -> None:
    parts = training_and_validation([read_data_set(folder)], held_out, 0)
    paths, splits, own, identities = joined(parts)
    labels = {key: own[key] for key in MARKET + MORE_COLOURS if key in own}
    labels["helmet"] = np.zeros(len(paths))  # Their hats are caps, which teach the difference.
    labels |= more({key.lower().replace("_", ""): column for key, column in own.items()})
    write_table(out / f"{folder.name}.csv", parts[0].sources, paths, splits, labels, identities)


def pedestrians(finder: Finder, out: Path) -> None:
    further = {"market1501": more_from_market, "peta-train": more_from_peta}
    for name, more in (further | {"pa100k": more_from_pa100k}).items():
        surveillance_table(finder.sets / name, more, out)
    street_fashion(finder.sets / "ccp", out)
    ordinary_photographs(finder, out)
    without_people(finder, out)
    hidden_parts(out, [*further, "pa100k", "ccp"], images(out / "negatives/things"), 12_000)


def sex_and_age(rows: Sequence[FaceRow]) -> Columns:
    _, least, most, male = zip(*rows, strict=True)
    first, last = (np.digitize(ages, list(AGE_BANDS.values())) - 1 for ages in (least, most))
    labels = {"male": np.where(np.array(most) < 6, np.nan, male)}  # An infant's sex does not show.
    for band, name in enumerate(AGE_BANDS):
        possible = (first <= band) & (band <= last)
        labels[name] = np.where(possible & (first < last), np.nan, possible)
    return labels


def face_table(file: Path, source: DataSource, rows: list[FaceRow], splits: Sequence[str]) -> None:
    labels = sex_and_age(rows) | {"mask": np.zeros(len(rows))}
    write_table(file, [source], [path for path, *_ in rows], splits, labels)


def random_splits(paths: Iterable[Path]) -> list[str]:
    return [("test", "val", "train")[np.digitize(draw(path.name), (0.1, 0.16))] for path in paths]


def aged_faces(file: Path, source: DataSource, rows: list[tuple[Path, int, bool]]) -> None:
    ranged = [(path, age, age, male) for path, age, male in rows]
    face_table(file, source, ranged, random_splits(path for path, *_ in rows))


def fairface(folder: Path) -> tuple[list[FaceRow], list[str]]:
    """Returns its rows and their splits. Its own validation part is the test."""
    rows, splits = [], []
    for part in ("train", "val"):
        with (folder / f"fairface_label_{part}.csv").open() as file:
            for row in csv.DictReader(file):
                ages = [*map(int, re.findall(r"\d+", row["age"]))]
                if ages == [10, 19] and part == "train":
                    ages = [13, 19]  # Most are. Left unknown, the set would teach "no teenagers".
                rows.append((folder / row["file"], ages[0], ages[-1], row["gender"] == "Male"))
                held_out = draw(row["file"]) < 0.08
                splits.append("test" if part == "val" else "val" if held_out else "train")
    return rows, splits


def faces(finder: Finder, out: Path) -> None:
    sets = finder.sets
    for name in ("celeba-hq", "celeba-aligned", "celeba-64-whole", "celeba-64-tight"):
        data = read_data_set(sets / name)
        training = data.train.take(np.arange(min(len(data.train), 12_000)))
        validation = data.validation.take(np.arange(min(len(data.validation), 1500)))
        paths, splits, labels, _ = joined([training, validation])
        labels["male"][len(training) :] = np.nan  # Ordinary faces alone set its threshold.
        labels["mask"] = np.zeros(len(paths))
        write_table(out / f"{name}.csv", training.sources, paths, splits, labels)

    face_table(out / "fairface.csv", FAIRFACE, *fairface(sets / "fairface"))
    paths = [*{hashlib.md5(p.read_bytes()).digest(): p for p in images(sets / "masks")}.values()]
    labels = {"mask": np.array([path.parent.name == "with_mask" for path in paths], float)}
    write_table(out / "masks.csv", [MASKS], paths, random_splits(paths), labels)

    named = [path for path in images(sets / "utkface") if path.name.count("_") == 3]
    digests = [hashlib.md5(path.read_bytes()).digest() for path in named]
    copies = Counter(digests)  # UTKFace repeats some faces under other labels.
    single = [path for path, digest in zip(named, digests, strict=True) if copies[digest] == 1]
    rows = [(p, int(p.name.split("_")[0]), p.name.split("_")[1] == "0") for p in single]
    aged_faces(out / "utkface.csv", UTKFACE, rows)
    rows = [(p, int(p.stem[6:]), int(p.stem[:5]) > 7380) for p in images(sets / "all-age-faces")]
    aged_faces(out / "all-age-faces.csv", ALL_AGE, rows)

    for photo in finder.photographs("face", "stanford40", images(sets / "stanford40")[::2]):
        xyxy, confidence = photo.found
        clear = (confidence >= photo.detector.min_confidence) & (xyxy[:, 3] - xyxy[:, 1] >= 34)
        for index, box in enumerate(xyxy[clear]):
            save(out / f"unlabelled/photos/{photo.path.stem}-{index}.jpg", photo.crop(box))
    people = images(sets / "market1501/bounding_box_train")[::30] + images(sets / "ccp/photos")[::8]
    link(out / "negatives/people", people)
    without_people(finder, out)


if __name__ == "__main__":
    subjects = {"pedestrian": pedestrians, "face": faces}
    if len(sys.argv) < 3 or not {*sys.argv[3:]} <= {*subjects}:
        sys.exit(__doc__)
    sets, out = map(Path, sys.argv[1:3])
    for name in sys.argv[3:] or subjects:
        if (out / name).exists():
            sys.exit(f"{out / name} exists. Delete it, or choose another folder.")
        subjects[name](Finder(sets, out / "detections"), out / name)
