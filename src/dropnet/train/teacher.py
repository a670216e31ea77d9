"""Trains the recipe's teacher, and keeps what it makes of every crop."""

import hashlib
import shutil
from pathlib import Path
from zipfile import BadZipFile

import msgspec
import numpy as np
from rich.progress import Progress

from dropnet.arrays import Crops, Floats
from dropnet.errors import DropnetError
from dropnet.files import atomic_write
from dropnet.train.checkpoint import TrainingState
from dropnet.train.epoch_end import Examples, log_odds
from dropnet.train.guidance import Taught
from dropnet.train.loop import fit
from dropnet.train.processes import Team
from dropnet.train.run_folder import CHECKPOINT_FILE, TEACHER_FOLDER, Run
from dropnet.train.start import new_network, starting_line, starting_state

_CROPS_AT_ONCE = 1024


def lessons(
    run: Run,
    examples: tuple[Examples, Examples],
    unlabelled: Crops,
    run_folder: Path,
    team: Team,
    progress: Progress,
) -> Taught:
    """Trains the teacher, unless the run folder holds its lessons. Every process must call it."""
    recipe, attributes = run.recipe.teacher, run.vocabulary.attributes
    assert recipe
    # Named by all that decides them, so that another student can take a copy of the folder.
    key = hashlib.sha256(msgspec.json.encode([recipe, run.vocabulary, run.data_sha256]))
    folder = run_folder / TEACHER_FOLDER / key.hexdigest()[:16]
    file, checkpoint = folder.with_suffix(".npz"), folder / CHECKPOINT_FILE
    taught = file.exists()
    team.wait_for_all()
    if not taught:
        folder.mkdir(parents=True, exist_ok=True)
        resuming = checkpoint.exists() or not team.leads
        network = new_network(recipe, len(attributes), run.input_size, resuming=resuming)
        network.linear_classifier("A teacher")  # Its features are what that layer reads.
        network.predicts_roughly = recipe.bfloat16
        state = starting_state(recipe, attributes, network, examples, team, checkpoint)
        progress.console.print(f"The teacher: {starting_line(recipe, state)}")
        fit(state, recipe, *examples, checkpoint, progress)
        if team.leads:
            state.save(checkpoint)
            _write(file, _teach(state, [examples[0].crops, unlabelled], progress))
        team.wait_for_all()
    if team.leads and folder.exists():  # Also after a kill just as the lessons were written.
        shutil.rmtree(folder)
    return _read(file)


def _teach(state: TrainingState, parts: list[Crops], progress: Progress) -> Taught:
    task = progress.add_task("Labelling", total=sum(map(len, parts)))
    leanings, features = [], []
    priors = state.objective.priors.logit().cpu().numpy()
    if state.kept.predicts_roughly:
        state.kept.backbone.bfloat16()  # Once, where autocast would convert for each batch.
    for crops in parts:
        for start in range(0, len(crops), _CROPS_AT_ONCE):
            with state.kept.watching_features() as seen:
                logits = state.kept.predict(crops[start : start + _CROPS_AT_ONCE])
            leanings.append(log_odds(state, logits) - priors)
            features += [batch.half().cpu().numpy() for batch in seen]
            progress.advance(task, len(logits))
    progress.remove_task(task)
    return Taught(np.concatenate(leanings), _standardised(np.concatenate(features)))


def _standardised(features: Floats) -> Floats:
    features -= features.mean(axis=0, dtype=np.float32)
    features /= features.std(axis=0, dtype=np.float32).clip(min=1e-3)
    return features


def _write(file: Path, taught: Taught) -> None:
    with atomic_write(file) as stream:
        np.savez(stream, **vars(taught))


def _read(file: Path) -> Taught:
    try:
        with np.load(file) as arrays:
            return Taught(**arrays)
    except (BadZipFile, EOFError, TypeError, ValueError) as error:
        raise DropnetError(f"{file} is damaged: {error}. Delete it to train it again.") from error
