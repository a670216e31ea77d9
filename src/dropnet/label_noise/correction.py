"""Plugs the noise estimate into training: it validates the network, and corrects the labels."""

from dataclasses import dataclass

import numpy as np
import torch

from dropnet.arrays import Crops, Floats, Indices, Labels, Scores
from dropnet.label_noise.flip_rates import fit_noise
from dropnet.label_noise.posteriors import Observed, Posterior, estimate_posteriors
from dropnet.scoring.calibration import fit_calibration, positive_rates
from dropnet.train.state import TrainingState
from dropnet.train.terms import LabelTerm


@dataclass(frozen=True)
class Labelled:
    labels: Labels  # [N, A]
    people: Indices  # [N], from 0
    adjustments: Floats  # [N, A]: the logit adjustment of each crop's data set

    def observed(self, log_odds: Floats) -> Observed:
        return Observed(log_odds + self.adjustments, self.labels, self.people)


class NoiseCorrection:
    """The loop's `Validation`. It takes neither training nor validation labels at their word."""

    def __init__(
        self, term: LabelTerm, training: Labelled, validation: Labelled, crops: Crops
    ) -> None:
        self.term, self.training, self.validation, self.crops = term, training, validation, crops
        self._known = (~np.isnan(validation.labels)).sum(axis=0)
        self.labelled_attributes = int(np.count_nonzero(self._known))

    def losses_by_person(self, log_odds: Floats) -> Floats:
        """They sum to the cross-entropy under the fitted flip rates, which suits every `--loss`."""
        covariates, labels = self.validation.observed(log_odds).logits[None], self.validation.labels
        losses = fit_noise(covariates, labels).losses(covariates, labels)
        parts = np.nan_to_num(losses) / self._known.clip(min=1)
        return np.bincount(self.validation.people, parts.sum(axis=1)).astype(np.float32)

    def correct_training_labels(self, log_odds: Floats) -> None:
        priors, running = self.term.criterion.priors, self.term.statistics.log_odds
        running = running.where(~running.isnan(), priors.logit())
        found, _ = self._posteriors(running.cpu().numpy(), log_odds)
        self.term.log_ratios.copy_(torch.from_numpy(found.log_ratios))
        priors.copy_(torch.from_numpy(positive_rates(found.probabilities)))

    def final_posteriors(
        self, state: TrainingState, kept_logits: Floats, *, overfitted: bool
    ) -> tuple[Scores, Labels, Labels]:
        """Returns the training crops' scores, and the training and validation labels' posteriors.

        A network that has overfitted has memorised the wrong labels, so its best epoch is asked.
        Otherwise the kept one is, whose logits on the validation crops are given.
        """
        criterion, statistics = self.term.criterion, self.term.statistics
        network, running, logits = state.kept, statistics.log_odds, kept_logits
        if overfitted:
            network, running = state.best, statistics.best_log_odds
            logits = network.predict(self.crops)
        batches = self.term.pictures.unchanged(np.arange(len(running)))
        seen, unseen = map(criterion.log_odds_array, (network.logits_of(batches), logits))
        mean = np.nanmean([seen, running.cpu().numpy()], axis=0)
        training, validation = (part.probabilities for part in self._posteriors(mean, unseen))
        calibration = fit_calibration(unseen, validation, self.validation.people)
        return calibration.scores(seen), training, validation

    def _posteriors(self, training: Floats, validation: Floats) -> tuple[Posterior, Posterior]:
        """Takes the log odds of both parts."""
        parts = self.training.observed(training), self.validation.observed(validation)
        return estimate_posteriors(*parts, self.term.criterion.recipe.loss.compare_people)
