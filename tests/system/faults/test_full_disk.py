"""A limit on the size of files stands in for a full disk: a write ends part of the way."""

import errno
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import onnx
import pytest
from support import DROPNET, commit_every
from system.formats.stored import allow_training, dropnet

resource = pytest.importorskip("resource", reason="Windows has no limits on a process")


@pytest.fixture(autouse=True)
def _output_stays_off_the_disk(capsys):
    """pytest's own capture is a file."""


@contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with patch.object(sys, "dont_write_bytecode", True):  # Python would keep a cut .pyc file.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def no_room_at_the_last_moment():
    return patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "No space left on device"))


def assert_explained(done, file):
    message = done.stderr.splitlines()[-1]
    assert done.returncode == 2
    assert message.startswith(f"Error: {file}")
    assert "Make room" in message and "repeat the command" in message
    assert not list(Path().rglob("*.dropnet-partial"))


@pytest.mark.parametrize(
    ("name", "size"), [("out.jsonl", 0), ("out.jsonl", 180_000), ("out.parquet", 240_000)]
)
def test_tagging_keeps_its_rows_and_goes_on(name, size, monkeypatch):
    commit_every(20, monkeypatch)
    for number in range(400):
        shutil.copy("crops/red-gray.png", f"crops/{number:0200}.png")
    with room_for(size):
        assert_explained(dropnet("tag crops -m model -o", name), name)
    assert ("done before" in dropnet("tag crops -m model -o", name).stderr) == (size > 0)
    assert dropnet("find --json", name).stdout.count("\n") == 404


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_result_file_that_does_not_fit_is_named_and_an_earlier_one_stays(name):
    dropnet("tag crops -m model -o", name)
    shutil.copy("crops/red-gray.png", "crops/new.png")
    with no_room_at_the_last_moment():
        assert_explained(dropnet("tag crops -m model -o", name), f"{name}: No space left")
    assert dropnet("find", name).stdout.count("\n") == 4
    dropnet("tag crops -m model -o", name)
    assert dropnet("find", name).stdout.count("\n") == 5


def test_training_keeps_its_checkpoint(monkeypatch):
    allow_training(monkeypatch)
    monkeypatch.setattr("dropnet.train.loop.CHECKPOINT_SECONDS", 0)
    checkpoint = Path("killed-run/checkpoint.pt").read_bytes()
    first_too_large = {1000: "run.json", 9000: "scratch/training/crops-", 150_000: "checkpoint.pt"}
    for size, file in first_too_large.items():
        with room_for(size):
            done = dropnet("train recipe.toml --data figures/labels.csv --out killed-run")
        assert_explained(done, f"killed-run/{file}")
    assert Path("killed-run/checkpoint.pt").read_bytes() == checkpoint


def test_export_leaves_no_folder(monkeypatch):
    allow_training(monkeypatch)
    # Tracing takes seconds, and writes nothing.
    monkeypatch.setattr("dropnet.export.job.to_onnx", lambda *_: onnx.load("model/model.onnx"))
    monkeypatch.setattr("dropnet.export.job.equalised", lambda graph, _: graph)
    with no_room_at_the_last_moment():
        assert_explained(dropnet("export run --out new"), Path.cwd() / "new/model.onnx")
    assert not Path("new").exists()


def test_the_service_says_why_it_cannot_start(monkeypatch):
    monkeypatch.setattr("dropnet.serve.server._listen", lambda *_: pytest.fail("It has started."))
    monkeypatch.setattr("tempfile.tempdir", None)
    with room_for(0):
        assert_explained(dropnet("serve -m model --port 0"), "The service needs a temporary folder")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_results_that_do_not_fit_into_standard_output_end_with_status_2():
    with Path("/dev/full").open("w") as full:
        command = [*DROPNET, "find", "results/tags.jsonl"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert_explained(done, "Standard output: No space left")


@pytest.mark.parametrize("end", [50, 5000])
def test_a_progress_file_that_was_cut_by_a_copy_is_named(end):
    dropnet("tag crops -m model -o out.csv")
    before = Path("out.csv").read_bytes()
    os.truncate("out.csv.progress", end)
    done = dropnet("tag crops -m model -o out.csv")
    assert done.returncode == 2
    assert "out.csv.progress is damaged" in done.stderr and "Move it" in done.stderr
    assert Path("out.csv").read_bytes() == before
