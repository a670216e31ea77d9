"""Makes `pedestrian-large`: a new head on SigLIP 2's image tower and the shipped adapter.

    python train/fit_large.py PREPARED/pedestrian OUT [--adapter FILE.npz]

The tower's features are kept beside OUT, so a stopped or repeated run is quick. OUT gets the
model as it ships, without the tower. docs/models.md has the method.
"""

import argparse
from pathlib import Path

from large import samples
from large.features import Tower, adapter_in
from large.folder import write_folder
from large.head import fit_head

from dropnet.data.labelled import vocabulary_of
from dropnet.model.shipped_files import MODELS, PARTS_FILE
from dropnet.model.spec import CROP_ATTRIBUTE
from dropnet.model_folder import ModelFolder
from dropnet.scoring.seen_crops import SeenCrops
from dropnet.train.cpu import keep_freed_memory
from dropnet.train.recipe import read_recipe


def make(prepared: Path, out: Path, adapter_file: Path) -> None:
    recipe = read_recipe(Path(__file__).with_name("pedestrian-large.toml"))
    names = (*recipe.attributes, CROP_ATTRIBUTE)
    vocabulary = vocabulary_of(names, samples.groups(prepared))
    adapter = adapter_in(adapter_file)
    tower = Tower(recipe, adapter, len(names), out.with_name("features.sqlite"))

    parts = [samples.sample(prepared, vocabulary, validation=held) for held in (False, True)]
    features = [tower.features(part.paths) for part in parts]
    weights, biases = fit_head(adapter, names, parts, features, recipe.loss.set_priors)
    tower.network.classifier.load_state_dict({"weight": weights, "bias": biases})
    # The adapter trained on the labelled crops that trained `pedestrian`.
    seen = SeenCrops.of(ModelFolder.open("pedestrian")).all()
    write_folder(out, tower, vocabulary, parts, samples.sources(prepared), seen)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prepared", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--adapter", type=Path, default=MODELS / "pedestrian-large" / PARTS_FILE)
    options = parser.parse_args()
    keep_freed_memory()
    make(options.prepared, options.out, options.adapter)
