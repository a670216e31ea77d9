"""The checkpoint from which a killed run goes on exactly where it was."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from dropnet.errors import DropnetError
from dropnet.files import write_atomically
from dropnet.train.history import Epoch
from dropnet.train.state import TrainingState

Saved = dict[str, Any]


def save_checkpoint(state: TrainingState, path: Path) -> None:
    saved = {
        "modules": state.state_dict(),
        "optimiser": state.optimiser.state_dict()["state"],
        "step": state.step,
        "history": msgspec.to_builtins(state.history),
    }
    content = io.BytesIO()  # Through memory, since torch.save calls a full disk an internal error.
    torch.save(saved, content)
    write_atomically(path, content.getvalue())


def restore_checkpoint(
    state: TrainingState, path: Path, migrated: Callable[[Saved], Saved]
) -> None:
    with loaded(path, "Delete it to train from the start.") as stored:
        saved = migrated(stored)
        load_strictly(state, saved["modules"], path)
        state.optimiser.load_state_dict(
            state.optimiser.state_dict() | {"state": saved["optimiser"]}
        )
        state.step = saved["step"]
        state.history = msgspec.convert(saved["history"], list[Epoch])


@contextmanager
def loaded(path: Path, advice: str) -> Iterator[Saved]:
    """Loads a file of tensors without running code. An error in the block means it is damaged."""
    try:
        yield torch.load(path, map_location="cpu", weights_only=True)
    except (DropnetError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The unpickler raises many types on damaged data.
        raise DropnetError(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}). {advice}"
        ) from error


def load_strictly(module: nn.Module, weights: dict[str, Tensor], origin: Path) -> None:
    try:
        module.load_state_dict(weights, strict=True)
    except RuntimeError as error:
        raise DropnetError(f"{origin} does not fit the run's network. {error}") from error
