"""The study's runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from dropnet.train.recipe import LossName, Recipe, read_recipe

RECIPES = Path(__file__).parents[2] / "train"
LOSSES = get_args(LossName)
SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class Trial:
    recipe_name: str
    loss: str
    noise: float = 0
    kind: str = "labels"  # what is flipped: single "labels", whole "identities", or "positives"
    seed: int = 0
    settings: tuple[tuple[str, float | bool | str], ...] = ()  # of the recipe's [loss]

    @property
    def name(self) -> str:
        words = [Path(self.recipe_name).name, self.loss, f"{self.kind}{self.noise:g}"]
        words += [f"{key}={value}" for key, value in self.settings]
        return ",".join([*words, f"seed={self.seed}"])

    @property
    def is_ablated(self) -> bool:
        return self.recipe_name != SMALL

    @property
    def data(self) -> str:
        return "lfwa" if "lfwa" in self.recipe_name else "market1501"

    def recipe(self) -> Recipe:
        path = RECIPES / f"{self.recipe_name}.toml"
        recipe = replace(read_recipe(path, loss=self.loss), synthetic_negatives=False)
        return replace(recipe, seed=self.seed, loss=replace(recipe.loss, **dict(self.settings)))


ALONE = (("compare_people", False),)
SMALL = "study/small"


MAIN = {
    "Default, published labels": [Trial("default", "robust", seed=seed) for seed in SEEDS],
    "Default, 20% flipped": [Trial("default", "robust", 0.2, settings=ALONE)],
    "Cross-entropy, 20% flipped": [Trial("default", "ce", 0.2, settings=ALONE)],
}
# Identities would undo most single flips for any loss's thresholds, so these go without.
EVERY_LOSS = {
    loss: [Trial(SMALL, loss, noise, settings=ALONE) for noise in (0, 0.2)] for loss in LOSSES
}
REAL_MISTAKES = {
    loss: [
        Trial(SMALL, loss, noise, kind, settings=ALONE)
        for kind, noise in (("identities", 0.2), ("positives", 0.4))
    ]
    for loss in ("robust", "drop", "ce")
}


def _drop(**setting: float) -> list[Trial]:
    return [Trial(SMALL, "drop", settings=(*ALONE, *setting.items()))]


DROP_SETTINGS = {
    "λ = 0.5": _drop(lam=0.5),
    "λ = 0.3, β = 1": _drop(),
    "λ = 0.15": _drop(lam=0.15),
    "λ = 0 (cross-entropy)": EVERY_LOSS["ce"][:1],
    "β = 0.9": _drop(beta=0.9),
    "β = 0.5": _drop(beta=0.5),
    "Fixed rate 0.8": _drop(drop_rate=0.8),
    "Fixed rate 1": _drop(drop_rate=1.0),
}
BACKBONES = {
    f"ResNet-18, LFWA, `{loss}`": [Trial("study/lfwa", loss, settings=ALONE)]
    for loss in ("ce", "drop")
}
OVERFITTED = {
    f"Overfitted, `{loss}`, 20% flipped": [Trial("study/overfit", loss, 0.2, settings=ALONE)]
    for loss in ("drop", "robust")
}
VERIFICATION = {
    "MOON, even target": [Trial("study/lfwa", "moon", settings=ALONE)],
    "MOON, the data's own shares": [
        Trial("study/lfwa", "moon", settings=(*ALONE, ("target", "source")))
    ],
    "Cross-entropy": BACKBONES["ResNet-18, LFWA, `ce`"],
    "Drop loss": BACKBONES["ResNet-18, LFWA, `drop`"],
}


def all_trials() -> list[Trial]:
    tables = (MAIN, OVERFITTED, EVERY_LOSS, REAL_MISTAKES, DROP_SETTINGS, BACKBONES, VERIFICATION)
    return list(dict.fromkeys(t for table in tables for trials in table.values() for t in trials))
