"""`dropnet export`: from a finished run to a model folder."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import timm
from msgspec.structs import replace
from torch import nn

from dropnet.arrays import Crops, Labels
from dropnet.export.card import model_card
from dropnet.export.checks import FP32_CROPS, CheckedGraphs, visible_labels
from dropnet.export.graph import to_onnx
from dropnet.export.graph_edit import Ranges
from dropnet.export.int8.equalise import equalised
from dropnet.export.int8.quantise import activation_ranges, quantise, quantised_tensors
from dropnet.export.int8.rounding import with_rounded_weights
from dropnet.export.model_files import graph_files, write_model
from dropnet.export.new_folder import check_unused
from dropnet.model.spec import CROP_ATTRIBUTE, FORMAT_VERSION, ModelSpec, Provenance, Vocabulary
from dropnet.model.thresholds import DecisionRule, rules_by_set
from dropnet.model.weights import Weights
from dropnet.runs.run_folder import (
    Run,
    Samples,
    Thresholds,
    read_fingerprints,
    read_finished_run,
    read_samples,
)
from dropnet.runs.weights import read_network
from dropnet.scoring.parity import Reference
from dropnet.scoring.seen_crops import SeenCrops
from dropnet.scoring.verdicts import Verdict, marks_by_attribute, verdicts
from dropnet.train.network import DropNet
from dropnet.train.recipe import Recipe


def export_run(
    run_folder: Path,
    out: Path,
    log: Callable[[str], None],
    adjust: Callable[[onnx.ModelProto, DropNet], None] = lambda model, network: None,
) -> ModelSpec:
    """Writes the whole folder, or nothing. Raises `CheckFailed` if FP32 fails parity.

    `adjust` may change the graph and the network in place, ahead of all checks.
    """
    run = read_finished_run(run_folder)
    assert run.outcome
    check_unused(out)
    samples, seen = read_samples(run_folder), SeenCrops(read_fingerprints(run_folder))
    network, calibration = read_network(run_folder, run), run.outcome.calibration
    attributes, recipe = run.vocabulary.attributes, replace(run.recipe, input_size=run.input_size)
    rules = rules_by_set(run.vocabulary, run.outcome.thresholds)

    log("Exporting FP32.")
    model = equalised(to_onnx(network, calibration, run.input_size), samples.training_crops)
    adjust(model, network)
    checked = CheckedGraphs(log, run.vocabulary.mask_for(recipe.needs_colour, recipe.gates))
    crops = samples.validation_crops[:FP32_CROPS]
    pytorch = Reference("PyTorch", crops, calibration.scores(network.predict(crops)))
    checked.add_fp32(model.SerializeToString(), pytorch)
    if ranges := activation_ranges(model, quantised_tensors(model), samples.training_crops):
        sample = parity_sample(samples, mirror=recipe.augmentation.mirror)
        add_int8(checked, model, ranges, samples.training_crops, sample, rules)
    else:
        log("INT8 is left out: the network has no convolutions.")

    scores, people = checked.scores(samples.validation_crops), samples.validation_people
    labels = visible_labels(
        checked.mask.colours, samples.validation_crops, samples.validation_labels
    )
    found = verdicts(attributes, scores, labels, people, rules)
    found = [verdict for verdict in found if verdict.attribute not in run.inherited]
    inherited = {name: marks for name, marks in run.inherited.items() if marks}
    thresholds, provenance = run.outcome.thresholds, _with_licences(run)
    spec = spec_of(recipe, run.vocabulary, thresholds, checked, provenance, found)
    spec = replace(spec, activation_ranges=ranges, marks=inherited | spec.marks)
    weights = None
    if layers := _classifier_layers(network, len(attributes)):
        state = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
        weights = Weights(state, attributes, layers).calibrated(
            attributes, calibration.slopes, calibration.offsets
        )
    else:
        log("The weights to fine-tune from are left out: the classifier has no bias to calibrate.")
    method = (
        f"Figures of `model.onnx` on {len(scores):,} validation crops. The thresholds were fitted "
        "on these crops, so measure on your own with `dropnet eval`."
    )
    card = partial(model_card, out.resolve().name, recipe.about, found, method)
    return write_model(out, spec, checked, weights, seen, card)


def spec_of(
    recipe: Recipe,
    vocabulary: Vocabulary,
    thresholds: Thresholds,
    checked: CheckedGraphs,
    provenance: Provenance,
    found: Sequence[Verdict],
) -> ModelSpec:
    attributes = vocabulary.attributes
    assert recipe.input_size
    return ModelSpec(
        attributes=attributes,
        groups=vocabulary.groups,
        format_version=FORMAT_VERSION,
        input_size=recipe.input_size,
        thresholds=thresholds,
        files=graph_files(checked),
        parity=checked.parity,
        provenance=provenance,
        terms=provenance.terms(),
        activation_ranges={},
        subject=recipe.subject,
        marks=marks_by_attribute(found, recipe.subjective),
        crop_attribute=CROP_ATTRIBUTE if CROP_ATTRIBUTE in attributes else None,
        needs_colour=tuple(name for name in attributes if name in recipe.needs_colour),
        gates=recipe.gates,
        photo_confidence=recipe.photo_confidence,
        margin=recipe.margin,
        trim_padding=recipe.trim_padding,
        tags_per_positive=recipe.tags_per_positive,
        equal_error_rate=recipe.equal_error_rate,
        min_thresholds=recipe.min_thresholds,
        max_thresholds=recipe.max_thresholds,
    )


def add_int8(
    checked: CheckedGraphs,
    model: onnx.ModelProto,
    ranges: Ranges,
    training_crops: Crops,
    validation: tuple[Crops, Labels],
    rules: Mapping[str, DecisionRule],
) -> None:
    checked.log("Quantising to INT8.")
    int8 = quantise(*with_rounded_weights(model, training_crops), ranges)
    checked.add_int8(int8.SerializeToString(), *validation, rules)


def parity_sample(samples: Samples, *, mirror: bool) -> tuple[Crops, Labels]:
    """The crops and labels on which INT8 is checked."""
    crops, labels = samples.validation_crops, samples.validation_labels
    if not mirror:
        return crops, labels
    # With few crops, one changed decision on a rare attribute would decide the check.
    return np.concatenate([crops, crops[:, :, ::-1]]), np.concatenate([labels, labels])


def _classifier_layers(network: DropNet, outputs: int) -> tuple[str, ...]:
    """The names of the layers whose weights and biases give the logits."""
    found = network.backbone.get_classifier()
    inside = set(nn.ModuleList(found if isinstance(found, tuple) else [found]).modules())
    return tuple(
        name
        for name, layer in network.named_modules()
        if layer in inside and isinstance(layer, nn.Linear | nn.Conv2d)
        if layer.bias is not None and len(layer.bias) == outputs
    )


def _with_licences(run: Run) -> Provenance:
    """The provenance, with the licence of each set of pretrained weights that went in."""
    trained, teacher = run.provenance, run.recipe.teacher
    backbone = _licence(trained.backbone) if trained.pretrained else ""
    taught = (
        _licence(trained.teacher) if trained.teacher and (not teacher or teacher.pretrained) else ""
    )
    return replace(
        trained,
        backbone_licence=trained.backbone_licence or backbone,
        teacher_licence=trained.teacher_licence or taught,
    )


def _licence(backbone: str) -> str:
    try:
        config = timm.get_pretrained_cfg(backbone.removeprefix("timm/"))
    except RuntimeError:  # timm does not know this tag.
        config = None
    return config.license if config and config.license else "not stated"
