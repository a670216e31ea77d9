"""A model's figures on labelled crops."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from dropnet.arrays import Decisions, Indices, Labels, Scores
from dropnet.images import ImageInput
from dropnet.model.spec import CROP_ATTRIBUTE
from dropnet.model.thresholds import DecisionRule
from dropnet.results import Result
from dropnet.scoring.metrics import METRIC_TITLES, Confusion, calibration_errors, judged_mean
from dropnet.tagger import Tagger


class Evaluation(Struct, frozen=True):
    """Figures in percent, by threshold set and then by metric. NaN where none can be given."""

    crops: int
    means: dict[str, dict[str, float]]
    by_attribute: dict[str, dict[str, dict[str, float]]]
    positives: dict[str, int]
    left_out: list[str]  # attributes without positive or without negative labels
    withheld: int  # of the crops
    unknown: dict[str, int]  # by attribute: the labels that are left out, since it could not tell
    calibration_errors: dict[str, float]  # from 0 to 1, by attribute
    mean_calibration_error: float
    trained_on: int = 0  # further crops, which are left out since they trained the model
    # The models that made any of the labels. The figures are then agreement, and not accuracy.
    labelled_by: tuple[str, ...] = ()


@dataclass(frozen=True)
class Scored:
    """Labelled crops, and what a model made of them."""

    scores: Scores
    labels: Labels
    withheld: Decisions  # [N]
    unknown: Decisions

    def __len__(self) -> int:
        return len(self.scores)

    def take(self, rows: Decisions | Indices) -> "Scored":
        return Scored(self.scores[rows], self.labels[rows], self.withheld[rows], self.unknown[rows])

    def tags(self, rule: DecisionRule) -> Decisions:
        """As `dropnet tag --all-tags` gives them, so none for a withheld crop."""
        return rule.decide(self.scores) & ~self.withheld[:, None] & ~self.unknown

    def figures(
        self, rules: Mapping[str, DecisionRule], only: Collection[str] | None = None
    ) -> Evaluation:
        """`only` narrows the report. The other members of a group still compete for its tag."""
        names = list(next(iter(rules.values())).thresholds)
        reported = set(names) - {CROP_ATTRIBUTE} if only is None else only
        columns = [column for column, name in enumerate(names) if name in reported]
        attributes, labels = [names[column] for column in columns], self.labels[:, columns]
        unknown = self.unknown[:, columns] & ~np.isnan(labels)
        labels = np.where(unknown, np.nan, labels)
        confusions = {
            name: Confusion.count(self.tags(rule)[:, columns], labels)
            for name, rule in rules.items()
        }
        means = {
            name: {metric: confusion.mean(metric) for metric in METRIC_TITLES}
            for name, confusion in confusions.items()
        }
        by_attribute = {
            attribute: {
                name: {metric: float(confusion.metric(metric)[column]) for metric in METRIC_TITLES}
                for name, confusion in confusions.items()
            }
            for column, attribute in enumerate(attributes)
        }
        errors = calibration_errors(self.scores[:, columns], labels)
        return Evaluation(
            crops=len(self),
            means=means,
            by_attribute=by_attribute,
            positives=dict(zip(attributes, (labels == 1).sum(axis=0).tolist(), strict=True)),
            left_out=[name for name in attributes if np.isnan(by_attribute[name]["f1"]["f1"])],
            withheld=int(self.withheld.sum()),
            unknown={n: int(c) for n, c in zip(attributes, unknown.sum(axis=0), strict=True) if c},
            calibration_errors=dict(zip(attributes, errors.tolist(), strict=True)),
            mean_calibration_error=judged_mean(errors),
        )


def evaluate(scores: Scores, labels: Labels, rules: Mapping[str, DecisionRule]) -> Evaluation:
    """The figures of scores alone, with nothing withheld or unknown."""
    none = np.zeros(scores.shape, bool)
    return Scored(scores, labels, none[:, 0], none).figures(rules)


def score_labelled(
    tagger: Tagger,
    images: Sequence[ImageInput],
    labels: Labels,
    on_result: Callable[[Result], None],
) -> Scored:
    """Leaves out the images that cannot be read."""
    withheld: list[bool] = []
    unknown = np.zeros((len(images), len(tagger.attributes)), bool)

    def note(result: Result) -> None:
        if result.unknown:
            unknown[len(withheld)] = np.isin(tagger.attributes, result.unknown)
        withheld.append(result.withheld is not None)
        on_result(result)

    scores = score_files(tagger, images, note)
    return Scored(scores, labels, np.array(withheld, bool), unknown).take(~np.isnan(scores[:, 0]))


def score_files(
    tagger: Tagger, images: Sequence[ImageInput], on_result: Callable[[Result], None]
) -> Scores:
    """A row of NaN stands for a file that cannot be read."""
    scores = np.full((len(images), len(tagger.attributes)), np.nan)
    for row, result in zip(scores, tagger.stream(images), strict=True):
        if result.scores:
            row[:] = list(result.scores.values())
        on_result(result)
    return scores
