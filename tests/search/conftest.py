import sys
from functools import partial
from pathlib import Path
from subprocess import CompletedProcess

import pytest
from PIL import Image
from support import as_batches

from dropnet.cli import main
from dropnet.results import Reason, Result
from dropnet.tagging.layout import ModelInfo, ResultLayout
from dropnet.tagging.resuming import open_result_file

NAMES = ("hat", "backpack", "upper_red")
BODY_AND_FACE = {"body": ["any_bag"], "face": ["smiling"]}


def record(source, hat=0.1, backpack=0.1, upper_red=0.1, **place):
    """A score of 0.5 or more is a tag."""
    scores = dict(zip(NAMES, (hat, backpack, upper_red), strict=True))
    vector = [int(score >= 0.5) for score in scores.values()]
    return Result(source, [name for name in NAMES if scores[name] >= 0.5], vector, scores, **place)


def write_results(name, results, models=None, marks=None, job_lines=()):
    """`models` has each model's attributes, by its name."""
    about = tuple(
        ModelInfo(model, "0" * 64, model, "fp32", tuple(names), marks or {})
        for model, names in (models or {"small": NAMES}).items()
    )
    attributes = tuple(dict.fromkeys(name for model in about for name in model.attributes))
    lines = any(result.track and result.track.crossings for result in results)
    layout = ResultLayout(attributes, about, has_boxes=True, has_crossings=lines)
    with open_result_file(Path(name), layout, {"lines": [*job_lines]}) as file:
        file.add(file.encode(as_batches(results, attributes)))
    return Path(name)


def part(model, source, person, yes, **place):
    """A record of a job with the two models of `BODY_AND_FACE`."""
    (name,) = BODY_AND_FACE[model]
    place.setdefault("box", [0, 0, 40, 90] if model == "body" else [10, 5, 30, 25])
    scores = {name: 0.9 if yes else 0.2}
    return Result(source, [name] * yes, [yes], scores, model=model, person=person, **place)


@pytest.fixture(name="part")
def _part():
    return part


@pytest.fixture
def write_parts(write_results):
    return partial(write_results, models=BODY_AND_FACE)


@pytest.fixture(name="record")
def _record():
    return record


@pytest.fixture(name="write_results")
def _write_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_results


@pytest.fixture
def street(write_results):
    """For `upper_red backpack --not hat`, c scores 0.576, a 0.486 and d 0.4455."""
    for name in "abcdef":
        Image.new("RGB", (16, 32), "red").save(f"{name}.png")
    return [
        record("a.png", 0.4, 0.9, 0.9),
        record("b.png", 0.6, 1.0, 1.0),
        Result("broken.png", error=Reason("unreadable_image", 'It is "cut off".')),
        record("c.png", 0.1, 0.8, 0.8),
        Result("f.png", [], None, dict.fromkeys(NAMES, 0.9), Reason("too_small", "Small.")),
        Result("empty.png", withheld=Reason("nothing_detected", "Nobody, é.")),
        record("d.png", 0.1, 0.5, 0.99),
        record("e.png", 0.00004, 0.49, 1.0),
    ]


@pytest.fixture
def run(monkeypatch, capfdbinary):
    """Runs a command in this process, which saves a second each time."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["dropnet", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = (text.decode(errors="surrogateescape") for text in capfdbinary.readouterr())
        return CompletedProcess(arguments, stopped.value.code, out, err)

    return run


@pytest.fixture
def find(run):
    return partial(run, "find")
