import csv
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from scenes.drawn import given_job
from support import FIXED_MODEL, dropnet, records

from dropnet import DropnetError
from dropnet.formats.box_files import read_boxes
from dropnet.formats.recordings import series_of
from dropnet.images.walk import ImageWalk
from dropnet.pipeline import Prepared
from dropnet.scenes.observations import FrameBoxes
from dropnet.tagging import folder_tagging, given_boxes
from dropnet.tagging.folder_tagging import tag_into_file

HEADER = "source,x1,y1,x2,y2\n"


@pytest.fixture(autouse=True)
def frames(_in_own_folder, street):
    Path("frames").mkdir()
    for number in (1, 2, 3):
        street[0].save(f"frames/00{number}.bmp")


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode())
    return Path(name)


def job_of(tagger, box_file, *classes, folder="frames"):
    return given_job(tagger, ImageWalk([Path(folder)]), read_boxes(box_file, classes, "person"))


def places(job):
    return [(result.source, *result.box) for result in records(job)]


def coco(boxes, kinds=(1, 1, 1), size=(641, 479)):
    document = {
        "images": [{"id": 7, "file_name": "002.bmp", "width": size[0], "height": size[1]}],
        "categories": [{"id": 1, "name": "Person"}, {"id": 3, "name": "car"}],
        "annotations": [
            {"id": x, "image_id": 7, "category_id": kind, "bbox": [x, y, right - x, bottom - y]}
            for (x, y, right, bottom), kind in zip(boxes, kinds, strict=True)
        ],
    }
    return write("boxes.json", json.dumps(document))


def yolo(boxes, kinds=(0, 0, 0)):
    lines = [
        f"{kind} {(x + r) / 1282:.6f} {(y + b) / 958:.6f} {(r - x) / 641:.6f} {(b - y) / 479:.6f}\n"
        for (x, y, r, b), kind in zip(boxes, kinds, strict=True)
    ]
    return write("labels/002.txt", "".join(lines)).parent


def mot(boxes):
    lines = [f"2,{x},{x + 1},{y + 1},{r - x},{b - y},1,-1,-1,-1\n" for x, y, r, b in boxes]
    return write("det.txt", "".join(lines))


def table(boxes):
    return write("boxes.csv", HEADER + "".join("002.bmp,{},{},{},{}\n".format(*b) for b in boxes))


@pytest.mark.parametrize("form", [coco, yolo, mot, table])
def test_every_format_gives_the_crops_own_scores_from_one_decode(tagger, street, form, monkeypatch):
    _, boxes, crops = street
    decoded, decode = [], given_boxes.decode
    monkeypatch.setattr(given_boxes, "decode", lambda path: decoded.append(path) or decode(path))
    results = records(job_of(tagger, form(boxes)))
    assert decoded == ["frames/002.bmp"]
    assert [result.box for result in results] == boxes
    for result, alone in zip(results, tagger.tag(crops), strict=True):
        assert result.scores == pytest.approx(alone.scores, abs=2e-5)
    ids = ["13", "201", "455"] if form in (coco, mot) else [None] * 3
    assert [result.box_id for result in results] == ids


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffSource, X1, Y1, X2, Y2\r\n002.bmp, 10, 20.2, 50, 99\r\n\r\n,,,,\r\n",
        "My boxes\n\nx2;y2;note;source;x1;y1\n50;99,0;a,b;frames\\002.bmp;10;20,2\n",
        '"source"\t"x1"\t"y1"\t"x2"\t"y2"\n"./frames/002.bmp"\t1e1\t20\t50\t99',
        "2 -1 11 21 40 79 0.9 -1 -1 -1\n",
        HEADER + "002.bmp,10,20,50,99\n003.bmp,,,,\n",
        HEADER + "002.bmp,0.000,0.000,1.050,9.000\n002.bmp,10.000,20.125,50.000,99.000\n",
        "source;x1;y1;x2;y2\n002.bmp;10,125;20,125;50,125;99,125\n",
        "sep=;\nMy tracks\n2;1;11;21,2;40;79\n",
        "2 1 11 21 40 79",
        "0,1,1,1,0,0\n1,1,11,21,40,79\n",
    ],
)
def test_files_as_people_save_them(tagger, text):
    assert places(job_of(tagger, write("b.csv", text)))[-1] == ("frames/002.bmp", 10, 20, 50, 99)


def test_frames_that_count_from_zero_start_at_mots_first(tagger):
    Path("frames/003.bmp").rename("frames/000.bmp")
    assert places(job_of(tagger, write("det.txt", "1,1,1,1,20,20")))[0][0] == "frames/000.bmp"


def test_other_classes_are_not_tagged_as_people(tagger, street):
    boxes = street[1]
    assert [r.box for r in records(job_of(tagger, coco(boxes, (3, 1, 3))))] == [boxes[1]]
    assert [r.box for r in records(job_of(tagger, coco(boxes, (3, 1, 1)), "car"))] == [boxes[0]]
    truth = write("gt.txt", "1,1,1,1,20,20,0,3,1\n1,2,1,1,30,30,1,1,0.8\n")
    assert [r.box_id for r in records(job_of(tagger, truth))] == ["2"]
    labels = yolo(boxes, (0, 0, 2))
    with pytest.raises(DropnetError, match=r"several classes \(0, 2\).*--class"):
        job_of(tagger, labels)
    assert [r.box for r in records(job_of(tagger, labels, "0"))] == boxes[:2]
    write("labels/classes.txt", "dog\ncar\nperson\n")
    assert [r.box for r in records(job_of(tagger, labels))] == [boxes[2]]


def test_mots_class_1_is_a_pedestrian_only_in_the_challenges_ground_truth(tagger):
    for flag, kind in [(0.9, 2), (1, 0)]:
        tracks = write("tracks.txt", f"1,1,1,1,20,20,1,1,0\n1,2,1,1,30,30,{flag},{kind},1\n")
        with pytest.raises(DropnetError, match="several classes"):
            job_of(tagger, tracks)
    write("gt/labels.txt", "car\nperson\n")
    truth = write("gt/gt.txt", "1,1,1,1,20,20,1,1,1\n1,2,1,1,30,30,1,2,1\n")
    assert [r.box_id for r in records(job_of(tagger, truth))] == ["2"]
    assert read_boxes(truth, subject="person").left_out == {"car": 1}


def test_boxes_drawn_on_another_size_are_not_cut(tagger, street):
    results = records(job_of(tagger, coco(street[1], size=(479, 641))))
    assert [result.error.code for result in results] == ["wrong_image_size"] * 3


def test_equal_names_in_two_folders_are_kept_apart(tagger, street):
    for camera in "ab":
        Path("site", camera).mkdir(parents=True)
        street[0].save(f"site/{camera}/1.bmp")
    both = write("both.csv", HEADER + "a/1.bmp,0,0,20,20\nb/1.bmp,0,0,30,30\n")
    job = job_of(tagger, both, folder="site/b")
    assert (places(job), job.matches.unmatched) == ([("site/b/1.bmp", 0, 0, 30, 30)], ["'a/1.bmp'"])
    with pytest.raises(DropnetError, match=r"could be site/a/1\.bmp or site/b/1\.bmp"):
        job_of(tagger, write("bare.csv", HEADER + "1.bmp,0,0,20,20\n"), folder="site")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("b.csv", HEADER + "002.bmp,1,2,x,4\n", "line 2: 'x' is not a number"),
        ("b.csv", HEADER + "002.bmp,1,2,nan,4\n", "line 2: .* not positions"),
        ("b.csv", HEADER + '002.bmp,1,2,"1,234",4\n', "line 2: '1,234' could be 1234 pixels"),
        ("b.csv", HEADER + "002.bmp,1,2,3,4\n002.bmp,1.010,2,1.050,90\n", "line 3: '1.050' could"),
        ("b.csv", HEADER + '002.bmp,1.5,2,"1,050",90\n', "'1,050' could be"),
        ("b.csv", HEADER + '002.bmp,1,2,"1,050.5",90\n', "'1,050.5' is not a number"),
        ("b.csv", HEADER + "002.bmp,1,5,2,5,30,40\n", "more cells than the header"),
        ("b.csv", HEADER + "002.bmp,1,2,3\n", "has no y2"),
        ("b.csv", HEADER + "009.bmp,1,2,30,40\n", "No image under the paths"),
        ("b.csv", "file,x,y,w,h\n002.bmp,1,2,30,40\n", "centre, and others a corner"),
        ("b.csv", "file,a,b\n002.bmp,1,2\n", "header such as source,x1,y1,x2,y2"),
        ("b.csv", HEADER, "holds no boxes"),
        ("det.txt", "1,1,0.1,0.2,0.3,0.4\n", "no box in pixels"),
        ("det.txt", "1,1,9,9,30,40\n2,1,1,012,9,30,40\n", "line 2: it has 7 values"),
        ("det.txt", "1;1;9,5;9;1.030;40\n", "'1.030' could be 1030"),
        ("det.txt", "", "holds no boxes"),
        ("002.txt", "0 100 200 30 80\n", "200 looks like pixels"),
        ("002.txt", "0.5 0.1 0.2 0.3 0.2\n", "not a whole number"),
        ("b.json", '[{"image_id": 9, "bbox": [1, 2, 3, 4]}]', "No image under the paths"),
        ("b.json", '{"images": [], "annotations": []}', "holds no boxes"),
        ("b.json", '{"images": [], "annotations": [{"image_id": 1, "bbox": [1,2,3,4]}]}', "id 1"),
    ],
)
def test_a_file_that_cannot_be_read_says_where_and_why(tagger, name, text, message):
    with pytest.raises(DropnetError, match=message):
        job_of(tagger, write(name, text))


def rows(path):
    if path.suffix == ".csv":
        lines = csv.DictReader(path.read_text().splitlines())
        return [(r["source"], [int(r[c]) for c in ("x1", "y1", "x2", "y2")]) for r in lines]
    if path.suffix == ".parquet":
        return [(r["source"], r["box"]) for r in pq.read_table(path).to_pylist()]
    return [(r["source"], r["box"]) for r in map(json.loads, path.read_text().splitlines())]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
def test_a_killed_job_ends_with_each_box_once(tagger, street, name, monkeypatch):
    out, boxes = Path(name), [*street[1], [5, 5, 5, 5]]
    expected = [(f"frames/00{number}.bmp", box) for number in (1, 2, 3) for box in boxes]
    lines = "".join("{},{},{},{},{}\n".format(source, *box) for source, box in expected)

    def run(text=lines, **options):
        job = job_of(tagger, write("boxes.csv", HEADER + text))
        return tag_into_file(
            [tagger.pipeline], ImageWalk([Path("frames")]), out, job=job, **options
        )

    def kill(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(folder_tagging, "COMMIT_ROWS", 2)
    with pytest.raises(KeyboardInterrupt):
        run(on_progress=kill)
    tally = run()
    assert (tally.earlier, tally.done, tally.failed) == (1, 3, 3)
    assert rows(out) == expected
    street[0].rotate(180).save("frames/001.bmp")
    assert run().earlier == 2
    assert rows(out) == expected[4:] + expected[:4]
    with pytest.raises(DropnetError, match="differs in: boxes"):
        run(lines.replace(",5\n", ",6\n"))


@pytest.mark.slow
def test_the_command_says_what_it_left_out():
    lines = ["001.bmp,0,0,20,40", "001.bmp,900,0,920,40", "gone.bmp,0,0,20,40"]
    lines = [f"person,{line}" for line in lines] + ["persn,001.bmp,0,0,30,40"]
    write("b.csv", "class," + HEADER + "\n".join(lines))
    done = dropnet("tag", "frames", "-m", FIXED_MODEL, "--boxes", "b.csv")
    good, bad = map(json.loads, done.stdout.splitlines())
    assert (good["box"], bad["error"]["code"]) == ([0, 0, 20, 40], "box_outside_image")
    assert done.returncode == 1
    assert "other classes, which get no record: persn (1)" in done.stderr
    assert "get no record: 2" in done.stderr
    assert "not under the paths: 1, such as 'gone.bmp'" in done.stderr


@pytest.mark.parametrize(
    ("names", "cameras"),
    [
        (["1_a.png", "1_b.png", "2_a.png", "2_b.png"], "abab"),
        (["cam_a_1.png", "cam_b_1.png", "cam_a_2.png", "cam_b_2.png"], ""),
        (["north_001.png", "south_001.png", "north_002.png", "south_002.png"], ""),
        (["ch01_12-00-59.png", "ch02_12-00-59.png", "ch01_12-01-00.png", "ch02_12-01-00.png"], ""),
    ],
)
def test_two_cameras_in_one_folder_each_have_their_own_track_1(tagger, street, names, cameras):
    crops = [street[2][number % 2].resize((64, 128)) for number in range(4)]
    Path("frames").mkdir(exist_ok=True)
    lines = ["source,x1,y1,x2,y2,track_id" + ",camera" * bool(cameras)]
    for number, (name, crop) in enumerate(zip(names, crops, strict=True)):
        crop.save(f"frames/{name}")
        lines.append(f"{name},0,0,64,128,1" + (cameras and f",{cameras[number]}"))
    job = job_of(tagger, write("tracks.csv", "\n".join(lines)))
    found = {Path(result.source).name: result for result in records(job)}
    assert [found[name].track.frames for name in names] == [1, 1, 2, 2]
    for name, alone in zip(names, tagger.tag(crops), strict=True):
        assert found[name].scores == pytest.approx(alone.scores, abs=2e-5)


@pytest.mark.parametrize(
    ("names", "series"),
    [
        ("north0001 south0001 south0002", "north south south"),
        ("a/left_001 a/right_001 b/one_001 b/two_002", "a/left a/right b b"),
        ("door_12-00-05 door_12-01-05", ""),
        ("frame0001_1 frame0002_1", ""),
        ("early_001 late_002", ""),
        ("a/north_001 b/south_001", ""),
    ],
)
def test_a_folder_holds_several_videos_only_if_a_frames_number_repeats(names, series):
    assert [*filter(None, series_of([Path(f"{n}.jpg") for n in names.split()]))] == series.split()


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.parquet"])
@pytest.mark.parametrize(("folders", "cameras", "people"), [("aa", "ns", 2), ("ab", "nn", 1)])
def test_count_goes_by_the_tables_cameras(street, output, folders, cameras, people):
    lines = ["source,x1,y1,x2,y2,track_id,camera"]
    for number, (folder, camera) in enumerate(zip(folders, cameras, strict=True)):
        Path("frames", folder).mkdir(parents=True, exist_ok=True)
        street[2][number].resize((64, 128)).save(f"frames/{folder}/{number}.png")
        lines.append(f"{folder}/{number}.png,0,0,64,128,1,{camera}")
    write("tracks.csv", "\n".join(lines))
    assert (
        dropnet(
            "tag", "frames", "-m", "pedestrian", "--boxes", "tracks.csv", "-o", output
        ).returncode
        == 0
    )
    assert dropnet("count", output, "-o", "counts.csv").returncode == 0
    (row,) = csv.DictReader(Path("counts.csv").read_text().splitlines())
    assert int(row["people"]) == people


@pytest.mark.slow
def test_the_crops_of_a_photos_many_boxes_are_not_held_at_once(tagger, street):
    Path("frames").mkdir(exist_ok=True)
    street[0].save("frames/many.png")
    rows = (f"many.png,{number % 500},0,{number % 500 + 40},90\n" for number in range(2000))
    job = job_of(tagger, write("many.csv", HEADER + "".join(rows)))
    tracemalloc.start()
    (part,) = job.run(job.pipelines, job.files)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(map(len, part.batches)) == 2000
    assert peak < 15e6  # The crops are 49 MB.


def test_more_tracks_in_a_picture_than_memory_should_hold_are_refused(tagger):
    rows = "".join(f"001.bmp,0,0,40,90,{track}\n" for track in range(5001))
    with pytest.raises(DropnetError, match=r"5,001 boxes in one picture.*--no-pool"):
        job_of(tagger, write("many.csv", f"{HEADER.strip()},track_id\n{rows}"))


def test_a_crowds_overlaps_are_found_without_holding_all_pairs():
    boxes = [[1 + 20 * number, 1, 11 + 20 * number, 71] for number in range(2000)]
    boxes[-1] = [6, 1, 16, 71]  # over half of the first
    items = [Prepared("a").at(box=box) for box in boxes]
    pixels = np.broadcast_to(np.uint8(0), (80, 41_000, 3))
    tracemalloc.start()
    seen = FrameBoxes.given(pixels, items, None, 1, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [own.quality for own in seen.observations.values()] == [0.5, *[1] * 1998, 0.5]
    assert peak < 30e6  # All pairs take 256 MB.
