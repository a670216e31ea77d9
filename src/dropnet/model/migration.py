"""Reads the spec of a model folder of any format. No other file knows how the formats differ.

Format 1 has no `is_crop`, and withholds pictures by its `crop_floor`, which the spec still holds.
Up to format 2, a graph lacks the colour mask, and the spec may lack the subject.
"""

from pathlib import Path

from msgspec.structs import replace

from dropnet.model.spec import FORMAT_VERSION, ModelSpec, Subject, read_document

_DATA_SETS: dict[Subject, tuple[str, ...]] = {
    "person": ("market", "duke", "peta", "pa-100k", "upar"),
    "face": ("celeba", "lfwa", "maad"),
}


def read_spec(path: Path) -> ModelSpec:
    spec = read_document(path, ModelSpec, FORMAT_VERSION)
    return replace(spec, subject=spec.subject or _subject_of_data(spec))


def graphs_lack_mask(spec: ModelSpec) -> bool:
    """If so, a runner must mask the colours itself, also with the engines that were cached."""
    return spec.format_version < 3 and bool(spec.needs_colour)


def _subject_of_data(spec: ModelSpec) -> Subject | None:
    # A label table has no terms, and its file's name says nothing.
    sets = [source.name.lower() for source in spec.provenance.data if source.terms]
    known = [s for s, starts in _DATA_SETS.items() if any(n.startswith(starts) for n in sets)]
    return known[0] if len(known) == 1 else None
