"""The training loop."""

import math
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor

from dropnet.arrays import Crops, Floats, Labels
from dropnet.errors import DropnetError
from dropnet.train.augment import augment
from dropnet.train.checkpoint import TrainingState
from dropnet.train.drop_loss import DropLoss, cross_entropy
from dropnet.train.network import DropNet, as_pixels
from dropnet.train.recipe import Recipe
from dropnet.train.run_folder import Epoch

CHECKPOINT_SECONDS = 60


@dataclass(frozen=True)
class Examples:
    crops: Crops
    labels: Labels


def new_state(network: DropNet, recipe: Recipe, device: torch.device) -> TrainingState:
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    kernels = [weights for weights in network.parameters() if weights.ndim > 1]
    scales_and_biases = [weights for weights in network.parameters() if weights.ndim <= 1]
    groups = [
        {"params": scales_and_biases, "weight_decay": 0.0},
        {"params": kernels, "weight_decay": recipe.optimiser.weight_decay},
    ]
    return TrainingState(
        network,
        torch.optim.AdamW(groups, recipe.optimiser.learning_rate, fused=True),
        torch.amp.GradScaler(device.type, enabled=device.type == "cuda"),
        torch.zeros(3, dtype=torch.float64, device=device),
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
    batch_size = min(recipe.batch_size, len(training.crops))
    steps = len(training.crops) // batch_size
    task = progress.add_task("Training", total=recipe.epochs * steps, completed=state.step)
    saved_at = time.monotonic()
    for epoch in range(len(state.history), recipe.epochs):
        order = np.random.default_rng([recipe.seed, epoch]).permutation(len(training.crops))
        batches = order[: steps * batch_size].reshape(steps, batch_size)
        state.network.train()
        for rows in batches[state.step - epoch * steps :]:
            torch.manual_seed(
                np.random.SeedSequence([recipe.seed, state.step]).generate_state(1)[0]
            )
            for group in state.optimiser.param_groups:
                group["lr"] = learning_rate(recipe, (state.step + 0.5) / steps)
            train_step(state, recipe, Examples(training.crops[rows], training.labels[rows]))
            progress.advance(task)
            if time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                state.save(checkpoint)
                saved_at = time.monotonic()
        _end_epoch(state, validation, steps)
        if time.monotonic() - saved_at > CHECKPOINT_SECONDS / 10:  # An epoch may be one step.
            state.save(checkpoint)
            saved_at = time.monotonic()
        left = next(shown.time_remaining for shown in progress.tasks if shown.id == task)
        progress.console.print(_epoch_line(state.history, recipe.epochs, left))
    progress.remove_task(task)


def train_step(state: TrainingState, recipe: Recipe, batch: Examples) -> None:
    device = state.epoch_totals.device
    pixels = augment(as_pixels(_to_device(batch.crops, device)), recipe.augmentation)
    labels = _to_device(batch.labels, device)
    with torch.autocast(device.type, torch.float16, enabled=state.scaler.is_enabled()):
        logits = state.network(pixels.contiguous(memory_format=torch.channels_last))
    known = ~labels.isnan()
    dropped = torch.zeros_like(known)
    if recipe.loss.name == "drop":
        drop_loss = DropLoss(recipe.loss.lam, recipe.loss.beta, recipe.ramp_epochs)
        dropped = drop_loss.drop_mask(logits, labels, epoch=len(state.history))
    loss = cross_entropy(logits, labels, known & ~dropped)
    state.optimiser.zero_grad()
    torch.autograd.backward(state.scaler.scale(loss))
    state.scaler.step(state.optimiser)
    state.scaler.update()
    state.epoch_totals += torch.stack([loss.detach(), dropped.sum(), known.sum()])
    state.step += 1


def learning_rate(recipe: Recipe, epoch: float) -> float:
    """`epoch` counts from 0, in fractions."""
    settings = recipe.optimiser
    warmup = min(settings.warmup_epochs, recipe.epochs / 2)
    if epoch < warmup:
        return settings.learning_rate * epoch / warmup
    if settings.schedule == "steps":
        return settings.learning_rate * 0.1 ** sum(epoch >= step for step in settings.steps)
    done = (epoch - warmup) / (recipe.epochs - warmup)
    return settings.learning_rate * (1 + math.cos(math.pi * done)) / 2


@torch.no_grad()
def predict_logits(network: DropNet, crops: Crops, batch_size: int = 64) -> Floats:
    """In full precision, as the exported graph computes them."""
    network.eval()
    batches = (crops[start : start + batch_size] for start in range(0, len(crops), batch_size))
    logits = [network(as_pixels(_to_device(batch, network.mean.device))) for batch in batches]
    return torch.cat(logits).cpu().numpy()


def _to_device(array: Crops | Labels, device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(array)).to(device, non_blocking=True)


def _end_epoch(state: TrainingState, validation: Examples, steps: int) -> None:
    logits = torch.from_numpy(predict_logits(state.network, validation.crops))
    labels = torch.from_numpy(validation.labels)
    validation_loss = cross_entropy(logits, labels, ~labels.isnan()).item()
    loss, dropped, known = state.epoch_totals.tolist()
    if not math.isfinite(loss + validation_loss):
        raise DropnetError(
            f"Training diverged in epoch {len(state.history) + 1}. Lower the recipe's "
            "learning_rate, and train into a new folder."
        )
    state.history.append(Epoch(loss / steps, validation_loss, dropped / max(known, 1)))
    state.epoch_totals.zero_()


def _epoch_line(history: list[Epoch], epochs: int, seconds_left: float | None) -> str:
    last = history[-1]
    return (
        f"Epoch {len(history)}/{epochs}: loss {last.training_loss:.3f}, validation loss "
        f"{last.validation_loss:.3f}, dropped {last.dropped_share:.2%} of labels"
        + (f", {timedelta(seconds=int(seconds_left))} left" if seconds_left else "")
    )
