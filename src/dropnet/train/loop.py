"""The training loop."""

import copy
import math
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from dropnet.arrays import Indices
from dropnet.train.augment import augment
from dropnet.train.checkpoint import Tallies, TrainingState
from dropnet.train.epoch_end import Examples, end_epoch
from dropnet.train.losses import Objective
from dropnet.train.losses.objective import Batch
from dropnet.train.network import DropNet, as_pixels, to_device
from dropnet.train.processes import Team
from dropnet.train.recipe import Recipe
from dropnet.train.run_folder import Epoch
from dropnet.train.sampling import epoch_batches

CHECKPOINT_SECONDS = 60


def new_state(
    network: DropNet, objective: Objective, tallies: Tallies, recipe: Recipe, team: Team
) -> TrainingState:
    learner = objective.learner(network)
    learner.to(team.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    kernels = [weights for weights in learner.parameters() if weights.ndim > 1]
    scales_and_biases = [weights for weights in learner.parameters() if weights.ndim <= 1]
    groups = [
        {"params": scales_and_biases, "weight_decay": 0.0},
        {"params": kernels, "weight_decay": recipe.optimiser.weight_decay},
    ]
    return TrainingState(
        team,
        network,
        team.synchronised(learner),
        average=copy.deepcopy(network),
        kept=copy.deepcopy(network),
        objective=objective.to(team.device),
        tallies=tallies.to(team.device),
        optimiser=torch.optim.AdamW(groups, recipe.learning_rate, fused=True),
        scaler=torch.amp.GradScaler(team.device.type, enabled=team.device.type == "cuda"),
    )


def fit(
    state: TrainingState,
    recipe: Recipe,
    training: Examples,
    validation: Examples,
    checkpoint: Path,
    progress: Progress,
) -> None:
    """Trains from `state.step` to the end. Every random draw depends only on seed and step."""
    steps = len(epoch_batches(recipe, training.labels, 0))
    task = progress.add_task("Training", total=recipe.epochs * steps, completed=state.step)
    saved_at = time.monotonic()

    def save_after(seconds: float) -> None:
        nonlocal saved_at
        if state.team.leads and time.monotonic() - saved_at > seconds:
            state.save(checkpoint)
            saved_at = time.monotonic()

    for epoch in range(len(state.history), recipe.epochs):
        state.learner.train()
        for rows in epoch_batches(recipe, training.labels, epoch)[state.step - epoch * steps :]:
            seeds = np.random.SeedSequence([recipe.seed, state.step, state.team.rank])
            torch.manual_seed(seeds.generate_state(1)[0])
            for group in state.optimiser.param_groups:
                group["lr"] = learning_rate(recipe, (state.step + 0.5) / steps)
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
    team, tallies = state.team, state.tallies
    crops = to_device(training.crops[rows[team.share]], team.device)
    pixels = augment(as_pixels(crops), recipe.augmentation)
    on_gpu = state.scaler.is_enabled()
    half = torch.float16 if on_gpu else torch.bfloat16
    with torch.autocast(team.device.type, half, enabled=on_gpu or recipe.bfloat16):
        outputs = state.learner(pixels.contiguous(memory_format=torch.channels_last))
    outputs = team.whole_batch(outputs.float(), len(rows))
    labels, places = to_device(training.labels[rows], team.device), to_device(rows, team.device)
    loss, dropped = state.objective(outputs, Batch(labels, tallies.testimony[places], epoch))
    state.optimiser.zero_grad()
    torch.autograd.backward(state.scaler.scale(loss * team.size))  # The team takes the mean.
    state.scaler.step(state.optimiser)
    state.scaler.update()

    now, before = state.objective.log_odds(outputs.detach()), tallies.log_odds[places]
    tallies.log_odds[places] = torch.stack([now, before]).nanmean(dim=0)
    tallies.times_dropped[places] += dropped
    tallies.epoch_loss += loss.detach()
    tallies.epoch_counts += torch.stack([dropped, ~labels.isnan()]).sum(dim=1)
    state.step += 1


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
