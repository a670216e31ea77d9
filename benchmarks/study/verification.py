"""MOON's test: whether two faces are one person, from their attribute vectors alone."""

from pathlib import Path

import numpy as np
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.svm import SVC


def verification_accuracy(lfwa: Path, vectors_of) -> float:
    """In percent, over LFW's ten folds. `vectors_of` turns image paths into [N, A]."""
    pairs, same = [], []
    for line in (lfwa / "pairs.txt").read_text().splitlines()[1:]:
        first, number, *other = line.split()
        same.append(len(other) == 1)
        faces = (first, number), ((first, *other) if same[-1] else other)
        pairs.append([lfwa / "lfw" / who / f"{who}_{int(n):04}.jpg" for who, n in faces])
    paths, places = np.unique(pairs, return_inverse=True)
    one, two = scale(vectors_of(paths.tolist()))[places.reshape(-1, 2).T]
    classifier = make_pipeline(StandardScaler(), SVC())
    folds = cross_val_score(classifier, np.c_[abs(one - two), one * two], same, cv=KFold(10))
    return 100 * float(folds.mean())
