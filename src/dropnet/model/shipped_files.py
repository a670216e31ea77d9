"""Where the shipped models and example crops are."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel holds them inside the package. An editable install runs from the checkout.
_ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parents[1]

MODELS = _ROOT / "models"
EXAMPLES = _ROOT / "examples"


def shipped_models() -> list[str]:
    return sorted(spec.parent.name for spec in MODELS.glob("*/spec.json"))
