import csv
import json
import os
import pty
import shutil
import subprocess
import tracemalloc
from itertools import compress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import DROPNET, FIXED_MODEL, PEOPLE

from dropnet.images.walk import ImageWalk
from dropnet.results import Reason, Result, Track
from dropnet.search import read_csv, read_json, read_parquet
from dropnet.search.query import Query, parse_conditions
from dropnet.search.ranking import rank
from dropnet.search.reading import read_blocks
from dropnet.tagging.folder_tagging import tag_into_file

QUERY = ("upper_red", "backpack", "--not", "hat")
HAT = Query(parse_conditions(["hat"]))
RANKED = "c.png\na.png\nd.png\n"
in_each_format = pytest.mark.parametrize("name", ["r.jsonl", "r.csv", "r.parquet"])


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(read_json, "_BYTES_IN_BLOCK", 4000)
    monkeypatch.setattr(read_csv, "_ROWS_IN_BLOCK", 50)
    monkeypatch.setattr(read_parquet, "_ROWS_IN_BLOCK", 50)


@in_each_format
def test_matches_are_ranked_by_the_product_of_their_scores(name, street, write_results, find):
    done = find(write_results(name, street), *QUERY)
    assert (done.returncode, done.stdout) == (0, RANKED)
    assert "3 of 5 scored records" in done.stderr
    assert find(name, *QUERY, "--limit", 1).stdout == "c.png\n"


@in_each_format
def test_error_and_withheld_records_never_match(name, street, write_results, find):
    write_results(name, street)
    assert find(name).stdout.split() == ["a.png", "b.png", "c.png", "d.png", "e.png"]
    assert find(name, "--not", "hat").stdout.split() == ["e.png", "c.png", "d.png", "a.png"]
    assert "Each alone: hat 1, not upper_red 0" in find(name, "hat", "--not", "upper_red").stderr


def test_a_file_without_tags_says_why_nothing_matches(street, write_results, find):
    assert "withheld or has an error" in find(write_results("r.jsonl", street[4:6]), "hat").stderr


@in_each_format
def test_a_mistyped_name_gets_the_nearest(name, small_blocks, street, write_results, find):
    failures = [Result("x.png", error=Reason("unreadable_image", "No."))] * 100
    done = find(write_results(name, failures + street), "upper_red", "--not", "bakpack")
    assert (done.returncode, done.stdout) == (2, "")
    assert "Did you mean backpack?" in done.stderr


@in_each_format
def test_a_pipe_gets_each_file_once_or_whole_records(name, record, write_results, find):
    track = Track(7, 1.5, 3.0, 12)
    results = [
        record("=a.png", 0.6, box=[0, 1, 20, 30], box_id="-1"),
        record("v.mp4", 0.8, box=[5, 6, 7, 8], confidence=0.75, frame=21, time=2.0, track=track),
        record("=a.png", 0.9, box=[2, 3, 40, 50]),
    ]
    assert find(write_results(name, results), "hat").stdout == "=a.png\nv.mp4\n"
    lines = find(name, "hat", "--json").stdout.splitlines()
    assert list(map(json.loads, lines)) == [result.to_dict() for result in results[::-1]]


@in_each_format
@pytest.mark.parametrize("limit", [1, 30, 1000])
def test_blocks_change_nothing(name, limit, small_blocks, record, write_results, find):
    scores = np.random.default_rng(0).random(400).round(1).tolist()
    results = [record(f'{n},\n"\n.png', score) for n, score in enumerate(scores)]
    expected = sorted((r for r in results if r.tags), key=lambda r: -r.scores["hat"])[:limit]
    done = find(write_results(name, results), "hat", "--null", "--limit", limit)
    assert done.stdout.split("\0")[:-1] == [result.source for result in expected]


@in_each_format
def test_memory_is_flat_under_a_limit(name, small_blocks, record, write_results):
    def peak(count):
        path = write_results(f"{count}{name}", [record("a", 0.5 + n / 1e4) for n in range(count)])
        tracemalloc.start()
        rank(read_blocks(path, ["hat"]), HAT, lambda b, rows: b.records(rows), 5)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)
    assert peak(2000) < peak(200) + 100_000


@in_each_format
def test_odd_names_are_printed_as_paths_that_open(name, record, write_results, find):
    files = {"-rf.png": "-rf.png", r"caf\xe9.png": "caf\udce9.png", r"a\xe9.png": r"a\xe9.png"}
    for file in files.values():
        Path(file).touch()
    done = find(write_results(name, [record(source) for source in files]))
    assert done.stdout.splitlines() == ["./-rf.png", "caf\udce9.png", r"a\xe9.png"]


def test_a_name_with_a_line_break_is_never_split(record, write_results, find):
    done = find(write_results("r.jsonl", [record("a.png"), record("b\nc.png")]))
    assert (done.returncode, done.stdout) == (2, "")
    assert "--null" in done.stderr


@pytest.mark.slow
def test_a_terminal_gets_a_table(record, write_results):
    track = Track(7, 61.5, 3723.0, 12)
    write_results("r.jsonl", [record("\x1b[2J.mp4", 0.75, frame=1, time=0.0, track=track)])
    screen, terminal = pty.openpty()
    subprocess.run([*DROPNET, "find", "r.jsonl", "hat"], stdout=terminal, check=True)
    shown = " ".join(os.read(screen, 2**16).decode().split())
    assert r"\x1b[2J.mp4 track 7, 1:01.5 to 1:02:03.0 hat 0.75" in shown


def test_sources_are_found_from_another_folder(street, write_results, find, tmp_path, monkeypatch):
    results = write_results("out/r.jsonl", street).resolve()
    Path("other").mkdir()
    monkeypatch.chdir("other")
    assert find(results, "hat").stdout == f"{tmp_path}/b.png\n"
    Path("b.png").touch()
    done = find(results, "hat")
    assert (done.returncode, done.stdout) == (2, "")
    assert "another in" in done.stderr
    assert find(results, "hat", "--from", "..").stdout == "../b.png\n"
    done = find(results, *QUERY, "--from", ".")
    assert "not there, such as ./c.png. Give --from" in done.stderr


@in_each_format
def test_a_namesake_above_the_jobs_folder_is_not_taken_for_a_lost_image(
    name, record, write_results, find, monkeypatch
):
    Path("a.png").touch()
    Path("work").mkdir()
    monkeypatch.chdir("work")
    done = find(write_results(name, [record("a.png")]))
    assert done.stdout == "a.png\n"
    assert "not there, such as a.png. Give --from" in done.stderr


@pytest.mark.parametrize("new_place", ["moved", "."])
def test_sources_are_found_in_a_project_that_was_moved_and_culled(
    new_place, record, write_results, find, tmp_path, monkeypatch
):
    project = tmp_path / "projects/work"
    project.mkdir(parents=True)
    (project / "c.png").touch()
    monkeypatch.chdir(project)
    write_results("out/r.jsonl", [record("a.png"), record("b.png"), record("c.png", 0.9)])
    monkeypatch.chdir(tmp_path)
    moved = Path("projects", new_place)
    shutil.copytree(project, moved, dirs_exist_ok=True)
    shutil.rmtree(project)
    assert find(moved / "out/r.jsonl", "hat").stdout == f"{moved}/c.png\n"


def test_sources_are_found_where_tag_ran_and_in_a_copy(record, write_results, find, monkeypatch):
    home = Path.cwd()
    Path("work").mkdir()
    Path("work/a.png").write_bytes(b"picture")
    monkeypatch.chdir("work")
    write_results("../out/r.jsonl", [record("a.png")])
    monkeypatch.chdir(home)
    assert find("out/r.jsonl").stdout == "work/a.png\n"
    shutil.copy("work/a.png", "out")
    assert find("out/r.jsonl").stdout == "out/a.png\n"
    Path("out/a.png").write_bytes(b"a namesake")
    assert "and another in" in find("out/r.jsonl").stderr


@pytest.mark.parametrize("name", ["r.jsonl", "r.csv"])
def test_a_killed_job_is_searched_up_to_its_last_whole_record(name, street, record, write_results):
    start = len(write_results(f"whole-{name}", street).read_bytes())
    content = write_results(name, [*street, record("é, z.png", 0.99)]).read_bytes()
    for end in range(start + 1, len(content) - 4):
        Path(name).write_bytes(content[:end])
        found = rank(read_blocks(Path(name), ["hat"]), HAT, lambda b, r: b.sources(r))
        assert (found.best, found.cut_off) == (["b.png"], True), content[start:end]


@pytest.mark.parametrize("separator", ",;\t")
def test_a_csv_from_a_spreadsheet_gives_the_same_records(separator, street, write_results, find):
    with write_results("r.csv", street).open(newline="") as file:
        header, *rows = csv.reader(file)
    with Path("saved.CSV").open("w", encoding="utf-8-sig", newline="") as file:
        table = csv.writer(file, delimiter=separator)
        table.writerows([["Monday"], [], ["note", *header, "", ""]])
        for source, *cells in rows:
            cells = [cell.replace(".", ",").replace("e-05", ",00E-05") for cell in cells]
            table.writerow(["seen", source, *cells[:9], *[" "] * 7 * (source == "a.png")])
        table.writerows([[], [""] * 30])
    assert find("saved.CSV", *QUERY).stdout == RANKED
    assert find("saved.CSV", "--json").stdout == find("r.csv", "--json").stdout != ""


@pytest.mark.parametrize("change", [str.upper, str.title, str.lower])
@pytest.mark.parametrize(("name", "saved"), [("hi_vis", "copy.csv"), ("HiVis", "r.csv")])
def test_the_case_of_a_heading_changes_no_record(change, name, saved, write_results, find):
    """Only the progress file, which a copy lacks, remembers a name's own capitals."""
    results = write_results("r.csv", [Result("a.png", [name], [1], {name: 0.9})], {"own": [name]})
    clean = find(results, name, "--json").stdout
    header, rows = results.read_text().split("\n", 1)
    Path(saved).write_text(f"{change(header)}\n{rows}")
    assert find(saved, name, "--json").stdout == clean
    assert json.loads(clean)["tags"] == [name]


@pytest.mark.parametrize(("heading", "name"), [("Tag.HiVis", "HiVis"), ("TAG.HIVIS", "hivis")])
def test_a_copy_keeps_the_tags_of_a_name_with_capitals(heading, name, write_results, find):
    results = [Result("a.png", ["HiVis"], [1], {"HiVis": 0.9})]
    text = write_results("r.csv", results, {"own": ["HiVis"]}).read_text()
    text = text.replace("tag.HiVis", heading).replace("score.HiVis", f"score.{name}")
    Path("copy.csv").write_text(text)
    assert json.loads(find("copy.csv", name, "--json").stdout)["tags"] == [name]


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("r.csv", b"0.40000,", b"40000,", "row 2: score.hat is '40000', and must be from 0 to 1"),
        ("r.csv", b"0.40000,", b",", "row 2: score.hat is ''"),
        ("r.csv", b'"a.png"', b'"a.png', "row 2: ',' expected after"),
        ("r.csv", "é".encode(), b"\xe9", "'CSV UTF-8'"),
        ("r.csv", b"withheld", b"notes", "keep its columns"),
        ("r.jsonl", b'"c.png"', b"c.png", "line 4: this is no result record"),
        ("r.jsonl", b'"hat":0.60000,', b"", "line 2: this is no result record (its vector and"),
        ("r.jsonl", b'"hat":0.60000', b'"hat":60', "line 2: this record scores 60.0 for hat"),
        ("r.jsonl", b"\n", b"\r", "line 1: this is no result record"),
        ("r.parquet", b"PAR1", b"", "is damaged"),
    ],
)
def test_a_damaged_file_gives_no_answer(name, old, new, message, street, write_results, find):
    path = write_results(name, street)
    path.write_bytes(path.read_bytes().replace(old, new))
    done = find(name, *QUERY)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("r.parquet", "repeat its command"),
        ("r.jsonl hat --not hat", "also stands after --not"),
        ("r.jsonl hat or", "between two attributes"),
        ("r.jsonl backpack --not hat or upper_red", "--not takes one attribute"),
        ("r.jsonl hat or bakpack", "Did you mean backpack?"),
        ("r.jsonl red", "Did you mean upper_red?"),
        ("faces.jsonl female", "try --not male"),
        ("r.jsonl --after noon", "'noon' is no time"),
        ("r.jsonl --after 2:00 --before 90", "--after is later than --before"),
        ("r.jsonl --min-score 0.5", "needs an attribute"),
        ("r.jsonl --like a.png", "holds no embeddings"),
        ("plain.parquet --like a.png", "holds no embeddings"),
    ],
)
def test_a_search_that_cannot_start_says_why(arguments, message, street, write_results, find):
    write_results("r.parquet", street).unlink()
    write_results("plain.parquet", street)
    write_results("faces.jsonl", [Result("a", [], [0], {"male": 0.1})], {"face": ["male"]})
    write_results("r.jsonl", street)
    done = find(*arguments.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


@in_each_format
def test_or_takes_either_attribute(name, record, write_results, find):
    scores = {"a": (0.9, 0, 0.9), "b": (0.6, 0.8, 0.9), "c": (0, 0.5, 1), "d": (0.4, 0.4, 1)}
    write_results(name, [*(record(key, *own) for key, own in scores.items()), record("e", 1)])
    done = find(name, "upper_red", "hat", "or", "backpack")
    assert done.stdout.split() == ["b", "a", "c"]  # 0.92 * 0.9, 0.9 * 0.9 and 0.5
    assert "Matches for upper_red, (hat or backpack): 3 of 5" in done.stderr
    assert find(name, "hat OR backpack", "upper_red").stdout == done.stdout
    assert find(name, "hat|backpack", "upper_red").stdout == done.stdout
    assert find(name, "--not", "hat or backpack").stdout == "d\n"


@in_each_format
def test_a_name_may_hold_spaces_and_the_word_or(name, write_results, find):
    names = ["hi vis", "coat or cape"]
    rows = {"a": [1, 0], "b": [0, 1], "c": [0, 0]}
    results = [
        Result(key, [*compress(names, row)], row, dict(zip(names, map(float, row), strict=True)))
        for key, row in rows.items()
    ]
    write_results(name, results, {"own": names})
    assert find(name, "coat or cape").stdout == "b\n"
    assert find(name, "hi vis", "or", "coat or cape").stdout == "a\nb\n"
    assert find(name, "--not", "hi vis").stdout == "b\nc\n"


def test_a_least_score_leaves_out_the_weaker_matches(street, write_results, find):
    done = find(write_results("r.jsonl", street), *QUERY, "--min-score", 0.486)
    assert done.stdout == "c.png\na.png\n"
    assert "2 of 5 scored records. Left out: 1 with a lower score" in done.stderr


@in_each_format
def test_a_time_range_keeps_what_was_seen_within_it(name, record, write_results, find):
    spans = {"early": (0, 59), "into": (50, 60), "across": (0, 4000), "late": (3600.5, 4000)}
    results = [record(key, frame=1, time=0.0, track=Track(1, *s, 9)) for key, s in spans.items()]
    write_results(name, [*results, record("frame", frame=9, time=75.0), record("photo")])
    done = find(name, "--after", "1:00", "--before", "1:00:00")
    assert done.stdout.split() == ["into", "across", "frame"]
    assert "Left out: 1 that are not from a video" in done.stderr
    assert find(name, "--after", 3600.5).stdout.split() == ["across", "late"]
    assert find(name, "--before", 0).stdout.split() == ["early", "across"]


def test_live_records_are_searched_by_date(record, write_results, find):
    noon = 1_780_228_800.0  # 2026-05-31 12:00 UTC
    results = [record(f"rtsp://camera/{hour}", frame=1, time=noon + 3600 * hour) for hour in (0, 2)]
    write_results("r.jsonl", results)
    assert find("r.jsonl", "--after", "2026-05-31T13:00Z").stdout == "rtsp://camera/2\n"
    assert find("r.jsonl", "--before", "2026-05-31 15:00+02:00").stdout == "rtsp://camera/0\n"
    done = find("r.jsonl", "--after", "13:00")
    assert (done.returncode, done.stdout) == (2, "")
    assert "For live input, write" in done.stderr
    assert "Only local files have pictures" in find("r.jsonl", "-o", "g.html").stderr


def with_a_hidden_attribute(source, young, hat):
    Path(source).touch()  # Without a progress file, find would look in every folder above.
    scores = {"young": young, "hat": hat, "is_crop": 1.0}
    return Result(source, ["hat"] * (hat > 0.5), [int(s > 0.5) for s in scores.values()], scores)


@in_each_format
def test_an_attribute_that_tags_leave_out_is_searched_by_name(name, write_results, find):
    results = [with_a_hidden_attribute("a", 0.9, 0.9), with_a_hidden_attribute("b", 0.1, 0.9)]
    marks = {"young": ("subjective", "unreliable")}
    write_results(name, results, {"small": list(results[0].scores)}, marks)
    assert "marks young as unreliable" in find(name, "young").stderr
    assert "unreliable" not in find(name, "hat").stderr
    for path in (name, shutil.copy(name, f"moved-{name}")):  # without its progress file
        assert find(path, "--not", "young").stdout == "b\n"
        assert json.loads(find(path, "young", "--json").stdout) == results[0].to_dict()


def test_sorted_scores_do_not_misname_the_vector(write_results, find):
    results = [with_a_hidden_attribute("a", 0.9, 0.1), with_a_hidden_attribute("b", 0.1, 0.9)]
    lines = [json.dumps(result.to_dict(), sort_keys=True) + "\n" for result in results]
    Path("r.jsonl").write_text("".join(lines))
    done = find("r.jsonl", "hat")
    assert (done.returncode, done.stdout) == (2, "")
    assert "line 2: its vector lacks one of its tags, so the scores were sorted" in done.stderr


def test_a_tag_that_was_corrected_in_the_csv_counts(record, write_results, find):
    path = write_results("r.csv", [record("a")])
    path.write_bytes(path.read_bytes().replace(b",0,0,0,", b",1,0,0,"))
    assert json.loads(find(path, "hat", "--json").stdout)["tags"] == ["hat"]


@in_each_format
def test_each_record_is_searched_by_its_own_model(name, small_blocks, write_results, find):
    person = Result("p", ["hat"], [1, 0], {"hat": 0.9, "male": 0.1}, model="body", person=1)
    face = Result("f", ["cap"], [0, 1], {"male": 0.2, "cap": 0.8}, model="face", person=1)
    bare = Result("b", ["male"], [1, 0], {"male": 0.7, "cap": 0.1}, model="face", person=2)
    models = {"body": ["hat", "male"], "face": ["male", "cap"]}
    write_results(name, [*[person] * 100, face, bare], models)
    assert json.loads(find(name, "cap", "--json").stdout) == face.to_dict()
    assert find(name, "hat or cap").stdout.split() == ["p", "f"]
    assert find(name, "male").stdout == "b\n"
    done = find(name, "--not", "cap")
    assert done.stdout == "b\n"
    assert "1 of 2 scored records. Left out: 100 for which an attribute" in done.stderr


@in_each_format
def test_a_face_is_joined_to_its_person(name, part, write_parts, find):
    write_parts(
        name,
        [
            part("face", "both", 1, 1),
            *(part("body", "apart", 1, 1), part("body", "apart", 2, 0)),
            *(part("face", "apart", 1, 0), part("face", "apart", 2, 1)),
            *(part("body", "no face", 1, 1), part("face", "no body", None, 1)),
            part("body", "both", 1, 1),
        ],
    )
    done = find(name, "smiling", "any_bag")
    assert done.stdout == "both\n"
    assert "1 of 3 scored records. Left out: 2 for which" in done.stderr
    assert find(name, "any_bag", "--not", "smiling").stdout == "apart\n"
    joined = json.loads(find(name, "smiling", "any_bag", "--json").stdout)
    assert (joined["model"], joined["box"]) == ("body+face", [0, 0, 40, 90])
    assert joined["scores"] == {"smiling": 0.9, "any_bag": 0.9}


@in_each_format
def test_times_are_logged_and_the_pipe_gets_only_paths(name, record, write_results, find):
    results = [
        record("v.mp4", 0.7, frame=1, time=62.0, track=Track(1, 61.5, 70.0, 9)),
        record("v.mp4", 0.9, frame=9, time=5.0),
        record("a.png", 0.8),
    ]
    done = find(write_results(name, results), "hat")
    assert done.stdout == "v.mp4\na.png\n"
    assert "records.\nv.mp4: 0:05.0\nv.mp4: 1:01.5 to 1:10.0\nEach file" in done.stderr


@in_each_format
def test_without_a_match_the_nearest_are_offered(name, small_blocks, record, write_results, find):
    results = [record(f"{n}.mp4", n / 1000, frame=1, time=float(n)) for n in range(400)]
    done = find(write_results(name, results), "hat", "--before", 300)
    assert (done.returncode, done.stdout) == (0, "")
    nearest = [line.split()[6] for line in done.stderr.splitlines() if "Nearest" in line]
    assert nearest == ["300.mp4", "299.mp4", "298.mp4"]
    assert (
        "Nearest" not in find(write_results(f"2{name}", [*results, record("a", 1)]), "hat").stderr
    )


def test_a_retyped_csv_loses_no_tag_in_silence(record, write_results, find, caplog):
    text = write_results("r.csv", [record("a", 0.9, upper_red=0.9)]).read_text()
    Path("words.csv").write_text(text.replace(".upper_red", ".upper red"))
    assert json.loads(find("words.csv", "--json").stdout)["tags"] == ["hat", "upper red"]
    Path("bare.csv").write_text(text.replace('"tags",', "").replace('"hat|upper_red",', ""))
    assert json.loads(find("bare.csv", "--json").stdout)["tags"] == ["hat", "upper_red"]
    assert "lacks the column tags" in caplog.text


@pytest.mark.slow
def test_like_ranks_by_the_embeddings_of_the_same_model(tagger, model_copy, write_results, find):
    shutil.copytree(PEOPLE[0].parent, "crops")
    Image.new("RGB", (4, 4)).save("crops/tiny.png")
    images = ImageWalk([Path("crops")])
    tag_into_file([tagger.pipeline.with_embeddings()], images, Path("r.parquet"))
    features = tagger.embed(PEOPLE)
    similarity = (features / np.linalg.norm(features, axis=1, keepdims=True)) @ features[2]
    expected = [f"crops/{PEOPLE[row].name}" for row in np.argsort(-similarity)]
    like = ("r.parquet", "--like", PEOPLE[2])
    assert find(*like).stdout.split() == expected
    assert find(*like, "--min-score", 0.9999).stdout.split() == expected[:1]
    women = find("r.parquet", "female").stdout.split()
    assert find(*like, "female").stdout.split() == [name for name in expected if name in women]
    assert "too small" in find("r.parquet", "--like", "crops/tiny.png").stderr

    assert find(*like, "-m", model_copy).stdout.split() == expected
    spec = (FIXED_MODEL / "spec.json").read_text()
    (model_copy / "spec.json").write_text(spec.replace('"epochs": ', '"epochs": 1'))
    done = find(*like, "-m", model_copy)
    assert (done.returncode, done.stdout) == (2, "")
    assert "is another model" in done.stderr
