"""Result files of format 2 still open and resume. Expected values are that release's own."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from system.formats.stored import MODIFIED, dropnet
from system.formats.write_format_2_results import write_model

from dropnet.files import path_text
from dropnet.tagging import fingerprint

FORMAT_2 = Path(__file__).with_name("format_2")
RECORDS = [json.loads(line) for line in (FORMAT_2 / "results/tags.jsonl").read_text().splitlines()]
TAG = "tag crops -m colours --precision fp32"
every_format = pytest.mark.parametrize("name", ["tags.jsonl", "tags.csv", "tags.parquet"])


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("crops", "results"):
        shutil.copytree(FORMAT_2 / name, name)
    for crop in Path("crops").iterdir():
        os.utime(crop, (MODIFIED, MODIFIED))
    write_model(Path("colours"))
    monkeypatch.setattr(
        fingerprint, "path_text", lambda path: path_text(path).replace(str(Path.cwd()), "/srv/shop")
    )


def records(command):
    return [json.loads(line) for line in dropnet(command).stdout.splitlines()]


def test_records_are_as_before_but_for_unknown():
    for new, old in zip(records(TAG), RECORDS, strict=True):
        unknown = new.pop("unknown", [])
        assert len(unknown) == (8 if new["source"] == "crops/grey.png" else 0)
        assert new == old | (
            {"scores": pytest.approx(old["scores"], abs=1e-4)} if "tags" in old else {}
        )


@every_format
def test_results_are_searched(name):
    assert records(f"find results/{name} --json") == [r for r in RECORDS if "vector" in r]


@every_format
def test_results_are_resumed_and_their_new_rows_can_say_unknown(name):
    out = Path("results", name)
    shutil.copy("crops/grey.png", "crops/new.png")
    summary = dropnet(f"{TAG} -o", out).stderr
    assert "1 image in" in summary and "4 done before, 1 failed" in summary
    *earlier, new = records(f"find {out} --json")
    assert earlier == [record for record in RECORDS if "vector" in record]
    assert (new["source"], len(new["unknown"])) == ("crops/new.png", 8)


def test_rows_that_waited_in_a_progress_file_reach_their_parquet_file():
    command = f"{TAG} --boxes results/boxes.csv --embeddings -o"
    assert "1 done before" in dropnet(command, "results/killed.parquet").stderr
    dropnet(command, "again.parquet")
    (old,), (new,) = (
        pq.read_table(n).to_pylist() for n in ("results/killed.parquet", "again.parquet")
    )
    np.testing.assert_allclose(old.pop("embedding"), new.pop("embedding"), atol=1e-4)
    assert old.pop("scores") == pytest.approx(new.pop("scores"), abs=1e-4)
    assert old == new and old["track"]["id"] == 7
