"""Tells the user what to install when an optional dependency is missing."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from dropnet.errors import DropnetError


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the imports that the extra provides."""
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
