"""Repeats a run's search for wrong labels, with one of its parts turned off each time."""

from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch

from dropnet.label_noise import flip_rates, posteriors


def _parts(statistics):
    """For each part, a patch that turns it off."""
    nothing = torch.full_like(statistics.log_odds, torch.nan)
    unpooled = {
        name: replace(getattr(flip_rates, name), pooling=0.5)
        for name in ("_FALSE_POSITIVE", "_FALSE_NEGATIVE")
    }
    return {
        "nothing": nullcontext(),
        "best epoch": nullcontext(),
        "running mean": patch.dict(statistics._buffers, log_odds=nothing, best_log_odds=nothing),
        "memorisation bias": patch.object(posteriors, "_without_memorisation", lambda a, _: a),
        "pooled rates": patch.multiple(flip_rates, **unpooled),
        "exclusive groups": patch.object(posteriors, "at_most_one", lambda found, _: found),
    }


def ablations(run, state, correction, flips) -> dict[str, float]:
    """It takes `finish`'s first arguments. Returns the audit's F1 and the estimated noise."""
    figures, logits = {}, state.kept.predict(correction.crops)
    for name, turned_off in _parts(state.labels.statistics).items():
        overfitted = int(state.last_good_epoch) < run.recipe.epochs and name != "best epoch"
        with turned_off:
            _, found, _ = correction.final_posteriors(state, logits, overfitted=overfitted)
            present = posteriors.at_most_one(found, run.vocabulary)
        doubts = np.abs(present - correction.training.labels)
        suspects = doubts > 0.5
        hits = 2 * (suspects & flips).sum() / max(suspects.sum() + flips.sum(), 1)
        figures |= {f"audit without {name}": float(hits)}
        figures |= {f"noise without {name}": 100 * float(doubts.mean())}
    return figures
