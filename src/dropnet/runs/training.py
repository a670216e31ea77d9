"""`dropnet train`: from a recipe and data to a finished run folder."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
from rich.progress import Progress
from torch import distributed

from dropnet.distillation.teacher import Teacher
from dropnet.errors import DropnetError
from dropnet.files import exclusive, sha256
from dropnet.model.spec import CROP_ATTRIBUTE, document_bytes
from dropnet.runs import run_folder
from dropnet.runs.assembly import assemble, new_network
from dropnet.runs.finish import finish
from dropnet.runs.inputs import Inputs, decode, teaching_model
from dropnet.runs.plan import differences, plan, with_descriptions
from dropnet.runs.pseudo_labels import stored_targets
from dropnet.runs.resume_migration import migrate_unfinished, plan_like
from dropnet.runs.run_folder import CHECKPOINT_FILE, RUN_FILE, SCRATCH_FOLDER, TEACHER_FOLDER, Run
from dropnet.runs.weights import read_network
from dropnet.scoring.metrics import has_both_classes
from dropnet.train.distributed import ProcessGroup
from dropnet.train.loop import fit
from dropnet.train.recipe import Recipe

_TIMEOUT = timedelta(hours=24)  # The others wait while the main process decodes every image.


@contextmanager
def process_group() -> Iterator[ProcessGroup]:
    """Chooses the device, and joins the other processes if torchrun started this one."""
    place = int(os.environ.get("LOCAL_RANK", 0))
    device = torch.device("cuda", place) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        if place >= torch.cuda.device_count():
            raise DropnetError("There are more processes than GPUs. Lower --nproc-per-node.")
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    if not distributed.is_available() or not distributed.is_torchelastic_launched():
        yield ProcessGroup(device)
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
    yield ProcessGroup(device, distributed.get_rank(), distributed.get_world_size())
    distributed.destroy_process_group()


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
                self._run_to_the_end(run, _unseen_validation(run, inputs, self.progress), folder)
            with self.group.main_first():
                if self.group.is_main:
                    shutil.rmtree(folder / SCRATCH_FOLDER, ignore_errors=True)
                    (folder / CHECKPOINT_FILE).unlink(missing_ok=True)
        return run_folder.read_run(folder)

    def _run_to_the_end(self, run: Run, inputs: Inputs, folder: Path) -> None:
        group, progress = self.group, self.progress
        network = new_network(run, folder)  # First, so that a bad one is refused at once.
        teacher = self._teacher(run, inputs, folder)
        if teacher and not {*teacher.attributes} & {*run.vocabulary.attributes} - {CROP_ATTRIBUTE}:
            raise DropnetError("The teacher knows none of this run's attributes.")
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
        file = run_folder.targets_file(folder, "distillation")
        with self.group.main_first():
            if not file.exists() and (targets := stored_targets(run, inputs, folder)):
                targets.save(file)
        if not run.recipe.has_teacher or file.exists():
            return None
        if model := teaching_model(run.recipe):
            return Teacher.of_model(model, model.spec.attributes)
        source = Path(run.recipe.teacher_run)
        if recipe := run.recipe.teacher:
            source = _teacher_folder(folder, recipe, inputs.labelled())
            self.progress.console.print("The teacher:")
            self.train(recipe, inputs.labelled(), source)
            self.progress.console.print("The student:")
        taught = run_folder.read_finished_run(source)
        assert taught.outcome
        attributes = taught.vocabulary.attributes
        if taught.recipe.augmentation.mirror and not run.recipe.augmentation.mirror:
            raise DropnetError(
                f"The teacher in {source} learned from mirrored crops, so it cannot tell left from "
                "right. Set mirror alike in both recipes."
            )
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


def _unseen_validation(run: Run, inputs: Inputs, progress: Progress) -> Inputs:
    """Verdicts on crops that trained the teacher or the starting model would be too good."""
    if not run.exchanged_rows:
        return inputs
    source, inputs = "the teacher or the starting model", inputs.exchanging(run.exchanged_rows)
    if not (count := len(inputs.validation)):
        raise DropnetError(f"All of these people trained {source}. Add others, to validate on.")
    progress.console.print(f"Validating on {count:,} crops of people who did not train {source}.")
    return inputs


def _record_run(folder: Path, recipe: Recipe, inputs: Inputs) -> None:
    """Writes run.json. An earlier run is continued, or replaced if it has not begun to train."""
    earlier = run_folder.read_run(folder) if (folder / RUN_FILE).exists() else None
    has_trained = earlier and (earlier.outcome or (folder / CHECKPOINT_FILE).exists())
    if earlier and (has_trained or (folder / TEACHER_FOLDER).exists()):
        planned = plan_like(earlier, recipe, inputs)
        if not (differing := differences(earlier, planned)):
            run = with_descriptions(earlier, planned.recipe)
            if not run.outcome:
                migrate_unfinished(folder, run, inputs)
            if run != earlier or not run.outcome:
                run_folder.write_run(folder, run)
            return
        if has_trained:
            raise DropnetError(
                f"{folder} holds a run that differs in: {', '.join(differing)}. "
                "Repeat its command to resume it, or choose another --out."
            )
    if (run := plan(recipe, inputs)) != earlier:
        shutil.rmtree(folder / SCRATCH_FOLDER, ignore_errors=True)
        run_folder.write_run(folder, run)


def _teacher_folder(student: Path, recipe: Recipe, inputs: Inputs) -> Path:
    """Finds this teacher's run, which may be a copy from another student, or names a new one."""
    for file in sorted(student.glob(f"{TEACHER_FOLDER}/*/{RUN_FILE}")):
        stored = run_folder.read_run(file.parent)
        if not differences(stored, plan_like(stored, recipe, inputs)):
            return file.parent
    return student / TEACHER_FOLDER / sha256(document_bytes(plan(recipe, inputs)))[:16]
