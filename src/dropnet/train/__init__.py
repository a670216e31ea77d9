"""The trainer. Recipes open without PyTorch, so it is imported on demand."""

from typing import TYPE_CHECKING, Any

from dropnet.errors import needs_extra

if TYPE_CHECKING:
    from dropnet.train.losses.drop import DropLoss

__all__ = ["DropLoss"]


def __getattr__(name: str) -> Any:
    if name != "DropLoss":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra("train"):
        from dropnet.train.losses.drop import DropLoss
    return DropLoss
