"""The drop loss of Yan et al., "Drop Loss for Person Attribute Recognition with Imbalanced
Noisy-Labeled Samples". Numbers in comments are the paper's equations."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

# Mean gradient norms closer than this differ only by rounding, which (7) would stretch to 0..1.
_EQUAL_WITHIN = 1e-6


def cross_entropy(logits: Tensor, labels: Tensor, counted: Tensor) -> Tensor:
    """(9) and (10): each attribute's mean over its counted labels, summed over attributes."""
    losses = functional.binary_cross_entropy_with_logits(
        torch.where(counted, _at_least_float32(logits), 0),
        torch.where(counted, labels, 0).to(torch.promote_types(logits.dtype, torch.float32)),
        reduction="none",
    )
    return ((losses * counted).sum(0) / counted.sum(0).clamp(min=1)).sum()


class DropLoss(nn.Module):
    """Cross-entropy that leaves out the labels which the network contradicts most.

    After a call, `dropped` is the bool [N, A] mask of the labels that it left out. A `drop_rate`
    stands for beta times (7) in every attribute, as in the paper's table IX.
    """

    def __init__(
        self,
        lam: float = 0.3,
        beta: float = 1.0,
        ramp_epochs: float = 10,
        drop_rate: float | None = None,
    ) -> None:
        super().__init__()
        if not (all(0 <= share <= 1 for share in (lam, beta, drop_rate or 0)) and ramp_epochs > 0):
            raise ValueError(
                "lam, beta and drop_rate must be from 0 to 1, and ramp_epochs above 0."
            )
        self.lam, self.beta, self.ramp_epochs, self.drop_rate = lam, beta, ramp_epochs, drop_rate
        self.dropped = torch.zeros(0, 0, dtype=torch.bool)

    def forward(self, logits: Tensor, labels: Tensor, epoch: float) -> Tensor:
        """logits, labels: [N, A]. A label is 1, 0, or NaN for unknown. epoch: t of (5)."""
        if logits.ndim != 2 or logits.shape != labels.shape:
            raise ValueError(
                f"logits and labels must both be [N, A], not {list(logits.shape)} "
                f"and {list(labels.shape)}."
            )
        self.dropped = self.drop_mask(logits, labels, epoch)
        return cross_entropy(logits, labels, ~labels.isnan() & ~self.dropped)

    def drop_mask(self, logits: Tensor, labels: Tensor, epoch: float) -> Tensor:
        logits = _at_least_float32(logits.detach())
        known = ~labels.isnan()
        # sigmoid(error) is the gradient norm (3). Unlike the norm, the error never saturates.
        error = torch.where(known, torch.where(labels > 0.5, -logits, logits), -torch.inf)
        norms = error.sigmoid()
        alpha = 1 - self.lam * min(epoch / self.ramp_epochs, 1)  # (5)
        candidates = (known & (error >= _logit(alpha))).sum(0)  # (4)

        labelled = known.any(0)
        means = norms.sum(0) / known.sum(0).clamp(min=1)  # (6)
        lowest = torch.where(labelled, means, 1).min()
        span = means.max() - lowest
        rates = torch.where(labelled & (span > _EQUAL_WITHIN), (means - lowest) / span, 0)  # (7)

        shares = self.beta * rates if self.drop_rate is None else self.drop_rate
        counts = (shares * candidates.to(norms.dtype)).floor()  # (8)
        ranks = error.argsort(dim=0, descending=True, stable=True).argsort(dim=0)
        return ranks < counts


def _logit(p: float) -> float:
    return math.inf if p >= 1 else -math.inf if p <= 0 else math.log(p / (1 - p))


def _at_least_float32(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
