"""Fits the head by logistic regression, with a Gaussian prior around the head that it replaces."""

from collections.abc import Sequence

import numpy as np
import torch
from large.samples import Sample
from torch import Tensor
from torch.nn import functional

from dropnet.arrays import Floats
from dropnet.model.tower import Tensors
from dropnet.scoring.set_priors import logit_adjustments

_PRECISIONS = (3, 30, 300, 3000, 30_000)  # of the prior. Validation picks one for each attribute.


def fit_head(
    start: Tensors,
    attributes: Sequence[str],
    parts: Sequence[Sample],
    features: Sequence[Floats],
    set_priors: float,
) -> tuple[Tensor, Tensor]:
    """Returns the weights and biases. `parts` and `features` are of training and of validation."""
    centre, spread = (torch.tensor(start[f"head.{key}"]).float() for key in ("centre", "spread"))
    rows = dict(zip(start["head.attributes"], start["head.weight"], strict=True))
    prior = torch.tensor(np.array([rows.get(a, np.zeros(len(centre))) for a in attributes])).float()
    training = parts[0]
    by_set = logit_adjustments(training.labels, training.sets, training.sets.max() + 1, set_priors)
    by_set[:, -1] = 0  # Each source has one label for `is_crop`.

    def losses(part: int, weights: Tensor, biases: Tensor) -> Tensor:
        logits = inputs[part] @ weights.T + biases + torch.tensor(by_set[parts[part].sets])
        labels = torch.tensor(parts[part].labels)
        errors = functional.binary_cross_entropy_with_logits(
            logits, labels.nan_to_num(), reduction="none"
        )
        return (errors * ~labels.isnan()).sum(0)

    def fit(precision: float) -> tuple[Tensor, Tensor]:
        # In units of the prior's deviation, which suits L-BFGS at every precision.
        change = torch.zeros_like(prior, requires_grad=True)
        biases = torch.zeros(len(prior), requires_grad=True)
        optimiser = torch.optim.LBFGS([change, biases], max_iter=400, line_search_fn="strong_wolfe")

        def cost() -> Tensor:
            optimiser.zero_grad()
            total = losses(0, prior + change / precision**0.5, biases).sum()
            total = total + change.square().sum() / 2
            total.backward()
            return total

        optimiser.step(cost)
        return (prior + change / precision**0.5).detach(), biases.detach()

    inputs = [(torch.tensor(each) - centre) / spread for each in features]
    fits = [fit(precision) for precision in _PRECISIONS]
    best = torch.stack([losses(1, *each) for each in fits]).argmin(0)
    weights, biases = (
        torch.stack(each)[best, range(len(best))] for each in zip(*fits, strict=True)
    )
    return weights / spread, biases - weights @ (centre / spread)
