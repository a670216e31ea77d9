import csv
import json
import os
import pty
import subprocess
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support import DROPNET

from dropnet.results import Reason, Result, Track
from dropnet.search import csv_rows, json_blocks, parquet_blocks
from dropnet.search.ranking import rank
from dropnet.search.reading import read_blocks

QUERY = ("upper_red", "backpack", "--not", "hat")
RANKED = "c.png\na.png\nd.png\n"
in_each_format = pytest.mark.parametrize("name", ["r.jsonl", "r.csv", "r.parquet"])


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(json_blocks, "BLOCK_BYTES", 4000)
    monkeypatch.setattr(csv_rows, "BLOCK_BYTES", 4000)
    monkeypatch.setattr(parquet_blocks, "_ROWS_IN_BLOCK", 50)


@in_each_format
def test_matches_are_ranked_by_the_product_of_their_scores(name, street, write_results, find):
    done = find(write_results(name, street), *QUERY)
    assert (done.returncode, done.stdout) == (0, RANKED)
    assert "3 of 5 judged records" in done.stderr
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
        rank(read_blocks(path, ["hat"]), {"hat": True}, lambda b, rows: b.records(rows), 5)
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


@pytest.mark.parametrize("name", ["r.jsonl", "r.csv"])
def test_a_killed_job_is_searched_up_to_its_last_whole_record(name, street, record, write_results):
    start = len(write_results(f"whole-{name}", street).read_bytes())
    content = write_results(name, [*street, record("é, z.png", 0.99)]).read_bytes()
    for end in range(start + 1, len(content) - 4):
        Path(name).write_bytes(content[:end])
        found = rank(read_blocks(Path(name), ["hat"]), {"hat": True}, lambda b, r: b.sources(r))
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


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("r.csv", b"0.4,", b"40000,", "row 2: score.hat is '40000', and must be from 0 to 1"),
        ("r.csv", b"0.4,", b",", "row 2: score.hat is ''"),
        ("r.csv", b'"a.png"', b'"a.png', "quote is not closed"),
        ("r.csv", "é".encode(), b"\xe9", "'CSV UTF-8'"),
        ("r.csv", b"withheld", b"notes", "keep its columns"),
        ("r.jsonl", b'"c.png"', b"c.png", "line 4: this is no result record"),
        ("r.jsonl", b'"hat":0.6', b'"smiling":0.6', "line 2: this record has no score for hat"),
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


def test_a_search_that_cannot_start_says_why(street, write_results, find):
    write_results("r.parquet", street).unlink()
    assert "repeat its command" in find("r.parquet").stderr
    assert "also stands after --not" in find("r.jsonl", "hat", "--not", "hat").stderr
