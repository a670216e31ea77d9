"""What the formats hold besides the plain record."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace
from PIL import Image
from support import FIXED_MODEL, PEOPLE, as_batches

from dropnet import Tagger
from dropnet.formats.box_files import read_boxes
from dropnet.images.walk import ImageWalk
from dropnet.model.thresholds import rounded
from dropnet.results import WHOLE_IMAGE, Batch, Track
from dropnet.tagging.folder_tagging import tag_into_file
from dropnet.tagging.given_boxes import GivenBoxes
from dropnet.tagging.journal import read_folder, read_models
from dropnet.tagging.layout import ResultLayout
from dropnet.tagging.resuming import open_result_file
from dropnet.tagging.text_files import encode_json_lines

MARKS = {"hat": ["unreliable"], "bag": ["unusable"], "age_old": ["subjective"]}


@pytest.fixture(autouse=True)
def _crops(tmp_path, monkeypatch):
    """An unreadable file, a withheld one, and two crops, in this order."""
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    Path("in/0.jpg").touch()
    Image.open(PEOPLE[0]).resize((8, 10)).save("in/1.png")
    for number in (2, 3):
        shutil.copy(PEOPLE[number], f"in/{number}.jpg")


@pytest.fixture
def marked(model_copy):
    spec = model_copy / "spec.json"
    spec.write_text(json.dumps(json.loads(spec.read_text()) | {"marks": MARKS}))
    return Tagger(model_copy)


def written(tagger, name, cores=1, embeddings=False):
    pipeline = tagger.pipeline.with_embeddings() if embeddings else tagger.pipeline
    tag_into_file([pipeline], ImageWalk([Path("in")]), Path(name), cores=cores)
    return read(Path(name))


def read(out):
    if out.suffix == ".parquet":
        return pq.read_table(out).to_pylist()
    lines = out.read_text().splitlines()
    return list(csv.DictReader(lines) if out.suffix == ".csv" else map(json.loads, lines))


def test_a_withheld_record_has_scores_and_no_vector(tagger):
    line, row, record = (written(tagger, f"out.{kind}")[1] for kind in ("jsonl", "csv", "parquet"))
    assert "vector" not in line and record["vector"] is None
    assert {row[f"tag.{name}"] for name in tagger.attributes} == {""}
    assert line["tags"] == record["tags"] == []
    assert line["scores"] == record["scores"]
    assert line["scores"] == {name: float(row[f"score.{name}"]) for name in tagger.attributes}


def test_parquet_holds_the_same_records_as_json_lines(tagger):
    records = written(tagger, "out.parquet")
    without_nulls = [{k: v for k, v in record.items() if v is not None} for record in records]
    assert without_nulls == written(tagger, "out.jsonl")


@pytest.mark.parametrize("attributes", [None, ["hat"], ["female", "upper_red"]])
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_each_format_holds_the_numbers_that_python_gets(suffix, attributes):
    tagger = Tagger(FIXED_MODEL, attributes=attributes)
    rows = written(tagger, f"out.{suffix}")
    for row, result in zip(rows[2:], tagger.tag(["in/2.jpg", "in/3.jpg"]), strict=True):
        if suffix == "csv":
            row["vector"] = [int(row[f"tag.{name}"]) for name in tagger.attributes]
            row["scores"] = {name: float(row[f"score.{name}"]) for name in tagger.attributes}
        assert (row["vector"], row["scores"]) == (result.vector, result.scores)


def test_json_has_every_possible_score_right_under_any_name():
    names = ('say "no"', "\0", "größe %s")
    scores = rounded(np.arange(100_002).reshape(-1, 3) / 1e5)
    every, nothing = np.ones(len(scores), bool), [None] * len(scores)
    columns = ["a"] * len(scores), [WHOLE_IMAGE] * len(scores), nothing, nothing, nothing
    batch = Batch(names, *columns, every, every, scores, scores > 0.5, scores > 1)
    rows = list(map(json.loads, encode_json_lines([batch]).splitlines()))
    assert [[row["scores"][name] for name in names] for row in rows] == scores.tolist()
    assert [row["vector"] for row in rows] == (scores > 0.5).tolist()
    assert encode_json_lines([]) == b""


def test_each_format_tells_the_models_marks(marked):
    rows = written(marked, "out.csv")
    assert list(rows[0])[-4:] == ["withheld", "error", "message", "unreliable"]
    assert [row["unreliable"] for row in rows] == ["", "hat|bag", "hat|bag", "hat|bag"]
    written(marked, "out.parquet")
    (model,) = json.loads(pq.read_schema("out.parquet").metadata[b"dropnet"])["models"]
    assert (model["name"], model["hash"], model["marks"]) == (
        "copy",
        marked.model.model_hash,
        MARKS,
    )
    written(marked, "out.jsonl")
    assert read_models(Path("out.jsonl"))[0].unreliable() == ["hat", "bag"]
    assert read_folder(Path("out.jsonl")) == str(Path.cwd())
    assert read_models(Path("absent.jsonl")) == []


def test_chosen_attributes_are_the_only_columns():
    tagger = Tagger(FIXED_MODEL, attributes=["hat", "female"])
    assert list(written(tagger, "out.csv")[0])[2:7] == [
        *("tag.female", "tag.hat", "score.female", "score.hat", "withheld")
    ]
    assert list(written(tagger, "out.parquet")[2]["scores"]) == ["female", "hat"]


@pytest.mark.parametrize("cores", [1, 2])
def test_embeddings_are_the_taggers_and_follow_their_rows_through_a_repeat(tagger, cores):
    written(tagger, "out.parquet", cores, embeddings=True)
    shutil.copy(PEOPLE[4], "in/2.jpg")
    by_source = {
        r["source"]: r["embedding"] for r in written(tagger, "out.parquet", embeddings=True)
    }
    assert by_source["in/0.jpg"] is by_source["in/1.png"] is None
    expected = tagger.embed([PEOPLE[4], PEOPLE[3]])
    np.testing.assert_allclose([by_source["in/2.jpg"], by_source["in/3.jpg"]], expected, atol=1e-5)


@pytest.mark.parametrize("track", ["", "7"])
def test_each_box_gets_the_embedding_of_its_own_crop(tagger, track):
    boxes, images = [[0, 0, 30, 60], [0, 0, 5, 5], [10, 20, 40, 90]], ImageWalk([Path("in/2.jpg")])
    lines = [f"2.jpg,{x1},{y1},{x2},{y2},{track * (x2 > 5)}\n" for x1, y1, x2, y2 in boxes]
    Path("boxes.csv").write_text("source,x1,y1,x2,y2,track_id\n" + "".join(lines))
    job = GivenBoxes(images, read_boxes(Path("boxes.csv")))
    tag_into_file([tagger.pipeline.with_embeddings()], images, Path("out.parquet"), job=job)
    first, tiny, last = (record["embedding"] for record in read(Path("out.parquet")))
    expected = tagger.embed([Image.open("in/2.jpg").crop(box) for box in boxes[::2]])
    np.testing.assert_allclose([first, last], expected, atol=1e-5)
    assert tiny is None


def test_two_models_fill_their_own_columns(marked):
    first = Tagger(FIXED_MODEL, attributes=["female", "hat"])
    second = Tagger(marked.model.path, attributes=["female", "bag"])
    place = {"person": 7, "box": [1, 2, 3, 4], "track": Track(1, 0.5, 2.0, 9)}
    results = [replace(t.tag(PEOPLE[:1])[0], model=t.model.name, **place) for t in (first, second)]
    layout = ResultLayout.of([first.pipeline, second.pipeline], has_boxes=True)
    for out in (Path("out.csv"), Path("out.parquet")):
        with open_result_file(out, layout, {"job": 1}) as file:
            file.add(file.encode(as_batches(results, ())))
    rows, records = read(Path("out.csv")), read(Path("out.parquet"))
    for result, row, record in zip(results, rows, records, strict=True):
        expected = {"hat": None, "female": None, "bag": None} | result.scores
        assert (record["scores"], record["vector"]) == (expected, result.vector)
        assert {
            n: float(row[f"score.{n}"]) if row[f"tag.{n}"] else None for n in expected
        } == expected
        assert (row["model"], row["person"], row["track.frames"]) == (result.model, "7", "9")
        assert (record["model"], record["person"]) == (result.model, 7)
    assert rows[1]["unreliable"] == "bag"
