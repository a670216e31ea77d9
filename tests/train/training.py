"""Trains in this process, which saves seconds."""

import pytest
import torch
from PIL import Image
from rich.progress import Progress

from dropnet.data import read_data_set
from dropnet.reports.run_report import write_report
from dropnet.runs.inputs import choose_inputs
from dropnet.runs.run_folder import read_run, read_scored_labels
from dropnet.runs.training import Trainer
from dropnet.train import loop
from dropnet.train.distributed import ProcessGroup
from dropnet.train.recipe import read_recipe

CPU = ProcessGroup(torch.device("cpu"))


class Killed(Exception):
    pass


def run_recipe(recipe, tables, out, unlabelled=(), others=()):
    inputs = choose_inputs(recipe, [*map(read_data_set, tables)], unlabelled, others)
    trainer = Trainer(CPU, Progress(disable=True), lambda *run: print(write_report(*run)))
    return trainer.train(recipe, inputs, out)


def run_text(text, table, out, unlabelled=(), others=(), **options):
    file = out.with_suffix(".toml")
    file.write_text(text)
    return run_recipe(read_recipe(file, **options), [table], out, unlabelled, others)


def kill_when(due, run, monkeypatch):
    """Calls `run`, and stops it ahead of the first step for whose state `due` is true."""
    real = loop.train_step

    def train_step(state, rows):
        if due(state):
            raise Killed
        real(state, rows)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(loop, "train_step", train_step)
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        run()


def scored_labels(folder):
    return read_scored_labels(folder, read_run(folder))


def save(folder, pictures):
    folder.mkdir()
    for number, pixels in enumerate(pictures):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return folder
