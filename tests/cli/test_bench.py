import json
import shutil
from itertools import count

import pytest
from support import FIXED_MODEL, PEOPLE, use_runner
from typer.testing import CliRunner

from dropnet import DropnetError, Tagger, runners
from dropnet.cli import app
from dropnet.tagging import bench as timing


def bench(*arguments):
    quickly = [] if "--seconds" in arguments else ["--seconds", "0.01"]
    command = ["bench", *quickly, "--threads", "1", *map(str, arguments)]
    return CliRunner().invoke(app, command, catch_exceptions=False)


@pytest.fixture(autouse=True)
def _cpu_only(monkeypatch):
    monkeypatch.setattr(runners, "has_gpu_package", lambda: False)


@pytest.mark.slow
def test_bench_measures_each_precision_and_leaves_out_unreadable_files(tmp_path):
    shutil.copy(PEOPLE[0], tmp_path)
    (tmp_path / "empty.jpg").touch()
    done = bench(tmp_path, "--json", "-m", FIXED_MODEL)
    report = json.loads(done.stdout)
    assert [(row["device"], row["precision"]) for row in report["back_ends"]] == [
        ("cpu", "fp32"),
        ("cpu", "int8"),
    ]
    assert all(row["files_to_file"] > 0 for row in report["back_ends"])
    assert report["auto"]["precision"] == "int8"
    assert "empty.jpg: The file is empty" in done.stderr
    assert {path.name for path in tmp_path.iterdir()} == {PEOPLE[0].name, "empty.jpg"}


@pytest.mark.slow
def test_a_back_end_that_does_not_start_is_named_and_the_others_are_shown(monkeypatch):
    def refuse(*_, **__):
        raise DropnetError("No driver.")

    monkeypatch.setattr(runners, "has_gpu_package", lambda: True)
    monkeypatch.setattr(runners, "CudaRunner", refuse)
    done = bench("-m", FIXED_MODEL)
    assert done.exit_code == 1
    assert "fp32 on cuda.\nIt does not run. No driver." in done.stderr
    assert "int8" in done.stdout
    assert "read, decode and resize" in done.stdout


def test_a_rate_is_the_crops_that_were_scored_over_the_time_they_took(monkeypatch):
    tagger, calls, now = Tagger(FIXED_MODEL), count(1), [0]

    def quarter_second_runner(crops):
        now[0] = next(calls) / 4
        return crops

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    use_runner(tagger, quarter_second_runner)
    assert (
        timing.Bench(
            tagger.pipeline, {"a": tagger.pipeline.prepare("a", PEOPLE[0])}, 2
        ).network_rate(1)
        == 4 * 32
    )


@pytest.mark.parametrize("arguments", [["--seconds", "0"], ["--seconds", "nan"], ["src"]])
def test_bench_refuses_what_it_cannot_measure(arguments):
    with pytest.raises(DropnetError, match=r"--seconds must|no readable images"):
        bench(*arguments)
