"""Files as detectors, trackers and labelling tools write them, for images of 100 x 200 pixels."""

import json
from pathlib import Path

import numpy as np
import pytest

from dropnet import DropnetError
from dropnet.formats.box_files import match, read_boxes

BOX = (10, 20, 50, 180)
YOLO = "0.3 0.5 0.4 0.8"
OUTLINE = "0.3 0.1 0.5 0.3 0.45 0.9 0.15 0.9 0.1 0.3"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    return Path(name)


def matched(path, *files, **options):
    files = [str(write(name)) for name in files or ["in/a.jpg"]]
    return match(read_boxes(Path(path), subject="person", **options), files, [Path("in")])


def boxes_in(path, *files, **options):
    """Each box as its image, its corners, its confidence and its track."""
    found = matched(path, *files, **options).boxes.items()
    return [
        (at, b.placed(100, 200), b.confidence, b.track_id) for at, boxes in found for b in boxes
    ]


def tracks_in(path, *files):
    frames = matched(path, *files).frames.items()
    return {at: {n: [b.track_id for b in found] for n, found in by.items()} for at, by in frames}


@pytest.mark.parametrize(
    "text",
    [
        "x_min,y_min,x_max,y_max,class_id,confidence,tracker_id,class_name,source\n"
        "10.0,20.0,50.0,180.0,0,0.9,7,person,a.jpg\n1,1,30,30,24,0.6,8,backpack,a.jpg",
        ",xmin,ymin,xmax,ymax,confidence,class,name,track_id\n"
        "0,10,20,50,180,0.9,0,person,7.0\n1,1,1,30,30,0.6,24,backpack,",
        "filename,width,height,label,xmin,ymin,xmax,ymax,score,track\n"
        "a.jpg,100,200,Person,10,20,50,180,90%,7\na.jpg,100,200,car,1,1,30,30,60%,-1",
        "Image Name;Category;Left;Top;Width;Height;Conf;Track ID\n"
        "a.jpg;pedestrian;10;20;40;160;0,9;7\na.jpg;car;1;1;30;30;0,6;8",
        "image_id,x_center,y_center,w,h,conf,track_id\na,0.3,0.5,0.4,0.8,0.9,7",
        "name,bbox_x,bbox_y,bbox_width,bbox_height,width,score,track.id\n"
        "/far/a.jpg,10,20,40,160,100,0.9,7",
        "name,class,confidence,box,track_id\n"
        "person,0,0.9,\"{'x1': 10.0, 'y1': 20.0, 'x2': 50.0, 'y2': 180.0}\",7",
        "path,xyxy,conf,track_id\na.jpg,[ 10  20  50 180],0.9,7",
        "source,x1,y1,x2,y2,label,class,conf,track_id\n"
        "a.jpg,10,20,50,180,1,person,0.9,7\na.jpg,1,1,30,30,1,car,0.9,8",
    ],
)
def test_a_detectors_table_gives_the_person_with_confidence_and_track(text):
    assert boxes_in(write("b.csv", text)) == [("in/a.jpg", BOX, 0.9, "7")]


@pytest.mark.parametrize("title", ["class", "class_name", "class_id", "label", "category", "name"])
def test_a_class_column_is_never_ignored(title):
    write("b.csv", f"source,x1,y1,x2,y2,{title}\na.jpg,10,20,50,180,0\na.jpg,1,1,30,30,24")
    with pytest.raises(DropnetError, match=r"classes \(0, 24\).* --class NUMBER\.$"):
        boxes_in("b.csv")
    assert [box[1] for box in boxes_in("b.csv", classes=["0"])] == [BOX]


def test_json_records_are_a_table():
    box = dict(zip(("x1", "y1", "x2", "y2"), BOX, strict=True))
    record = {"name": "person", "class": 0, "confidence": 0.9, "box": box}
    assert boxes_in(write("b.json", [record])) == [("in/a.jpg", BOX, 0.9, None)]
    with pytest.raises(DropnetError, match="does not say which image"):
        boxes_in("b.json", "in/a.jpg", "in/b.jpg")


RESULTS = [
    {"image_id": "a", "category_id": 0, "bbox": [10, 20, 40, 160], "score": score}
    for score in (0.9, 0.3, 0.002)
]


@pytest.mark.parametrize(
    "content",
    [
        RESULTS,
        {"annotations": RESULTS},
        {"images": [{"id": "a", "file_name": "a.jpg"}], "annotations": RESULTS},
        {"images": [{"id": "a", "file_name": "..\\..\\upload\\4\\a.jpg"}], "annotations": RESULTS},
        [result | {"image_id": 5, "file_name": "/home/someone/a.jpg"} for result in RESULTS],
    ],
)
def test_coco_results_keep_their_scores_and_obey_a_threshold(content):
    def scores(**options):
        return [box[2] for box in boxes_in(write("r.json", content), **options)]

    assert scores() == [0.9, 0.3]
    assert "under 0.1, which get no record: 1" in matched("r.json").notes[0]
    assert scores(min_confidence=0.5) == [0.9]
    assert scores(min_confidence=0) == [0.9, 0.3, 0.002]


def test_a_numbered_result_goes_with_the_image_that_has_its_number_for_a_name():
    write("r.json", [RESULTS[0] | {"image_id": 139}])
    assert boxes_in("r.json", "in/000139.jpg", "in/frame_139.jpg")[0][0] == "in/000139.jpg"


def test_a_threshold_needs_confidences_and_spares_tracks_by_default():
    with pytest.raises(DropnetError, match="have no confidences"):
        boxes_in(write("a.txt", f"0 {YOLO}"), min_confidence=0.5)
    write("t.txt", "1 4 11 21 40 160 0.05\n1 5 11 21 40 160 0.8")
    assert [box[2:] for box in boxes_in("t.txt", "in/1.jpg")] == [(0.05, "4"), (0.8, "5")]
    assert [box[3] for box in boxes_in("t.txt", "in/1.jpg", min_confidence=0.5)] == ["5"]


@pytest.mark.parametrize(
    "files",
    [
        {"obj.names": "helmet\nperson", "train.txt": "data/obj_train_data/a.jpg"},
        {"data.yaml": "nc: 2\nnames: ['helmet', 'person']", "README.roboflow.txt": "An export"},
        {"data.yaml": "names:\n  0: no\n  1: person", "args.yaml": "epochs: 3"},
        {"classes.txt": "helmet\nperson\n"},
    ],
)
@pytest.mark.parametrize("labels", ["obj_train_data", "train/labels", "labels/val"])
def test_a_yolo_export_has_its_class_names_from_its_root_or_its_labels(files, labels):
    for name, text in files.items():
        write(f"export/{name}", text)
    write(f"export/{labels}/a.txt", f"1 {YOLO}\n0 0.5 0.2 0.6 0.3")
    for path in ("export", f"export/{labels}", f"export/{labels}/a.txt"):
        assert boxes_in(path) == [("in/a.jpg", BOX, None, None)]


def test_the_parts_of_a_yolo_export_keep_their_own_boxes():
    write("in/train/labels/1.txt", f"0 {YOLO}")
    write("in/valid/labels/1.txt", "0 0.5 0.5 1 1")
    assert boxes_in("in", "in/train/images/1.jpg") == [("in/train/images/1.jpg", BOX, None, None)]


def test_a_file_of_helmets_alone_is_not_taken_for_its_people():
    write("labels/classes.txt", "helmet\nperson")
    with pytest.raises(DropnetError, match=r"one class \(helmet\)"):
        boxes_in(write("labels/a.txt", f"0 {YOLO}"))


def pose(points, visibility):
    xy = np.random.default_rng(0).uniform((0.1, 0.1), (0.5, 0.9), (points, 2))
    return " ".join([YOLO, *(f"{x:.3f} {y:.3f} {visibility}".strip() for x, y in xy)])


def ellipse(points):
    angles = np.linspace(0, 2 * np.pi, points, endpoint=False)
    return " ".join(f"{0.3 + 0.2 * np.cos(a):.4f} {0.5 + 0.4 * np.sin(a):.4f}" for a in angles)


@pytest.mark.parametrize(
    "shape",
    [
        *(YOLO, OUTLINE, "0.3 0.1 0.5 0.9 0.1 0.9", ellipse(20), ellipse(28)),
        *(pose(17, 0.9), pose(17, 2), pose(17, ""), pose(5, 2)),
    ],
    ids=len,
)
@pytest.mark.parametrize(
    ("end", "confidence", "track"),
    [("", None, None), (" 0.9", 0.9, None), (" 17", None, "17"), (" 0.9 17", 0.9, "17")],
)
def test_yolo_outlines_and_poses_give_their_box(shape, end, confidence, track):
    assert boxes_in(write("a.txt", f"0 {shape}{end}")) == [("in/a.jpg", BOX, confidence, track)]


def test_another_skeleton_is_known_by_its_visibility_or_its_description():
    assert boxes_in(write("a.txt", f"0 {pose(4, 2)}"))[0][1:] == (BOX, None, None)
    write("data.yaml", "names: [person]\nkpt_shape: [4, 2]")
    assert boxes_in(write("a.txt", f"0 {pose(4, '')}"))[0][1:] == (BOX, None, None)


def test_a_confidence_of_one_is_no_track():
    write("a.txt", f"0 {YOLO} 1\n0 {YOLO} 1")
    assert [box[2:] for box in boxes_in("a.txt")] == [(1, None)] * 2


@pytest.mark.parametrize("track", ["1", "17"])
def test_yolo_labels_of_frames_go_with_their_video(track):
    for name in ("my_clip_1", "my_clip_3", "other_2"):
        write(f"labels/{name}.txt", f"0 {YOLO} {track}")
    assert tracks_in("labels", "in/my_clip.mp4", "in/other.avi", "in/third.mp4") == {
        "in/my_clip.mp4": {1: [track], 3: [track]},
        "in/other.avi": {2: [track]},
    }


@pytest.mark.parametrize(
    ("title", "first", "video"),
    [("frame", 1, ""), ("frame", 0, ""), ("frame_id", 1, "D:/clip.mp4"), ("frame", 0, "clip")],
)
def test_a_tables_frames_go_with_their_video(title, first, video):
    rows = [f"{first + step},7,10,20,50,180,{video}" for step in (0, 2)]
    write("b.csv", "\n".join([f"{title},id,x1,y1,x2,y2,{video and 'video'}", *rows]))
    assert tracks_in("b.csv", "in/clip.mp4") == {"in/clip.mp4": {1: ["7"], 3: ["7"]}}


def test_a_frame_index_counts_from_zero():
    write("b.csv", "frame_index,x1,y1,x2,y2\n4,10,20,50,180")
    assert tracks_in("b.csv", "in/clip.mp4") == {"in/clip.mp4": {5: [None]}}
    with pytest.raises(DropnetError, match="for one video"):
        tracks_in("b.csv", "in/clip.mp4", "in/other.mp4")


def test_the_folder_and_not_the_paths_shows_that_frames_count_from_zero():
    write("det.txt", "2,1,11,21,40,160")
    write("in/thumbnail_0.jpg")
    assert boxes_in("det.txt", "in/frame_1.jpg", "in/frame_2.jpg")[0][0] == "in/frame_2.jpg"
    write("in/frame_0.jpg")
    assert boxes_in("det.txt", "in/frame_1.jpg", "in/frame_2.jpg")[0][0] == "in/frame_1.jpg"


def voc(name):
    edges = "<xmin>11</xmin><ymin>21</ymin><xmax>50</xmax><ymax>180</ymax>"
    head = "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"
    return (
        f"<annotation><filename>{name}</filename><size><width>0</width><height>0</height></size>"
        f"<object><name>person</name>{head}<bndbox>{edges}</bndbox></object>"
        f"<object><name>dog</name><bndbox>{edges}</bndbox></object></annotation>"
    )


@pytest.mark.parametrize("path", ["in", "in/Annotations", "in/Annotations/a.xml"])
@pytest.mark.parametrize("stated", ["a.jpg", "a", "its old name.jpg"])
def test_voc_counts_pixels_from_one(path, stated):
    write("in/Annotations/a.xml", voc(stated))
    write("in/ImageSets/Main/train.txt", "a")
    assert boxes_in(path, "in/JPEGImages/a.jpg") == [("in/JPEGImages/a.jpg", BOX, None, None)]


@pytest.mark.parametrize(
    "shape",
    [
        '<box label="person" xtl="10.00" ytl="20.00" xbr="50.00" ybr="180.00"/>',
        '<box label="person" xtl="-50" ytl="80" xbr="110" ybr="120" rotation="90.00"/>',
        '<polygon label="person" points="30,20;50,180;10,170"/>',
    ],
)
def test_cvat_shapes_give_their_upright_box(shape):
    image = f'<image name="a.jpg" width="100" height="200">{shape}<points label="x"/></image>'
    write("a.xml", f"<annotations>{image}</annotations>")
    assert boxes_in("a.xml") == [("in/a.jpg", BOX, None, None)]


def test_cvat_tracks_go_with_the_video_or_with_its_frames():
    edges = 'xtl="10" ytl="20" xbr="50" ybr="180"'
    boxes = f'<box frame="4" outside="0" {edges}/><box frame="5" outside="1" {edges}/>'
    write("a.xml", f'<annotations><track id="0" label="person">{boxes}</track></annotations>')
    assert tracks_in("a.xml", "in/clip.mp4") == {"in/clip.mp4": {5: ["0"]}}
    frames = ["in/frame_000004.PNG", "in/frame_000005.PNG"]
    assert boxes_in("a.xml", *frames) == [(frames[0], BOX, None, "0")]


def test_xml_entities_are_refused():
    write("a.xml", '<!DOCTYPE annotation [<!ENTITY a "b">]><annotation>&a;</annotation>')
    with pytest.raises(DropnetError, match="defines XML entities"):
        boxes_in("a.xml")


REGION = {"x": 10, "y": 10, "width": 40, "height": 80, "rectanglelabels": ["Person"]}
KEYS = {"sequence": [{"frame": 1, "enabled": True, **REGION}], "labels": ["Person"]}
UPLOAD = "/data/upload/3/8f3a1c2b-a.jpg"
CELL = json.dumps([REGION]).replace('"', '""')


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("e.json", [{"data": {"image": UPLOAD}, "annotations": [{"result": [{"value": REGION}]}]}]),
        ("e.json", [{"image": UPLOAD, "id": 1, "label": [REGION]}]),
        ("e.csv", f'annotation_id,annotator,id,image,label\n1,1,1,{UPLOAD},"{CELL}"'),
    ],
)
def test_label_studios_boxes_are_in_per_cent(name, content):
    assert boxes_in(write(name, content)) == [("in/a.jpg", BOX, None, None)]


def test_plain_boxes_keep_the_hash_that_progress_files_hold():
    listing = read_boxes(write("b.csv", "source,x1,y1,x2,y2\na.jpg,10,20,50,180"))
    assert listing.fingerprint.startswith("ddb7d005181fbde7")


def test_tracked_boxes_keep_the_hash_that_progress_files_hold():
    listing = read_boxes(write("b.txt", "1,4,11,21,40,160,0.5\n2,-1,11,21,40,160,-1"))
    assert listing.fingerprint.startswith("437599a617a5ee10")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("e.json", [{"data": {"video": "a.mp4"}, "annotations": [{"result": [{"value": KEYS}]}]}]),
        ("e.json", [{"video": "a.mp4", "id": 1, "box": [KEYS]}]),
    ],
)
def test_label_studios_export_of_a_video_is_refused_by_name(name, content):
    with pytest.raises(DropnetError, match="Label Studio's export of a video"):
        read_boxes(write(name, content))


def test_a_cvat_projects_frames_count_from_their_own_task():
    def task(number, subset, start, size, step, width):
        return (
            f"<task><id>{number}</id><size>{size}</size><subset>{subset}</subset>"
            f"<start_frame>{start}</start_frame><frame_filter>{step}</frame_filter><original_size>"
            f"<width>{width}</width><height>200</height></original_size></task>"
        )

    tasks = task(1, "test", 0, 500, "", 9) + task(2, "train", 3, 10, "step=2", 9)
    tasks += task(3, "train", 0, 7, "", 9) + task(4, "train", 0, 40, "", 100)
    box = '<box frame="34" xtl="10" ytl="20" xbr="50" ybr="180"/>'
    meta = f"<meta><project><tasks>{tasks}</tasks></project></meta>"
    write("a.xml", f'<annotations>{meta}<track id="0" task_id="4">{box}</track></annotations>')
    assert tracks_in("a.xml", "in/clip.mp4") == {"in/clip.mp4": {5: ["0"]}}
    assert boxes_in("a.xml", "in/frame_000004.png")[0][1] == BOX


@pytest.mark.parametrize(
    ("ends", "confidences"),
    [
        (["1,0,0.9", "1,0,0.2"], [0.9, 0.2]),  # BoxMOT's
        (["1,0,0.9", "1,0,nan"], [0.9, None]),
        (["0.8,0,0", "1,0,1"], [0.8, 1]),  # The ninth value numbers the detections.
        (["1,1,0.9", "1,1,0.2"], [None, None]),  # In ground truth it is the visibility.
    ],
)
def test_mots_ninth_value_is_a_confidence_only_for_boxmot(ends, confidences):
    write("t.txt", "\n".join(f"1,{n},11,21,40,160,{end}" for n, end in enumerate(ends)))
    assert [box[2] for box in boxes_in("t.txt", "in/1.jpg")] == confidences


@pytest.mark.parametrize(
    "totals",
    ["Total,0.3,0.3,1.5,2.7,1.42,-3", ",0.3,0.3,1.5,2.7,1.42,-3", "Average,0.1,0.1,0.5,0.9,0.47,"],
)
def test_a_totals_row_changes_nothing(totals):
    lines = [f"a.jpg,0.1,0.1,0.5,0.9,{confidence},-1" for confidence in (0.9, 0.5, 0.02)]
    write("b.csv", "\n".join(["source,x1,y1,x2,y2,conf,track_id", *lines, totals]))
    assert boxes_in("b.csv") == [("in/a.jpg", BOX, 0.9, None), ("in/a.jpg", BOX, 0.5, None)]
    assert matched("b.csv").unmatched == []


def test_one_confidence_over_one_leaves_the_threshold_on():
    write("b.csv", "x1,y1,x2,y2,conf\n10,20,50,180,1.01\n10,20,50,180,0.02")
    assert [box[2] for box in boxes_in("b.csv")] == [1.01]


@pytest.mark.parametrize("word", ["#N/A", "\\N", "None", "untracked", "unknown", "-"])
def test_a_placeholder_is_no_track(word):
    write("b.csv", f"x1,y1,x2,y2,track_id\n10,20,50,180,{word}")
    assert boxes_in("b.csv") == [("in/a.jpg", BOX, None, None)]
