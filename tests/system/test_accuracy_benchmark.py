import importlib
import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from support import FIXED_MODEL, PEOPLE, ROOT

BENCHMARK = ROOT / "benchmarks/accuracy"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK)
    return importlib.import_module


def test_it_writes_the_figures_of_a_model_that_tags_everything(tmp_path):
    model = shutil.copytree(FIXED_MODEL, tmp_path / "models/pedestrian")
    spec = json.loads((model / "spec.json").read_text())
    spec["thresholds"] = dict.fromkeys(spec["thresholds"], dict.fromkeys(spec["attributes"], 0))
    (model / "spec.json").write_text(json.dumps(spec | {"subject": "person"}))
    (model / "README.md").write_text("# pedestrian\n\n## Measured on test sets\n\nStale.\n")
    # Three women, two of them one person with a hat, and a man.
    rows = map("{},{}".format, PEOPLE, ["a,1,1", "a,1,1", "b,1,0", "c,0,0"])
    table = "\n".join(["image,person_id,female,hat", *rows])
    for name in ("market1501", "peta-unseen"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "labels.csv").write_text(table)
    others = tmp_path / "prepared/pedestrian/test"
    shutil.copytree(PEOPLE[0].parent, others / "people")
    (others / "animals").mkdir()
    Image.new("RGB", (64, 128)).save(others / "animals/black.png")
    for name, attribute in (("photos", "legs_visible"), ("ccp", "pants")):
        rows = map("{},{}".format, PEOPLE, ["train,1", "test,0", "test,1"])
        (others.parent / f"{name}.csv").write_text("\n".join([f"image,split,{attribute}", *rows]))
    faces = {key: [[61, 62]] for key in ("curve", "balanced", "f1", "accuracy")}
    (tmp_path / "chart.json").write_text(json.dumps({"CelebA": faces}))

    options = "--models models --only pedestrian --write --chart chart.svg"
    command = [sys.executable, BENCHMARK, ".", *options.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| Market-1501 | 2 | 50.00 | 62.50 | 76.19 |" in done.stdout
    assert "| People whose legs do not show | A tag for the legs | 1 | 100.0% |" in done.stdout
    assert "| ImageNet's animals | Not withheld | 1 | 0.0% |" in done.stdout
    assert f"| All detected people | Withheld | {len(PEOPLE)} | 0.0% |" in done.stdout
    card = (model / "README.md").read_text()
    assert "Stale" not in card
    assert "| hat | 2 | 50.0 | 50.0 | 66.7 |" in card
    assert "| Market-1501 | female | 3 | 2 | 0.0 | 100.0 | 0.0 | - | 0.0 |" in card
    assert "| Market-1501 | male | 1 | 1 | - | 100.0 | 100.0 | - | 0.0 |" in card
    texts = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {"our f1 set: 50.0, 62.5", "our f1 set: 61.0, 62.0", "the paper: 82.2, 93.8"} <= texts


@pytest.mark.parametrize("rest", ["", "\n## Later\n\nKept.\n"])
def test_writing_again_replaces_only_the_measured_part(load, rest):
    with_part = load("card_part").with_part
    old, new = (f"## Measured on test sets\n\n### By size\n\n{text}\n" for text in ("1", "2"))
    assert with_part(with_part("# a\n", old) + rest, new) == f"# a\n\n{new}{rest}"


def test_framings_and_sizes_are_as_the_card_says(load):
    suites, crop = load("suites"), np.zeros((100, 50, 3), np.uint8)
    changed = [suites.cut_tighter(crop), suites.pad_looser(crop)]
    changed += [suites.shrink(crop, 32), suites.shrink(crop, 200)]
    assert [each.shape[:2] for each in changed] == [(80, 40), (140, 70), (32, 16), (100, 50)]
