"""A kill leaves what the disk holds at that moment, so one watched job stands for many kills."""

import os
import random
import shutil
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import pytest
from support import commit_every
from system.formats.stored import allow_training, dropnet

from dropnet import DropnetError
from dropnet.files import PARTIAL_SUFFIX
from dropnet.tagging.journal import Journal

_STEPS = [
    *[(os, "fsync"), (Path, "touch"), (Path, "rename"), (Path, "replace"), (Path, "unlink")],
    *[(Journal, step) for step in ("start", "add_pending", "prepare_append", "prepare_replace")],
    (Journal, "commit"),
]
OUT = Path("disk")


def files_in(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@contextmanager
def watched():
    """Yields the list of all that `OUT` holds before a step, and at the end."""
    OUT.mkdir(exist_ok=True)
    moments = []

    def note():
        if (files := files_in(OUT)) not in moments[-1:]:
            moments.append(files)

    def noting(step):
        return lambda *given, **named: note() or step(*given, **named)

    with ExitStack() as stack:
        for owner, name in _STEPS:
            stack.enter_context(patch.object(owner, name, noting(getattr(owner, name))))
        yield moments
    note()


def go_back_to(moment, rng):
    """A file that was being written ends anywhere."""
    shutil.rmtree(OUT)
    OUT.mkdir()
    for name, content in moment.items():
        (OUT / name).parent.mkdir(parents=True, exist_ok=True)
        end = rng.randint(0, len(content)) if name.suffix == PARTIAL_SUFFIX else None
        (OUT / name).write_bytes(content[:end])


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_killed_tagging_never_passes_for_whole_and_ends_the_same(suffix, monkeypatch):
    commit_every(3, monkeypatch)
    tag, find = f"tag crops -m model -o disk/tags.{suffix}", f"find disk/tags.{suffix} --json"
    with watched() as moments:
        dropnet(tag)
    whole, rng = dropnet(find), random.Random(0)
    assert whole.stdout.count("\n") == 4 and "not finished" not in whole.stderr
    for moment in moments:
        go_back_to(moment, rng)
        early = dropnet(find)
        assert early.returncode == 2 or "not finished" in early.stderr or moment is moments[-1]
        dropnet(tag)
        assert not list(OUT.glob("*.dropnet-*"))
        assert dropnet(find).stdout == whole.stdout


def test_killed_training_never_passes_for_whole_and_ends_the_same(monkeypatch):
    allow_training(monkeypatch)
    monkeypatch.setattr("dropnet.train.loop.CHECKPOINT_SECONDS", 0)
    train = "train recipe.toml --data figures/labels.csv --epochs 1 --out disk/run"
    with watched() as moments:
        dropnet(train)
    whole, rng = moments[-1], random.Random(0)
    record, weights = Path("run/run.json"), Path("run/weights.safetensors")
    unfinished = [moment for moment in moments if moment.get(record) != whole[record]]
    assert all(moment.items() >= whole.items() for moment in moments[len(unfinished) :])
    for moment in [*rng.sample(unfinished, 2), unfinished[-1]]:
        go_back_to(moment, rng)
        assert dropnet("export disk/run --out early").returncode == 2
        assert dropnet("audit disk/run").returncode == 2
        resumed = dropnet(train).stderr
        assert ("Resuming" in resumed) == (Path("run/checkpoint.pt") in moment)
        assert [(OUT / name).read_bytes() for name in (record, weights)] == [
            whole[record],
            whole[weights],
        ]
    go_back_to(moments[len(unfinished)], rng)
    dropnet(train)
    assert files_in(OUT) == whole


@pytest.mark.parametrize("folder_exists", [False, True])
def test_a_killed_export_leaves_a_whole_model_or_none(folder_exists):
    from dropnet.export.new_folder import write_new_folder

    names = ("model.onnx", "model.int8.onnx", "README.md", "spec.json")  # in export's order
    model, rng = {name: Path("model", name).read_bytes() for name in names}, random.Random(0)
    if folder_exists:
        (OUT / "new").mkdir(parents=True)
    with watched() as moments:
        write_new_folder(OUT / "new", model)
    for moment in moments:
        go_back_to(moment, rng)
        if Path("new/spec.json") not in moment:
            assert dropnet("tag crops -m disk/new").returncode == 2
            with suppress(DropnetError):  # It refuses once it has completed the killed move.
                write_new_folder(OUT / "new", model)
        assert {name: (OUT / "new" / name).read_bytes() for name in names} == model
    assert dropnet("info disk/new").returncode == 0
