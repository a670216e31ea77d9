"""Training with no labels: a model sees each crop once.

Its tags are the run's label table. Its scores and features are distilled as well, since a student
soon learns tags alone by heart.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from rich.progress import Progress

from dropnet.data import LabelledCrops
from dropnet.data.fingerprints import fingerprints
from dropnet.data.table.write import table_bytes
from dropnet.data.unlabelled import find_pictures, flat
from dropnet.distillation.teacher import LEAST_SCORE, SoftTargets, taught_columns
from dropnet.errors import DropnetError
from dropnet.files import atomic_write, path_text, sha256, write_atomically
from dropnet.model.spec import CROP_ATTRIBUTE, DataSource
from dropnet.model_folder import ModelFolder
from dropnet.runs.inputs import Inputs, teaching_model
from dropnet.runs.run_folder import TEACHER_FOLDER, Run, check_usable
from dropnet.tagger import Tagger
from dropnet.train.recipe import Recipe
from dropnet.train.views import plain_views

_OUTPUTS_SUFFIX = ".npz"  # in place of the table's own


def pseudo_labelled(
    recipe: Recipe, folders: Sequence[Path], run: Path, progress: Progress
) -> tuple[Recipe, Path]:
    """Returns the student's recipe, and its table, which a repeated command finds in the run."""
    if not (teacher := teaching_model(recipe)):
        raise DropnetError("Without --data, --teacher must name a model, which labels the crops.")
    check_usable(run)
    paths = [path.absolute() for path in flat(find_pictures(folders, (), ())[0])]
    hashes = fingerprints(paths)
    job = ascii([teacher.model_hash, paths]).encode() + hashes.tobytes()
    table = run / TEACHER_FOLDER / f"labels-{sha256(job)[:12]}.csv"
    if not table.exists():
        crops, outputs = _tagged(teacher, paths, progress)
        table.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(table.with_suffix(_OUTPUTS_SUFFIX)) as file:
            np.savez(file, fingerprints=hashes, **outputs)
        write_atomically(table, table_bytes(crops))
    spec, names = teacher.spec, {*(recipe.attributes or teacher.spec.attributes)}
    gates = {gate: tuple(n for n in own if n in names) for gate, own in spec.gates.items()}
    return replace(
        recipe,
        subject=recipe.subject or spec.subject,
        photo_confidence=recipe.photo_confidence or spec.photo_confidence,
        margin=spec.margin if recipe.margin is None else recipe.margin,
        trim_padding=recipe.trim_padding or spec.trim_padding,
        subjective=recipe.subjective or tuple(n for n in spec.marked("subjective") if n in names),
        needs_colour=recipe.needs_colour or tuple(n for n in spec.needs_colour if n in names),
        gates=recipe.gates or {gate: own for gate, own in gates.items() if gate in names},
    ), table


def stored_targets(run: Run, inputs: Inputs, folder: Path) -> SoftTargets | None:
    """What the teacher gave for the training crops, if it made this run's table."""
    own = (table for table in inputs.places if table.parent == folder / TEACHER_FOLDER)
    files = [file for table in own if (file := table.with_suffix(_OUTPUTS_SUFFIX)).exists()]
    if not (files and (teacher := teaching_model(run.recipe))):
        return None
    stored = np.load(files[0])
    row_of = {value: row for row, value in enumerate(stored["fingerprints"].tolist())}
    rows = [row_of[value] for value in inputs.fingerprints[: len(inputs.training)].tolist()]
    names = teacher.spec.attributes, run.vocabulary.attributes
    columns, theirs = taught_columns(*names, run.recipe.distillation)
    logits = torch.from_numpy(stored["scores"][np.ix_(rows, theirs)]).logit(LEAST_SCORE)
    features = torch.from_numpy(stored["features"][rows])
    return SoftTargets.of(plain_views(torch.arange(len(rows))), columns, logits, features)


def _tagged(
    teacher: ModelFolder, paths: list[Path], progress: Progress
) -> tuple[LabelledCrops, dict[str, Any]]:
    """What the teacher withholds is a negative of `is_crop`, and has no other label."""
    spec, pipeline = teacher.spec, Tagger(teacher.path).pipeline.with_embeddings()
    task, parts = progress.add_task("The teacher labels", total=len(paths)), []
    for batch in pipeline.tag_all((path_text(path), path) for path in paths):
        known = batch.decided[:, None] & ~batch.unknown
        own = np.where(known, batch.decisions, np.float32("nan"))
        for row, (error, withheld) in enumerate(zip(batch.errors, batch.withheld, strict=True)):
            if error:
                note = f"{batch.sources[row]} is left out. {error.message}"
                progress.console.print(note, markup=False, highlight=False, soft_wrap=True)
            elif withheld and withheld.code == "not_a_crop":
                own[row, spec.columns_of([CROP_ATTRIBUTE])] = 0
        assert batch.embeddings is not None
        soft = np.where(known, batch.scores, np.nan).astype(np.float32)
        parts.append((own, soft, batch.embeddings.astype(np.float16)))
        progress.advance(task, len(batch))
    labels, scores, features = map(np.concatenate, zip(*parts, strict=True))
    if not (labels[:, spec.columns_of({*spec.attributes} - {CROP_ATTRIBUTE})] == 1).any():
        raise DropnetError(f"{teacher.name} tags none of these pictures. Are they crops?")
    source = DataSource("Unlabelled crops", "The model's trainer", "", labelled_by=teacher.name)
    credits = (source, *spec.sources(teacher.name))
    crops = LabelledCrops(spec, paths, labels, [""] * len(paths), credits)
    labelled = crops.take(np.flatnonzero(~np.isnan(labels).all(axis=1)))
    return labelled, {"scores": scores, "features": features}
