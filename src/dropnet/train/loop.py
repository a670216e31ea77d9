"""The training loop. The loss is a sum of named terms, each of which adds views to the batch."""

import math
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor

from dropnet.arrays import Crops, Floats
from dropnet.errors import DropnetError
from dropnet.train.augment import augment
from dropnet.train.checkpoint import save_checkpoint
from dropnet.train.cuda_graph import GraphedStep
from dropnet.train.network import Outputs, mixed_precision
from dropnet.train.pictures import epoch_batches
from dropnet.train.recipe import Recipe
from dropnet.train.state import TrainingState
from dropnet.train.views import concatenate, render

CHECKPOINT_SECONDS = 60
_STEPS_BETWEEN_CORRECTIONS = 20
_MIN_RISE = 1e-3  # of an attribute's validation loss. Less is no overfitting, however steady.


class Validation(Protocol):
    """Judges a network by its log odds [N, A] on the validation crops."""

    crops: Crops
    labelled_attributes: int

    def losses_by_person(self, log_odds: Floats) -> Floats: ...
    def correct_training_labels(self, log_odds: Floats) -> None: ...


def train_step(state: TrainingState, rows: Tensor) -> None:
    """Takes one step on these labelled rows. On a GPU, nothing in it waits for the host."""
    recipe, pictures, group = state.recipe, state.pictures, state.group
    draws = {name: term.draw(rows) for name, term in state.terms.items()}
    views = concatenate([draw.views for draw in draws.values()])
    pixels = render(pictures.store, views.take(group.shard), pictures.size, edits=state.has_edits)
    pixels = augment(pixels, recipe.augmentation)
    with mixed_precision(group.device, recipe.bfloat16):
        own_outputs = state.parallel_network(pixels)
    outputs = Outputs(*(group.all_gather(part, len(views.rows)) for part in own_outputs))

    ends = accumulate(len(draw.keys) for draw in draws.values())
    losses = {
        name: state.terms[name](outputs, slice(end - len(draw.keys), end), draw.keys)
        for (name, draw), end in zip(draws.items(), ends, strict=True)
    }
    state.optimiser.zero_grad()
    torch.autograd.backward(torch.stack(list(losses.values())).sum())
    state.optimiser.step()


def fit(state: TrainingState, validation: Validation, checkpoint: Path, progress: Progress) -> None:
    """Trains from `state.step` to the end. Every random draw depends only on seed and step."""
    recipe, device = state.recipe, state.group.device
    steps, batch_size = epoch_batches(recipe, state.labels.sampling_weights, 0).shape
    task = progress.add_task("Training", total=recipe.epochs * steps, completed=state.step)
    save_if_due = _saver(state, checkpoint)
    rows = torch.zeros(batch_size, dtype=torch.long, device=device)
    step: Callable[[], None] = partial(train_step, state, rows)
    if recipe.cuda_graph and state.pictures.store.on_gpu and state.group.size == 1:
        step = GraphedStep(step)

    for epoch in range(len(state.history), recipe.epochs):
        state.network.train()
        state.labels.epoch.fill_(epoch)
        batches = torch.from_numpy(epoch_batches(recipe, state.labels.sampling_weights, epoch))
        for batch in batches.to(device)[state.step - epoch * steps :]:
            [seed] = np.random.SeedSequence([recipe.seed, state.step]).generate_state(1)
            torch.manual_seed(seed)
            _set_learning_rates(state, (state.step + 0.5) / steps)
            rows.copy_(batch)
            step()
            state.step += 1
            # The EMA spans the recipe's horizon, but never more than a tenth of the run so far.
            state.update_ema(max(min(recipe.optimiser.average_epochs * steps, state.step / 10), 1))
            progress.advance(task)
            save_if_due(CHECKPOINT_SECONDS)
        end_epoch(state, validation, steps)
        left = next(shown.time_remaining for shown in progress.tasks if shown.id == task)
        progress.console.print(_epoch_line(state, left))
        save_if_due(CHECKPOINT_SECONDS / 10)  # An epoch may be one step.
    progress.remove_task(task)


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


def _set_learning_rates(state: TrainingState, epoch: float) -> None:
    rate, settings = learning_rate(state.recipe, epoch), state.recipe.optimiser
    backbone_rate = rate * state.recipe.backbone_share * (epoch >= settings.head_epochs)
    for group in state.optimiser.param_groups:
        group["lr"].fill_(backbone_rate if group["backbone"] else rate)


def _saver(state: TrainingState, checkpoint: Path) -> Callable[[float], None]:
    """Returns a function that saves a checkpoint if the last one is so many seconds old."""
    saved_at, saving_took = time.monotonic(), 0.0

    def save_if_due(seconds: float) -> None:
        nonlocal saved_at, saving_took
        now = time.monotonic()
        # A large network's checkpoint takes seconds, which must stay a small part of the run.
        if state.group.is_main and now - saved_at > seconds * max(saving_took, 1):
            save_checkpoint(state, checkpoint)
            saved_at = time.monotonic()
            saving_took = saved_at - now

    return save_if_due


def _epoch_line(state: TrainingState, seconds_left: float | None) -> str:
    last = state.history[-1]
    return (
        f"Epoch {len(state.history)}/{state.recipe.epochs}: loss {last.training_loss:.3f}, "
        f"validation loss {last.validation_loss:.3f}, dropped {last.dropped_share:.2%} of labels"
        + (f", {timedelta(seconds=int(seconds_left))} left" if seconds_left else "")
    )


def end_epoch(state: TrainingState, validation: Validation, steps: int) -> None:
    """Validates the EMA weights, and notices when the network starts to overfit."""
    criterion, statistics = state.labels.criterion, state.labels.statistics
    epoch = len(state.history) + 1
    log_odds = criterion.log_odds_array(state.ema.predict(validation.crops))
    if not math.isfinite(statistics.epoch_loss.item() + log_odds.sum()):
        raise DropnetError(
            f"Training diverged in epoch {epoch}. Lower the recipe's learning_rate, and train "
            "into a new folder."
        )
    losses, lowest = validation.losses_by_person(log_odds), state.lowest_losses.cpu().numpy()
    least_rise = _MIN_RISE * validation.labelled_attributes
    overfitting = clearly_worse(losses, lowest) and (losses - lowest).sum() > least_rise
    if not overfitting:
        state.last_good_epoch.fill_(epoch)
    if not (overfitting and state.recipe.optimiser.keep_best):
        state.kept.load_state_dict(state.ema.state_dict())
        state.kept_epoch.fill_(epoch)
    if losses.sum() < lowest.sum():
        state.best.load_state_dict(state.ema.state_dict())
        state.best_epoch.fill_(epoch)
        state.lowest_losses.copy_(torch.from_numpy(losses))
        statistics.best_log_odds.copy_(statistics.log_odds)
    state.history.append(statistics.end_epoch(steps, float(losses.sum())))

    # A network that has begun to memorise the wrong labels would vouch for them.
    due = state.step % _STEPS_BETWEEN_CORRECTIONS < steps and epoch < state.recipe.epochs
    if criterion.corrects_labels and due and not overfitting and state.group.is_main:
        validation.correct_training_labels(log_odds)
    state.group.broadcast(state.labels.buffers())


def clearly_worse(losses: Floats, lowest: Floats) -> bool:
    """Whether the loss has risen by more than its standard error. Each has a value per person."""
    if len(losses) < 2 or not np.isfinite(lowest).all():
        return False
    rise = losses - lowest
    return bool(rise.mean() > rise.std(ddof=1) / math.sqrt(len(rise)))
