"""What the formats hold besides the plain record."""

import csv
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace
from PIL import Image
from support import FIXED_MODEL, PEOPLE

from dropnet import Tagger
from dropnet.images.walk import ImageWalk
from dropnet.model.thresholds import rounded
from dropnet.results import Track
from dropnet.tagging.folder_tagging import tag_into_file
from dropnet.tagging.jobs import Portion, WholeImages, WithEmbeddings
from dropnet.tagging.journal import read_folder, read_models
from dropnet.tagging.layout import Layout
from dropnet.tagging.result_file import format_of, open_result_file
from dropnet.tagging.text_files import JsonLinesFile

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


def written(tagger, name, cores=1, **options):
    images, out = ImageWalk([Path("in")]), Path(name)
    tag_into_file(tagger, images, out, job=WholeImages(tagger, images, **options), cores=cores)
    return read(out)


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
def test_a_formats_own_numbers_give_the_same_records(suffix, attributes):
    tagger = Tagger(FIXED_MODEL, attributes=attributes)
    numbers = format_of(Path(f"out.{suffix}")).numbers(tagger.attributes)
    quick, plain = written(tagger, f"a.{suffix}", numbers=numbers), written(tagger, f"b.{suffix}")
    for row in (*quick, *plain):
        row |= {k: float(v) for k, v in row.items() if k.startswith("score.") and v}
    assert quick == plain and len(quick) == 4


def test_json_has_every_possible_score_right_under_any_name():
    names = ['say "no"', "\0", "größe %s"]
    scores = rounded(np.arange(100_002).reshape(-1, 3) / 1e5)
    numbers = JsonLinesFile.numbers(names)
    rows = json.loads(msgspec.json.encode(list(numbers(scores > 0.5, scores))))
    assert [[by_name[name] for name in names] for _, by_name in rows] == scores.tolist()
    assert [vector for vector, _ in rows] == (scores > 0.5).tolist()
    assert list(numbers(scores[:0] > 0.5, scores[:0])) == []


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


def test_each_box_gets_the_embedding_of_its_own_crop(tagger):
    boxes, images = [[0, 0, 30, 60], [0, 0, 5, 5], [10, 20, 40, 90]], ImageWalk([Path("in/2.jpg")])

    def portions(paths):
        for path in paths:
            first, *others = tagger.tag_boxes(path, boxes)
            yield from (Portion(path, [first], 0.5), Portion(path, others))

    job = WithEmbeddings(SimpleNamespace(files=images, settings={}, portions=portions), tagger)
    tag_into_file(tagger, images, Path("out.parquet"), job=job)
    first, tiny, last = (record["embedding"] for record in read(Path("out.parquet")))
    expected = tagger.embed([Image.open("in/2.jpg").crop(box) for box in boxes[::2]])
    np.testing.assert_allclose([first, last], expected, atol=1e-5)
    assert tiny is None


def test_two_models_fill_their_own_columns(marked):
    first = Tagger(FIXED_MODEL, attributes=["female", "hat"])
    second = Tagger(marked.model.path, attributes=["female", "bag"])
    place = {"person": 7, "box": [1, 2, 3, 4], "track": Track(1, 0.5, 2.0, 9)}
    results = [replace(t.tag(PEOPLE[:1])[0], model=t.model.name, **place) for t in (first, second)]
    for out in (Path("out.csv"), Path("out.parquet")):
        with open_result_file(out, Layout.of([first, second], has_boxes=True), {"job": 1}) as file:
            file.add(file.encode(results))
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
