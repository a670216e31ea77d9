import csv
import time
import tracemalloc
from pathlib import Path

import pytest

from dropnet.results import Crossing, Result, Track
from dropnet.search import people, read_csv, read_json, read_parquet

NOON = 1_780_228_800.0  # 2026-05-31 12:00 UTC
in_each_format = pytest.mark.parametrize("name", ["r.jsonl", "r.csv", "r.parquet"])


@pytest.fixture
def count(run):
    """Gives the CSV's rows by source, line, direction and interval."""

    def count(*arguments):
        Path("counts.csv").unlink(missing_ok=True)
        done = run("count", *arguments, "-o", "counts.csv")
        assert done.returncode == 0, done.stderr
        with Path("counts.csv").open(newline="") as file:
            return {" ".join([*row.values()][:4]).strip(): row for row in csv.DictReader(file)}

    return count


def split(row, name):
    return [int(row[f"{kind}.{name}"]) for kind in ("yes", "no", "unknown")]


def seen(number, start, end, frames=9, state=None, crossings=None):
    return {"frame": 1, "time": start, "track": Track(number, start, end, frames, state, crossings)}


@in_each_format
def test_unknowns_are_counted_apart(name, street, write_results, count, run):
    scores = {"hat": 0.9, "backpack": 0.1, "upper_red": 0.0}
    write_results(
        name, [*street, Result("grey", ["hat"], [1, 0, 0], scores, unknown=["upper_red"])]
    )
    total = count(name)[""]
    assert (total["people"], split(total, "hat")) == ("6", [2, 4, 0])
    assert split(total, "upper_red") == [5, 0, 1]
    assert count(name, "hat", "--not", "upper_red")[""]["people"] == "0"
    assert count(name, "backpack", "--not", "hat")[""]["people"] == "3"
    done = run("count", name)
    assert "upper_red 5 0 1" in " ".join(done.stdout.split())
    assert "not counted: 3." in done.stderr


def test_the_table_shows_a_subjective_attribute_only_on_request(write_results, count, run):
    scores = {"pretty": 0.9, "hat": 0.9, "red": 0.0, "is_crop": 1.0}
    results = [Result("a", ["hat"], [1, 1, 0, 1], scores, unknown=["red"])]
    write_results("r.jsonl", results, {"own": list(scores)})
    assert " ".join(run("count", "r.jsonl").stdout.split()[5:]) == "hat 1 0 0 red 0 0 1"
    assert "pretty" in run("count", "r.jsonl", "pretty").stdout
    columns = [column for column in count("r.jsonl")[""] if "yes" in column]
    assert columns == ["yes.pretty", "yes.hat", "yes.red"]


@in_each_format
@pytest.mark.parametrize("order", [1, -1])
def test_a_track_of_given_boxes_counts_as_its_last_record(
    name, order, record, write_results, count
):
    results = [
        record(source, hat, frame=frame, track=Track(number, 0.0, n / 25, n))
        for n, hat in enumerate((0.1, 0.2, 0.9), 1)
        for source, frame in (
            ("a.mp4", n),
            ("b.mp4", n),
            (f"x/{n}.jpg", None),
            (f"y/{n}.jpg", None),
        )
        for number in (1, 2)
    ]
    assert split(count(write_results(name, results[::order]))[""], "hat") == [8, 0, 0]


def test_a_live_person_counts_once_in_each_run(part, write_parts, count):
    results = [
        part("body", "rtsp://a", 1, 0, **seen(1, NOON, NOON + 1, 10, "settled")),
        part("face", "rtsp://a", None, 1, **seen(1, NOON + 1, NOON + 2, 10, "settled")),
        part("face", "rtsp://a", 1, 1, **seen(1, NOON + 1, NOON + 3, 20, "ended")),
        part("body", "rtsp://a", 1, 1, **seen(1, NOON, NOON + 5, 50, "ended")),
        # The second run is killed before its person leaves.
        part("body", "rtsp://a", 1, 0, **seen(1, NOON + 60, NOON + 61, 10, "settled")),
    ]
    total = count(write_parts("r.jsonl", results))[""]
    assert (split(total, "any_bag"), split(total, "smiling")) == ([1, 1, 0], [1, 0, 1])


@in_each_format
def test_a_person_and_their_faces_count_and_cross_once(name, part, write_parts, count):
    door = [Crossing("door", 2.0, "left")]
    results = [
        part("face", "v.mp4", 2, 0, **seen(1, 0, 1, frames=3)),
        part("face", "v.mp4", 2, 1, **seen(2, 2, 5, frames=30, crossings=door)),
        part("body", "v.mp4", 2, 1, **seen(2, 0, 9, frames=90, crossings=door)),
        part("face", "v.mp4", None, 0, **seen(3, 2, 5)),
    ]
    rows = count(write_parts(name, results))
    assert (split(rows[""], "smiling"), split(rows[""], "any_bag")) == ([1, 1, 0], [1, 0, 1])
    assert rows["door left"]["crossings"] == "1"


@pytest.fixture
def walkers(record):
    ways = [(8.0, "left"), (12.0, "right"), (31.0, "left")]
    there_and_back = [Crossing("=<b>", at, direction) for at, direction in ways]
    return [
        record("v.mp4", 0.9, **seen(1, 5, 35, crossings=there_and_back)),
        record("v.mp4", 0.1, **seen(2, 9.9, 11, crossings=[Crossing("=<b>", 10.0, "right")])),
        record("v.mp4", 0.9, **seen(3, 20, 21)),
    ]


@in_each_format
def test_each_interval_line_and_direction_has_a_row(name, walkers, write_results, count):
    rows = count(write_results(name, walkers), "--every", "10s")

    def column(series, heading="people"):
        return [int(rows[f"v.mp4 {series} 0:00:{n}0"][heading]) for n in range(4)]

    assert (column(" "), column(" ", "yes.hat")) == ([2, 0, 1, 0], [1, 0, 1, 0])
    assert (column("'=<b> left"), column("'=<b> right")) == ([1, 0, 0, 1], [0, 2, 0, 0])
    assert (rows["'=<b> left"]["people"], rows["'=<b> left"]["crossings"]) == ("1", "2")
    assert split(rows["'=<b> right"], "hat") == [1, 1, 0]
    assert list(count(name, "--after", 30)) == ["", "'=<b> left"]


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="The time zone cannot be set.")
def test_a_live_day_starts_at_local_midnight(record, write_results, count, monkeypatch):
    starts = [NOON + 3600 * hours for hours in (6.4, 6.6, 7)]
    results = [record("camera:0", **seen(1, at, at + 1, state="ended")) for at in starts]
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "IST-5:30")
        time.tzset()
        rows = count(write_results("r.jsonl", results), "--every", "1d")
    time.tzset()
    days = [(row["interval"], row["people"]) for row in rows.values()][1:]
    assert days == [("2026-05-31 00:00:00", "1"), ("2026-06-01 00:00:00", "2")]


def test_the_page_keeps_text_as_text(walkers, write_results, run):
    run("count", write_results("r.jsonl", walkers), "--every", "10s", "-o", "counts.html")
    page = Path("counts.html").read_text()
    assert "Across =&lt;b&gt;, going right: 2" in page
    assert page.count('class="chart"') == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("r.csv -o r.csv", "r.csv exists already"),
        ("r.csv -o counts.xlsx", "must end in .csv or .html"),
        ("r.csv --every 0s", "is no duration"),
        ("r.csv --every 1h", "--every needs times"),
        ("long.csv --every 1s", "Give a longer --every"),
        ("r.csv bakpack", "Did you mean backpack?"),
    ],
)
def test_a_count_that_cannot_be_made_says_why(arguments, message, record, write_results, run):
    content = write_results("r.csv", [record("a.png")]).read_bytes()
    write_results("long.csv", [record("v.mp4", **seen(n, n * 1e5, n * 1e5)) for n in (0, 1)])
    done = run("count", *arguments.split())
    assert (done.returncode, done.stdout, Path("r.csv").read_bytes()) == (2, "", content)
    assert message in done.stderr


@in_each_format
def test_memory_is_flat(name, record, write_results, count, monkeypatch):
    monkeypatch.setattr(read_json, "_BYTES_IN_BLOCK", 4000)
    monkeypatch.setattr(read_csv, "_ROWS_IN_BLOCK", 50)
    monkeypatch.setattr(read_parquet, "_ROWS_IN_BLOCK", 50)
    monkeypatch.setattr(people, "_PEOPLE_IN_BLOCK", 50)

    def peak(tracks):
        path = write_results(
            f"{tracks}{name}", [record("v", **seen(n, 0, 1)) for n in range(tracks)]
        )
        tracemalloc.start()
        assert count(path)[""]["people"] == str(tracks)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)
    assert peak(2000) < peak(200) + 100_000


@in_each_format
def test_a_crossing_outside_the_zone_counts_in_its_own_time(name, record, write_results, count):
    person = record("v.mp4", **seen(1, 0, 0.4, crossings=[Crossing("door", 3.7, "left")]))
    write_results(name, [person], job_lines=["door", "gate"])
    rows = count(name, "--after", "2.5", "--before", "4.5")
    assert (rows["door left"]["crossings"], rows["gate"]["crossings"]) == ("1", "0")
