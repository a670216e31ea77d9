"""What a model's crops show: a face or a whole person."""

from dropnet.errors import unknown_name
from dropnet.model.spec import SUBJECTS, ModelSpec


def subject_of(spec: ModelSpec, named: str | None = None) -> str | None:
    """The one that the user named, or else the model's own."""
    if named is not None and named not in SUBJECTS:
        raise unknown_name("subject", named, SUBJECTS)
    return named or spec.subject
