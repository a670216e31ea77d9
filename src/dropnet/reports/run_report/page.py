"""Gathers what `report.html` shows."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dropnet.arrays import Floats
from dropnet.data.labelled import vocabulary_of
from dropnet.files import write_atomically
from dropnet.model.thresholds import DecisionRule, rules_by_set
from dropnet.reports.audit.estimates import NOISE_TITLES, noise_estimates, noise_summary
from dropnet.reports.offline_page import render_page, thumbnail
from dropnet.reports.run_report.charts import Bar, Curve, histogram
from dropnet.runs.run_folder import Outcome, Run, ScoredLabels, read_scored_labels
from dropnet.scoring.evaluation import evaluate
from dropnet.scoring.metrics import METRIC_TITLES, percent_text
from dropnet.scoring.verdicts import VERDICT_RULE, Verdict, verdict_lines, verdicts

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


def write_report(folder: Path, run: Run) -> str:
    """Writes the report of a finished run into its folder, and returns a summary to print."""
    assert run.outcome
    history, attributes, scored = run.outcome.history, run.labelled, read_scored_labels(folder, run)
    rules = rules_by_set(vocabulary_of(attributes, run.vocabulary.groups), run.outcome.thresholds)
    found = _verdicts(attributes, scored, rules)
    noise = noise_summary(scored)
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
        noise=noise,
        figures=_figures(scored, rules),
        pictures=_pictures(run, scored),
    )
    write_atomically(folder / REPORT_FILE, page)
    last = f"Kept epoch {run.outcome.kept_epoch}. {noise} See {folder / REPORT_FILE}"
    return "\n".join([*verdict_lines(found), *_notes(run, run.outcome), last])


def _notes(run: Run, outcome: Outcome) -> Iterator[str]:
    """Yields whatever must be known to read the verdicts rightly."""
    if any(source.labelled_by for source in run.label_sources):
        yield "Where a model made the labels, the figures show agreement, and not accuracy."
    if run.inherited:
        start = run.provenance.started_from
        yield f"{len(run.inherited)} more outputs are kept from {start} by distillation."
    if outcome.overfitted_after:
        yield (
            f"The network overfitted: it validated best after epoch {outcome.overfitted_after}, "
            "and clearly worse at the end. The search for wrong labels uses that epoch."
        )


def _verdicts(
    attributes: tuple[str, ...], scored: ScoredLabels, rules: Mapping[str, DecisionRule]
) -> list[Verdict]:
    """Judges the validation crops. One without an identity counts as a person of its own."""
    rows = np.flatnonzero(scored.held_out)
    first_rows: dict[str | int, int] = {}
    people = [first_rows.setdefault(scored.identities[r].lower() or r, r) for r in rows.tolist()]
    scores, labels = scored.scores[rows], scored.labels[rows]
    return verdicts(attributes, scores, labels, np.array(people, np.intp), rules)


def _figures(scored: ScoredLabels, rules: Mapping[str, DecisionRule]) -> list[list[str]]:
    """A row for each attribute, and a last one for all together."""
    found = evaluate(scored.scores[scored.held_out], scored.labels[scored.held_out], rules)
    rows = zip(
        [*found.positives.values(), sum(found.positives.values())],
        [*found.by_attribute.values(), found.means],
        noise_estimates(scored),
        strict=True,
    )
    return [
        [f"{count:,}", *(percent_text(by_set[m][m], 1) for m in METRIC_TITLES), *noise.cells()]
        for count, by_set, noise in rows
    ]


def _pictures(run: Run, scored: ScoredLabels) -> list[_Pictures]:
    assert run.outcome
    norms = np.abs(scored.scores - scored.labels)
    outputs = run.vocabulary.attributes
    crops = min(max(_CROPS_IN_ALL // len(run.labelled), 1), _CROPS_AN_ATTRIBUTE)
    rates = [epoch.dropped_shares or (np.nan,) * len(outputs) for epoch in run.outcome.history]
    return [
        _Pictures(
            histogram(norms[~scored.held_out, column]),
            Curve.of([100 * rate[outputs.index(name)] for rate in rates], from_zero=True),
            _most_dropped(scored, column, norms[:, column], crops),
        )
        for column, name in enumerate(run.labelled)
    ]


def _most_dropped(
    scored: ScoredLabels, column: int, norms: Floats, count: int
) -> list[_DroppedCrop]:
    """Among those dropped equally often, the largest gradient norms come first."""
    times = scored.times_dropped[:, column]
    rows = np.flatnonzero(times)
    rows = rows[np.lexsort((norms[rows], times[rows]))[::-1][:count]]
    return [
        _DroppedCrop(
            scored.paths[row],
            thumbnail(scored.paths[row]),
            bool(scored.labels[row, column]),
            int(times[row]),
        )
        for row in rows
    ]
