"""Prepares the data of the open models, from PA-100K and FairFace alone. Both are CC BY 4.0.

    python train/prepare_open.py SETS OUT

It writes OUT/pedestrian-open and OUT/face-open, and keeps the tower's features beside them.
"""

import sys
from pathlib import Path

import numpy as np
from large.features import Tower, resized_positions
from large.words import directions
from msgspec.structs import replace
from photographs import images
from prepare_data import (
    FAIRFACE,
    Columns,
    fairface,
    hidden_parts,
    link,
    more_from_pa100k,
    sex_and_age,
    surveillance_table,
    write_table,
)

from dropnet.arrays import InputSize
from dropnet.data.unlabelled import synthetic_negatives
from dropnet.labelling.prompts import read_prompts
from dropnet.model.spec import CROP_ATTRIBUTE
from dropnet.train.cpu import keep_freed_memory
from dropnet.train.recipe import read_recipe

HERE = Path(__file__).parent
RECIPE = read_recipe(HERE / "pedestrian-open.toml")
WORDS = replace(RECIPE.credits[0], labelled_by="SigLIP 2")
FACES_FOR_THE_TOWER = 10_000
# A face is a negative up to the first difference of cosines, and a positive from the second. They
# were read from contact sheets of FairFace. It has no masks to learn from.
BOUNDS = {
    "eyeglasses": (-0.013, 0.009),
    "no_beard": (-0.031, -0.013),
    "smiling": (-0.009, 0.007),
    "wearing_hat": (-0.009, 0.009),
}


def pedestrians(sets: Path, out: Path) -> None:
    surveillance_table(sets / "pa100k", more_from_pa100k, out, held_out=0.35)
    crops, size = images(sets / "pa100k"), RECIPE.input_size
    drawn = [*synthetic_negatives([], crops, size, out / "synthetic")]
    hidden_parts(out, ["pa100k"], drawn, 600)
    # Faces are the only open photographs. Without them, `is_crop` learns a camera's look.
    faces = [path for path, *_ in fairface(sets / "fairface")[0][: len(drawn)]]
    splits = ["train", "train", "val"] * (2 * len(drawn) // 3)
    is_face = np.repeat([1, 0], len(drawn))
    gates = {
        "head_visible": np.where(is_face, 1, np.nan),
        "legs_visible": np.where(is_face, 0, np.nan),
    }
    labels = gates | {CROP_ATTRIBUTE: is_face}
    write_table(out / "others.csv", [FAIRFACE], faces + drawn, splits, labels)


def from_words(paths: list[Path], caches: Path) -> Columns:
    recipe = replace(RECIPE, input_size=InputSize(144, 144), trim_padding=False)
    cache = caches / "face-open-features.sqlite"
    tower = Tower(recipe, resized_positions(recipe), 1, cache, ["whole"])
    features = tower.features(paths[:FACES_FOR_THE_TOWER])
    prompts, labels = read_prompts(str(HERE / "prompts/face.toml")), {}
    for name, direction in directions(prompts, ["whole"], caches / "texts.sqlite").items():
        scores, (most, least) = features @ direction, BOUNDS[name]
        known = np.select([scores <= most, scores >= least], [0, 1], np.nan)
        labels[name] = np.pad(known, (0, len(paths) - len(known)), constant_values=np.nan)
    return labels


def faces(sets: Path, out: Path) -> None:
    rows, splits = fairface(sets / "fairface")
    paths = [path for path, *_ in rows]
    labels = sex_and_age(rows) | from_words(paths, out.parent)
    write_table(out / "fairface.csv", [FAIRFACE, WORDS], paths, splits, labels)
    link(out / "negatives/people", images(sets / "pa100k"))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    sets, out = map(Path, sys.argv[1:])
    keep_freed_memory()
    for name, prepare in {"pedestrian-open": pedestrians, "face-open": faces}.items():
        if (out / name).exists():
            sys.exit(f"{out / name} exists. Delete it, or choose another folder.")
        prepare(sets, out / name)
