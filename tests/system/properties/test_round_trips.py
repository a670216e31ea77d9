"""What is written as another program or a person would write it is read back as it was meant."""

import csv
import io
import json
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scipy.io import savemat
from system.properties.samples import encoded, touch, workbook, write_results
from system.properties.seeded import new_folder, seeded

from dropnet import images
from dropnet.data import read_data_set
from dropnet.data.public.reid import DUKE, MARKET
from dropnet.formats.box_files import read_boxes
from dropnet.results import Result
from dropnet.search.query import Condition, Query
from dropnet.search.ranking import rank
from dropnet.search.reading import read_blocks
from dropnet.train.recipe import read_recipe

AWKWARD = st.text("aZ7é写 ,;|'\"=#-.", max_size=6)
SPELLINGS = [("1", "0"), ("1", "-1"), ("Yes", "no"), ("TRUE", "FALSE"), ("1.0", "0.0"), (1, 0)]


@st.composite
def text_savers(draw, separators=",;\t"):
    """A function from rows to a file's bytes, in one of the ways in which CSV is saved."""
    separator, end = draw(st.sampled_from(separators)), draw(st.sampled_from(["\n", "\r\n", "\r"]))
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig"]))

    def save(rows):
        text = io.StringIO()
        csv.writer(text, delimiter=separator, lineterminator=end, quoting=quoting).writerows(rows)
        return text.getvalue().encode(encoding)

    return save


@seeded(30)
@given(
    st.lists(
        st.tuples(AWKWARD, st.integers(0, 3), *[st.sampled_from([1, 0, None])] * 2),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from(SPELLINGS),
    st.sampled_from(["", "n/a", "?"]),
    st.sampled_from([[], [["My labels"], []]]),
    st.just(workbook) | text_savers(",;\t|"),
)
def test_a_label_table_gives_its_labels(crops, spelling, unknown, title, save):
    crops = [("", 0, 1, 1), *crops]  # An attribute needs one known label.
    names = [f"{number}{crop[0]}.jpg" for number, crop in enumerate(crops)]
    cell = {1: spelling[0], 0: spelling[1], None: unknown}
    rows = [
        [name, person, cell[hat], {1: "Red", 0: "none", None: unknown}[red]]
        for name, (_, person, hat, red) in zip(names, crops, strict=True)
    ]
    with new_folder() as folder:
        touch(folder, *names)
        path = folder / ("t.xlsx" if save is workbook else "t.csv")
        path.write_bytes(save([*title, ["image", "person_id", "hat", "top"], *rows]))
        read = read_data_set(path).train
    assert read.vocabulary.attributes == ("hat", "top_red")
    assert [path.name for path in read.paths] == names
    assert read.identities == [str(crop[1]) for crop in crops]
    np.testing.assert_array_equal(read.labels, np.array([crop[2:] for crop in crops], float))


# Each writes a public layout for people 1, 2, ... who have a hat or not. It returns the path to
# give, each person's image, and the hat's name there.


def table_layout(file, header, image, row, attribute, *, under=""):
    def write(folder, hats):
        names = [image.format(number) for number in range(1, len(hats) + 1)]
        lines = [f"{name}{row[hat]}\n" for name, hat in zip(names, hats, strict=True)]
        (folder / file).write_text(header + "".join(lines))
        return folder / file, [under + name for name in names], attribute

    return write


def reid_layout(known):
    def write(folder, hats):
        people = [f"{number:04}" for number in range(1, len(hats) + 1)]
        part = {field: np.ones(len(hats)) for field, _ in known.fields.values()}
        part |= {"hat": np.add(hats, 1), "image_index": np.array(people, object)}
        savemat(folder / known.file_name, {known.variable: {"train": part, "test": part}})
        return folder, [f"bounding_box_train/{person}_c1s1_1.jpg" for person in people], "hat"

    return write


def pa100k(folder, hats):
    variables = {"attributes": np.array(["Hat", "Trousers", "Skirt&Dress"], object)}
    for part in ("train", "val", "test"):
        variables[f"{part}_images_name"] = np.array(
            [f"{part}{n}.jpg" for n in range(len(hats))], object
        )
        variables[f"{part}_label"] = np.array([[hat, 1, 0] for hat in hats])
    savemat(folder / "annotation.mat", variables)
    return folder, [f"data/train{number}.jpg" for number in range(len(hats))], "hat"


def peta(folder, hats):
    lower = "Trousers Jeans Suits Shorts HotPants Capri ShortSkirt LongSkirt"
    names = ["accessoryHat", "personalMale", "personalFemale"]
    names += [f"lowerBody{garment}" for garment in lower.split()]
    names += [f"upperBody{length}Sleeve" for length in ("Short", "No", "Long")]
    rows = [[n, n, 1, n, hat] + [0] * (len(names) - 1) for n, hat in enumerate(hats, start=1)]
    savemat(folder / "PETA.mat", {"peta": {"data": rows, "attribute": np.array(names, object)}})
    return folder, [f"images/{row[0]:05}.png" for row in rows], "hat"


def lfwa(folder, hats):
    names = [f"P{number}\\P{number}_0001.jpg" for number in range(len(hats) + 1)]
    labels = {"name": np.array(names, object), "label": [[1, hat] for hat in (*hats, 1)]}
    labels["AttrName"] = np.array(["Male", "Wearing_Hat"], object)
    savemat(folder / "lfw_att_40.mat", labels)
    parts = {"indices_img_train": np.arange(len(hats), 0, -1), "indices_img_test": len(names)}
    savemat(folder / "indices_train_test.mat", parts)
    return folder, ["lfw/" + name.replace("\\", "/") for name in names[:-1]], "wearing_hat"


LAYOUTS = {
    "celeba": table_layout(
        "list_attr_celeba.txt",
        "9\nMale Wearing_Hat\n",
        "{:06}.jpg",
        ["  1 -1", " -1  1"],
        "wearing_hat",
        under="img_align_celeba/",
    ),
    "maad": table_layout(
        "MAAD_Face.csv",
        "Filename,Identity,Male,Hat\n",
        "n{:06}/1.jpg",
        [",1,0,-1", ",1,-1,1"],
        "hat",
        under="train/",
    ),
    "upar": table_layout(
        "upar.csv", "# image,Age-Old,Accessory-Hat\n", "PETA/{}.png", [",1,0", ",0,1"], "hat"
    ),
    "paddle": table_layout("list.txt", "", "{}.jpg", ["\t1,0", "\t0,1"], "attribute_1"),
    "market": reid_layout(MARKET),
    "duke": reid_layout(DUKE),
    "pa100k": pa100k,
    "peta": peta,
    "lfwa": lfwa,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@seeded(6)
@given(st.lists(st.integers(0, 1), min_size=3, max_size=9), st.integers(0, 9))
def test_each_image_of_a_public_layout_keeps_its_label_when_one_is_missing(layout, hats, missing):
    with new_folder() as folder:
        path, names, attribute = LAYOUTS[layout](folder, hats)
        kept = {name: hats[row] for row, name in enumerate(names) if row != missing}
        touch(folder, *kept)
        crops = read_data_set(path).train
    labels = crops.labels[:, crops.vocabulary.attributes.index(attribute)]
    assert [str(path.relative_to(folder)) for path in crops.paths] == list(kept)
    assert labels.tolist() == list(kept.values())


@pytest.mark.parametrize("form", ["coco", "yolo", "mot", "csv"])
@seeded(10)
@given(
    st.lists(st.tuples(*[st.integers(0, 1900)] * 2, *[st.integers(20, 900)] * 2), min_size=1),
    st.sampled_from(["{}", "{:.1f}", "{:.3f}", "{:.6e}"]),
    text_savers(),
)
def test_a_box_file_gives_its_boxes_to_the_pixel(form, boxes, style, save):
    width, height = 2833, 2801
    corners = [(x, y, x + w, y + h) for x, y, w, h in boxes]
    if form == "coco":
        annotations = [{"image_id": 1, "bbox": box} for box in boxes]
        document = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": annotations}
        content = json.dumps(document).encode()
    elif form == "yolo":
        shares = [
            ((x + w / 2) / width, (y + h / 2) / height, w / width, h / height)
            for x, y, w, h in boxes
        ]
        content = "".join("0 {:g} {:g} {:g} {:g}\n".format(*row) for row in shares).encode()
    elif form == "mot":
        rows = (map(style.format, (x + 1, y + 1, w, h)) for x, y, w, h in boxes)
        content = save([1, -1, *row, 0.9, -1, -1, -1] for row in rows)
    else:
        rows = (["a.jpg", *map(style.format, box)] for box in corners)
        content = save([["source", "x1", "y1", "x2", "y2"], *rows])
    with new_folder() as folder:
        path = folder / ("a.json" if form == "coco" else "a.txt")
        path.write_bytes(content)
        (listed,) = read_boxes(path).boxes.values()
    assert [box.placed(width, height) for box in listed] == corners


@seeded(15)
@given(
    AWKWARD, st.integers(1, 999), st.floats(0, 1), st.none() | st.integers(1, 999), st.booleans()
)
def test_a_recipe_gives_its_settings_under_the_options(about, epochs, lam, option, from_notepad):
    text = f"about = {json.dumps(about)}\nepochs = {epochs}  # so many\n[loss]\nlam = {lam}\n"
    with new_folder() as folder:
        saved = {"encoding": "utf-8-sig", "newline": "\r\n"} if from_notepad else {}
        (folder / "r.toml").write_text(text, **saved)
        recipe = read_recipe(folder / "r.toml", epochs=option)
    assert (recipe.about, recipe.epochs, recipe.loss.lam) == (about, option or epochs, lam)


@seeded(40)
@given(
    st.tuples(st.integers(1, 30), st.integers(1, 30)),
    st.sampled_from(["RGB", "RGBA", "L", "LA", "P"]),
    st.sampled_from(["PNG", "TIFF"]),
    st.integers(1, 8),
    st.sampled_from([7, 100, 2**20]),
)
def test_an_image_is_upright_and_on_white_in_bands_of_any_size(size, mode, kind, orientation, band):
    noise = np.random.default_rng(size).integers(0, 256, (*size, 4), np.uint8)
    stored = (
        Image.fromarray(noise).convert(mode)
        if mode != "P"
        else Image.fromarray(noise[..., :3]).convert("P")
    )
    stored.getexif()[0x0112] = orientation
    rgba = np.asarray(ImageOps.exif_transpose(stored).convert("RGBA")) / 255
    expected = 255 * (rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:])
    with patch.object(images, "_BAND_PIXELS", band):
        pixels = images.decode(encoded(stored, kind, exif=stored.getexif().tobytes()))
    np.testing.assert_allclose(pixels, expected, atol=1)


SCORES = st.sampled_from([0, 0.00001, 0.25, 0.5, 0.75, 1.0])


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@seeded(8)
@given(
    st.lists(st.tuples(AWKWARD, SCORES, SCORES), min_size=1, max_size=12),
    st.dictionaries(st.sampled_from(["hat", "bag"]), st.booleans()),
    st.none() | st.integers(1, 4),
)
def test_a_search_gives_what_sorting_the_records_gives(suffix, rows, query, limit):
    results = []
    for number, (name, hat, bag) in enumerate(rows):
        scores = {"hat": float(hat), "bag": float(bag)}
        tags = [name for name in scores if scores[name] >= 0.5]
        vector = [int(name in tags) for name in scores]
        results.append(Result(f"{name}\n{number}.jpg", tags, vector, scores))
    matches = [r for r in results if all((name in r.tags) == yes for name, yes in query.items())]
    matches.sort(key=lambda r: -np.prod([abs(r.scores[n] - (not yes)) for n, yes in query.items()]))
    with new_folder() as folder:
        blocks = read_blocks(
            write_results(folder / f"r.{suffix}", ("hat", "bag"), results), [*query]
        )
        conditions = Query(tuple(Condition((name,), yes) for name, yes in query.items()))
        found = rank(blocks, conditions, lambda block, rows: block.records(rows), limit)
    assert (found.best, found.matches) == (matches[:limit], len(matches))
