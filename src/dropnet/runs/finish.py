"""After the last epoch: fits the scores and thresholds, and writes what a finished run holds."""

from pathlib import Path

import numpy as np
from msgspec.structs import astuple, replace

from dropnet.arrays import Floats, Indices, Labels, Scores
from dropnet.images import load_crop
from dropnet.label_noise.correction import NoiseCorrection
from dropnet.label_noise.posteriors import at_most_one
from dropnet.model.spec import CROP_ATTRIBUTE
from dropnet.model.thresholds import SCORE_DECIMALS
from dropnet.model_folder import ModelFolder
from dropnet.runs import run_folder
from dropnet.runs.inputs import Decoded, Inputs, learned_before
from dropnet.runs.run_folder import (
    Outcome,
    Run,
    Samples,
    ScoredLabels,
    Thresholds,
    write_scored_labels,
)
from dropnet.runs.weights import write_weights
from dropnet.scoring.calibration import (
    Calibration,
    fit_calibration,
    fit_thresholds_under,
    positive_rates,
)
from dropnet.train.losses.base import Criterion
from dropnet.train.recipe import Recipe
from dropnet.train.state import TrainingState

_TRAINING_SAMPLES = 2048
_VALIDATION_SAMPLES = 4096
_NEGATIVE_SAMPLES = 256
_WITHHOLDING_COST = 10  # Withholding a real crop is so many times worse than tagging a negative.


def finish(
    run: Run,
    state: TrainingState,
    correction: NoiseCorrection,
    inputs: Inputs,
    data: Decoded,
    folder: Path,
) -> Run:
    """Writes all files but run.json, and returns the run with its outcome."""
    logits, people = state.kept.predict(data.validation_crops), data.validation.people
    overfitted = int(state.last_good_epoch) < run.recipe.epochs
    training_scores, in_training, present = correction.final_posteriors(
        state, logits, overfitted=overfitted
    )
    calibration = _calibration(run, state.labels.criterion, logits, present, people)
    scores = calibration.scores(logits)
    thresholds = _thresholds(run, scores, present, people, positive_rates(in_training))

    parts = inputs.training, inputs.validation
    labels = np.concatenate([data.training.labels, data.validation.labels])
    times_dropped = state.labels.statistics.times_dropped.cpu().numpy()
    scored = ScoredLabels(
        paths=[path.absolute() for part in parts for path in part.paths],
        identities=[identity for part in parts for identity in part.identities],
        held_out=np.arange(len(labels)) >= len(inputs.training),
        labels=labels,
        scores=np.concatenate([training_scores, scores], dtype=np.float32),
        doubts=np.abs(at_most_one(np.vstack([in_training, present]), run.vocabulary) - labels),
        times_dropped=np.pad(times_dropped, ((0, len(scores)), (0, 0))),
    )
    write_scored_labels(folder, scored)
    write_weights(folder, state.kept)
    run_folder.write_samples(folder, _samples(run, inputs, data))
    own = inputs.fingerprints[: len(inputs.training)]
    run_folder.write_fingerprints(folder, np.union1d(own, learned_before(run.recipe)))
    after = int(state.best_epoch) if overfitted else None
    outcome = Outcome(tuple(state.history), calibration, thresholds, int(state.kept_epoch), after)
    return replace(run, outcome=outcome)


def _calibration(
    run: Run, criterion: Criterion, logits: Floats, present: Labels, people: Indices
) -> Calibration:
    """Fits Platt scaling to `present`, the validation labels' posteriors."""
    scale, at_zero = criterion.log_odds_scale, criterion.log_odds_array(np.zeros_like(logits[0]))
    # On log odds, since the pull toward a shared fit would keep a class weight's offset.
    slopes, offsets = np.array(astuple(fit_calibration(scale * logits + at_zero, present, people)))
    # Outputs without labels are calibrated already: inherited ones by distillation, and `is_crop`
    # by its balanced loss on degraded views. The clean validation crops would make that too strict.
    as_they_are = ~np.isin(run.vocabulary.attributes, run.labelled)
    slopes[as_they_are], offsets[as_they_are] = 1, 0
    slopes, offsets = slopes * scale, slopes * at_zero + offsets
    return Calibration(tuple(slopes.tolist()), tuple(offsets.tolist()))


def _thresholds(
    run: Run, scores: Scores, present: Labels, people: Indices, priors: Floats
) -> Thresholds:
    names = run.vocabulary.attributes
    thresholds = fit_thresholds_under(run.recipe, names, scores, present, people, priors)
    start = ModelFolder.open(run.recipe.start_from).spec.thresholds if run.inherited else {}
    for key, own in thresholds.items():
        own |= {name: start[key][name] for name in run.inherited}
        if run.learns_is_crop:
            own[CROP_ATTRIBUTE] = crop_threshold(run.recipe, key)
    return thresholds


def crop_threshold(recipe: Recipe, threshold_set: str) -> float:
    """It is never fitted, since validation has few negatives, and only clean crops."""
    least = recipe.min_thresholds.get(CROP_ATTRIBUTE, 0) if threshold_set == "f1" else 0
    return max(round(1 / (1 + _WITHHOLDING_COST), SCORE_DECIMALS), least)


def _samples(run: Run, inputs: Inputs, data: Decoded) -> Samples:
    def some(count: int, most: int) -> Indices:
        return np.random.default_rng(0).permutation(count)[:most]

    paths = [inputs.training.paths[row] for row in some(len(inputs.training), _TRAINING_SAMPLES)]
    training = [load_crop(path, run.input_size, trim=run.recipe.trim_padding) for path in paths]
    crops, negatives = data.validation_crops, data.validation_negatives
    rows = some(len(crops), _VALIDATION_SAMPLES)
    negatives = negatives[some(len(negatives), _NEGATIVE_SAMPLES)]
    padding = ((0, len(negatives)), (0, 0))
    labels = np.pad(data.validation.labels[rows], padding, constant_values=np.nan)
    if len(negatives):
        labels[:, run.vocabulary.attributes.index(CROP_ATTRIBUTE)] = 1
        labels[len(rows) :, run.vocabulary.attributes.index(CROP_ATTRIBUTE)] = 0
    people = np.r_[data.validation.people[rows], len(crops) + np.arange(len(negatives))]
    return Samples(np.stack(training), np.concatenate([crops[rows], negatives]), labels, people)
