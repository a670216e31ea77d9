import csv
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
import zlib
from contextlib import closing
from itertools import count, product
from pathlib import Path
from unittest.mock import Mock, patch

import pyarrow.parquet as pq
import pytest
from support import FIXED_MODEL, PEOPLE, commit_every, dropnet

from dropnet import DropnetError, Tagger
from dropnet.errors import ImageError
from dropnet.images.walk import ImageWalk
from dropnet.pipeline import Pipeline
from dropnet.tagging import text_files
from dropnet.tagging.folder_tagging import tag_into_file
from dropnet.tagging.journal import Journal, open_journal

every_format = pytest.mark.parametrize(
    "out", [Path(f"out.{s}") for s in ("jsonl", "csv", "parquet")], ids=str
)


class Killed(Exception):
    pass


@pytest.fixture(autouse=True)
def crops(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commit_every(3, monkeypatch)
    Path("in").mkdir()
    for number, path in enumerate(PEOPLE):
        shutil.copy(path, f"in/{number}.jpg")
    Path("in/empty.jpg").touch()


def tag(tagger, out, folder="in", **options):
    return tag_into_file([tagger.pipeline], ImageWalk([Path(folder)]), out, **options)


def rows(path):
    """Each row's source, tags, score of `hat`, and error code."""
    if path.suffix == ".csv":
        with path.open(newline="", encoding="utf-8") as file:
            return [
                (r["source"], r["tags"], r["score.hat"] and float(r["score.hat"]), r["error"])
                for r in csv.DictReader(file)
            ]
    if path.suffix == ".parquet":
        return list(map(row_of, pq.read_table(path).to_pylist()))
    return [row_of(json.loads(line)) for line in path.read_bytes().splitlines()]


def row_of(record):
    if record.get("error"):
        return record["source"], "", "", record["error"]["code"]
    return record["source"], "|".join(record["tags"]), record["scores"]["hat"], ""


def expected_rows(tagger):
    results = tagger.tag(sorted(Path("in").iterdir()))
    return [pytest.approx(row_of(result.to_dict()), abs=2e-5) for result in results]


@every_format
@pytest.mark.parametrize("cores", [1, 2])
def test_each_format_holds_the_taggers_results(tagger, out, cores):
    tally = tag(tagger, out, cores=cores)
    assert (tally.done, tally.failed) == (9, 1)
    assert rows(out) == expected_rows(tagger)


@pytest.mark.parametrize(
    ("name", "step", "calls"),
    [
        *product(["out.jsonl", "out.csv"], ["prepare_append", "commit"], [1, 2, 3]),
        *product(["out.parquet"], ["add_pending"], [1, 2, 3]),
        *product(["out.parquet"], ["prepare_replace", "commit"], [1]),
    ],
)
def test_a_kill_at_any_step_loses_and_doubles_nothing(tagger, name, step, calls, monkeypatch):
    out = Path(name)
    real, counted = getattr(Journal, step), iter(range(1, 99))

    def fatal(*arguments):
        if next(counted) == calls:
            raise Killed
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Journal, step, fatal)
        tag(tagger, out)
    tag(tagger, out)
    assert rows(out) == expected_rows(tagger)


@pytest.mark.parametrize("out", [Path("out.jsonl"), Path("out.csv")], ids=str)
@pytest.mark.parametrize("failure", [OSError, Killed])
def test_rows_cut_by_a_full_disk_or_a_kill_are_made_again(tagger, out, failure, monkeypatch):
    appends = count(1)

    def disk_fills(file):
        file.flush()
        if next(appends) == 2:
            file.truncate(file.tell() - 100)
            raise failure

    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(text_files, "flush_to_disk", disk_fills)
        tag(tagger, out)
    assert tag(tagger, out).earlier == 3
    assert rows(out) == expected_rows(tagger)


@pytest.mark.slow
def test_a_killed_process_goes_on_where_it_was():
    for number in range(2000):
        os.link(f"in/{number % 8}.jpg", f"in/copy-{number}.jpg")
    command, out = ["tag", "in", "-m", str(FIXED_MODEL), "-o", "out.jsonl"], Path("out.jsonl")

    def has_committed():
        """A commit takes at most 3 rows there, and follows each append."""
        return out.exists() and out.read_bytes().count(b"\n") > 100

    program = "import dropnet.tagging.folder_tagging as f; f.COMMIT_ROWS = 3; "
    program += "import dropnet.pipeline as p; p._LONE_THREAD_BATCH = 3; "
    program += "from dropnet.runners import CpuRunner; CpuRunner.batch_size = 3; "
    program += "from dropnet.cli import main; main()"
    with subprocess.Popen([sys.executable, "-c", program, *command, "--threads", "2"]) as process:
        while process.poll() is None and not has_committed():
            time.sleep(0.01)
        process.kill()
    before = out.read_bytes()
    assert 0 < before.count(b"\n") < 2009
    assert "done before" in dropnet(*command).stderr
    assert out.read_bytes().startswith(before)
    assert [row[0] for row in rows(out)] == sorted(map(str, Path("in").iterdir()))


@every_format
def test_a_second_run_adds_only_new_images(tagger, out):
    tag(tagger, out)
    before = rows(out)
    shutil.copy(PEOPLE[0], "in/00-new.jpg")
    Path("in/3.jpg").unlink()
    tally = tag(tagger, out)
    assert (tally.earlier, tally.failed) == (9, 1)
    assert rows(out)[:9] == before
    assert [row[0] for row in rows(out)[9:]] == ["in/00-new.jpg"]


@every_format
@pytest.mark.parametrize("killed_after", [None, "roll_back", "pending"])
def test_changed_and_mended_images_get_new_rows(tagger, out, killed_after, monkeypatch):
    shutil.copy(PEOPLE[0], "in/two\nlines.jpg")
    tag(tagger, out)
    shutil.copy(PEOPLE[0], "in/empty.jpg")
    shutil.copy(PEOPLE[1], "in/two\nlines.jpg")
    if killed_after:
        real = getattr(Journal, killed_after)

        def fatal(journal, *arguments):
            found = real(journal, *arguments)
            if journal.superseded:
                raise Killed
            return found

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(Journal, killed_after, fatal)
            tag(tagger, out)
    tally = tag(tagger, out)
    assert (tally.done, tally.failed) == (10, 0)
    assert tally.earlier >= 8
    assert sorted(rows(out)) == expected_rows(tagger)


@every_format
def test_a_passing_failure_is_tried_again(tagger, out, monkeypatch):
    def share_is_down(*_, **__):
        raise ImageError("unreadable_image", "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr("dropnet.pipeline.decode", share_is_down)
        assert tag(tagger, out).failed == 9
    assert tag(tagger, out).failed == 1
    assert sorted(rows(out)) == expected_rows(tagger)


@every_format
def test_an_image_that_ran_out_of_memory_is_tried_again(tagger, out, monkeypatch):
    def exhausted(*_, **__):
        raise ImageError("out_of_memory", "Memory ran out.")

    with monkeypatch.context() as patch:
        patch.setattr("dropnet.pipeline.decode", exhausted)
        tag(tagger, out)
    assert {row[3] for row in rows(out)} == {"out_of_memory"}
    assert tag(tagger, out).earlier == 0
    assert rows(out) == expected_rows(tagger)


@every_format
@pytest.mark.parametrize("cores", [1, 2])
def test_an_image_that_is_replaced_just_after_its_read_gets_a_new_row(tagger, out, cores):
    real = Pipeline.prepare

    def read_and_replace(self, source, path, **options):
        prepared = real(self, source, path, **options)
        if source == "in/0.jpg":
            shutil.copy(PEOPLE[1], path)
        return prepared

    with patch.object(Pipeline, "prepare", read_and_replace):
        tag(tagger, out, cores=cores)
    assert rows(out) != expected_rows(tagger)
    assert tag(tagger, out).earlier == 8
    assert sorted(rows(out)) == expected_rows(tagger)


@pytest.mark.parametrize("change", ["replaced", "added", "restart"])
def test_a_finished_parquet_file_stays_until_its_successor_is_whole(tagger, change):
    out = Path("out.parquet")
    tag(tagger, out)
    before = out.read_bytes()
    for changed in ("in/0.jpg", "in/1.jpg"):  # Two repeats are killed.
        shutil.copy(PEOPLE[2], changed + ".new.jpg" * (change == "added"))
        with pytest.raises(Killed):
            tag(tagger, out, restart=change == "restart", on_progress=Mock(side_effect=Killed))
        assert out.read_bytes() == before
    tag(tagger, out)
    assert sorted(rows(out)) == expected_rows(tagger)


@every_format
@pytest.mark.parametrize("restart", [False, True])
def test_a_rewritten_file_stays_private_and_so_does_its_progress_file(tagger, out, restart):
    tag(tagger, out)
    out.chmod(0o600)
    shutil.copy(PEOPLE[1], "in/0.jpg")
    tag(tagger, out, restart=restart)
    assert sorted(rows(out)) == expected_rows(tagger)
    assert [path.stat().st_mode & 0o777 for path in Path().glob("out.*")] == [0o600, 0o600]


def test_notes_behind_the_rows_of_a_killed_job_are_not_cut_off(tagger):
    out = Path("out.jsonl")
    with patch.object(text_files, "flush_to_disk", side_effect=Killed), pytest.raises(Killed):
        tag(tagger, out)
    for mine in (out.read_bytes() + b"my notes\n", b"my notes\n"):
        out.write_bytes(mine)
        with pytest.raises(DropnetError, match="Move it away"):
            tag(tagger, out)
        assert out.read_bytes() == mine


@pytest.mark.parametrize("appended", [0, 100, None])
def test_a_text_file_that_format_1_left_half_written_is_completed(tagger, appended):
    out = Path("out.jsonl")
    tag(tagger, out)
    tag(tagger, out)  # It moves the log into the table that format 1 has.
    whole = out.read_bytes()
    first, rest = whole[:500], whole[500:]
    out.write_bytes(first + rest[:appended])
    with closing(sqlite3.connect("out.jsonl.progress")) as database, database:
        database.executescript(
            "CREATE TABLE old AS SELECT settings, written, announced, superseded FROM job;"
            "DROP TABLE job; DROP TABLE log; ALTER TABLE old RENAME TO job; PRAGMA user_version = 1"
        )
        database.execute("UPDATE job SET written = ?", [f"[500, {zlib.crc32(first)}]"])
        database.execute("INSERT INTO pending VALUES (?)", [rest])
    assert tag(tagger, out).earlier == 9
    assert out.read_bytes() == whole


def test_an_output_that_is_moved_meanwhile_ends_the_job(tagger):
    out = Path("out.csv")
    with pytest.raises(DropnetError, match="was moved"):
        tag(tagger, out, on_progress=lambda _: out.rename("peek.csv"))
    tag(tagger, out)
    assert rows(out) == expected_rows(tagger)


def test_an_output_that_is_a_link_stays_one(tagger):
    Path("out.csv").symlink_to("elsewhere.csv")
    tag(tagger, Path("out.csv"))
    assert len(rows(Path("elsewhere.csv"))) == 9


def test_restart_replaces_our_own_results(tagger):
    tag(Tagger("face"), Path("out.csv"))
    tag(tagger, Path("out.csv"), restart=True)
    assert rows(Path("out.csv")) == expected_rows(tagger)


@pytest.mark.parametrize(
    ("options", "folder", "difference"),
    [
        ({"model": "face"}, "in", "model"),
        ({"precision": "fp32"}, "in", "precision"),
        ({"thresholds": "balanced"}, "in", "thresholds"),
        ({"overrides": {"hat": 0.123}}, "in", "thresholds"),
        ({"attributes": ["hat"]}, "in", "attributes"),
        ({"all_tags": True}, "in", "shown tags"),
        ({}, ".", "paths"),
    ],
)
def test_two_jobs_never_share_a_file(tagger, options, folder, difference):
    out = Path("out.jsonl")
    tag(tagger, out)
    before = out.read_bytes()
    with pytest.raises(DropnetError, match=f"differs in: {difference}"):
        tag(Tagger(**{"model": FIXED_MODEL, **options}), out, folder)
    assert out.read_bytes() == before


@every_format
@pytest.mark.parametrize("history", ["none", "replaced", "extended"])
def test_a_file_that_we_did_not_write_is_never_touched(tagger, out, history):
    if history != "none":
        tag(tagger, out)
    mine = (out.read_bytes() if history == "extended" else b"") + b"my notes\n"
    out.write_bytes(mine)
    with pytest.raises(DropnetError, match="Move it away"):
        tag(tagger, out, restart=True)
    assert out.read_bytes() == mine


@every_format
def test_a_deleted_output_is_made_again(tagger, out):
    tag(tagger, out)
    out.unlink()
    tag(tagger, out)
    assert rows(out) == expected_rows(tagger)


def test_two_processes_never_write_one_file(tagger):
    with open_journal(Path("out.csv")), pytest.raises(DropnetError, match="Another dropnet"):
        tag(tagger, Path("out.csv"))


@every_format
def test_any_file_name_gives_one_valid_row(tagger, out):
    Path("odd").mkdir()
    for name in (b'a,"b"\n.jpg', b"caf\xe9.jpg", "写真.jpg".encode()):
        shutil.copy(PEOPLE[0], b"odd/" + name)
    assert tag(tagger, out, "odd").failed == 0
    assert [row[0] for row in rows(out)] == ['odd/a,"b"\n.jpg', "odd/caf\\xe9.jpg", "odd/写真.jpg"]


def test_no_csv_cell_is_a_formula(model_copy):
    spec = model_copy / "spec.json"
    spec.write_text(spec.read_text().replace('"female"', '"=1+1"'))
    Path("in").rename("=in")
    tag(Tagger(model_copy, overrides={"=1+1": 0}), Path("out.csv"), "=in")
    table = list(csv.reader(Path("out.csv").read_text().splitlines()))
    assert not [cell for row in table for cell in row if cell.startswith("=")]
    assert Path(table[1][0]).is_file()
    assert table[1][1].startswith("'=1+1")
