"""Trains one run on flipped labels, and measures it on the published test labels."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from ablation import ablations
from cleanlab.filter import find_label_issues
from plan import Trial
from rich.progress import Progress
from verification import verification_accuracy

from dropnet.data import LabelledCrops, read_data_set
from dropnet.images import load_crop
from dropnet.model.thresholds import rules_by_set
from dropnet.reports.audit.estimates import suspects
from dropnet.runs import training as trainer
from dropnet.runs.inputs import choose_inputs
from dropnet.runs.run_folder import read_scored_labels
from dropnet.runs.training import process_group
from dropnet.runs.weights import read_network
from dropnet.scoring.calibration import fit_calibration, fit_thresholds, positive_rates
from dropnet.scoring.evaluation import evaluate
from dropnet.scoring.metrics import METRIC_TITLES, Confusion
from dropnet.train.cpu import keep_freed_memory

data_set = cache(read_data_set)


def flipped(crops: LabelledCrops, trial: Trial, draws: np.random.Generator) -> LabelledCrops:
    flips = draws.random(crops.labels.shape) < trial.noise
    if trial.kind == "identities":
        flips = flips[crops.people()]
    if trial.kind == "positives":
        flips &= crops.labels == 1
    return replace(crops, labels=np.where(flips, 1 - crops.labels, crops.labels))


def run_trial(trial: Trial, data: Path, runs: Path, threads: int) -> dict[str, float]:
    torch.set_num_threads(threads)
    keep_freed_memory()
    recipe, labelled, folder = trial.recipe(), data_set(data / trial.data), runs / trial.name
    clean, draws = choose_inputs(recipe, [labelled]), np.random.default_rng(trial.seed)
    training, validation = (
        flipped(part, trial, draws) for part in (clean.training, clean.validation)
    )
    with process_group() as group, patch.object(trainer, "finish", wraps=trainer.finish) as finish:
        inputs = replace(clean, training=training, validation=validation)
        run = trainer.Trainer(group, Progress(disable=True)).train(recipe, inputs, folder)
    network, scored, outcome = (
        read_network(folder, run).to(group.device),
        read_scored_labels(folder, run),
        run.outcome,
    )

    def logits_of(paths):
        chunks = (paths[start : start + 1024] for start in range(0, len(paths), 1024))
        crops = (np.stack([load_crop(path, run.input_size) for path in chunk]) for chunk in chunks)
        return np.concatenate([network.predict(chunk) for chunk in crops])

    def own_metrics(scores, thresholds, prefix):
        means = evaluate(
            scores, labelled.test.labels, rules_by_set(run.vocabulary, thresholds)
        ).means
        return {prefix + metric: means[metric][metric] for metric in METRIC_TITLES}

    test = logits_of(labelled.test.paths)
    figures = own_metrics(outcome.calibration.scores(test), outcome.thresholds, "")
    raw = Confusion.count(test > 0, labelled.test.labels)
    figures |= {f"raw_{metric}": raw.mean(metric) for metric in METRIC_TITLES}

    # Scores and thresholds that take the validation labels at their word.
    held_out, people = logits_of(validation.paths), validation.people()
    trusting = fit_calibration(held_out, validation.labels, people)
    priors = positive_rates(training.labels)
    fitted = fit_thresholds(trusting.scores(held_out), validation.labels, people, priors)
    names = run.vocabulary.attributes
    thresholds = {key: dict(zip(names, values, strict=True)) for key, values in fitted.items()}
    figures |= own_metrics(trusting.scores(test), thresholds, "trusting_")

    figures["kept_epoch"] = outcome.kept_epoch
    figures["overfitted_after"] = outcome.overfitted_after or 0
    figures["estimated_noise"] = 100 * float(np.nanmean(scored.doubts))
    if trial.noise:
        rows, flips = ~scored.held_out, training.labels != clean.training.labels
        scores, labels = scored.scores[rows], training.labels
        final_scores = outcome.calibration.scores(logits_of(training.paths))
        found = {
            "audit": suspects(scored)[rows],
            "cleanlab": np.transpose([*map(_cleanlab_issues, labels.T, scores.T)]),
            "disagreement": (scores > 0.5) != labels,
            "final_disagreement": (final_scores > 0.5) != labels,
        }
        figures["true_noise"] = 100 * float(flips.mean())
        for name, marked in found.items():
            figures[name] = float(2 * (marked & flips).sum() / (marked.sum() + flips.sum()))
        if trial.is_ablated:
            figures |= ablations(*finish.call_args.args[:3], flips)
    if trial.data == "lfwa":
        figures["verification"] = verification_accuracy(data / "lfwa", logits_of)
    return {name: round(value, 4) for name, value in figures.items()}


def _cleanlab_issues(labels, scores):
    return find_label_issues(labels.astype(int), np.c_[1 - scores, scores], n_jobs=1)
