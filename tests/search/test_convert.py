import csv
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import supervision as sv
from msgspec.structs import replace
from PIL import ExifTags, Image
from support import PEOPLE

from dropnet.data import read_data_set
from dropnet.images import decode
from dropnet.results import Reason, Result, Track

FACE = [10, 5, 30, 15]
# What a photo tool might have saved. Ann's face is where ours is.
SIDECAR = """<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><!-- by hand -->
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
 <rdf:Description rdf:about="" xmlns:own="http://example.org/own/" own:Note="a&#xA;b &amp; é">
  <own:Box rdf:parseType="Resource"><own:Shelf>7</own:Shelf></own:Box>
 </rdf:Description>
 <rdf:Description rdf:about="" xmlns:dc="http://purl.org/dc/elements/1.1/"
   xmlns:digiKam="http://www.digikam.org/ns/1.0/"
   xmlns:mwg-rs="http://www.metadataworkinggroup.com/schemas/regions/"
   xmlns:stArea="http://ns.adobe.com/xmp/sType/Area#">
  <dc:subject><rdf:Bag><rdf:li>Rome</rdf:li><rdf:li>hat</rdf:li></rdf:Bag></dc:subject>
  <digiKam:TagsList><rdf:Seq><rdf:li>Places/Rome</rdf:li></rdf:Seq></digiKam:TagsList>
  <mwg-rs:Regions rdf:parseType="Resource"><mwg-rs:RegionList><rdf:Bag><rdf:li>
   <rdf:Description mwg-rs:Name="Ann" mwg-rs:Type="Face">
    <mwg-rs:Area stArea:x="0.2" stArea:y="0.2" stArea:w="0.1" stArea:h="0.1"/>
   </rdf:Description>
  </rdf:li></rdf:Bag></mwg-rs:RegionList></mwg-rs:Regions>
 </rdf:Description>
</rdf:RDF></x:xmpmeta>
<?xpacket end="w"?>"""


def face(source="a.jpg", box=FACE, smiling=1):
    return Result(source, ["smiling"] * smiling, [smiling], {"smiling": smiling * 0.9}, box=box)


def exiftool(*arguments):
    if not shutil.which("exiftool"):
        pytest.skip("ExifTool is not installed.")
    return subprocess.check_output(["exiftool", *arguments])


def read_xmp(path):
    (fields,) = json.loads(exiftool("-j", "-struct", "-xmp:all", "-validate", "-warning", path))
    assert "Warning" not in fields
    return fields


@pytest.fixture
def convert(write_results, run):
    Image.new("RGB", (100, 50), "red").save("a.jpg")

    def convert(results, to="xmp", *options, status=0, name="r.jsonl"):
        for file in Path().glob(f"{name}*"):
            file.unlink()
        names = next(list(result.scores) for result in results if result.scores)
        done = run("convert", write_results(name, results, {"own": names}), "--to", to, *options)
        assert done.returncode == status, done.stderr
        return done

    return convert


@pytest.mark.parametrize("name", ["r.jsonl", "r.csv", "r.parquet"])
def test_a_sidecar_has_keywords_and_regions_and_the_photograph_stays(name, convert):
    photo = Path("a.jpg").read_bytes()
    convert([face(), face(box=[50, 0, 100, 50], smiling=0)], name=name)
    fields = read_xmp("a.jpg.xmp")
    assert fields["HierarchicalSubject"] == ["dropnet|face|smiling"]
    assert fields["Subject"] == ["smiling"]
    assert fields["RegionInfo"]["AppliedToDimensions"] == {"W": 100, "H": 50, "Unit": "pixel"}
    first, second = fields["RegionInfo"]["RegionList"]
    area = {"X": 0.2, "Y": 0.2, "W": 0.2, "H": 0.2, "Unit": "normalized"}
    assert first == {"Area": area, "Type": "Face", "Description": "dropnet: smiling"}
    assert second["Area"]["X"] == 0.75
    assert Path("a.jpg").read_bytes() == photo


@pytest.mark.parametrize("suffix", ["jpg", "tif", "png", "webp", "avif", "heic"])
def test_a_region_lies_in_the_picture_as_it_is_stored(suffix, convert):
    pillow_heif.register_heif_opener()
    stored, results = np.zeros((64, 128, 3), np.uint8), []
    stored[8:24, 16:64] = 255
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        Image.fromarray(stored).save(name := f"{orientation}.{suffix}", exif=exif.tobytes())
        ys, xs = np.nonzero(decode(name)[..., 0] > 127)
        results.append(face(name, [*map(int, (xs.min(), ys.min(), xs.max() + 1, ys.max() + 1))]))
    convert(results)
    found = json.loads(exiftool("-j", "-struct", *(f"{r.source}.xmp" for r in results)))
    for info in (fields["RegionInfo"] for fields in found):
        assert info["AppliedToDimensions"] == {"W": 128, "H": 64, "Unit": "pixel"}
        area = [info["RegionList"][0]["Area"][key] for key in "XYWH"]
        assert area == [40 / 128, 16 / 64, 48 / 128, 16 / 64]


def test_a_sidecar_keeps_all_it_held_and_a_repeat_replaces_only_ours(convert, record):
    Path("a.jpg.xmp").write_text(SIDECAR, encoding="utf-8")
    own = read_xmp("a.jpg.xmp")
    convert([record("a.jpg", 0.9, 0.9)])
    convert([face(), face(box=[50, 0, 100, 50])])
    content, fields = Path("a.jpg.xmp").read_bytes(), read_xmp("a.jpg.xmp")
    ours = ["dropnet/person/hat", "dropnet/person/backpack", "dropnet/face/smiling"]
    assert fields["TagsList"] == ["Places/Rome", *ours]
    assert fields["Subject"] == ["Rome", "hat", "backpack", "smiling"]
    assert [region.get("Name") for region in fields["RegionInfo"]["RegionList"]] == ["Ann", None]
    assert all(kept in content for kept in (b"<!-- by hand -->", b"<?xpacket end", b"own:Shelf"))
    convert([face(), face(box=[50, 0, 100, 50])])
    assert Path("a.jpg.xmp").read_bytes() == content

    convert([face("a.jpg", None, 0)])
    convert([record("a.jpg")])
    assert read_xmp("a.jpg.xmp") == own | {"HierarchicalSubject": ["Rome", "hat"]}


def test_a_photograph_in_which_nobody_is_found_any_more_loses_our_entries(convert):
    convert([face()])
    shutil.copy("a.jpg", "b.jpg")
    convert([Result("a.jpg", withheld=Reason("nothing_detected", "")), face("b.jpg")])
    assert b"smiling" not in Path("a.jpg.xmp").read_bytes()


@pytest.mark.parametrize("name", ["r.jsonl", "r.csv", "r.parquet"])
def test_an_error_leaves_a_sidecar_as_it_is(name, convert):
    convert([face()])
    shutil.copy("a.jpg", "b.jpg")
    convert([Result("a.jpg", error=Reason("unreadable_image", "Cut.")), face("b.jpg")], name=name)
    assert b"smiling" in Path("a.jpg.xmp").read_bytes()


def test_a_sidecar_that_may_be_another_pictures_is_not_copied(convert):
    Path("a.xmp").write_text(SIDECAR, encoding="utf-8")
    Image.new("RGB", (100, 50)).save("a.png")
    convert([face(), face("a.png")])
    assert Path("a.xmp").read_text(encoding="utf-8") == SIDECAR
    for content in (Path(f"a.{suffix}.xmp").read_bytes() for suffix in ("jpg", "png")):
        assert b"smiling" in content and b"Ann" not in content


def test_a_region_of_ours_that_was_given_a_name_stays(convert):
    convert([face()])
    exiftool("-RegionName=Bo", "a.jpg.xmp")
    convert([face(box=[50, 0, 100, 50])])
    regions = read_xmp("a.jpg.xmp")["RegionInfo"]["RegionList"]
    assert [region.get("Name") for region in regions] == ["Bo", None]


@pytest.mark.parametrize("field", ["XMP:Subject", "XMP:HierarchicalSubject", "IPTC:Keywords"])
@pytest.mark.parametrize("has_sidecar", [False, True])
def test_a_sidecar_hides_nothing_that_is_inside_the_photograph(field, has_sidecar, convert):
    exiftool(f"-{field}=Café", "-Rating=4", "-RegionName=Ann", "-XMP:Orientation#=1", "a.jpg")
    if has_sidecar:
        exiftool("-Rating=4", "a.jpg.xmp")
    convert([face()])
    fields = read_xmp("a.jpg.xmp")
    assert fields["HierarchicalSubject"] == ["Café", "dropnet|face|smiling"]
    assert (fields["Rating"], fields["RegionInfo"]["RegionList"][0]["Name"]) == (4, "Ann")
    assert "Orientation" not in fields


@pytest.mark.parametrize(("other", "written"), [("b.cr2", "a.xmp"), ("a.cr2", "a.jpg.xmp")])
def test_lightrooms_sidecar_is_used_unless_it_may_be_another_files(other, written, convert):
    Path("a.xmp").write_text(SIDECAR, encoding="utf-8")
    Path(other).touch()
    convert([face()])
    ours = [file for file in Path().glob("*.xmp") if b"smiling" in file.read_bytes()]
    assert ours == [Path(written)]
    assert b"Ann" in ours[0].read_bytes()


@pytest.mark.parametrize(
    "content", [SIDECAR[:300], "<notes/>", '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>']
)
def test_a_sidecar_that_cannot_be_read_stays(content, convert):
    Path("a.jpg.xmp").write_text(content, encoding="utf-8")
    assert "cannot be read as XMP" in convert([face()], status=1).stderr
    assert Path("a.jpg.xmp").read_text(encoding="utf-8") == content


def test_text_stays_text_in_a_sidecar(convert):
    name = '<b>&"é|/\x01x'
    results = [Result("a.jpg", [name], [1], {name: 0.9}, box=FACE)]
    assert "Add --subject" in convert(results, status=2).stderr
    convert(results, "xmp", "--subject", "face")
    assert read_xmp("a.jpg.xmp")["HierarchicalSubject"] == ['dropnet|face|<b>&"é   x']


def test_a_video_gets_the_last_tags_of_its_tracks(convert, record):
    Path("v.mp4").touch()
    tracks = [Track(1, 0, 1, frames) for frames in (1, 2)]
    convert([record("v.mp4", 0.9, track=tracks[0]), record("v.mp4", 0.1, 0.9, track=tracks[1])])
    assert read_xmp("v.mp4.xmp")["Subject"] == ["backpack"]


@pytest.mark.parametrize("to", ["xmp", "crops"])
def test_nothing_is_written_outside_out(to, convert, tmp_path, monkeypatch):
    Path("work").mkdir()
    monkeypatch.chdir("work")
    convert([face("../a.jpg")], to, "--out", "out")
    written = [*tmp_path.rglob("a.jpg.*")]
    assert [file.is_relative_to(tmp_path / "work/out") for file in written] == [True]


def test_out_gets_its_sidecar_even_if_the_one_beside_the_photograph_is_up_to_date(convert):
    convert([face()], "xmp")
    convert([face()], "xmp", "--out", "out")
    assert Path("out/a.jpg.xmp").read_bytes() == Path("a.jpg.xmp").read_bytes()


def test_a_cameras_records_are_refused_by_their_address(write_results, run):
    done = run("convert", write_results("r.jsonl", [face("rtsp://camera/door")]), "--to", "crops")
    assert done.returncode == 1
    assert "rtsp://camera/door: Only local files can be converted." in done.stderr


@pytest.fixture
def people(convert):
    """One's colour is unknown, and the picture of the other is stored sideways."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(PEOPLE[0]).resize((200, 100)).save("=b.jpg", exif=exif)
    scores = {"hat": 0.9, "upper_red": 0.0, "is_crop": 1.0}
    return [
        Result("=b.jpg", ["hat"], [1, 0, 1], scores, box=[10, 20, 90, 190], confidence=0.75),
        Result("a.jpg", ["hat"], [1, 0, 1], scores, unknown=["upper_red"]),
    ]


def test_coco_is_read_by_supervision_and_as_boxes(people, convert, run):
    convert(people, "coco", "--out", "sub/c.json")
    dataset = sv.DetectionDataset.from_coco(".", "sub/c.json")
    found = [(image.shape[:2], boxes.xyxy.tolist()) for _, image, boxes in dataset]
    assert found == [((200, 100), [[10, 20, 90, 190]]), ((50, 100), [[0, 0, 100, 50]])]
    boxes = json.loads(Path("sub/c.json").read_text())["annotations"]
    assert [box["attributes"] for box in boxes] == [
        {"hat": True, "upper_red": False},
        {"hat": True, "upper_red": None},
    ]
    run("tag", "=b.jpg", "-m", "pedestrian", "--boxes", "sub/c.json", "-o", "again.jsonl")
    again = json.loads(Path("again.jsonl").read_text())
    assert (again["box"], again["confidence"]) == ([10, 20, 90, 190], 0.75)


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_box_is_turned_back_after_rotate(degrees, convert):
    mask = np.zeros((50, 100), bool)
    mask[5:15, 10:30] = True
    ys, xs = np.nonzero(np.rot90(mask, -degrees // 90))
    box = [*map(int, (xs.min(), ys.min(), xs.max() + 1, ys.max() + 1))]
    results = [replace(face(box=box), rotate=degrees)]
    convert(results, "coco")
    assert json.loads(Path("r.coco.json").read_text())["annotations"][0]["bbox"] == [10, 5, 20, 10]
    convert(results)
    area = read_xmp("a.jpg.xmp")["RegionInfo"]["RegionList"][0]["Area"]
    assert [area[key] for key in "XYWH"] == [0.2] * 4


@pytest.mark.parametrize("to", ["xmp", "coco", "crops"])
def test_a_photograph_that_has_shrunk_is_refused(to, convert, record):
    assert "Tag it again" in convert([record("a.jpg", box=[0, 0, 101, 50])], to, status=1).stderr


def test_coco_lists_a_picture_of_nobody(convert):
    shutil.copy("a.jpg", "b.jpg")
    convert([Result("a.jpg", withheld=Reason("nothing_detected", "")), face("b.jpg")], "coco")
    written = json.loads(Path("r.coco.json").read_text())
    assert [image["file_name"] for image in written["images"]] == ["a.jpg", "b.jpg"]
    assert [box["image_id"] for box in written["annotations"]] == [2]


def test_the_crops_of_a_track_are_one_persons_and_model_labelled(convert, record):
    tracks = [Track(number, 0, 1, 2) for number in (7, 8, 7)]
    convert([record("a.jpg", 0.9, box=FACE, track=track) for track in tracks], "crops")
    crops = read_data_set(Path("r-crops/labels.csv")).train
    assert crops.people().tolist() == [0, 1, 0]
    assert [source.labelled_by for source in crops.sources] == ["own"]


def test_crops_come_with_a_label_table(people, convert):
    convert(people, "crops")
    with Path("r-crops/labels.csv").open(newline="") as file:
        rows = list(csv.reader(file))
    assert rows[1:] == [
        ["image", "hat", "upper_red"],
        ["./=b.jpg.1.jpg", "1", "0"],
        ["a.jpg.1.jpg", "1", ""],
    ]
    difference = decode("r-crops/=b.jpg.1.jpg").astype(int) - decode("=b.jpg")[20:190, 10:90]
    assert np.abs(difference).mean() < 2


@pytest.mark.parametrize(("to", "file"), [("coco", "r.coco.json"), ("crops", "r-crops/labels.csv")])
def test_a_corrected_output_is_not_replaced(to, file, people, convert):
    convert(people, to)
    convert(people, to)
    Path(file).write_text("corrected")
    assert "exists already" in convert(people, to, status=2).stderr
    assert Path(file).read_text() == "corrected"


@pytest.mark.parametrize("to", ["xmp", "coco", "crops"])
def test_a_file_that_is_gone_or_damaged_stops_no_other(to, convert):
    Path("bad.jpg").write_text("no picture")
    sources = ["gone.jpg", "bad.jpg", "rtsp://camera/1", "a.jpg"]
    done = convert(list(map(face, sources)), to, status=1)
    assert ": 1. Failed: 3." in done.stderr
