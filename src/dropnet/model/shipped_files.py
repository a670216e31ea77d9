"""Where the shipped models and example crops are."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel holds them inside the package. An editable install runs from the checkout.
_ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parents[1]

MODELS = _ROOT / "models"
EXAMPLES = _ROOT / "examples"
PARTS_FILE = "without-tower.npz"  # A large model ships this in place of its graph.


def shipped_models(*, large: bool = False) -> list[str]:
    """The large ones are listed only on request, since using one starts a download."""
    folders = (spec.parent for spec in MODELS.glob("*/spec.json"))
    return sorted(each.name for each in folders if large or not (each / PARTS_FILE).exists())
