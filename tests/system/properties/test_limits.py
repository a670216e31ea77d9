"""Input past a reader's limit is refused before it is loaded: one child reads all under a cap."""

import json
import struct
import subprocess
import sys
import zlib

import pytest
import xlsxwriter
from PIL import Image
from system.properties.samples import encoded

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The cap needs Linux.")

CHILD = """
import json, resource, sys, warnings
from pathlib import Path
from dropnet import DropnetError
from dropnet.formats.box_files import read_boxes
from dropnet.images import decode
from dropnet.data import read_data_set
from dropnet.train.recipe import read_recipe

warnings.simplefilter("ignore")
in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 100 * 2**20,) * 2)
readers = {"image": decode, "data": read_data_set, "boxes": read_boxes, "recipe": read_recipe}
outcomes = {}
for path in Path(sys.argv[1]).iterdir():
    try:
        outcomes[path.name] = str(readers[path.name.partition("-")[0]](path).shape)
    except (DropnetError, MemoryError) as error:
        outcomes[path.name] = str(error)
print(json.dumps(outcomes))
"""
SIDE = 9000  # 81 million pixels
TOO_MANY = "over 80,000,000 pixels"


def claiming_to_be_huge(kind, marker, offset, layout):
    def write(path):
        file = bytearray(encoded(Image.new("RGB" if kind != "GIF" else "P", (64, 64)), kind))
        struct.pack_into(layout, file, file.index(marker) + offset, SIDE, SIDE)
        if kind == "PNG":
            struct.pack_into(">I", file, 29, zlib.crc32(file[12:29]))
        path.write_bytes(file)

    return write


def transparent_png(path):
    """Pillow's copy and the result take 60 MiB. Converting it whole would take over 130."""
    Image.new("RGBA", (3000, 3000)).save(path, compress_level=1)


def gigabyte_archive(path):
    with path.open("wb") as file:
        file.write(b"PK\3\4\xff\xfe")
        file.truncate(2**30)  # A hole, which takes no space.


def workbook_with(*cells):
    def write(path):
        with xlsxwriter.Workbook(path) as book:
            sheet = book.add_worksheet()
            for cell in cells:
                sheet.write(cell, "a.jpg")

    return write


def nested_entities(path):
    """It would expand to a thousand million words."""
    levels = "".join(f'<!ENTITY e{n} "{f"&e{n - 1};" * 10}">' for n in range(1, 10))
    path.write_text(f'<!DOCTYPE a [<!ENTITY e0 "word">{levels}]><annotation>&e9;</annotation>')


def many_categories(path):
    path.write_text("image,label:kind\n" + "".join(f"image-huge.jpg,k{n}\n" for n in range(8000)))


CASES = {
    "image-huge.jpg": (claiming_to_be_huge("JPEG", b"\xff\xc0", 5, ">HH"), TOO_MANY),
    "image-huge.png": (claiming_to_be_huge("PNG", b"IHDR", 4, ">II"), TOO_MANY),
    "image-huge.gif": (claiming_to_be_huge("GIF", b"GIF", 6, "<HH"), TOO_MANY),
    "image-huge.bmp": (claiming_to_be_huge("BMP", b"BM", 18, "<II"), TOO_MANY),
    # libwebp reserves its canvas as it opens, so here the cap speaks before our limit does.
    "image-huge.webp": (claiming_to_be_huge("WEBP", b"\x9d\x01\x2a", 3, "<HH"), "The image "),
    "image-huge.avif": (claiming_to_be_huge("AVIF", b"ispe", 8, ">II"), TOO_MANY),
    "image-huge.ppm": (lambda path: path.write_text(f"P6 {SIDE} {SIDE} 255 "), TOO_MANY),
    "image-long.jpg": (gigabyte_archive, "over 512 MiB"),
    "image-transparent.png": (transparent_png, "(3000, 3000, 3)"),
    "data-archive.zip": (gigabyte_archive, "not UTF-8"),
    "boxes-archive.zip": (gigabyte_archive, "not UTF-8"),
    "recipe-archive.zip": (gigabyte_archive, "no recipe"),
    "data-wide.xlsx": (workbook_with("A1", "XFD6200"), "spans over 10,000,000 cells"),
    "data-far.xlsx": (workbook_with("XFD1048576"), "spans over 10,000,000 cells"),
    "data-stray.xlsx": (workbook_with("A1", "CU1000000"), "spans over 10,000,000 cells"),
    "data-long.xml": (gigabyte_archive, "over 256 MiB"),
    "boxes-entities.xml": (nested_entities, "defines XML entities"),
    "data-categories.csv": (many_categories, "the limit is 300"),
    "data-cell.csv": (lambda path: path.write_text("a.jpg," + "7" * 200_000), "field limit"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    for name, (write, _) in CASES.items():
        write(folder / name)
    done = subprocess.run(
        [sys.executable, "-c", CHILD, folder], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", CASES)
def test_a_huge_input_needs_little_memory(name, outcomes):
    assert CASES[name][1] in outcomes[name]
