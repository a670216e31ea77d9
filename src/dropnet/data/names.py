"""Brings the spellings of a name to one form."""

import re

from dropnet.formats.image_search import folded


def plain_name(text: str) -> str:
    """`Long Hair`, `long-hair` and `LONG_HAIR` are all `long_hair`."""
    return re.sub(r"[\s_\-\N{EN DASH}]+", "_", folded(text)).strip("_")


def snake_case(name: str) -> str:
    """Also cuts at capitals and punctuation: `upperBodyVNeck` is `upper_body_v_neck`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z0-9])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)
    return plain_name(re.sub(r"\W", " ", spaced))
