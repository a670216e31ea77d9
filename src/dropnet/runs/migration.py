"""Reads the `run.json` of formats 1 and 2. It needs no PyTorch, since the audit opens runs too.

What only training needs of an old run is in resume_migration.py.
"""

from typing import Any

import msgspec
from msgspec.structs import replace

from dropnet.arrays import InputSize
from dropnet.train.recipe import Recipe, with_renamed_keys

FORMAT_VERSION = 3


def migrated_run(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of a `run.json` in today's format."""
    if (version := stored["format_version"]) == FORMAT_VERSION:
        return stored
    recipe = msgspec.convert(with_renamed_keys(stored.get("recipe")), Recipe)
    size = msgspec.convert(stored.get("input_size"), InputSize)
    recipe = msgspec.to_builtins(with_defaults_of(version, recipe, size))
    return stored | {"format_version": FORMAT_VERSION, "first_format": version, "recipe": recipe}


def with_defaults_of(version: int, recipe: Recipe, size: InputSize) -> Recipe:
    """Fills in what a recipe leaves open as that format did, where a default has changed since."""
    if recipe.teacher:
        recipe = replace(recipe, teacher=with_defaults_of(version, recipe.teacher, size))
    if version == 1:
        optimiser = replace(
            recipe.optimiser,
            learning_rate=recipe.optimiser.learning_rate or (6e-4 if recipe.start_from else 1.5e-3),
            backbone_share=recipe.backbone_share,
        )
        recipe = replace(recipe, input_size=recipe.input_size or size, optimiser=optimiser)
    return replace(recipe, synthetic_negatives=False)
