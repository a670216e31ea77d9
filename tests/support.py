"""Made-up data whose right answers are known, and a way to run the command."""

import csv
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from dropnet.results import Batch, Place, results_of

ROOT = Path(__file__).parents[1]
PEOPLE = sorted((ROOT / "examples/people").glob("*.jpg"))
FACES = sorted((ROOT / "examples/faces").glob("*.jpg"))
# Market-1501's 30 attributes at 128 x 64, in FP32 and INT8. It is never retrained.
FIXED_MODEL = ROOT / "tests/fixed_model/small"
DROPNET = [sys.executable, "-m", "dropnet"]

TINY_RECIPE = """
backbone = "test_resnet"
pretrained = false
input_size = { height = 32, width = 32 }
epochs = 8
batch_size = 16
validation_share = 0.25
synthetic_negatives = false
optimiser = { learning_rate = 0.01 }
augmentation = { erase = 0, noise = 0.05 }
"""


def dropnet(*arguments, **options):
    command = [*DROPNET, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def figure(red_top, green_bottom, rng):
    pixels = np.empty((40, 32, 3))
    pixels[:20] = (200, 40, 40) if red_top else (40, 40, 200)
    pixels[20:] = (40, 200, 40) if green_bottom else (60, 60, 60)
    return (pixels + rng.normal(0, 15, pixels.shape)).clip(0, 255).astype(np.uint8)


def write_figures(folder, people=40, views=4):
    """Two-coloured figures, and their label table."""
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "labels.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["image", "person_id", "red_top", "green_bottom"])
        for person in range(people):
            labels = person % 2, person // 2 % 2
            for view in range(views):
                Image.fromarray(figure(*labels, rng)).save(folder / f"{person}-{view}.png")
                table.writerow([f"{person}-{view}.png", person, *labels])
    return folder / "labels.csv"


def changed(folder, **fields):
    """Replaces fields of a model folder's spec."""
    spec = folder / "spec.json"
    spec.write_text(json.dumps(json.loads(spec.read_text()) | fields))
    return folder


def use_runner(tagger, score, **settings):
    """Has a function score a tagger's crops. `settings` replace its `device` or `batch_size`."""

    def runner(crops):
        return score(crops)

    for name in ("device", "precision", "batch_size"):
        setattr(runner, name, settings.get(name, getattr(tagger.pipeline.runner, name)))
    tagger.pipeline = replace(tagger.pipeline, runner=runner)
    return tagger


def commit_every(rows, monkeypatch):
    """Has a job commit after so many rows, which takes batches that are no longer."""
    monkeypatch.setattr("dropnet.tagging.folder_tagging.COMMIT_ROWS", rows)
    monkeypatch.setattr("dropnet.runners.onnx_runtime.CpuRunner.batch_size", rows)
    monkeypatch.setattr("dropnet.pipeline._LONE_THREAD_BATCH", rows)


def for_taggers(job, *taggers):
    """Notes on a job the pipelines that `records` runs it with."""
    job.pipelines = [tagger.pipeline for tagger in taggers]
    return job


def records(job, paths=None):
    parts = job.run(job.pipelines, job.files if paths is None else paths)
    return results_of(batch for part in parts for batch in part.batches)


def as_batches(results, attributes):
    """Made-up records, as a writer takes them. `attributes` serve for those without scores."""
    for result in results:
        names = tuple(result.scores or attributes)
        yield Batch(
            names,
            [result.source],
            [Place(**{name: getattr(result, name) for name in Place.__struct_fields__})],
            [result.tags],
            [result.withheld],
            [result.error],
            np.array([result.scores is not None]),
            np.array([result.vector is not None]),
            np.array([[(result.scores or {}).get(name, 0) for name in names]], float),
            np.array([result.vector or [0] * len(names)], bool),
            np.array([[name in (result.unknown or ()) for name in names]]),
        )
