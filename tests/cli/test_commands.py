import json
import os
import pty
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import DROPNET, FIXED_MODEL, PEOPLE, ROOT, dropnet

pytestmark = pytest.mark.slow


def test_tag_pipes_json_lines_and_exits_with_1_if_an_image_failed(tmp_path):
    shutil.copy(PEOPLE[0], tmp_path / "a.jpg")
    (tmp_path / "Thumbs.db").touch()
    assert dropnet("tag", tmp_path, "-m", FIXED_MODEL).returncode == 0
    (tmp_path / "b.jpg").write_bytes(PEOPLE[0].read_bytes()[:1000])
    done = dropnet("tag", tmp_path, "-m", FIXED_MODEL, "--threshold", "hat=0")
    good, bad = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, bad["error"]["code"]) == (1, "unreadable_image")
    assert "hat" in good["tags"]
    assert "1 failed, 1 other file skipped" in done.stderr


def test_tag_passes_on_the_chosen_attributes_and_all_tags():
    def record(*options):
        command = ["tag", PEOPLE[0], "-m", FIXED_MODEL, "--threshold", "age_old=0", *options]
        return json.loads(dropnet(*command, "--thresholds", "balanced").stdout)

    assert "age_old" not in record()["tags"]
    assert "age_old" in record("--all-tags")["tags"]
    chosen = record("--attributes", "bag, female", "--attributes", "hat")
    assert list(chosen["scores"]) == ["female", "hat", "bag"]


def test_tag_shows_a_table_on_a_terminal_where_names_stay_text(tmp_path):
    shutil.copy(PEOPLE[0], tmp_path / "[bold]\x1b[2J.jpg")
    screen, terminal = pty.openpty()
    command = [*DROPNET, "tag", ".", "-m", FIXED_MODEL]
    subprocess.run(command, stdout=terminal, cwd=tmp_path, check=True)
    shown = os.read(screen, 2**16).decode()
    assert "Tags" in shown
    assert r"[bold]\x1b[2J.jpg" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tag examples -m pedestrain", "shipped model: face, face-open, pedestrian"),
        ("tag nowhere -m face", "no file or folder nowhere"),
        ("tag train -m face", "no images"),
        ("tag examples -m face -o out.xlsx", ".jsonl, .csv or .parquet"),
        ("tag examples -m face --thresholds best", "Known: f1, accuracy, balanced"),
        ("tag examples -m pedestrian -m face", "Several -m need --detect"),
        ("tag examples -m face -o a.csv --output b.csv", "--output takes one value"),
        ("tag examples -m face --attributes smilling", "Did you mean smiling"),
        ("tag examples -m face -m pedestrian --detect --attributes smiling", "of pedestrian"),
        ("tag examples -m face --embeddings", "needs a Parquet file"),
        ("eval -m face --data examples", "the model has none of these"),
        ("train no.toml --data examples --out runs/none", "no.toml: No such file"),
    ],
)
def test_a_job_that_cannot_start_exits_with_2(arguments, message):
    done = dropnet(*arguments.split(), cwd=ROOT)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.parametrize("arguments", ["train --data x --out y", "export x --out y"])
def test_a_missing_extra_prints_the_install_line(arguments, tmp_path):
    program = "import sys; sys.modules['torch'] = None; from dropnet.cli import main; main()"
    command = [sys.executable, "-c", program, *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 2
    assert f'pip install ".[{arguments.split()[0]}]"' in done.stderr


def test_eval_matches_labels_by_name_and_reports_every_set(tiny_model, figures, tmp_path):
    # Person 1 wears red and person 0 does not, so the last label is wrong.
    labels = {"1-0": 1, "1-1": 1, "0-0": 0, "0-1": 1}
    lines = [f"{figures.parent / name}.png,0,{red}" for name, red in labels.items()]
    (tmp_path / "test.csv").write_text("\n".join(["image,green_bottom,red_top", *lines]))
    command = ["eval", "-m", tiny_model, "--data", tmp_path / "test.csv"]
    report = json.loads(dropnet(*command, "--json").stdout)
    expected = pytest.approx({"balanced": 250 / 3, "accuracy": 75, "f1": 80})
    assert report["means"] == {"f1": expected, "accuracy": expected, "balanced": expected}
    shown = " ".join(dropnet(*command).stdout.split())
    assert "red_top 3 83.33 75.00 80.00" in shown
    assert "negative labels: green_bottom" in shown


def test_info_shows_attributes_and_terms():
    shown = dropnet("info", "-m", "face").stdout
    assert "5_o_clock_shadow" in shown
    assert "Non-commercial" in shown


def test_a_wheel_can_hold_the_open_models_alone(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    environment = os.environ | {"DROPNET_OPEN_ONLY": "1"}
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True, env=environment)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    shown = dropnet("info", cwd=tmp_path).stdout
    assert shown.count("Commercial use is allowed") == 2 and "research" not in shown
    assert dropnet("info", "pedestrian", cwd=tmp_path).returncode == 2


def test_the_wheel_tags_with_its_own_models_and_examples(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    assert str(tmp_path) in dropnet("info", "face", cwd=tmp_path).stdout
    done = dropnet("tag", "dropnet/shipped/examples/faces", "-m", "face", cwd=tmp_path)
    assert len(done.stdout.splitlines()) == 2
