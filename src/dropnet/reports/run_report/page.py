"""Gathers what `report.html` shows."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dropnet.arrays import Floats
from dropnet.files import write_atomically
from dropnet.model.spec import Vocabulary
from dropnet.model.thresholds import DecisionRule, rules_by_set
from dropnet.reports.audit.estimates import NOISE_TITLES, noise_by_attribute, overall_noise
from dropnet.reports.offline_page import render_page, thumbnail
from dropnet.reports.run_report.charts import Bar, Curve, histogram
from dropnet.scoring.evaluation import evaluate
from dropnet.scoring.metrics import METRIC_TITLES, percent_text
from dropnet.scoring.verdicts import VERDICT_RULE, Verdict, verdicts
from dropnet.train.evidence import Evidence
from dropnet.train.run_folder import Outcome, Run

REPORT_FILE = "report.html"
_CROPS_AN_ATTRIBUTE = 5
_CROPS_IN_ALL = 200  # Many attributes get fewer each, but at least one.


@dataclass(frozen=True)
class _DroppedCrop:
    path: Path
    thumbnail: str | None
    label: bool
    times: int


@dataclass(frozen=True)
class _Pictures:
    """The paper's figures 3 to 5, for one attribute."""

    gradient_norms: list[Bar]
    drop_rate: Curve
    most_dropped: list[_DroppedCrop]


def write_report(folder: Path, run: Run, evidence: Evidence) -> Path:
    """Writes the report of a finished run into its folder."""
    assert run.outcome
    history = run.outcome.history
    # The vocabulary may end with `is_crop`, for which the evidence has no column.
    attributes = run.vocabulary.attributes[: evidence.labels.shape[1]]
    rules = rules_by_set(Vocabulary(attributes, run.vocabulary.groups), run.outcome.thresholds)
    found = _verdicts(attributes, evidence, rules)
    page = render_page(
        "reports/run_report/report.html",
        name=folder.resolve().name,
        provenance=run.provenance,
        attributes=attributes,
        verdicts=found,
        verdict_counts=Counter(verdict.kind for verdict in found),
        verdict_rule=VERDICT_RULE,
        overfitted_after=run.outcome.overfitted_after,
        kept_epoch=run.outcome.kept_epoch or len(history),
        training_loss=Curve.of([epoch.training_loss for epoch in history]),
        validation_loss=Curve.of([epoch.validation_loss for epoch in history]),
        drop_rate=Curve.of([100 * epoch.dropped_share for epoch in history], from_zero=True),
        titles=["Validation positives", *METRIC_TITLES.values(), *NOISE_TITLES],
        figures=_figures(evidence, rules),
        pictures=_pictures(run.outcome, evidence),
    )
    write_atomically(folder / REPORT_FILE, page)
    return folder / REPORT_FILE


def _verdicts(
    attributes: tuple[str, ...], evidence: Evidence, rules: Mapping[str, DecisionRule]
) -> list[Verdict]:
    """Judges the validation crops. One without an identity counts as a person of its own."""
    rows = np.flatnonzero(evidence.held_out)
    first_rows: dict[str | int, int] = {}
    people = [first_rows.setdefault(evidence.identities[r].lower() or r, r) for r in rows.tolist()]
    scores, labels = evidence.scores[rows], evidence.labels[rows]
    return verdicts(attributes, scores, labels, np.array(people, np.intp), rules)


def _figures(evidence: Evidence, rules: Mapping[str, DecisionRule]) -> list[list[str]]:
    """A row for each attribute, and a last one for all together."""
    found = evaluate(evidence.scores[evidence.held_out], evidence.labels[evidence.held_out], rules)
    rows = zip(
        [*found.positives.values(), sum(found.positives.values())],
        [*found.by_attribute.values(), found.means],
        [*noise_by_attribute(evidence), overall_noise(evidence)],
        strict=True,
    )
    return [
        [f"{count:,}", *(percent_text(by_set[m][m], 1) for m in METRIC_TITLES), *noise.cells()]
        for count, by_set, noise in rows
    ]


def _pictures(outcome: Outcome, evidence: Evidence) -> list[_Pictures]:
    norms = np.abs(evidence.scores - evidence.labels)
    attributes = norms.shape[1]
    crops = min(max(_CROPS_IN_ALL // attributes, 1), _CROPS_AN_ATTRIBUTE)
    rates = [epoch.dropped_shares or (np.nan,) * attributes for epoch in outcome.history]
    return [
        _Pictures(
            histogram(norms[~evidence.held_out, column]),
            Curve.of([100 * rate[column] for rate in rates], from_zero=True),
            _most_dropped(evidence, column, norms[:, column], crops),
        )
        for column in range(attributes)
    ]


def _most_dropped(evidence: Evidence, column: int, norms: Floats, count: int) -> list[_DroppedCrop]:
    """Among those dropped equally often, the largest gradient norms come first."""
    times = evidence.times_dropped[:, column]
    rows = np.flatnonzero(times)
    rows = rows[np.lexsort((norms[rows], times[rows]))[::-1][:count]]
    return [
        _DroppedCrop(
            evidence.paths[row],
            thumbnail(evidence.paths[row]),
            bool(evidence.labels[row, column]),
            int(times[row]),
        )
        for row in rows
    ]
