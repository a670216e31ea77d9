"""The training loop."""

import copy
import math
import time
from collections import defaultdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from rich.progress import Progress
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import get_ema_multi_avg_fn

from dropnet.arrays import Crops, Indices
from dropnet.train.augment import augment
from dropnet.train.checkpoint import Tallies, TrainingState
from dropnet.train.degrade import degrade
from dropnet.train.epoch_end import Examples, end_epoch
from dropnet.train.guidance import Guidance, Pupil, others_loss
from dropnet.train.losses import Objective
from dropnet.train.losses.objective import Batch
from dropnet.train.network import DropNet, as_pixels, to_device
from dropnet.train.processes import Team
from dropnet.train.recipe import Recipe
from dropnet.train.run_folder import Epoch
from dropnet.train.sampling import epoch_batches

CHECKPOINT_SECONDS = 60


def new_state(
    network: DropNet,
    objective: Objective,
    tallies: Tallies,
    recipe: Recipe,
    team: Team,
    guidance: Guidance | None = None,
) -> TrainingState:
    learner = objective.learner(network)
    if guidance and guidance.taught:
        learner = Pupil(learner, network, guidance.taught.features.shape[1])
    learner.to(team.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return TrainingState(
        team,
        network,
        team.synchronised(learner),
        average=copy.deepcopy(network),
        kept=copy.deepcopy(network),
        objective=objective.to(team.device),
        tallies=tallies.to(team.device),
        optimiser=torch.optim.AdamW(
            _weight_groups(learner, network, recipe), recipe.learning_rate, fused=True
        ),
        scaler=torch.amp.GradScaler(team.device.type, enabled=team.device.type == "cuda"),
        guidance=guidance,
    )


def _weight_groups(learner: nn.Module, network: DropNet, recipe: Recipe) -> list[dict[str, Any]]:
    settings, early = recipe.optimiser, set(network.parameters()) - network.classifier_weights()
    groups: dict[tuple[float, bool], list[Tensor]] = defaultdict(list)
    for weights in learner.parameters():
        if weights.requires_grad:
            share = settings.backbone_share if weights in early else 1
            groups[share, weights.ndim > 1].append(weights)
    return [
        {"params": members, "share": share, "weight_decay": settings.weight_decay * kernels}
        for (share, kernels), members in sorted(groups.items())
    ]


def fit(
    state: TrainingState,
    recipe: Recipe,
    training: Examples,
    validation: Examples,
    checkpoint: Path,
    progress: Progress,
) -> None:
    """Trains from `state.step` to the end. Every random draw depends only on seed and step."""
    steps = len(epoch_batches(recipe, training.labels, training.people, 0))
    task = progress.add_task("Training", total=recipe.epochs * steps, completed=state.step)
    saved_at, saving_took = time.monotonic(), 0.0

    def save_after(seconds: float) -> None:
        nonlocal saved_at, saving_took
        now = time.monotonic()
        # A large network's checkpoint takes seconds, which must stay a small part of the run.
        if state.team.leads and now - saved_at > seconds * max(saving_took, 1):
            state.save(checkpoint)
            saved_at = time.monotonic()
            saving_took = saved_at - now

    for epoch in range(len(state.history), recipe.epochs):
        state.learner.train()
        batches = epoch_batches(recipe, training.labels, training.people, epoch)
        for rows in batches[state.step - epoch * steps :]:
            seeds = np.random.SeedSequence([recipe.seed, state.step, state.team.rank])
            torch.manual_seed(seeds.generate_state(1)[0])
            rate = learning_rate(recipe, (state.step + 0.5) / steps)
            for group in state.optimiser.param_groups:
                group["lr"] = rate * group.get("share", 1)  # A checkpoint may have none.
            train_step(state, recipe, training, rows, epoch)
            _update_average(state, recipe.optimiser.average_epochs * steps)
            progress.advance(task)
            save_after(CHECKPOINT_SECONDS)
        if state.team.leads:
            end_epoch(state, recipe, training, validation, steps)
            left = next(shown.time_remaining for shown in progress.tasks if shown.id == task)
            progress.console.print(_epoch_line(state.history, recipe.epochs, left))
        state.team.follow_leader(state.tallies.testimony, state.objective.priors)
        save_after(CHECKPOINT_SECONDS / 10)  # An epoch may be one step.
    progress.remove_task(task)


def train_step(
    state: TrainingState, recipe: Recipe, training: Examples, rows: Indices, epoch: int
) -> None:
    team, tallies, guidance = state.team, state.tallies, state.guidance
    draws = np.random.default_rng([recipe.seed, state.step, 0])
    crops = training.crops[rows]
    if guidance:
        unlabelled, others = guidance.draw(len(rows), draws)
        crops = np.concatenate([crops, guidance.unlabelled[unlabelled], guidance.others[others]])
    outputs = _forward(state, recipe, crops, draws)

    loss = outputs.new_zeros(())
    if guidance:
        width = guidance.taught.features.shape[1] if guidance.taught else 0
        outputs, features = torch.split(outputs, [outputs.shape[1] - width, width], dim=1)
        log_odds, judged = state.objective.log_odds(outputs), len(rows) + len(unlabelled)
        leanings = log_odds[:judged] - state.objective.priors.logit()
        taught_rows = np.concatenate([rows, len(training.crops) + unlabelled])
        loss = guidance.loss(leanings, features[:judged], taught_rows)
        loss, outputs = loss + others_loss(log_odds[judged:]), outputs[: len(rows)]
    if training.shifts is not None:
        shifts = to_device(training.shifts[rows], team.device)
        outputs = outputs + functional.pad(shifts, (0, outputs.shape[1] - shifts.shape[1]))
    labels, places = to_device(training.labels[rows], team.device), to_device(rows, team.device)
    verdict = state.objective(outputs, Batch(labels, tallies.testimony[places], epoch))
    state.optimiser.zero_grad()
    # The team takes the mean.
    torch.autograd.backward(state.scaler.scale((loss + verdict.loss) * team.size))
    state.scaler.step(state.optimiser)
    state.scaler.update()

    now, before = state.objective.log_odds(outputs.detach()), tallies.log_odds[places]
    tallies.log_odds[places] = torch.stack([now, before]).nanmean(dim=0)
    tallies.times_dropped[places] += verdict.dropped
    tallies.epoch_loss += verdict.loss.detach()
    tallies.epoch_counts += torch.stack([verdict.dropped, ~labels.isnan()]).sum(dim=1)
    state.step += 1


def _forward(state: TrainingState, recipe: Recipe, crops: Crops, draws: Generator) -> Tensor:
    """The whole batch's outputs, of which this process works out its share."""
    team, own = state.team, crops[state.team.share]
    if recipe.augmentation.degrade:
        own = degrade(own, recipe.augmentation.degrade, draws.spawn(team.size)[team.rank])
    pixels = augment(as_pixels(to_device(own, team.device)), recipe.augmentation)
    on_gpu = state.scaler.is_enabled()
    half = torch.float16 if on_gpu else torch.bfloat16
    with torch.autocast(team.device.type, half, enabled=on_gpu or recipe.bfloat16):
        outputs = state.learner(pixels.contiguous(memory_format=torch.channels_last))
    return team.whole_batch(outputs.float(), len(crops))


def _update_average(state: TrainingState, steps: float) -> None:
    """Over the last `steps` or so, but never more than a tenth of the run so far."""

    def weights(network: DropNet) -> list[Tensor]:
        return [t for t in (*network.parameters(), *network.buffers()) if t.is_floating_point()]

    decay = 1 - 1 / max(min(steps, state.step / 10), 1)
    update = get_ema_multi_avg_fn(decay)  # type: ignore[no-untyped-call]
    update(weights(state.average), weights(state.network), None)


def learning_rate(recipe: Recipe, epoch: float) -> float:
    """`epoch` counts from 0, in fractions."""
    settings = recipe.optimiser
    warmup = min(settings.warmup_epochs, recipe.epochs / 2)
    if epoch < warmup:
        return recipe.learning_rate * epoch / warmup
    if settings.schedule == "steps":
        return recipe.learning_rate * 0.1 ** sum(epoch >= step for step in settings.steps)
    done = (epoch - warmup) / (recipe.epochs - warmup)
    return recipe.learning_rate * (1 + math.cos(math.pi * done)) / 2


def _epoch_line(history: list[Epoch], epochs: int, seconds_left: float | None) -> str:
    last = history[-1]
    return (
        f"Epoch {len(history)}/{epochs}: loss {last.training_loss:.3f}, validation loss "
        f"{last.validation_loss:.3f}, dropped {last.dropped_share:.2%} of labels"
        + (f", {timedelta(seconds=int(seconds_left))} left" if seconds_left else "")
    )
