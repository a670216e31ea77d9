"""After the last epoch: finds label errors, fits scores and thresholds, and writes the run."""

import io
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from rich.progress import Progress

from dropnet.arrays import Indices, Scores
from dropnet.data.fingerprints import fingerprints
from dropnet.files import write_atomically
from dropnet.images import load_crop
from dropnet.model.spec import CROP_ATTRIBUTE
from dropnet.model.thresholds import rules_by_set
from dropnet.model_folder import ModelFolder
from dropnet.reports.run_report import write_report
from dropnet.scoring.calibration import fit_calibration, positive_rates
from dropnet.scoring.seen_crops import SeenCrops
from dropnet.scoring.verdicts import verdict_lines, verdicts
from dropnet.train import run_folder
from dropnet.train.checkpoint import write_weights
from dropnet.train.evidence import Evidence, write_evidence
from dropnet.train.inputs import Inputs
from dropnet.train.label_errors import Posterior, at_most_one, estimate_posteriors
from dropnet.train.run_folder import Outcome, Run, Samples
from dropnet.train.scores import fit_scores
from dropnet.train.state import TrainingState
from dropnet.train.validation import Validation

_TRAINING_SAMPLES = 2048
_VALIDATION_SAMPLES = 4096
_NEGATIVE_SAMPLES = 256


def finish(
    run: Run,
    state: TrainingState,
    inputs: Inputs,
    validation: Validation,
    folder: Path,
    progress: Progress,
) -> None:
    overfitted = int(state.last_good_epoch) < run.recipe.epochs
    training_scores, posteriors = _label_posteriors(state, validation, overfitted)
    present, priors = posteriors[1].probabilities, positive_rates(posteriors[0].probabilities)
    calibration, thresholds = fit_scores(
        run, state.kept, validation, present, priors, state.labels.criterion
    )
    after = int(state.best_epoch) if overfitted else None
    outcome = Outcome(tuple(state.history), calibration, thresholds, int(state.kept_epoch), after)
    run = replace(run, outcome=outcome)

    scores = calibration.scores(state.kept.predict(validation.crops))
    parts = inputs.training, inputs.validation
    columns = np.array(run.vocabulary.attributes) != CROP_ATTRIBUTE
    labels = np.concatenate([state.labels.training_set.labels, validation.labelled.labels])
    present = at_most_one(np.vstack([part.probabilities for part in posteriors]), run.vocabulary)
    times_dropped = np.pad(state.labels.times_dropped.cpu().numpy(), ((0, len(scores)), (0, 0)))
    evidence = Evidence(
        paths=[path.absolute() for part in parts for path in part.paths],
        identities=[identity for part in parts for identity in part.identities],
        held_out=np.arange(len(labels)) >= len(inputs.training),
        labels=labels[:, columns],
        scores=np.concatenate([training_scores, scores], dtype=np.float32)[:, columns],
        doubts=np.abs(present - labels)[:, columns],
        times_dropped=times_dropped[:, columns],
    )
    write_weights(folder, state.kept)
    run_folder.write_samples(folder, _samples(run, inputs, validation))
    _write_fingerprints(folder, run, inputs)
    write_evidence(folder, evidence)
    report = write_report(folder, run, evidence)
    run_folder.write_run(folder, run)  # Last, since it marks the run as finished.

    summary = _summary(run, outcome, validation, scores)
    summary.append(
        f"Kept epoch {outcome.kept_epoch}. An estimated {np.nanmean(evidence.doubts):.1%} of all "
        f"labels are wrong. See {report}"
    )
    progress.console.print("\n".join(summary), markup=False, highlight=False, soft_wrap=True)


def _summary(run: Run, outcome: Outcome, validation: Validation, scores: Scores) -> list[str]:
    """Returns the verdicts, and whatever must be known to read them rightly."""
    held_out, rules = validation.labelled, rules_by_set(run.vocabulary, outcome.thresholds)
    found = verdicts(run.vocabulary.attributes, scores, held_out.labels, held_out.people, rules)
    lines = verdict_lines([verdict for verdict in found if verdict.attribute not in run.inherited])
    if any(source.labelled_by for source in run.label_sources):
        lines.append("A model made these labels, so the figures show agreement, and not accuracy.")
    if run.inherited:
        start = run.provenance.started_from
        lines.append(f"{len(run.inherited)} more outputs are kept from {start} by distillation.")
    if CROP_ATTRIBUTE in run.inherited:
        lines.append("Without --others, it may withhold fewer pictures that are no crop.")
    if outcome.overfitted_after:
        lines.append(
            f"The network overfitted: it validated best after epoch {outcome.overfitted_after}, "
            "and clearly worse at the end. The search for wrong labels uses that epoch."
        )
    return lines


def _label_posteriors(
    state: TrainingState, validation: Validation, overfitted: bool
) -> tuple[Scores, tuple[Posterior, Posterior]]:
    """Returns the training crops' scores, and the training and validation labels' posteriors.

    A network that has overfitted has memorised the wrong labels, so its best epoch is asked.
    """
    term = state.labels
    network, running = (
        (state.best, term.best_log_odds) if overfitted else (state.kept, term.log_odds)
    )
    rows = np.arange(len(running))
    log_odds = term.as_log_odds(network.logits_of(state.store.unchanged(rows, state.size)))
    training = term.training_set.observed(np.nanmean([log_odds, running.cpu().numpy()], axis=0))
    held_out = validation.observed_by(network, state)
    posteriors = estimate_posteriors(training, held_out, state.recipe.loss.identity_voting)
    unadjusted = held_out.logits - validation.labelled.adjustments
    calibration = fit_calibration(unadjusted, posteriors[1].probabilities, held_out.people)
    return calibration.scores(log_odds), posteriors


def _samples(run: Run, inputs: Inputs, validation: Validation) -> Samples:
    def some(count: int, most: int) -> Indices:
        return np.random.default_rng(0).permutation(count)[:most]

    paths = [inputs.training.paths[row] for row in some(len(inputs.training), _TRAINING_SAMPLES)]
    training = np.stack(
        [load_crop(path, run.input_size, trim=run.recipe.trim_padding) for path in paths]
    )
    rows = some(len(validation.crops), _VALIDATION_SAMPLES)
    negatives = validation.negatives[some(len(validation.negatives), _NEGATIVE_SAMPLES)]
    labels = np.pad(
        validation.labelled.labels[rows], ((0, len(negatives)), (0, 0)), constant_values=np.nan
    )
    if len(negatives):
        labels[:, -1] = np.arange(len(labels)) < len(rows)
    people = np.r_[
        validation.labelled.people[rows], len(validation.crops) + np.arange(len(negatives))
    ]
    return Samples(training, np.concatenate([validation.crops[rows], negatives]), labels, people)


def _write_fingerprints(folder: Path, run: Run, inputs: Inputs) -> None:
    seen, content = np.unique(fingerprints(inputs.training.paths)), io.BytesIO()
    if run.recipe.start_from:
        seen = np.union1d(seen, SeenCrops.of(ModelFolder.open(run.recipe.start_from)).all())
    if run.recipe.teacher_run:
        seen = np.union1d(seen, run_folder.read_fingerprints(Path(run.recipe.teacher_run)))
    np.save(content, seen)
    write_atomically(folder / run_folder.FINGERPRINTS_FILE, content.getvalue())
