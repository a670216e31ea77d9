"""Works out what a run is to be: its full recipe, outputs, provenance and a digest of its data."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import fields, replace

from dropnet import __version__
from dropnet.data import LabelledCrops, cache
from dropnet.data.fingerprints import fingerprints
from dropnet.data.labelled import vocabulary_of
from dropnet.data.split import rows_to_exchange
from dropnet.data.unlabelled import flat
from dropnet.errors import DropnetError, unknown_name
from dropnet.files import path_text, sha256
from dropnet.model.groups import new_members, widened_gates, widened_groups
from dropnet.model.spec import CROP_ATTRIBUTE, Mark, ModelSpec, Provenance, Vocabulary
from dropnet.model_folder import ModelFolder
from dropnet.runs.inputs import Inputs, learned_before, teaching_model
from dropnet.runs.migration import FORMAT_VERSION
from dropnet.runs.run_folder import Run, read_finished_run
from dropnet.train.recipe import Recipe

_FREE_TO_CHANGE = (
    "about",
    "subject",
    "subjective",
    "needs_colour",
    "photo_confidence",
    "margin",
    "cuda_graph",
)
THRESHOLD_LIMITS = ("min_thresholds", "max_thresholds")
_OF_ATTRIBUTES = ("subjective", "needs_colour", "gates", "equal_error_rate", *THRESHOLD_LIMITS)
# Distillation holds the old outputs only on the given crops. A slow backbone holds them elsewhere.
_INHERITING_SHARE = 0.1


def plan(recipe: Recipe, inputs: Inputs) -> Run:
    training = inputs.training
    unlabelled, negatives = flat(inputs.unlabelled), flat(inputs.negatives)
    start = ModelFolder.open(recipe.start_from) if recipe.start_from else None
    kept = start.spec if start and recipe.keep_attributes and not recipe.attributes else None
    vocabulary, inherited = _outputs(recipe, inputs, kept)
    inherits = bool(inherited or (kept and CROP_ATTRIBUTE in kept.attributes and not negatives))
    if unlabelled and not (recipe.has_teacher or inherited):
        raise DropnetError("Unlabelled crops need a [teacher] in the recipe, or --teacher.")
    recipe = _completed(recipe, training, vocabulary, inherits=inherits)
    recipe = replace(recipe, subject=recipe.subject or inputs.subject)
    named = {key: getattr(recipe, key) for key in _OF_ATTRIBUTES} | recipe.gates
    for key, names in (named | {"without": recipe.distillation.without}).items():
        if name := next((name for name in names if name not in vocabulary.attributes), None):
            raise unknown_name(f"attribute for {key}", name, vocabulary.attributes)

    parts = training, inputs.validation
    exchanged = rows_to_exchange(*parts, np.isin(inputs.fingerprints, learned_before(recipe)))
    labels = b"".join(_names(part.paths) + part.labels.tobytes() for part in parts)
    images = inputs.fingerprints.tobytes() + fingerprints(unlabelled + negatives).tobytes()
    assert recipe.input_size
    return Run(
        FORMAT_VERSION,
        recipe,
        vocabulary,
        recipe.input_size,
        _provenance(recipe, inputs.exchanging(exchanged)),
        sha256(labels + _names(unlabelled)),
        label_sources=training.sources,
        images_sha256=sha256(images),
        inherited=inherited,
        exchanged_rows=exchanged,
        data_paths=tuple(path_text(path.absolute()) for path in inputs.places),
    )


def differences(earlier: Run, run: Run) -> list[str]:
    """Names what keeps a stored run from going on as the planned one."""
    found = [
        key.name
        for key in fields(Recipe)
        if key.name not in _FREE_TO_CHANGE
        and getattr(earlier.recipe, key.name) != getattr(run.recipe, key.name)
    ]
    if earlier.data_sha256 != run.data_sha256 or set(earlier.labelled) != set(run.labelled):
        found.append("data")
    elif earlier.images_sha256 != run.images_sha256:
        found.append("the content of its images, or its negative pictures")
    return found


def with_descriptions(earlier: Run, recipe: Recipe) -> Run:
    """Gives a stored run the keys that are free to change.

    It keeps its outputs and provenance, since its starting model may have been replaced meanwhile.
    """
    own = earlier.vocabulary.attributes
    subjective, needs_colour = (
        tuple(n for n in names if n in own) for names in (recipe.subjective, recipe.needs_colour)
    )
    recipe = replace(recipe, subjective=subjective, needs_colour=needs_colour)
    return replace(earlier, recipe=recipe)


def _outputs(
    recipe: Recipe, inputs: Inputs, kept: ModelSpec | None
) -> tuple[Vocabulary, dict[str, tuple[Mark, ...]]]:
    """Returns the network's outputs, and the starting model's among them that have no labels."""
    old = kept.attributes if kept else ()
    new = inputs.training.spelled_as(old).vocabulary
    names = [name for name in dict.fromkeys((*old, *new.attributes)) if name != CROP_ATTRIBUTE]
    names.sort(key=lambda name: name in recipe.gates or bool(kept and name in kept.gates))
    if recipe.synthetic_negatives or inputs.negatives or CROP_ATTRIBUTE in old:
        names.append(CROP_ATTRIBUTE)
    groups = widened_groups(kept, new) if kept else new.groups
    # Distillation on crops would not keep `is_crop`, which synthetic negatives train instead.
    learned = {*new.attributes, CROP_ATTRIBUTE}
    marks = kept.marks if kept else {}
    inherited = {name: marks.get(name, ()) for name in old if name not in learned}
    return vocabulary_of(names, groups), inherited


def _completed(
    recipe: Recipe, training: LabelledCrops, vocabulary: Vocabulary, *, inherits: bool = False
) -> Recipe:
    if recipe.start_from:
        model = ModelFolder.open(recipe.start_from)
        spec, names = model.spec, vocabulary.attributes
        if recipe.input_size not in (None, spec.input_size):
            raise DropnetError("A fine-tuned model keeps its size, so leave out input_size.")

        def joined(own: Sequence[str], theirs: Sequence[str]) -> tuple[str, ...]:
            return tuple(dict.fromkeys([*own, *(name for name in theirs if name in names)]))

        def among_outputs(limits: dict[str, float]) -> dict[str, float]:
            return {name: limit for name, limit in limits.items() if name in names}

        given = training.spelled_as(spec.attributes).vocabulary
        colours = new_members(spec, spec.needs_colour, given)
        recipe = replace(
            recipe,
            backbone=spec.provenance.backbone,
            input_size=spec.input_size,
            trim_padding=recipe.trim_padding or spec.trim_padding,
            subject=recipe.subject or spec.subject,
            photo_confidence=recipe.photo_confidence or spec.photo_confidence,
            margin=spec.margin if recipe.margin is None else recipe.margin,
            subjective=joined(recipe.subjective, spec.marked("subjective")),
            needs_colour=joined(recipe.needs_colour, spec.needs_colour + colours),
            equal_error_rate=joined(recipe.equal_error_rate, spec.equal_error_rate),
            gates=widened_gates(spec, given, names) | recipe.gates,
            min_thresholds=among_outputs(spec.min_thresholds) | recipe.min_thresholds,
            max_thresholds=among_outputs(spec.max_thresholds) | recipe.max_thresholds,
        )
    size = recipe.input_size or cache.default_input_size(training.paths)
    share = recipe.optimiser.backbone_share or (_INHERITING_SHARE if inherits else 1)
    optimiser = replace(recipe.optimiser, backbone_share=share)
    recipe = replace(recipe, input_size=size, optimiser=optimiser)
    if teacher := recipe.teacher:
        if not teacher.start_from:
            teacher = replace(teacher, input_size=teacher.input_size or recipe.input_size)
        teacher = replace(teacher, trim_padding=recipe.trim_padding, synthetic_negatives=False)
        if not recipe.augmentation.mirror:  # Else it would teach that left is right.
            teacher = replace(teacher, augmentation=replace(teacher.augmentation, mirror=False))
        recipe = replace(recipe, teacher=_completed(teacher, training, training.vocabulary))
    return recipe.sized_for(len(training))


def _provenance(recipe: Recipe, inputs: Inputs) -> Provenance:
    """The data, credits and terms of a teacher and of a starting model carry over."""
    data, source = [*inputs.training.sources, *recipe.credits], None
    if recipe.teacher:
        source = _provenance(recipe.teacher, inputs)
    elif model := teaching_model(recipe):
        source = replace(model.spec.provenance, data=model.spec.sources(model.name))
    elif recipe.teacher_run:
        source = read_finished_run(Path(recipe.teacher_run)).provenance
    data += source.data if source else ()
    start = ModelFolder.open(recipe.start_from) if recipe.start_from else None
    return Provenance(
        data=tuple(dict.fromkeys([*data, *(start.spec.sources(start.name) if start else ())])),
        training_crops=len(inputs.training),
        validation_crops=len(inputs.validation),
        backbone=recipe.backbone,
        pretrained=start.spec.provenance.pretrained if start else recipe.pretrained,
        loss=recipe.loss.name,
        epochs=recipe.epochs,
        dropnet_version=__version__,
        started_from=start.name if start else "",
        teacher=source.backbone if source else start.spec.provenance.teacher if start else "",
        teacher_licence=start.spec.provenance.teacher_licence if start and not source else "",
        backbone_licence=start.spec.provenance.backbone_licence if start else "",
        unlabelled_crops=len(flat(inputs.unlabelled)),
    )


def _names(paths: Sequence[Path]) -> bytes:
    """File names only, so that a run survives a move of its data."""
    return b"\0".join(os.fsencode(path.name) for path in paths)
