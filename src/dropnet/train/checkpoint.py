"""The state of a training run, saved so that a killed one goes on exactly where it was."""

import io
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import safetensors.torch
import torch
from torch import Tensor, nn

from dropnet.errors import DropnetError
from dropnet.files import write_atomically
from dropnet.train.guidance import Guidance
from dropnet.train.losses import Objective
from dropnet.train.network import DropNet
from dropnet.train.processes import Team
from dropnet.train.run_folder import WEIGHTS_FILE, Epoch, Run


class Tallies(nn.Module):
    """What a run has gathered so far. As buffers, they move and are saved as one."""

    testimony: Tensor  # [N, A], see judgement.py. At first every label is believed
    log_odds: Tensor  # [N, A], a running mean over epochs. NaN until a crop is seen
    times_dropped: Tensor  # [N, A]
    epoch_loss: Tensor
    epoch_counts: Tensor  # [2, A]: dropped labels, known labels
    lowest_losses: Tensor  # of each validation person, in the best epoch so far
    kept_epoch: Tensor

    def __init__(self, labels: Tensor, validation_people: int) -> None:
        super().__init__()
        self.register_buffer("testimony", labels.logit())
        self.register_buffer("log_odds", torch.full_like(labels, torch.nan))
        self.register_buffer("times_dropped", torch.zeros_like(labels, dtype=torch.int32))
        self.register_buffer("epoch_loss", torch.zeros((), dtype=torch.float64))
        self.register_buffer("epoch_counts", torch.zeros(2, labels.shape[1], dtype=torch.int64))
        self.register_buffer("lowest_losses", torch.full((validation_people,), torch.inf))
        self.register_buffer("kept_epoch", torch.tensor(0))


@dataclass
class TrainingState:
    team: Team
    network: DropNet
    learner: nn.Module  # the network, with what the loss and the team add to it
    average: DropNet  # of the network's recent weights
    kept: DropNet  # the average, as it was after the kept epoch
    objective: Objective
    tallies: Tallies
    optimiser: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    guidance: Guidance | None = None
    step: int = 0
    history: list[Epoch] = field(default_factory=list)

    def _modules(self) -> dict[str, nn.Module]:
        return {
            "learner": getattr(self.learner, "module", self.learner),  # Any team can resume it.
            "average": self.average,
            "kept": self.kept,
            "objective": self.objective,
            "tallies": self.tallies,
        }

    def save(self, path: Path) -> None:
        state = {
            **{name: module.state_dict() for name, module in self._modules().items()},
            "optimiser": self.optimiser.state_dict(),
            "scaler": self.scaler.state_dict(),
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
            for name, module in self._modules().items():
                load_strictly(module, state[name], path)
            self.optimiser.load_state_dict(state["optimiser"])
            if state["scaler"]:  # Empty if the run began on a CPU.
                self.scaler.load_state_dict(state["scaler"])
            self.step = state["step"]
            self.history = msgspec.convert(state["history"], list[Epoch])
        except DropnetError:
            raise
        except Exception as error:  # The unpickler raises many types on damaged data.
            raise DropnetError(
                f"{path} is damaged, or holds more than tensors ({type(error).__name__}). "
                "Delete it to train from the start."
            ) from error


def load_strictly(module: nn.Module, weights: dict[str, Tensor], origin: Path) -> None:
    try:
        module.load_state_dict(weights, strict=True)
    except RuntimeError as error:
        raise DropnetError(f"{origin} does not fit the run's network. {error}") from error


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
    load_strictly(network, weights, path)
    return network.eval()
