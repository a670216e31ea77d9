"""A small, sound file of each kind that dropnet reads, and the call that reads it."""

import io
import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xlsxwriter
from data.matlab_files import save_v73
from PIL import Image
from scipy.io import savemat
from support import FACES, as_batches
from system.properties.seeded import new_folder

from dropnet import DropnetError
from dropnet.data import read_data_set
from dropnet.data.public.reid import MARKET
from dropnet.formats.box_files import match, read_boxes
from dropnet.images import decode
from dropnet.results import Reason, Result, Track, json_lines
from dropnet.search.gallery import place_of
from dropnet.search.query import Condition, Query
from dropnet.search.ranking import rank
from dropnet.search.reading import read_blocks
from dropnet.search.sources import find_start, path_of
from dropnet.tagging.layout import ResultLayout
from dropnet.tagging.resuming import open_result_file
from dropnet.train.recipe import read_recipe

IMAGES = ["1.jpg", "2.jpg", "3.jpg"]
TABLE = [
    ["image", "person_id", "hat", "upper", "view=front", "split"],
    ["1.jpg", 7, 1, "red", "yes", "train"],
    ["C:\\work\\2.jpg", 7, 0, "", "no", "train"],
    ["3.jpg", 8, "", "light blue", "no", "val"],
]
RECIPE = """subject = "face"
attributes = ["hat", "bag"]
input_size = { height = 96, width = 96 }
epochs = 3
[loss]
target = { hat = 0.25 }
[teacher]
optimiser = { learning_rate = 1e-3, steps = [1, 2] }
"""
PLACE = {"box": [1, 2, 30, 40], "box_id": "7", "frame": 3, "time": 0.5, "track": Track(1, 0, 2, 9)}
RESULTS = [
    Result("1.jpg", ["hat"], [1, 0], {"hat": 0.75, "bag": 0.125}, **PLACE),
    Result("2.jpg", error=Reason("unreadable_image", 'It is "cut off".')),
    Result("3.jpg", ["hat", "bag"], [1, 1], {"hat": 0.5, "bag": 1.0}),
]


def touch(folder, *names):
    for path in (folder / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def workbook(rows):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"in_memory": True, "strings_to_formulas": False}) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)
    return file.getvalue()


def write_results(path, attributes, results):
    with open_result_file(
        path, ResultLayout(tuple(attributes), has_boxes=True), {"job": 1}
    ) as file:
        file.add(file.encode(as_batches(results, attributes)))
    return path


def boxes_in(path):
    images = [str(path.with_name(name)) for name in IMAGES]
    listing = read_boxes(path, subject="person")
    if any("has a frame 0" in note for note in listing.notes):
        raise DropnetError(
            "One line renumbers every frame. That is documented, and it is reported."
        )
    found = match(listing, images, [path.parent]).boxes
    return {(Path(at).name, box.placed(640, 480)) for at, boxes in found.items() for box in boxes}


def labels_in(path):
    data = read_data_set(path.parent if path.suffix == ".mat" else path)
    facts = set()
    for part in filter(None, (data.train, data.validation, data.test)):
        assert part.labels.shape == (len(part.identities), len(part.vocabulary.attributes))
        assert np.isin(np.nan_to_num(part.labels), (0, 1)).all()
        for row, column in np.argwhere(~np.isnan(part.labels)):
            label = part.vocabulary.attributes[column], int(part.labels[row, column])
            facts.add((part.paths[row].name, label))
    return facts


def scores_in(path):
    found = rank(
        read_blocks(path, ["hat"]),
        Query((Condition(("hat",)),)),
        lambda block, rows: block.records(rows),
    )
    assert ((found.scores >= 0) & (found.scores <= 1)).all()
    start = find_start(path, [result.source for result in found.best])
    for result in found.best:
        assert len(result.box or "1234") == 4
        path_of(result.source, start), place_of(result), result.summary(), json_lines([result])
    return {(result.source, score) for result in found.best for score in result.scores.items()}


def pixels_in(path):
    pixels = decode(path)
    assert (pixels.dtype, pixels.shape[2:]) == (np.uint8, (3,))
    return {(pixels.shape, zlib.crc32(pixels.tobytes()))}


def settings_in(path):
    recipe = read_recipe(path)
    return {(name, getattr(recipe, name)) for name in ("subject", "epochs", "input_size")}


class Sample(NamedTuple):
    content: object  # text, results, or a function that returns bytes
    read: Callable[[Path], set]  # gives facts, each a pair of its subject and what is said of it
    record: bytes = b""  # is only in the one line that describes 2.jpg
    sealed: bool = False  # whether checksums cover all that it says
    closed: bool = False  # whether a reader can tell that its end is missing


def make(name, folder: Path):
    """Writes the sample, with what it names. Returns its path."""
    for place in ("", "img_align_celeba/", "PETA/", "train/n000002/", "data/"):
        touch(folder, *(place + image for image in IMAGES))
    if name.startswith("market"):
        touch(folder, *(f"bounding_box_train/000{number}_c1s1_1.jpg" for number in (1, 2, 3)))
    path, content = folder / name.rpartition("/")[2], SAMPLES[name].content
    if content is RESULTS:
        return write_results(path, ("hat", "bag"), content)
    path.write_bytes(content() if callable(content) else content.encode())
    return path


def _picture(kind, mode="RGB", **options):
    def content():
        image = Image.open(FACES[0]).resize((24, 32)).convert(mode)
        image.getexif()[0x0112] = 6
        return encoded(image, kind, exif=image.getexif().tobytes(), **options)

    return Sample(content, pixels_in, closed=True)


def _matlab(variables, *, compressed):
    def content():
        savemat(file := io.BytesIO(), variables, do_compression=compressed)
        return b"MATLAB 5.0".ljust(116) + file.getvalue()[116:]  # without the time of writing

    return Sample(content, labels_in, sealed=compressed, closed=True)


def _matlab_hdf5(variables):
    def content():
        with new_folder() as folder:
            save_v73(folder / "a.mat", variables)
            return (folder / "a.mat").read_bytes()

    return Sample(content, labels_in, closed=True)


def _lines(start, line, end="", between="\n"):
    """A file with a line for each image. `line` has @ for the image's number, and % for 0 or 1."""
    lines = (line.replace("@", str(n)).replace("%", str(n % 2)) for n in (1, 2, 3))
    return start + between.join(lines) + "\n" + end


_CSV = "# data,Set,Us,Free\n" + "".join(",".join(map(str, row)) + "\n" for row in TABLE)
_COCO = _lines(
    json.dumps(
        {
            "images": [
                {"id": n, "file_name": f"{n}.jpg", "width": 640, "height": 480} for n in (1, 2, 3)
            ]
        }
    )[:-1]
    + ', "annotations": [\n',
    '{"image_id": @, "category_id": 1, "bbox": [@0.5, 2, 30, 40], "area": 9}',
    "]}",
    ",\n",
)
_CVAT = '<image name="@.jpg" width="640" height="480">{}</image>'
_BOX = '<box label="person" xtl="@0.5" ytl="2" xbr="70" ybr="90"/>'
_TAG = '<tag label="seen"><attribute name="hat">%</attribute></tag>'
_EDGES = "<xmin>@0</xmin><ymin>2</ymin><xmax>70</xmax><ymax>90</ymax>"
_VOC = f"<object><name>person</name><bndbox>{_EDGES}</bndbox></object>"
_TASK = (
    '{"data": {"image": "/data/upload/@.jpg"}, "annotations": [{"result": '
    '[{"from_name": "hat", "type": "choices", "value": {"choices": ["%"]}}]}]}'
)
_PEOPLE = {field: np.array([1, 2, 1]) for field, _ in MARKET.fields.values()}
_PEOPLE["image_index"] = np.array(["0001", "0002", "0003"], object)
_MARKET = {MARKET.variable: {"train": _PEOPLE, "test": _PEOPLE}}
_PA100K = {"attributes": np.array(["Hat", "Trousers", "Skirt&Dress"], object)}
for _part in ("train", "val", "test"):
    _PA100K[f"{_part}_images_name"] = np.array(IMAGES, object)
    _PA100K[f"{_part}_label"] = np.eye(3)

SAMPLES = {
    "labels.csv": Sample(_CSV, labels_in, b"2.jpg"),
    "labels.xlsx": Sample(lambda: workbook(TABLE), labels_in, sealed=True, closed=True),
    "paddle.txt": Sample(_lines("", "@.jpg\t0,%,1"), labels_in, b"2.jpg"),
    "list_attr_celeba.txt": Sample(_lines("3\nMale Bald\n", "@.jpg  1 -1"), labels_in, b"2.jpg"),
    "upar.csv": Sample(
        _lines("# image,Age-Adult,Age-Old,Gender-Female\n", "PETA/@.jpg,1,0,%"), labels_in, b"2.jpg"
    ),
    "maad.csv": Sample(
        _lines("Filename,Identity,Male,Bald\n", "n000002/@.jpg,2,-1,%"), labels_in, b"2.jpg"
    ),
    "tasks.json": Sample(_lines("[\n", _TASK, "]", ",\n"), labels_in, b"2.jpg", closed=True),
    "tags.xml": Sample(
        _lines("<annotations>\n", _CVAT.format(_TAG), "</annotations>"),
        labels_in,
        b"2.jpg",
        closed=True,
    ),
    "market_attribute.mat": _matlab(_MARKET, compressed=True),
    "annotation.mat": _matlab(_PA100K, compressed=True),
    "plain/annotation.mat": _matlab(_PA100K, compressed=False),
    "hdf5/annotation.mat": _matlab_hdf5(_PA100K),
    "recipe.toml": Sample(RECIPE, settings_in),
    "coco.json": Sample(_COCO, boxes_in, b"20.5", closed=True),
    "cvat.xml": Sample(
        _lines("<annotations>\n", _CVAT.format(_BOX), "</annotations>"),
        boxes_in,
        b"2.jpg",
        closed=True,
    ),
    "1.xml": Sample(
        _lines("<annotation>\n", _VOC, "</annotation>"), boxes_in, b">20<", closed=True
    ),
    "boxes.csv": Sample(
        _lines("source,x1,y1,x2,y2,class\n", "@.jpg,@.5,2,30,40,person"), boxes_in, b"2.jpg"
    ),
    "mot.txt": Sample(_lines("", "@,@,@0,4.5,30,40,1,1,0.8"), boxes_in, b"2,2,"),
    "1.txt": Sample(_lines("", "0 0.@1 0.5 0.15 0.5 0.9"), boxes_in, b"0.21"),
    "results.jsonl": Sample(RESULTS, scores_in, b"2.jpg"),
    "results.csv": Sample(RESULTS, scores_in, b"2.jpg"),
    "results.parquet": Sample(RESULTS, scores_in, closed=True),
    "plain.jpg": Sample(
        lambda: encoded(Image.open(FACES[0]).resize((24, 32)), "JPEG"), pixels_in, closed=True
    ),
    "progressive.jpg": _picture("JPEG", progressive=True),
    "a.png": _picture("PNG", "RGBA"),
    "a.gif": _picture("GIF", "P"),
    "a.tiff": _picture("TIFF", "L"),
    "a.bmp": _picture("BMP", "P"),
    "a.ppm": _picture("PPM", "L"),
    "a.webp": _picture("WEBP"),
}
