"""Measures what pooling scores over a track gains over single crops, on Market-1501.

python benchmarks/pooling.py MARKET1501 [--part validation|test] [--model pedestrian]

A track is one person's crops in one sequence of one camera. Each crop is judged by its own
scores, or by its track's, so that all rows count the same crops.
"""

import argparse
from pathlib import Path

import numpy as np

from dropnet import Tagger
from dropnet.arrays import Floats, Scores
from dropnet.data import read_data_set
from dropnet.data.split import training_and_validation
from dropnet.model.thresholds import rules_by_set
from dropnet.pipeline import Prepared
from dropnet.scenes.observations import Observation
from dropnet.scenes.tracks import USUAL_SAMPLING, TrackState
from dropnet.scenes.zones import ZoneAndLines
from dropnet.scoring.evaluation import evaluate, score_files
from dropnet.scoring.metrics import METRIC_TITLES


def as_dropnet_pools(tagger: Tagger, scores: Scores) -> Floats:
    """A track whose crops are all withheld gets no tags."""
    state = TrackState(Observation(Prepared(""), 0, 0), ZoneAndLines(), USUAL_SAMPLING)
    for row in scores[~tagger.pipeline.rule.rejects(scores)]:
        state.add(Observation(Prepared(""), 0, 0, scores=row))
    return state.scores() if state.pooled else np.zeros(scores.shape[1])


def mean_log_odds(scores: Scores) -> Floats:
    scores = scores.clip(1e-5, 1 - 1e-5)
    return 1 / (1 + np.exp(-np.log(scores / (1 - scores)).mean(axis=0)))


OTHER_WAYS = {
    "Mean": lambda scores: scores.mean(axis=0),
    "Mean of log-odds": mean_log_odds,
    "Median": lambda scores: np.median(scores, axis=0),
    "Highest": lambda scores: scores.max(axis=0),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--part", choices=["validation", "test"], default="test")
    parser.add_argument("--model", default="pedestrian")
    options = parser.parse_args()

    tagger, data = Tagger(options.model), read_data_set(options.data)
    spec, crops = tagger.model.spec, data.test
    ways = {"Pooled": lambda scores: as_dropnet_pools(tagger, scores)}
    if options.part == "validation":  # The people that the default recipe keeps out of training.
        crops, ways = training_and_validation([data], share=0.1, seed=0)[1], OTHER_WAYS
    tracks: dict[tuple[str, ...], list[int]] = {}
    for row, path in enumerate(crops.paths):  # 0002_c1s1_000451_03.jpg
        tracks.setdefault(tuple(path.name.split("_")[:2]), []).append(row)
    scores = score_files(tagger, crops.paths, lambda result: None)
    labels, rules = crops.labels_for(spec.attributes), rules_by_set(spec, spec.thresholds)

    print(
        f"| {len(crops):,} crops in {len(tracks):,} tracks | {' | '.join(METRIC_TITLES.values())} |"
    )
    print("|---|--:|--:|--:|")
    for name, pool in {"Single crops": lambda scores: scores, **ways}.items():
        pooled = scores.copy()
        for rows in tracks.values():
            pooled[rows] = pool(scores[rows])
        means = evaluate(pooled, labels, rules).means
        print(f"| {name} | {' | '.join(f'{means[m][m]:.2f}' for m in METRIC_TITLES)} |")


if __name__ == "__main__":
    main()
