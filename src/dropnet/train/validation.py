"""After each epoch: validates the EMA weights, and notices when the network starts to overfit."""

import math
from typing import Protocol

import numpy as np
import torch

from dropnet.arrays import Crops, Floats
from dropnet.errors import DropnetError
from dropnet.train.state import TrainingState

_STEPS_BETWEEN_CORRECTIONS = 20
_MIN_RISE = 1e-3  # of an attribute's validation loss. Less is no overfitting, however steady.


class Validation(Protocol):
    """Judges a network by its log odds [N, A] on the validation crops."""

    crops: Crops
    labelled_attributes: int

    def losses_by_person(self, log_odds: Floats) -> Floats: ...
    def correct_training_labels(self, log_odds: Floats) -> None: ...


def end_epoch(state: TrainingState, validation: Validation, steps: int) -> None:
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
