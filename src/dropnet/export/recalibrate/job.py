"""From a model folder and labelled crops to a new model folder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace
from rich.progress import Progress

from dropnet.data import LabelledCrops
from dropnet.data.fingerprints import fingerprints
from dropnet.data.split import split_units
from dropnet.errors import DropnetError
from dropnet.export import adapting
from dropnet.export.card import about_in, model_card
from dropnet.export.checks import (
    FP32_CROPS,
    LARGE_INT8_CROPS,
    CheckedGraphs,
    augmented_sample,
    visible_labels,
)
from dropnet.export.graph_edit import graph_logits, recalibrated
from dropnet.export.graph_mask import unmasked_graph
from dropnet.export.model_files import write_model
from dropnet.export.new_folder import check_unused
from dropnet.export.recalibrate import fitting
from dropnet.model.spec import ModelSpec, Target
from dropnet.model_folder import ModelFolder
from dropnet.scoring.metrics import Confusion
from dropnet.scoring.parity import Reference
from dropnet.scoring.seen_crops import SeenCrops, unseen_rows
from dropnet.scoring.verdicts import marks_by_attribute, verdicts_of_decisions

# On a few hundred crops, one changed decision about a rare attribute would decide INT8's check.
_INT8_CROPS = 8192


@dataclass(frozen=True)
class Recalibrated:
    spec: ModelSpec
    before: dict[str, Confusion]  # by threshold set
    after: dict[str, Confusion]  # cross-validated
    missed: dict[str, str]  # why an attribute's target is not reached
    missing_images: int


def calibrate_model(
    model: ModelFolder,
    data: Sequence[Path],
    targets: Mapping[str, Target],
    out: Path,
    progress: Progress,
    log: Callable[[str], None],
) -> Recalibrated:
    """Writes the whole folder, or nothing. The target named "" is for all refitted attributes."""
    check_unused(out)
    old, weights = model.spec, model.weights() if model.spec.weights else None
    labelled, missing = adapting.read_labelled(
        model, data, lambda each: [each.validation or each.train], log
    )
    seen = SeenCrops.of(model)
    labelled = labelled.take(unseen_rows(model, fingerprints(labelled.paths), log, seen))
    adapting.check_enough_people(labelled)

    crops = adapting.decoded(model, labelled, progress)
    labels = visible_labels(old.colour_columns(), crops, labelled.labels_in(old))
    names = fitting.refittable(old, labels)
    _check_labels(model, labelled, names, targets, log)
    aims = {name: aim for name in names if (aim := targets.get(name, targets.get("")))}
    fp32 = unmasked_graph(model, "fp32")
    logits = graph_logits(fp32, crops)
    known = fitting.LabelledLogits(logits, labels, labelled.people())
    fit = fitting.refit(old, known, aims)
    expected = fit.calibration.scores(logits[:FP32_CROPS])
    reference = Reference("the starting model, recalibrated", crops[:FP32_CROPS], expected)
    checked = CheckedGraphs(log, old.mask())
    checked.add_fp32(recalibrated(fp32, fit.calibration), reference)
    if "int8" in model.precisions:
        sample, rows = augmented_sample(crops, LARGE_INT8_CROPS if old.is_large else _INT8_CROPS)
        log(f"Checking INT8 on {len(sample):,} crops and augmented copies.")
        int8 = recalibrated(unmasked_graph(model, "int8"), fit.calibration)
        checked.add_int8(int8, sample, labels[rows], fit.rules)

    before = fitting.unchanged(old).decide(logits)
    after = fitting.cross_validated(old, known, aims, split_units(labelled))
    found = verdicts_of_decisions(old.attributes, after, labels, known.people)
    found = [verdict for verdict in found if verdict.attribute in names]
    # Too few labels here are no reason to forget what the model's own validation showed.
    judged = [verdict for verdict in found if verdict.kind != "too few labels"]
    kept = old.marks.keys() - {verdict.attribute for verdict in judged}
    marks = {name: old.marks[name] for name in kept}
    marks |= marks_by_attribute(judged, old.marked("subjective"))
    spec = replace(
        old,
        thresholds={key: rule.thresholds for key, rule in fit.rules.items()},
        crop_floor=min(old.crop_floor, fitting.crop_floor(fit.calibration.scores(logits))),
        provenance=adapting.provenance_with(model, labelled),
        recalibrations=(*old.recalibrations, adapting.record(model, labelled, names)),
        targets={name: aim for name, aim in old.targets.items() if name not in names}
        | {name: replace(aim, reached=name not in fit.missed) for name, aim in aims.items()},
        marks={name: marks[name] for name in old.attributes if name in marks},
    )
    method = (
        f"Figures of `model.onnx` on the {len(labelled):,} crops of its last recalibration, "
        "cross-validated by person. An attribute without enough labels there keeps its marks."
    )
    card = partial(model_card, out.resolve().name, about_in(model.path), found, method)
    weights = weights and weights.calibrated(
        old.attributes, fit.calibration.slopes, fit.calibration.offsets
    )
    spec = write_model(out, spec, checked, weights, seen, card)
    old_counts, new_counts = (
        {key: Confusion.count(decided, labels) for key, decided in decisions.items()}
        for decisions in (before, after)
    )
    return Recalibrated(spec, old_counts, new_counts, fit.missed, missing)


def _check_labels(
    model: ModelFolder,
    labelled: LabelledCrops,
    refitted: Sequence[str],
    targets: Mapping[str, Target],
    log: Callable[[str], None],
) -> None:
    own, given = model.spec.attributes, labelled.vocabulary.attributes
    if not refitted:
        raise DropnetError(
            f"None of {model.name}'s attributes has both positive and negative labels in the data, "
            f"which labels {', '.join(given)}. The model has: {', '.join(own)}."
        )
    if lacking := [name for name in targets if name and name not in refitted]:
        raise DropnetError(
            f"A target needs positive and negative labels, and these lack them: "
            f"{', '.join(lacking)}. Label some, or leave their targets out."
        )
    log(f"Refitting {len(refitted)} of {len(own)} attributes on {len(labelled):,} crops.")
    kept = [name for name in own if name not in (*refitted, model.spec.crop_attribute)]
    for what, names in (
        ("The model lacks these labelled attributes", [n for n in given if n not in own]),
        ("Kept as they are, with labels on one side only", [n for n in kept if n in given]),
        ("Kept as they are, with no labels", [n for n in kept if n not in given]),
    ):
        if names:
            log(f"{what}: {', '.join(names)}")
