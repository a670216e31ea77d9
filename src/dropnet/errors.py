"""The errors that users see."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

_SHORT_LIST = 6


class DropnetError(Exception):
    """A job cannot start or go on. The message says what is wrong, where, and what to do."""


class CheckFailed(DropnetError):
    """A job ran, and what it made did not pass its check."""


class ImageError(DropnetError):
    """One image cannot be used. `code` is what its error record carries."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def being_written(output: Path) -> DropnetError:
    return DropnetError(
        f"Another dropnet process is writing {output}. Wait for it, or choose another output."
    )


def no_images(places: Iterable[object], other_files: int) -> DropnetError:
    named = ", ".join(map(str, places))
    return DropnetError(f"There are no images in {named} (other files: {other_files:,}).")


def unknown_name(kind: str, name: str, known: Iterable[str]) -> DropnetError:
    """The error for a mistyped name, with the nearest ones."""
    known = list(known)
    nearest = difflib.get_close_matches(name.lower(), known, n=3)
    advice = f"Did you mean {' or '.join(nearest)}?" if nearest else ""
    if not nearest or len(known) <= _SHORT_LIST:  # The nearest to "gpu" is "cpu".
        advice = f"{advice} Known: {', '.join(known)}.".lstrip()
    return DropnetError(f"There is no {kind} named {name!r}. {advice}")


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the imports that an extra provides, to tell the user what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name == "ray" and sys.version_info < (3, 11):
            raise DropnetError(
                "Ray needs Python 3.11 or later, and this is 3.10. With a newer Python, in your "
                'clone of dropnet, run: pip install ".[ray]"'
            ) from error
        raise DropnetError(
            f"This needs the {extra!r} extra ({error.name} is missing). "
            f'In your clone of dropnet, run: pip install ".[{extra}]"'
        ) from error
