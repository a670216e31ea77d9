"""`dropnet train`: from a recipe and data to a finished run folder."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import msgspec
import numpy as np
import torch
from rich.progress import Progress

from dropnet.data import cache
from dropnet.errors import DropnetError
from dropnet.files import exclusive, sha256
from dropnet.model_folder import ModelFolder
from dropnet.scoring.calibration import logit, positive_rates
from dropnet.scoring.metrics import has_both_classes
from dropnet.train import finetune, format_1, run_folder
from dropnet.train.checkpoint import restore_checkpoint
from dropnet.train.distillation import DistillationTerm, SoftTargets, Teacher, label_views
from dropnet.train.distributed import ProcessGroup
from dropnet.train.finish import finish
from dropnet.train.inputs import Inputs, decode
from dropnet.train.loop import fit
from dropnet.train.losses import make_criterion
from dropnet.train.negatives import NegativesTerm
from dropnet.train.network import DropNet
from dropnet.train.plan import continued, plan, plan_as_format_1
from dropnet.train.recipe import Recipe
from dropnet.train.run_folder import CHECKPOINT_FILE, SCRATCH_FOLDER, TEACHER_FOLDER, Run
from dropnet.train.state import TrainingState
from dropnet.train.terms import LabelTerm, LossTerm
from dropnet.train.views import plain_views

_STATISTICS_CROPS = 256


def train(
    recipe: Recipe, inputs: Inputs, folder: Path, group: ProcessGroup, progress: Progress
) -> Run:
    """Starts the run, or goes on with it if the folder holds one with this recipe and data.

    Every process of the group calls it, and the main one writes the files.
    """
    _check_inputs(recipe, inputs, group)
    with ExitStack() as held:
        with group.main_first():
            if group.is_main:
                run_folder.check_usable(folder)
                folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(exclusive(folder / run_folder.LOCK_FILE, folder))
                _record_run(folder, recipe, inputs)
            run = run_folder.read_run(folder)
        if run.outcome:
            progress.console.print(f"{folder} is already trained.")
        else:
            _Job(run, inputs, folder, group, progress).run_to_the_end()
        with group.main_first():
            if group.is_main:
                shutil.rmtree(folder / SCRATCH_FOLDER, ignore_errors=True)
                cache.remove_cache(folder)  # Format 1 kept it there.
                (folder / CHECKPOINT_FILE).unlink(missing_ok=True)
    return run_folder.read_run(folder)


def _check_inputs(recipe: Recipe, inputs: Inputs, group: ProcessGroup) -> None:
    labels = inputs.training.labels
    if len(labels) < 2 or not inputs.validation:
        raise DropnetError("There are too few crops to train and to validate on. Label more.")
    if min(recipe.batch_size, len(labels)) // group.size < 2:
        raise DropnetError("Each process needs two crops of a batch. Raise the batch_size.")
    if not has_both_classes(labels).any():
        raise DropnetError("No attribute has both positive and negative training labels.")


def _record_run(folder: Path, recipe: Recipe, inputs: Inputs) -> None:
    """Writes run.json. An earlier run is continued if it has trained at all, and else replaced."""
    earlier = run_folder.read_run(folder) if (folder / run_folder.RUN_FILE).exists() else None
    has_trained = earlier and (earlier.outcome or (folder / CHECKPOINT_FILE).exists())
    if earlier and earlier.format_version == 1 and (has_trained or any(folder.glob("*/*.npz"))):
        run = continued(folder, earlier, plan_as_format_1(recipe, inputs, earlier))
    elif earlier and has_trained:
        run = continued(folder, earlier, plan(recipe, inputs))
    else:
        run = plan(recipe, inputs)
        if run != earlier:
            shutil.rmtree(folder / SCRATCH_FOLDER, ignore_errors=True)
    if run != earlier:
        run_folder.write_run(folder, run)


class _Job:
    """Puts an unfinished run's network and loss terms together, and trains it."""

    def __init__(
        self, run: Run, inputs: Inputs, folder: Path, group: ProcessGroup, progress: Progress
    ) -> None:
        self.run, self.recipe, self.inputs, self.folder = run, run.recipe, inputs, folder
        self.group, self.progress = group, progress
        self.attributes, self.checkpoint = run.vocabulary.attributes, folder / CHECKPOINT_FILE

    def run_to_the_end(self) -> None:
        run, recipe, resuming = self.run, self.recipe, self.checkpoint.exists()
        network = self._new_network(resuming)  # First, so that a bad one is refused at once.
        teacher = self._teacher()
        # Views are rendered from the larger of the two sizes, so that the teacher sees all detail.
        sizes = [run.input_size, *([teacher.size] if teacher else [])]
        size = max(sizes, key=lambda size: size.height * size.width)
        pictures, training, validation = decode(
            run, self.inputs, size, self.folder, self.group, self.progress
        )
        torch.manual_seed(recipe.seed)
        priors = positive_rates(training.labels)
        criterion = make_criterion(recipe, self.attributes, priors, network.feature_count)
        labels = LabelTerm(criterion, training, pictures, run.input_size)
        if not resuming:
            self._initialise(network, labels)
        terms = self._other_terms(network, labels, teacher)
        del teacher  # It may fill much of the GPU.
        people = int(validation.labelled.people.max()) + 1
        state = TrainingState(network, labels, terms, people, self.group)
        if resuming:
            restore_checkpoint(state, self.checkpoint)

        start = f"Resuming at step {state.step:,}" if state.step else f"Training {recipe.backbone}"
        where = "CUDA" if self.group.device.type == "cuda" else "the CPU"
        processes = f", in {self.group.size} processes" if self.group.size > 1 else ""
        self.progress.console.print(f"{start} on {where}{processes}.")
        fit(state, validation, self.checkpoint, self.progress)
        if self.group.is_main:
            finish(run, state, self.inputs, validation, self.folder, self.progress)

    def _new_network(self, resuming: bool) -> DropNet:
        recipe = self.recipe
        if recipe.start_from and not resuming:
            ModelFolder.open(recipe.start_from).weights()  # Refuses a model that has none.
        torch.manual_seed(recipe.seed)
        pretrained = recipe.pretrained and not (resuming or recipe.start_from)
        network = DropNet(recipe, len(self.attributes), pretrained=pretrained)
        network.check_input(self.run.input_size)
        network.freeze_until(recipe.frozen_until)
        if recipe.has_teacher:
            network.feature_count("A student")
        if self.run.inherited:
            network.feature_count("Without --drop-attributes, fine-tuning")
            network.frozen_statistics = recipe.backbone_multiplier < 1
        return network

    def _initialise(self, network: DropNet, labels: LabelTerm) -> None:
        recipe, pictures = self.recipe, labels.pictures
        network.start_classifier_at(labels.criterion.prior_outputs())
        if recipe.start_from:
            model = ModelFolder.open(recipe.start_from)
            finetune.load_model(network, model, self.attributes, labels.criterion)
        rows = np.random.default_rng(0).permutation(len(pictures.labelled))[:_STATISTICS_CROPS]
        pixels = torch.cat(list(pictures.store.unchanged(rows, self.run.input_size)))
        network.to(self.group.device)
        if recipe.pretrained or recipe.start_from:
            network.adopt_statistics(pixels)
        network.fit_standardisation(pixels)

    def _teacher(self) -> Teacher | None:
        """Opens the teacher's run. One that the recipe describes is trained first."""
        recipe, folder = self.recipe.teacher, Path(self.recipe.teacher_run)
        if not self.recipe.has_teacher or self._format_1_targets():
            return None
        if recipe:
            # Named by all that decides it, so that another student can take a copy of the folder.
            key = msgspec.json.encode([recipe, self.run.data_sha256, self.run.images_sha256])
            folder = self.folder / TEACHER_FOLDER / sha256(key)[:16]
            labelled = Inputs(self.inputs.training, self.inputs.validation)
            if self.group.is_main and (killed := format_1.killed_teacher(folder.parent)):
                run_folder.write_run(killed, plan(recipe, labelled))
                killed.rename(folder)
            self.progress.console.print("The teacher:")
            train(recipe, labelled, folder, self.group, self.progress)
            self.progress.console.print("The student:")
        run = run_folder.read_finished_run(folder)
        if not set(run.vocabulary.attributes) & set(self.attributes):
            raise DropnetError(f"The teacher in {folder} knows none of this run's attributes.")
        return Teacher.from_run(folder, run, self.group.device)

    def _format_1_targets(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        old = self.run.format_version == 1
        return format_1.teacher_outputs(self.folder / TEACHER_FOLDER) if old else None

    def _other_terms(
        self, network: DropNet, labels: LabelTerm, teacher: Teacher | None
    ) -> dict[str, LossTerm]:
        def targets_from(source: Teacher) -> Callable[[], SoftTargets]:
            return lambda: label_views(
                source, self.attributes, self.recipe, labels.pictures, self.progress
            )

        sources = {"distillation": targets_from(teacher)} if teacher else {}
        if stored := self._format_1_targets():
            views = plain_views(torch.arange(len(stored[0])))
            columns = torch.arange(len(self.attributes))
            centres = torch.from_numpy(logit(positive_rates(labels.training_set.labels))).float()
            sources["distillation"] = lambda: SoftTargets(views, columns, centres, *stored)
        if self.run.inherited:
            model = ModelFolder.open(self.recipe.start_from)
            sources["retention"] = targets_from(
                finetune.as_teacher(model, list(self.run.inherited))
            )

        terms: dict[str, LossTerm] = {}
        for name, make_targets in sources.items():
            file = self.folder / SCRATCH_FOLDER / f"{name}.pt"
            with self.group.main_first():
                if not file.exists():
                    make_targets().save(file)
            targets = SoftTargets.load(file, self.group.device)
            torch.manual_seed(self.recipe.seed)
            terms[name] = DistillationTerm(targets, labels, network.feature_count("A student"))
        return terms | ({"negatives": NegativesTerm(labels)} if labels.pictures.negatives else {})
