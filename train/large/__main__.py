"""Makes `pedestrian-large`: a new head on SigLIP 2's image tower and the shipped adapter.

    python train/large PREPARED/pedestrian OUT [--adapter FILE.npz]

The tower's features are kept beside OUT, so a stopped or repeated run is quick. OUT gets the
model as it ships, without the tower. docs/models.md has the method.
"""

import argparse
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import samples
import torch
from features import adapted_network, features_of, load_crops, tower_names
from head import fit_head

from dropnet.data.fingerprints import fingerprints
from dropnet.data.labelled import vocabulary_of
from dropnet.export.card import model_card
from dropnet.export.checks import CheckedGraphs
from dropnet.export.graph import to_onnx
from dropnet.export.job import spec_of
from dropnet.export.model_files import GRAPH_FILES, write_model
from dropnet.files import write_atomically
from dropnet.model.shipped_files import MODELS, PARTS_FILE
from dropnet.model.spec import CROP_ATTRIBUTE, Provenance
from dropnet.model.thresholds import rules_by_set
from dropnet.model.tower import download_tower, without_tower
from dropnet.model_folder import ModelFolder
from dropnet.runs.finish import crop_threshold
from dropnet.scoring.calibration import fit_calibration, fit_thresholds_under, positive_rates
from dropnet.scoring.parity import Reference
from dropnet.scoring.seen_crops import SeenCrops
from dropnet.scoring.verdicts import verdicts
from dropnet.train.cpu import keep_freed_memory
from dropnet.train.recipe import read_recipe

RECIPE = Path(__file__).parents[1] / "pedestrian-large.toml"
PARITY_CROPS = 64


def make(prepared: Path, out: Path, adapter_file: Path) -> None:
    recipe = read_recipe(RECIPE)
    names = (*recipe.attributes, CROP_ATTRIBUTE)
    vocabulary = vocabulary_of(names, samples.groups(prepared))
    adapter = {
        key: values
        for key, values in np.load(adapter_file).items()
        if "." in key or key == "pos_embed"
    }
    network = adapted_network(recipe, adapter, len(names))

    parts = [samples.sample(prepared, vocabulary, validation=held) for held in (False, True)]
    cache = out.with_name("features.sqlite")
    features = [features_of(network, recipe, part.paths, cache) for part in parts]
    weights, biases = fit_head(adapter, names, parts, features, recipe.loss.set_priors)
    network.classifier.load_state_dict({"weight": weights, "bias": biases})

    training, validation = parts
    _, labels, people, _ = validation
    logits = (torch.tensor(features[1]) @ weights.T + biases).numpy()
    calibration = fit_calibration(logits, labels, people)
    scores, priors = calibration.scores(logits), positive_rates(training.labels)
    thresholds = fit_thresholds_under(recipe, names, scores, labels, people, priors)
    for key, own in thresholds.items():
        own[CROP_ATTRIBUTE] = crop_threshold(recipe, key)

    checked = CheckedGraphs(print, vocabulary.mask_for(recipe.needs_colour, recipe.gates))
    crops = load_crops(recipe, validation.paths[:: len(scores) // PARITY_CROPS][:PARITY_CROPS])
    reference = Reference("PyTorch", crops, calibration.scores(network.predict(crops)))
    checked.add_fp32(
        to_onnx(network, calibration, recipe.input_size).SerializeToString(), reference
    )

    provenance = Provenance(
        data=tuple(dict.fromkeys([*samples.sources(prepared), *recipe.credits])),
        training_crops=len(training.paths),
        validation_crops=len(scores),
        backbone=recipe.backbone,
        pretrained=True,
        loss=recipe.loss.name,
        epochs=0,
        dropnet_version=version("dropnet"),
        backbone_licence=network.backbone.pretrained_cfg["license"],
    )
    found = verdicts(names, scores, labels, people, rules_by_set(vocabulary, thresholds))
    spec = spec_of(recipe, vocabulary, thresholds, checked, provenance, found)
    method = (
        f"Figures on {len(scores):,} validation crops, from features in bfloat16. The thresholds "
        "were fitted on these crops, so measure on your own with `dropnet eval`."
    )
    # The adapter trained on the labelled crops that trained `pedestrian`.
    seen = SeenCrops(
        np.union1d(SeenCrops.of(ModelFolder.open("pedestrian")).all(), fingerprints(training.paths))
    )
    card = partial(model_card, out.name, recipe.about, found, method)
    spec = write_model(out, spec, checked, None, seen, card)
    shipped = without_tower(checked.graphs["fp32"], download_tower(), adapter, tower_names(network))
    write_atomically(out / PARTS_FILE, shipped)
    write_atomically(out / spec.fingerprints.name, seen.to_bytes())
    (out / GRAPH_FILES["fp32"]).unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python train/large", description=__doc__)
    parser.add_argument("prepared", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--adapter", type=Path, default=MODELS / "pedestrian-large" / PARTS_FILE)
    options = parser.parse_args()
    keep_freed_memory()
    make(options.prepared, options.out, options.adapter)
