"""The state of a training run, saved so that a killed one goes on exactly where it was."""

import io
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from dropnet.errors import DropnetError
from dropnet.files import write_atomically
from dropnet.train.network import DropNet
from dropnet.train.run_folder import WEIGHTS_FILE, Epoch, Run


@dataclass
class TrainingState:
    network: DropNet
    optimiser: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    epoch_totals: Tensor  # so far in this epoch: loss, dropped labels, known labels
    step: int = 0
    history: list[Epoch] = field(default_factory=list)

    def save(self, path: Path) -> None:
        state = {
            "network": self.network.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "scaler": self.scaler.state_dict(),
            "epoch_totals": self.epoch_totals,
            "step": self.step,
            "history": msgspec.to_builtins(self.history),
        }
        # Through memory, since torch.save reports a full disk as an internal error.
        content = io.BytesIO()
        torch.save(state, content)
        write_atomically(path, content.getvalue())

    def restore(self, path: Path) -> None:
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
            self.network.load(state["network"], path)
            self.optimiser.load_state_dict(state["optimiser"])
            if state["scaler"]:  # Empty if the run began on a CPU.
                self.scaler.load_state_dict(state["scaler"])
            self.epoch_totals.copy_(state["epoch_totals"])
            self.step = state["step"]
            self.history = msgspec.convert(state["history"], list[Epoch])
        except DropnetError:
            raise
        except Exception as error:  # The unpickler raises many types on damaged data.
            raise DropnetError(
                f"{path} is damaged, or holds more than tensors ({type(error).__name__}). "
                "Delete it to train from the start."
            ) from error


def write_weights(folder: Path, network: DropNet) -> None:
    weights = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    write_atomically(folder / WEIGHTS_FILE, safetensors.torch.save(weights))


def read_network(folder: Path, run: Run) -> DropNet:
    path = folder / WEIGHTS_FILE
    try:
        weights = safetensors.torch.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise DropnetError(f"{path} is damaged: {error}.") from error
    network = DropNet(run.recipe, len(run.vocabulary.attributes))
    network.load(weights, path)
    return network.eval()
