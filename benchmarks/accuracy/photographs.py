"""A model's plain mistakes on held-out ordinary photographs."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from dropnet import Tagger
from dropnet.data import LabelledCrops, read_data_set
from dropnet.export.card import markdown_table
from dropnet.images.walk import ImageWalk

PHOTOGRAPHS_METHOD = (
    "Under the default thresholds. People are those whom YOLOX-Nano finds in held-out photographs. "
    "Whether their legs show is model-labelled, by the size of the face in the crop. The small "
    "models for research were distilled on many of these people, without labels. False boxes are "
    "the detector's, from a confidence of 0.3, in photographs that are not tagged as showing "
    "people."
)
_OTHER_PICTURES = {
    "scenes": "Photographs of several people",
    "streets": "Penn-Fudan's streets with several people",
    "animals": "ImageNet's animals",
    "pets": "MIRFLICKR's dogs and birds",
    "flickr": "Its other photographs without people",
    "false-boxes": "The person detector's false boxes",
}


def photographs_table(tagger: Tagger, prepared: Path, step: int = 1, part: str = "test") -> str:
    """Takes one picture in `step`. The part "val" is for choosing."""
    cases = (
        [*_people(tagger, prepared, step, part)] if tagger.model.spec.subject == "person" else []
    )
    for folder, title in _OTHER_PICTURES.items():
        if (prepared / part / folder).exists():
            withheld = _withheld(tagger, prepared / part / folder, step)
            cases.append((title, "Not withheld", [not each for each in withheld]))
    rows = [[*names, f"{len(found):,}", f"{np.mean(found):.1%}"] for *names, found in cases]
    return markdown_table(["Pictures", "Outcome", "Count", "Share"], rows)


def _withheld(tagger: Tagger, folder: Path, step: int) -> list[bool]:
    return [bool(result.withheld) for result in tagger.tag([*ImageWalk([folder])][::step])]


def _people(
    tagger: Tagger, prepared: Path, step: int, part: str
) -> Iterator[tuple[str, str, list[bool]]]:
    def labelled(table: str, attribute: str, value: int) -> list[Path]:
        data = read_data_set(prepared / table)
        crops: LabelledCrops = data.test if part == "test" else data.validation
        return crops.take(np.flatnonzero(crops.labels_for([attribute]) == value)).paths[::step]

    def tagged(paths: Sequence[Path], names: Collection[str]) -> list[bool]:
        return [not {*names}.isdisjoint(result.tags) for result in tagger.tag(paths)]

    legs = ["pants", "short_lower", "jeans", *tagger.model.spec.groups.get("lower", ())]
    for value, title in enumerate(("People whose legs do not show", "People whose legs show")):
        yield (
            title,
            "A tag for the legs",
            tagged(labelled("photos.csv", "legs_visible", value), legs),
        )
    if "jeans" in tagger.model.spec.attributes:
        found = tagged(labelled("ccp.csv", "pants", 0), ["jeans", "suit"])
        yield "Skirts and dresses in street fashion", "`jeans` or `suit`", found
    if "helmet" in tagger.model.spec.attributes:
        for value, title in enumerate(("Workers without a helmet", "Workers with one")):
            yield title, "`helmet`", tagged(labelled("helmets.csv", "helmet", value), ["helmet"])
    yield "All detected people", "Withheld", _withheld(tagger, prepared / part / "people", step)
