"""What `calibrate` and `extend` share: they make a new model folder from one and labelled crops."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from rich.progress import Progress

from dropnet.arrays import Rows
from dropnet.data import DataSet, LabelledCrops, read_data_set
from dropnet.data.cache import decoded_blocks
from dropnet.data.labelled import merge
from dropnet.data.summary import left_out
from dropnet.data.unlabelled import without_negatives
from dropnet.errors import DropnetError, unknown_name
from dropnet.export.row_file import RowFile
from dropnet.model.spec import Adaptation, Provenance
from dropnet.model_folder import ModelFolder

_MIN_PEOPLE = 20


def read_labelled(
    model: ModelFolder,
    paths: Sequence[Path],
    parts: Callable[[DataSet], Sequence[LabelledCrops | None]],
    log: Callable[[str], None],
) -> tuple[LabelledCrops, int]:
    """Joins these parts of each data set, in the model's spelling, and counts missing images."""
    sets = [without_negatives(read_data_set(path))[0] for path in paths]
    for each in sets:
        each.check_people()
        if lines := left_out(each):
            log("\n".join([f"{each.name}:", *lines]))
    labelled = merge([part for each in sets for part in parts(each) if part is not None])
    return labelled.spelled_as(model.spec.attributes), sum(len(each.missing) for each in sets)


def parse_share(option: str, text: str, attributes: Sequence[str]) -> tuple[str, float]:
    """Reads `VALUE` or `NAME=VALUE`. The name "" stands for all attributes."""
    name, _, number = (part.strip() for part in text.rpartition("="))
    try:
        value = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
    except ValueError:
        value = 0
    if not 0 < value < 1:
        raise DropnetError(
            f"Write {option} as a share above 0 and below 1, like 0.9, 90% or hat=0.9, "
            f"not {text!r}."
        )
    if name and name not in attributes:
        raise unknown_name("attribute", name, attributes)
    return name, value


def check_enough_people(labelled: LabelledCrops) -> None:
    if (people := len(np.unique(labelled.people()))) < _MIN_PEOPLE:
        raise DropnetError(
            f"The data shows {people} people, and a fit needs at least {_MIN_PEOPLE}. Label "
            "more: a few hundred crops of different people suit it."
        )


def decoded(model: ModelFolder, labelled: LabelledCrops, progress: Progress) -> Rows:
    """The crops as the model takes them."""
    spec, crops = model.spec, RowFile()
    for block in decoded_blocks(labelled.paths, spec.input_size, progress, trim=spec.trim_padding):
        crops.append(block)
    return crops


def provenance_with(model: ModelFolder, labelled: LabelledCrops) -> Provenance:
    """The model's provenance, with these crops' credits and terms."""
    sources = (*model.spec.sources(model.name), *labelled.sources)
    return replace(model.spec.provenance, data=tuple(dict.fromkeys(sources)))


def record(model: ModelFolder, labelled: LabelledCrops, attributes: Sequence[str]) -> Adaptation:
    used = tuple(source.name for source in labelled.sources)
    return Adaptation(model.name, used, len(labelled), tuple(attributes))
