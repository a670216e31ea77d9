"""`dropnet train`: from a recipe and data to a finished run folder."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from rich.progress import Progress

from dropnet.distillation.teacher import Teacher
from dropnet.errors import DropnetError
from dropnet.files import exclusive, sha256
from dropnet.model.spec import document_bytes
from dropnet.runs import run_folder
from dropnet.runs.assembly import assemble, new_network
from dropnet.runs.decoding import decode
from dropnet.runs.finish import finish
from dropnet.runs.inputs import Inputs
from dropnet.runs.plan import differences, plan, with_descriptions
from dropnet.runs.resume_migration import migrate_unfinished, plan_like
from dropnet.runs.run_folder import CHECKPOINT_FILE, RUN_FILE, SCRATCH_FOLDER, TEACHER_FOLDER, Run
from dropnet.runs.weights import read_network
from dropnet.scoring.metrics import has_both_classes
from dropnet.train.distributed import ProcessGroup
from dropnet.train.loop import fit
from dropnet.train.recipe import Recipe


@dataclass(frozen=True)
class Trainer:
    """Every process of the group trains, and the main one writes the files."""

    group: ProcessGroup
    progress: Progress
    report: Callable[[Path, Run], None] = lambda folder, run: None  # Called as each run ends.

    def train(self, recipe: Recipe, inputs: Inputs, folder: Path) -> Run:
        """Starts the run, or goes on with it if the folder holds one with this recipe and data."""
        _check_inputs(recipe, inputs, self.group.size)
        with ExitStack() as held:
            with self.group.main_first():
                if self.group.is_main:
                    run_folder.check_usable(folder)
                    folder.mkdir(parents=True, exist_ok=True)
                    held.enter_context(exclusive(folder / run_folder.LOCK_FILE, folder))
                    _record_run(folder, recipe, inputs)
                run = run_folder.read_run(folder)
            if run.outcome:
                self.progress.console.print(f"{folder} is already trained.")
            else:
                self._run_to_the_end(run, inputs, folder)
            with self.group.main_first():
                if self.group.is_main:
                    shutil.rmtree(folder / SCRATCH_FOLDER, ignore_errors=True)
                    (folder / CHECKPOINT_FILE).unlink(missing_ok=True)
        return run_folder.read_run(folder)

    def _run_to_the_end(self, run: Run, inputs: Inputs, folder: Path) -> None:
        group, progress = self.group, self.progress
        network = new_network(run, folder)  # First, so that a bad one is refused at once.
        teacher = self._teacher(run, inputs, folder)
        data = decode(run, inputs, folder, group, progress)
        state, correction = assemble(run, network, teacher, data, folder, group, progress)
        del teacher  # It may fill much of the GPU.

        backbone = run.recipe.backbone
        start = f"Resuming at step {state.step:,}" if state.step else f"Training {backbone}"
        where = "CUDA" if group.device.type == "cuda" else "the CPU"
        processes = f", in {group.size} processes" if group.size > 1 else ""
        progress.console.print(f"{start} on {where}{processes}.")
        fit(state, correction, folder / CHECKPOINT_FILE, progress)
        if group.is_main:
            run = finish(run, state, correction, inputs, data, folder)
            self.report(folder, run)
            run_folder.write_run(folder, run)  # Last, since it marks the run as finished.

    def _teacher(self, run: Run, inputs: Inputs, folder: Path) -> Teacher | None:
        """Opens the teacher, unless its targets are stored. One in the recipe is trained first."""
        if not run.recipe.has_teacher or run_folder.targets_file(folder, "distillation").exists():
            return None
        source = Path(run.recipe.teacher_run)
        if recipe := run.recipe.teacher:
            source = _teacher_folder(folder, recipe, inputs.labelled())
            self.progress.console.print("The teacher:")
            self.train(recipe, inputs.labelled(), source)
            self.progress.console.print("The student:")
        taught = run_folder.read_finished_run(source)
        assert taught.outcome
        attributes = taught.vocabulary.attributes
        if not set(attributes) & set(run.vocabulary.attributes):
            raise DropnetError(f"The teacher in {source} knows none of this run's attributes.")
        network = read_network(source, taught).to(self.group.device)
        return Teacher.of_network(network, taught.recipe, attributes, taught.outcome.calibration)


def _check_inputs(recipe: Recipe, inputs: Inputs, processes: int) -> None:
    labels = inputs.training.labels
    if len(labels) < 2 or not inputs.validation:
        raise DropnetError("There are too few crops to train and to validate on. Label more.")
    if min(recipe.batch_size, len(labels)) // processes < 2:
        raise DropnetError("Each process needs two crops of a batch. Raise the batch_size.")
    if not has_both_classes(labels).any():
        raise DropnetError("No attribute has both positive and negative training labels.")


def _record_run(folder: Path, recipe: Recipe, inputs: Inputs) -> None:
    """Writes run.json. An earlier run is continued, or replaced if it has not begun to train."""
    if (folder / RUN_FILE).exists():
        earlier = run_folder.read_run(folder)
        planned = plan_like(earlier, recipe, inputs)
        if not (differing := differences(earlier, planned)):
            run = with_descriptions(earlier, planned.recipe)
            if not earlier.outcome:
                migrate_unfinished(folder, run, inputs)
            if run != earlier or not earlier.outcome:
                run_folder.write_run(folder, run)
            return
        if earlier.outcome or (folder / CHECKPOINT_FILE).exists():
            raise DropnetError(
                f"{folder} holds a run that differs in: {', '.join(differing)}. "
                "Repeat its command to resume it, or choose another --out."
            )
    shutil.rmtree(folder / SCRATCH_FOLDER, ignore_errors=True)
    run_folder.write_run(folder, plan(recipe, inputs))


def _teacher_folder(student: Path, recipe: Recipe, inputs: Inputs) -> Path:
    """Finds this teacher's run, which may be a copy from another student, or names a new one."""
    for file in sorted(student.glob(f"{TEACHER_FOLDER}/*/{RUN_FILE}")):
        stored = run_folder.read_run(file.parent)
        if not differences(stored, plan_like(stored, recipe, inputs)):
            return file.parent
    return student / TEACHER_FOLDER / sha256(document_bytes(plan(recipe, inputs)))[:16]
