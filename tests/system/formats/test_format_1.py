"""What the first release stored still opens whole. Expected values are that release's own."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import changed
from system.formats.stored import FORMAT_1, allow_training, dropnet, work_in_a_copy

from dropnet.arrays import InputSize
from dropnet.files import path_text
from dropnet.runs.run_folder import read_run
from dropnet.tagging import fingerprint

WRITTEN_IN = "/srv/shop"
RECORDS = [json.loads(line) for line in (FORMAT_1 / "results/tags.jsonl").read_text().splitlines()]
every_format = pytest.mark.parametrize("name", ["tags.jsonl", "tags.csv", "tags.parquet"])


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    work_in_a_copy(tmp_path, monkeypatch)

    def as_if_never_moved(path):
        return path_text(path).replace(str(Path.cwd()), WRITTEN_IN)

    monkeypatch.setattr(fingerprint, "path_text", as_if_never_moved)


def records(command):
    return [json.loads(line) for line in dropnet(command).stdout.splitlines()]


def scores(found):
    return [list(record["scores"].values()) for record in found if "scores" in record]


def decisions(record):
    """A withheld record has no vector any more, and a message may be worded anew."""
    reasons = {key: record[key]["code"] for key in ("withheld", "error") if key in record}
    left_out = {"scores", "vector"} if "withheld" in record else {"scores"}
    return {key: record[key] for key in record.keys() - left_out} | reasons


def without_unknown(path):
    """A Parquet file gains that column when it is written again."""
    table = pq.read_table(path)
    assert table["unknown"].null_count == len(table)
    return table.drop_columns("unknown")


def holds(new, old):
    """A document may have gained fields since."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], old[key]) for key in old)
    return new == old


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_the_model_gives_its_records(precision):
    found = records(f"tag crops -m model --precision {precision}")
    assert [*map(decisions, found)] == [*map(decisions, RECORDS)]
    np.testing.assert_allclose(scores(found), scores(RECORDS), atol=0.03)


def test_no_field_of_the_spec_is_lost():
    assert holds(*records("info model --json"), json.loads(Path("model/spec.json").read_text()))


def test_the_run_exports_to_the_same_model(monkeypatch):
    allow_training(monkeypatch)
    assert dropnet("export run --out again").returncode == 0
    new, old = (records(f"tag crops -m {name} --precision fp32") for name in ("again", "model"))
    np.testing.assert_allclose(scores(new), scores(old), atol=1e-4)
    new, old = (records(f"info {name} --json")[0] for name in ("again", "model"))
    for field in ("attributes", "groups", "input_size", "thresholds", "provenance", "terms"):
        assert new[field] == old[field]
    assert "Two-coloured figures." in Path("again/README.md").read_text()


def test_the_run_is_audited_to_the_same_list(monkeypatch):
    allow_training(monkeypatch)
    assert dropnet("audit run --data figures --out again").returncode == 0
    listed = Path("again/suspects.csv").read_text().replace(str(Path.cwd()), WRITTEN_IN)
    assert listed == Path("audit/suspects.csv").read_text()
    assert "data:image/jpeg" in Path("again/review.html").read_text()


def test_the_killed_run_goes_on_and_the_finished_one_is_left_alone(monkeypatch):
    allow_training(monkeypatch)
    train = "train recipe.toml --data figures/labels.csv --out"
    assert "already trained" in dropnet(train, "run").stderr
    done = dropnet(train, "killed-run")
    assert done.returncode == 0 and "Resuming at step 84" in done.stderr
    new, old = (json.loads(Path(run, "run.json").read_text()) for run in ("killed-run", "run"))
    assert new["outcome"]["history"][:27] == old["outcome"]["history"][:27]
    resumed, unbroken = (np.load(f"{run}/evidence.npz")["scores"] for run in ("killed-run", "run"))
    np.testing.assert_array_equal(resumed > 0.5, unbroken > 0.5)


@every_format
def test_results_are_searched(name):
    found = dropnet(f"find results/{name} green_bottom --not top_red")
    assert found.stdout == "crops/blue-green.png\n"
    assert records(f"find results/{name} --json") == [r for r in RECORDS if r.get("tags")]


@every_format
def test_results_are_resumed(name):
    out = Path("results", name)
    shutil.copy("crops/red-gray.png", "crops/new.png")
    summary = dropnet("tag crops -m model -o", out).stderr
    assert "1 image in" in summary and "6 done before, 1 failed" in summary
    if out.suffix == ".parquet":
        assert without_unknown(out)[:6] == pq.read_table(FORMAT_1 / out)
    else:
        assert out.read_bytes().startswith((FORMAT_1 / out).read_bytes())
    found = dropnet(f"find {out} top_red --not green_bottom").stdout
    assert sorted(found.split()) == ["crops/new.png", "crops/red-gray.png"]


def test_rows_that_waited_in_a_progress_file_reach_their_parquet_file():
    assert "6 done before" in dropnet("tag crops -m model -o results/killed.parquet").stderr
    assert without_unknown("results/killed.parquet") == pq.read_table("results/tags.parquet")


def test_results_with_boxes_are_resumed_and_searched():
    summary = dropnet("tag crops -m model --boxes boxes.csv -o results/boxes.csv").stderr
    assert "0 files in" in summary and "1 done before" in summary
    (row,) = csv.DictReader((FORMAT_1 / "results/boxes.csv").read_text().splitlines())
    (found,) = records("find results/boxes.csv --json")
    assert (found["box"], found["tags"]) == ([2, 2, 30, 38], row["tags"].split("|"))


def test_a_killed_run_that_relied_on_the_old_defaults_goes_on_with_them(monkeypatch):
    allow_training(monkeypatch)
    recipe, record = Path("recipe.toml"), Path("killed-run/run.json")
    lines = recipe.read_text().splitlines()
    recipe.write_text("\n".join(x for x in lines if not x.startswith(("input_size", "optimiser"))))
    run = json.loads(record.read_text())
    run["recipe"]["input_size"] = run["recipe"]["optimiser"]["learning_rate"] = None
    record.write_text(json.dumps(run))
    done = dropnet("train recipe.toml --data figures/labels.csv --out killed-run")
    assert done.returncode == 0 and "Resuming at step 84" in done.stderr
    stored = read_run(Path("killed-run")).recipe
    assert (stored.input_size, stored.learning_rate) == (InputSize(32, 16, "area"), 0.0015)


def test_a_killed_student_goes_on_with_its_teachers_stored_outputs(monkeypatch):
    import torch

    allow_training(monkeypatch)
    with Path("recipe.toml").open("a") as recipe:
        recipe.write("\n[teacher]\nbackbone = 'no_longer_needed'\nepochs = 1\n")
    record = Path("killed-run/run.json")
    run = json.loads(record.read_text())
    run["recipe"]["teacher"] = {"backbone": "no_longer_needed", "epochs": 1}
    record.write_text(json.dumps(run))
    Path("killed-run/teacher").mkdir()
    outputs = {"leanings": np.zeros((36, 3), np.float32), "features": np.zeros((36, 5), np.float16)}
    np.savez("killed-run/teacher/0123456789abcdef.npz", **outputs)
    saved = torch.load("killed-run/checkpoint.pt")
    saved["learner"] = {
        f"{part}.{name}": tensor
        for part in ("learner", "network")
        for name, tensor in saved["learner"].items()
    } | {"guess.weight": torch.zeros(5, 8), "guess.bias": torch.zeros(5)}
    saved["optimiser"]["state"] = {}
    torch.save(saved, "killed-run/checkpoint.pt")
    done = dropnet("train recipe.toml --data figures/labels.csv --out killed-run")
    assert done.returncode == 0 and "Resuming at step 84" in done.stderr


def test_a_resumed_job_goes_on_listing_every_positive_as_a_tag():
    changed(Path("model"), marks={"top_red": ["subjective"]})
    shutil.copy("crops/red-gray.png", "crops/new.png")
    dropnet("tag crops -m model -o results/tags.jsonl")
    assert json.loads(Path("results/tags.jsonl").read_text().splitlines()[-1])["tags"] == [
        "top_red"
    ]
    assert records("tag crops/new.png -m model")[0]["tags"] == []


def test_a_killed_teacher_goes_on_from_its_checkpoint(monkeypatch):
    allow_training(monkeypatch)
    recipe, record = Path("recipe.toml"), Path("killed-run/run.json")
    recipe.write_text(f"{recipe.read_text()}\n[teacher]\n{recipe.read_text()}")
    run = json.loads(record.read_text())
    run["recipe"]["teacher"] = dict(run["recipe"])
    record.write_text(json.dumps(run))
    Path("killed-run/teacher/0123456789abcdef").mkdir(parents=True)
    shutil.move("killed-run/checkpoint.pt", "killed-run/teacher/0123456789abcdef")
    done = dropnet("train recipe.toml --data figures/labels.csv --out killed-run")
    assert done.returncode == 0 and "The teacher:\nResuming at step 84" in done.stderr
