"""All that changes while a network trains."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from dropnet.train.distributed import ProcessGroup
from dropnet.train.history import Epoch
from dropnet.train.network import DropNet
from dropnet.train.recipe import Recipe
from dropnet.train.terms import LabelTerm, LossTerm


class TrainingState(nn.Module):
    """Its state dict, the optimiser's, the step and the history make up a checkpoint."""

    lowest_losses: Tensor  # of each validation person, in the best epoch
    best_epoch: Tensor  # from 1: the one with the lowest validation loss
    kept_epoch: Tensor  # from 1: the one whose weights the run will keep
    last_good_epoch: Tensor  # from 1: the last that did not validate clearly worse than the best

    def __init__(
        self,
        recipe: Recipe,
        network: DropNet,
        labels: LabelTerm,
        other_terms: dict[str, LossTerm],
        validation_people: int,
        group: ProcessGroup,
    ) -> None:
        super().__init__()
        self.recipe, self.pictures, self.group, self.step = recipe, labels.pictures, group, 0
        self.history: list[Epoch] = []
        self.terms: dict[str, LossTerm] = {"labels": labels, **other_terms}
        self.has_edits = bool(other_terms or recipe.augmentation.letterbox)

        self.network = network
        self.loss = nn.ModuleDict(self.terms)
        # Copies of the EMA weights: `best` from the best epoch, and `kept` from the kept one.
        self.ema, self.best, self.kept = (
            copy.deepcopy(network).requires_grad_(False) for _ in range(3)
        )
        self.register_buffer("lowest_losses", torch.full((validation_people,), torch.inf))
        for name in ("best_epoch", "kept_epoch", "last_good_epoch"):
            self.register_buffer(name, torch.tensor(0))
        self.to(group.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        self.parallel_network = group.wrap(network).__call__
        self.optimiser = torch.optim.AdamW(
            self._parameter_groups(), fused=True, capturable=group.device.type == "cuda"
        )
        self._averaged, self._current = _float_tensors(self.ema), _float_tensors(network)

    @property
    def labels(self) -> LabelTerm:
        term = self.terms["labels"]
        assert isinstance(term, LabelTerm)
        return term

    @torch.no_grad()
    def update_ema(self, horizon_steps: float) -> None:
        torch._foreach_lerp_(self._averaged, self._current, 1 / horizon_steps)

    def _parameter_groups(self) -> list[dict[str, Any]]:
        """Only kernels decay. Each rate is a tensor, which a CUDA graph can read again."""
        settings = self.recipe.optimiser
        own_rate = self.recipe.backbone_share < 1 or settings.head_epochs
        backbone = self.network.backbone_parameters() if own_rate else set()
        groups: dict[tuple[bool, bool], list[Tensor]] = defaultdict(list)
        for weights in self.parameters():
            if weights.requires_grad:
                groups[weights not in backbone, weights.ndim > 1].append(weights)
        return [
            {
                "params": members,
                "backbone": not full_rate,
                "weight_decay": settings.weight_decay * kernels,
                "lr": torch.zeros((), device=self.group.device),
            }
            for (full_rate, kernels), members in sorted(groups.items())
        ]


def _float_tensors(network: nn.Module) -> list[Tensor]:
    return [t for t in (*network.parameters(), *network.buffers()) if t.is_floating_point()]
