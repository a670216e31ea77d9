"""Makes `pedestrian-open`: a head on SigLIP 2's image tower, from words and from open data alone.

    python train/fit_open.py PREPARED/pedestrian-open OUT

train/prepare_open.py writes the data. The tower's features are kept beside OUT.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from large.features import Tower, resized_positions
from large.folder import write_folder
from large.samples import Sample
from large.words import directions
from scipy.optimize import minimize
from scipy.special import expit

from dropnet.arrays import Floats, Labels
from dropnet.data import read_data_set
from dropnet.data.labelled import merge, vocabulary_of
from dropnet.labelling.prompts import Prompts, read_prompts
from dropnet.model.spec import CROP_ATTRIBUTE
from dropnet.train.cpu import keep_freed_memory
from dropnet.train.recipe import read_recipe

HERE = Path(__file__).parent
PARTS = ("whole", "head", "upper", "lower")
# The priors' deviations: of the offset, of the words' slope, and of each weight. Wider weights fit
# PA-100K's few cameras better, and other cameras worse.
OFFSET, SLOPE, WEIGHT = 10, 100, 1.5


def refit(features: Floats, labels: Labels, direction: Floats) -> tuple[Floats, float, float]:
    """Logistic regression around a direction, in its own band. Returns weights, bias and slope."""
    known, band = ~np.isnan(labels), direction != 0
    centre, labels = features[known].mean(axis=0), labels[known]
    centred = features[known] - centre
    design = np.column_stack(
        [np.full(len(labels), OFFSET), SLOPE * centred @ direction, WEIGHT * centred[:, band]]
    )

    def loss_and_gradient(values: Floats) -> tuple[float, Floats]:
        logits = design @ values
        loss = (np.logaddexp(0, logits) - labels * logits).sum() + values @ values / 2
        return loss, design.T @ (expit(logits) - labels) + values

    offset, slope, *change = minimize(
        loss_and_gradient, np.zeros(design.shape[1]), jac=True, method="L-BFGS-B"
    ).x
    weights = SLOPE * slope * direction
    weights[band] += WEIGHT * np.array(change)
    return weights, OFFSET * offset - centre @ weights, SLOPE * slope


def make(prepared: Path, out: Path) -> None:
    recipe = read_recipe(HERE / "pedestrian-open.toml")
    names, sets = (
        (*recipe.attributes, CROP_ATTRIBUTE),
        map(read_data_set, sorted(prepared.glob("*.csv"))),
    )
    halves = [*map(merge, zip(*((data.train, data.validation) for data in sets), strict=True))]
    vocabulary = vocabulary_of(names, halves[0].vocabulary.groups)
    parts = []
    for crops in halves:
        labels = crops.labels_in(vocabulary)
        labels[:, -1] = np.nan_to_num(labels[:, -1], nan=1)
        parts.append(Sample(crops.paths, labels, crops.people(), np.zeros(len(crops), np.intp)))

    shipped, own = read_prompts("pedestrian"), read_prompts(str(HERE / "prompts/pedestrian.toml"))
    prompts = shipped.by_attribute | own.by_attribute
    prompts[CROP_ATTRIBUTE] = prompts["is_a_person"]
    chosen = Prompts(vocabulary, {name: prompts[name] for name in names})
    words = directions(chosen, PARTS, out.with_name("texts.sqlite"))
    cache = out.with_name("pedestrian-open-features.sqlite")
    tower = Tower(recipe, resized_positions(recipe), len(names), cache, PARTS)
    features = tower.features(parts[0].paths)
    columns = zip(names, parts[0].labels.T, strict=True)
    fits = {name: refit(features, y, words[name]) for name, y in columns if np.nansum(y)}
    slope = np.median([slope for *_, slope in fits.values()])  # for the words without labels
    weights, biases, _ = zip(*(fits.get(n, (slope * words[n], 0, 0)) for n in names), strict=True)
    head = {"weight": torch.tensor(np.array(weights)), "bias": torch.tensor(biases)}
    tower.network.classifier.load_state_dict(head)
    write_folder(out, tower, vocabulary, parts, halves[0].sources)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    keep_freed_memory()
    make(*map(Path, sys.argv[1:]))
