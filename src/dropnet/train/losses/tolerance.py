"""Published losses that tolerate wrong labels, with each attribute as a task of two classes."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from dropnet.train.losses.objective import Batch, Objective, Verdict, summed_means
from dropnet.train.network import DropNet

_TRUSTED_SHARE = 0.7
_RANK_MARGIN = 0.15
_RELABEL_MARGIN = 0.2
_RELABEL_FROM = 1 / 7  # of the ramp. Its authors wait for 10 of 70 epochs.


class GeneralisedCrossEntropy(Objective):
    """Zhang and Sabuncu 2018: (1 - p^q) / q, where p is the chance given to the label."""

    def losses(self, logits: Tensor, labels: Tensor, known: Tensor) -> Tensor:
        q = self.settings.q
        return (1 - torch.exp(-q * super().losses(logits, labels, known))) / q


class SelfCure(Objective):
    """SCN, of Wang, Peng, Yang, Lu and Qiao 2020.

    Its outputs are [N, 2A]: the logits, and then the logits of each label's importance. A label
    is changed for one step, and not for good.
    """

    def forward(self, outputs: Tensor, batch: Batch) -> Verdict:
        known, labels = ~batch.labels.isnan(), batch.labels.nan_to_num()
        logits, importance_logits = outputs.chunk(2, dim=1)
        importance = importance_logits.sigmoid()
        ranks = importance.where(known, -1).argsort(dim=0, descending=True, stable=True).argsort(0)
        high = ranks < (_TRUSTED_SHARE * known.sum(0)).floor()
        low = known & ~high
        high_mean, low_mean = ((importance * s).sum(0) / s.sum(0).clamp(min=1) for s in (high, low))
        rank_loss = functional.relu(_RANK_MARGIN - (high_mean - low_mean)) * high.any(0)

        weighted = importance * logits
        lead_of_other = 2 * (weighted.detach().sigmoid() - labels).abs() - 1
        changed = low & (lead_of_other > _RELABEL_MARGIN)
        changed &= batch.epoch >= _RELABEL_FROM * self.ramp_epochs
        losses = self.losses(weighted, torch.where(changed, 1 - labels, labels), known)
        return Verdict((summed_means(losses, known) + rank_loss.sum()) / 2, changed)

    def log_odds(self, outputs: Tensor) -> Tensor:
        return outputs[:, : len(self.priors)]

    def learner(self, network: DropNet) -> nn.Module:
        return _WithImportance(network, len(self.priors))


class _WithImportance(nn.Module):
    """Adds a second head on the network's features. It serves training alone."""

    def __init__(self, network: DropNet, attributes: int) -> None:
        super().__init__()
        classifier = network.linear_classifier("The loss scn")
        self.network, self.importance = network, nn.Linear(classifier.in_features, attributes)

    def forward(self, pixels: Tensor) -> Tensor:
        backbone = self.network.backbone
        maps = backbone.forward_features(self.network.normalised(pixels))
        features = backbone.forward_head(maps, pre_logits=True)
        return torch.cat([backbone.get_classifier()(features), self.importance(features)], dim=1)
