"""What a model's crops show: a face or a whole person."""

from dropnet.errors import unknown_name
from dropnet.model.spec import SUBJECTS, ModelSpec

# For the folders that were exported before spec.json always stored the subject.
_DATA_SETS = {
    "person": ("market", "duke", "peta", "pa-100k", "upar"),
    "face": ("celeba", "lfwa", "maad"),
}


def subject_of(spec: ModelSpec, named: str | None = None) -> str | None:
    """The one that the user named, or else the model's own, or what its training data shows."""
    if named is not None:
        if named not in SUBJECTS:
            raise unknown_name("subject", named, SUBJECTS)
        return named
    if spec.subject:
        return spec.subject
    # A label table has no terms, and its file's name says nothing.
    sets = [source.name.lower() for source in spec.provenance.data if source.terms]
    known = [s for s, starts in _DATA_SETS.items() if any(n.startswith(starts) for n in sets)]
    return known[0] if len(known) == 1 else None
