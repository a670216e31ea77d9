"""Training with no labels: a model tags the crops once, and its tags are the run's label table."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from rich.progress import Progress

from dropnet.data import LabelledCrops
from dropnet.data.fingerprints import fingerprints
from dropnet.data.table.write import table_bytes
from dropnet.data.unlabelled import find_pictures, flat
from dropnet.errors import DropnetError
from dropnet.files import sha256, write_atomically
from dropnet.model.spec import CROP_ATTRIBUTE, DataSource
from dropnet.model_folder import ModelFolder
from dropnet.runs.inputs import teaching_model
from dropnet.runs.run_folder import TEACHER_FOLDER, check_usable
from dropnet.tagger import Tagger
from dropnet.train.recipe import Recipe


def pseudo_labelled(
    recipe: Recipe, folders: Sequence[Path], run: Path, progress: Progress
) -> tuple[Recipe, Path]:
    """Returns the student's recipe, and its table, which a repeated command finds in the run."""
    if not (teacher := teaching_model(recipe)):
        raise DropnetError("Without --data, --teacher must name a model, which labels the crops.")
    check_usable(run)
    paths = [path.absolute() for path in flat(find_pictures(folders, (), ())[0])]
    job = ascii([teacher.model_hash, paths]).encode() + fingerprints(paths).tobytes()
    table = run / TEACHER_FOLDER / f"labels-{sha256(job)[:12]}.csv"
    if not table.exists():
        crops = _tagged(teacher, paths, progress)
        table.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(table, table_bytes(crops))
    spec, names = teacher.spec, {*(recipe.attributes or teacher.spec.attributes)}
    gates = {gate: tuple(n for n in own if n in names) for gate, own in spec.gates.items()}
    return replace(
        recipe,
        teacher_run="",
        subject=recipe.subject or spec.subject,
        margin=spec.margin if recipe.margin is None else recipe.margin,
        trim_padding=recipe.trim_padding or spec.trim_padding,
        subjective=recipe.subjective or tuple(n for n in spec.marked("subjective") if n in names),
        needs_colour=recipe.needs_colour or tuple(n for n in spec.needs_colour if n in names),
        gates=recipe.gates or {gate: own for gate, own in gates.items() if gate in names},
    ), table


def _tagged(teacher: ModelFolder, paths: list[Path], progress: Progress) -> LabelledCrops:
    """What the teacher withholds is a negative of `is_crop`, and has no other label."""
    spec, tagger = teacher.spec, Tagger(teacher.path)
    labels = np.full((len(paths), len(spec.attributes)), np.nan, np.float32)
    results = progress.track(tagger.stream(paths), len(paths), description="The teacher labels")
    for row, result in zip(labels, results, strict=True):
        if result.error:
            note = f"{result.source} is left out. {result.error.message}"
            progress.console.print(note, markup=False, highlight=False, soft_wrap=True)
        elif result.vector:
            row[:] = result.vector
            row[spec.columns_of(result.unknown or ())] = np.nan
        elif result.withheld and result.withheld.code == "not_a_crop":
            row[spec.columns_of([CROP_ATTRIBUTE])] = 0
    if not (labels[:, spec.columns_of({*spec.attributes} - {CROP_ATTRIBUTE})] == 1).any():
        raise DropnetError(f"{teacher.name} tags none of these pictures. Are they crops?")
    trained = spec.provenance
    sources = [DataSource("Unlabelled crops", "The model's trainer", "", labelled_by=teacher.name)]
    if licence := trained.backbone_licence:
        sources.append(DataSource("The teacher's pretrained weights", trained.backbone, licence))
    credits = (*sources, *spec.sources(teacher.name))
    crops = LabelledCrops(spec, paths, labels, [""] * len(paths), credits)
    return crops.take(np.flatnonzero(~np.isnan(labels).all(axis=1)))
