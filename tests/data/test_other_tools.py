"""Labels as Label Studio, CVAT, Roboflow, pandas and people with folders write them."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dropnet import DropnetError
from dropnet.data import read_data_set
from dropnet.data.labelled import merge
from dropnet.images import decode

FRAME = np.random.default_rng(0).integers(0, 256, (50, 100, 3), np.uint8)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content=None):
    """Writes text, JSON or an image. Without content, the file differs from all others."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content or str(name)))
    return path


def table(name="labels.csv", **columns):
    count = len(next(iter(columns.values())))
    images = columns.pop("image", None) or [write(f"{name}-{row}.jpg") for row in range(count)]
    with write(name, "").open("w", newline="") as file:
        rows = zip(images, *columns.values(), strict=True)
        csv.writer(file).writerows([["image", *columns], *rows])
    return Path(name)


def said(crops):
    """Each crop's positive attributes, and those that are unknown with a question mark."""
    names = crops.vocabulary.attributes
    marked = (zip(names, row, strict=True) for row in crops.labels.tolist())
    return [" ".join(sorted(n + "?" * (v != 1) for n, v in row if v != 0)) for row in marked]


@pytest.mark.parametrize(
    "spell",
    [
        *(mark.join for mark in (" ", ",", ", ", ";", "|", "+", " / ", "_", "\n", " and ")),
        json.dumps,
        repr,
        lambda tags: str(np.array(tags)),
        lambda tags: "{" + ",".join(tags) + "}",
        lambda tags: json.dumps({"choices": tags}) if len(tags) > 1 else tags[0],
    ],
)
@pytest.mark.parametrize(("title", "prefix"), [("labels", ""), ("carries", "carries_")])
def test_several_tags_in_a_cell_are_separate_attributes(spell, title, prefix):
    tags = [["bag"], ["hat"], ["bag", "hat"], ["cane"], ["hat", "cane"], ["none"]]
    crops = read_data_set(table(**{title: [*map(spell, tags), ""]})).train
    assert crops.vocabulary.groups == {}
    expected = ["bag", "hat", "bag hat", "cane", "cane hat", "", "bag? cane? hat?"]
    assert [row.replace(prefix, "") for row in said(crops)] == expected
    assert crops.vocabulary.attributes[0] == f"{prefix}bag"


@pytest.mark.parametrize(
    ("title", "cells", "expected"),
    [
        ("tags", ["long hair, hat", "hat"], ["hat long_hair", "hat"]),
        ("tags", ["long_hair t-shirt", "t-shirt"], ["long_hair t_shirt", "t_shirt"]),
        ("tags", ["bag, hat", "hat bag"], ["bag hat", "bag hat"]),
        ("tags", ["hat", "no hat"], ["hat", "no_hat"]),
        ("tags", ["[]", "['hat']"], ["", "hat"]),
        ("tags:has", ["a b", "c d"], ["has_a has_b", "has_c has_d"]),
        (
            "top",
            ["blue", "light blue", "dark blue"],
            ["top_blue", "top_light_blue", "top_dark_blue"],
        ),
        ("label:top", ["red", "blue", "red blue"], ["top_red", "top_blue", "top_red_blue"]),
    ],
)
def test_a_name_of_several_words_stays_whole(title, cells, expected):
    assert said(read_data_set(table(**{title: cells})).train) == expected


@pytest.mark.parametrize(
    "columns",
    [
        {"tags": ["long hair", "red hat"]},
        {"top": ["red", "blue", "red blue", "light blue", "dark red"]},
    ],
)
def test_words_that_could_be_one_name_or_several_tags_are_refused(columns):
    with pytest.raises(DropnetError, match=r"one name or several tags.*'tags:"):
        read_data_set(table(**columns))


def test_a_part_without_a_cell_of_several_tags_has_tags_all_the_same():
    table("train.csv", has=["hat;bag", "bag"])
    table("val.csv", has=["hat", "bag"])
    assert read_data_set(Path()).validation.vocabulary.groups == {}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [([True, False, None], ["hat", "", "hat?"]), (["yes", "none"], ["hat", ""])],
)
def test_none_is_unknown_beside_another_word_for_no(cells, expected):
    assert said(read_data_set(table(hat=list(map(str, cells)))).train) == expected


def test_one_image_under_several_names_is_one_crop():
    names = [write("in/a.jpg"), Path("in/a.jpg").absolute(), "in/../in/a.jpg", write("b.jpg")]
    assert len(read_data_set(table(image=names, hat=[1, 1, 1, 0])).train) == 2
    with pytest.raises(DropnetError, match="rows 2 and 3 both label"):
        read_data_set(table(image=names, hat=[1, 0, 1, 0]))


@pytest.mark.parametrize(
    ("name", "columns", "people"),
    [
        ("{1}.jpg", {"video": ["a.mp4", "a.mp4", "b.mp4"]}, [0, 0, 1]),
        ("{1}.jpg", {"Camera ID": [1, 1, 2], "person_id": ["", "", ""]}, [0, 0, 1]),
        ("{0}/{1}.jpg", {}, [0, 0, 1]),
        ("clip_{0}_{1}.jpg", {}, [0, 0, 1]),
        ("frame_{1}/1.jpg", {}, [0, 0, 0]),
        ("{0}/{1}.jpg", {"person_id": [5, "", 5]}, [0, 0, 0]),
    ],
)
def test_each_video_numbers_its_own_tracks(name, columns, people):
    images = [write(name.format(video, row)) for row, video in enumerate("aab")]
    path = table(image=images, track_id=[1, 1, 1], hat=[1, 1, 0], **columns)
    assert read_data_set(path).train.people().tolist() == people


def test_tables_share_their_tracks_only_within_one_video():
    def crops(name, image):
        write(Path(name).with_name(image))
        return read_data_set(table(name, image=[image], track=[1], hat=[1])).train

    parts = [crops("a/1.csv", "1.jpg"), crops("a/2.csv", "2.jpg"), crops("b/1.csv", "1.jpg")]
    assert merge(parts).people().tolist() == [0, 0, 1]


def test_label_studios_own_columns_are_not_learned_and_its_annotators_vote():
    images = [f"/data/local-files/?d=in%5C{write(f'in/{name}.jpg').name}" for name in "aaabbcd"]
    own = {"annotation_id": range(7), "annotator": [1] * 7, "agreement": [100.0] * 7}
    own |= {"id": [1, 1, 1, 2, 2, 3, 4], "was_cancelled": [False] * 6 + [True]}
    hats = ["No", "Yes", "Yes", "Yes", "No", "No", ""]
    crops = read_data_set(table(image=images, hat=hats, **own)).train
    assert (said(crops), crops.identities) == (["hat", "hat?", ""], [""] * 3)


def choice(name, *choices, **more):
    return {"from_name": name, "type": "choices", "value": {"choices": choices}, **more}


def task(image, *results, **more):
    return {"id": 1, "data": {"image": image}, "annotations": [{"result": results, **more}]}


@pytest.mark.parametrize(
    "export",
    [
        [
            {"image": "/data/upload/3/0a1b2c3d-a.jpg", "has": {"choices": ["hat", "bag"]}},
            {"image": "/data/upload/3/1a1b2c3d-b.jpg", "has": "bag"},
        ],
        [
            task("s3://bucket/a.jpg", choice("has", "hat", "bag")),
            task("s3://bucket/b.jpg", choice("has", "bag")),
            task("s3://bucket/c.jpg", was_cancelled=True),
        ],
    ],
)
def test_label_studios_json_gives_an_attribute_for_each_choice(export):
    images = [write("a.jpg"), write("b.jpg")]
    crops = read_data_set(write("export.json", export).parent).train
    assert (crops.paths, said(crops)) == (images, ["has_bag has_hat", "has_bag"])


def test_records_from_pandas_may_hold_nan():
    records = [
        {"image": str(write(f"{n}.jpg")), "hat": hat} for n, hat in enumerate([1, 0, np.nan])
    ]
    assert said(read_data_set(write("labels.json", records)).train) == ["hat", "", "hat?"]


def test_a_roboflow_export_is_one_set_with_its_split():
    header = "filename, Unlabeled, camera, vest\n"
    write("train/_classes.csv", header + "a.jpg, 0, 1, 1\nb.jpg, 1, 0, 0\n")
    write("valid/_classes.csv", header + "c.jpg, 0, 0, 1\n")
    for name in ("README.roboflow.txt", "train/a.jpg", "train/b.jpg", "valid/c.jpg"):
        write(name)
    data = read_data_set(Path())
    assert (said(data.train), said(data.validation)) == (["camera vest", "camera? vest?"], ["vest"])


@pytest.mark.parametrize(
    ("folders", "expected", "group"),
    [
        (["hat", "no_hat"], ["hat", ""], False),
        (["With Mask", "without-mask"], ["mask", ""], False),
        (["hat/no", "hat/yes"], ["", "hat"], False),
        (["0", "1"], ["", "set"], False),
        (["bag", "bag vest", "vest"], ["bag", "bag vest", "vest"], False),
        (["Light Blue", "none", "red", "unlabeled"], ["light_blue", "", "red"], True),
    ],
)
def test_folder_names_are_labels(folders, expected, group):
    for part in ("train", "val"):
        for folder in folders:
            write(f"set/{part}/{folder}/1.jpg")
    data = read_data_set(Path("set"))
    assert said(data.train) == said(data.validation) == expected
    assert bool(data.train.vocabulary.groups) == group


def test_an_image_that_is_copied_into_two_classes_has_both():
    for name in ("bag/1.jpg", "hat/1.jpg", "hat/2.jpg"):
        write(name, Path(name).name)
    assert said(read_data_set(Path()).train) == ["bag hat", "hat"]


def test_a_folder_of_images_alone_has_no_labels():
    write("train/1.jpg"), write("val/1.jpg")
    with pytest.raises(DropnetError, match="no folder for each class"):
        read_data_set(Path())


BOXES = [((10, 5, 30, 45), "true", "red"), ((60, 10, 90, 40), "false", "__undefined__")]


def cvat_boxes(where):
    return [
        f'<box {where} xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"><attribute name="hat">{hat}'
        f'</attribute><attribute name="top">{top}</attribute></box>'
        for (x1, y1, x2, y2), hat, top in BOXES
    ]


def cvat_images():
    write("images/default/a.png", FRAME)
    shapes = (
        "".join(cvat_boxes('label="person"')) + '<box label="car" xtl="1" ytl="1" xbr="9" ybr="9"/>'
    )
    image = f'<image name="a.png" subset="default" width="100" height="50">{shapes}</image>'
    return write("annotations.xml", f"<annotations>{image}</annotations>")


def cvat_video():
    write("images/frame_000003.PNG", FRAME)
    boxes = enumerate(cvat_boxes('frame="3"'))
    tracks = "".join(f'<track id="{track}" label="person">{box}</track>' for track, box in boxes)
    return write("annotations.xml", f"<annotations>{tracks}</annotations>")


def voc():
    write("JPEGImages/a.png", FRAME)
    objects = "".join(
        f"<object><name>person</name><bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin><xmax>{x2}"
        f"</xmax><ymax>{y2}</ymax></bndbox><attributes>"
        + "".join(
            f"<attribute><name>{name}</name><value>{value}</value></attribute>"
            for name, value in {"hat": hat, "top": top, "rotation": 0.0}.items()
        )
        + "</attributes></object>"
        for (x1, y1, x2, y2), hat, top in BOXES
    )
    write("Annotations/a.xml", f"<annotation><filename>a.png</filename>{objects}</annotation>")
    return Path("Annotations")


def coco():
    write("images/default/a.png", FRAME)
    annotations = [
        {"image_id": 1, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        | {"attributes": {"hat": hat == "true", "top": top, "occluded": False}}
        for (x1, y1, x2, y2), hat, top in BOXES
    ]
    about = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "person"}],
    }
    return write("annotations/instances_default.json", about | {"annotations": annotations})


def label_studio():
    write("a.png", FRAME)
    results = []
    for key, ((x1, y1, x2, y2), hat, top) in zip("pq", BOXES, strict=True):
        box = {"x": x1, "y": 2 * y1, "width": x2 - x1, "height": 2 * (y2 - y1)}
        results.append({"id": key, "value": box | {"rectanglelabels": ["Person"]}})
        results += [choice("hat", hat, id=key), *[choice("top", top, id=key)] * (top == "red")]
    return write("export.json", [task("/data/upload/1/a.png", *results)])


@pytest.mark.parametrize("export", [cvat_images, cvat_video, voc, coco, label_studio])
def test_each_labelled_box_becomes_a_crop(export):
    for path in (export(), Path()):
        data = read_data_set(path)
        assert (said(data.train), data.subject) == (["hat top_red", "top_red?"], "person")
        for crop, ((x1, y1, x2, y2), *_) in zip(data.train.paths, BOXES, strict=True):
            np.testing.assert_array_equal(decode(crop), FRAME[y1:y2, x1:x2])
        assert any(f"crops stay in {crop.parent}." in note for note in data.notes)
    assert data.train.identities == (["0", "1"] if export is cvat_video else ["", ""])


def test_a_replaced_frame_is_cut_again_and_a_resized_one_is_refused():
    read_data_set(path := cvat_images())
    write("images/default/a.png", 255 - FRAME)
    crop = decode(read_data_set(path).train.paths[0])
    np.testing.assert_array_equal(crop, 255 - FRAME[5:45, 10:30])
    write("images/default/a.png", FRAME[:25, :50])
    with pytest.raises(DropnetError, match="for an image of 100 x 50 pixels"):
        read_data_set(path)


def test_cvats_tags_label_whole_images():
    tags = {
        write("a.jpg"): '<tag label="hat"/><tag label="bag"/>',
        write("b.jpg"): '<tag label="bag"/>',
    }
    images = "".join(f'<image name="{name}">{found}</image>' for name, found in tags.items())
    path = write("annotations.xml", f"<annotations>{images}</annotations>")
    assert said(read_data_set(path).train) == ["bag hat", "bag"]


def test_a_tables_boxes_are_cut_only_if_its_images_are_whole_frames():
    image = write("a.png", FRAME)
    inside = table(image=[image], x1=[10], y1=[5], x2=[30], y2=[45], hat=[1], width=[100])
    np.testing.assert_array_equal(decode(read_data_set(inside).train.paths[0]), FRAME[5:45, 10:30])
    origin = table(image=[image], x1=[400], y1=[300], x2=[500], y2=[350], hat=[1])
    assert read_data_set(origin).train.paths == [image]
