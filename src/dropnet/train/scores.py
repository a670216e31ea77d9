"""Fits a trained network's Platt scaling and thresholds on the validation crops."""

import numpy as np
import torch
from msgspec.structs import astuple

from dropnet.arrays import Floats, Labels
from dropnet.model.spec import CROP_ATTRIBUTE
from dropnet.model.thresholds import SCORE_DECIMALS
from dropnet.model_folder import ModelFolder
from dropnet.scoring.calibration import (
    Calibration,
    fit_calibration,
    fit_thresholds_under,
)
from dropnet.train.losses.base import Criterion
from dropnet.train.network import DropNet
from dropnet.train.run_folder import Run
from dropnet.train.validation import Validation

_WITHHOLDING_COST = 10  # Withholding a real crop is so many times worse than tagging a negative.

Thresholds = dict[str, dict[str, float]]  # by threshold set, and then by attribute


def fit_scores(
    run: Run,
    network: DropNet,
    validation: Validation,
    present: Labels,
    priors: Floats,
    criterion: Criterion,
) -> tuple[Calibration, Thresholds]:
    """`present` holds the validation labels' posteriors, and `priors` the training set's."""
    recipe, names, people = run.recipe, run.vocabulary.attributes, validation.labelled.people
    logits, scale = network.predict(validation.crops), criterion.log_odds_scale
    at_zero = criterion.log_odds(torch.zeros_like(criterion.priors)).cpu().numpy()
    # On log odds, since the pull toward a shared fit would keep a class weight's offset.
    slopes, offsets = np.array(astuple(fit_calibration(scale * logits + at_zero, present, people)))
    if run.inherited:  # Distillation has kept these calibrated.
        inherited = np.isin(names, list(run.inherited))
        slopes[inherited], offsets[inherited] = 1, 0
    slopes, offsets = slopes * scale, slopes * at_zero + offsets
    if len(validation.negatives):
        # Its balanced loss on degraded views calibrates `is_crop` for poor cameras. The clean
        # validation crops would make it too strict.
        slopes[-1], offsets[-1] = 1, 0
    calibration = Calibration(tuple(slopes.tolist()), tuple(offsets.tolist()))

    scores = calibration.scores(logits)
    thresholds = fit_thresholds_under(recipe, names, scores, present, people, priors)
    for key, own in thresholds.items():
        if CROP_ATTRIBUTE in own:
            own[CROP_ATTRIBUTE] = round(1 / (1 + _WITHHOLDING_COST), SCORE_DECIMALS)
        if run.inherited:
            theirs = ModelFolder.open(recipe.start_from).spec.thresholds[key]
            own |= {name: theirs[name] for name in run.inherited}
    return calibration, thresholds
