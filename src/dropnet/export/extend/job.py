"""From a model folder and labelled crops to a model folder with more attributes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from rich.progress import Progress

from dropnet.arrays import Decisions, Indices, Labels, Rows, Scores
from dropnet.data import LabelledCrops
from dropnet.data.fingerprints import fingerprints
from dropnet.data.labelled import vocabulary_of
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
from dropnet.export.extend.graph import Features
from dropnet.export.extend.priors import parse_priors, resampled_rows, shifted
from dropnet.export.graph_mask import unmasked_graph
from dropnet.export.model_files import write_model
from dropnet.export.new_folder import check_unused
from dropnet.export.row_file import RowFile
from dropnet.model.groups import new_members, widened_gates, widened_groups
from dropnet.model.spec import ModelSpec, Vocabulary
from dropnet.model.thresholds import DecisionRule, rules_by_set
from dropnet.model_folder import ModelFolder
from dropnet.runners.base import score_in_batches
from dropnet.runners.onnx_runtime import CpuRunner
from dropnet.scoring import parity
from dropnet.scoring.calibration import fit_thresholds_under, positive_rates, sigmoid
from dropnet.scoring.linear_probe import Heads, fit_heads, fold_numbers
from dropnet.scoring.metrics import has_both_classes
from dropnet.scoring.seen_crops import SeenCrops
from dropnet.scoring.verdicts import Verdict, marks_by_attribute, verdicts

_INT8_CROPS = 1024


@dataclass(frozen=True)
class Extended:
    spec: ModelSpec
    verdicts: list[Verdict]  # of the new attributes
    assumed_priors: dict[str, float]  # The table's own shares, where the user gave none.
    model_labelled: bool  # If so, their figures are agreement with the labelling model.
    missing_images: int


def extend_model(
    model: ModelFolder,
    data: Sequence[Path],
    out: Path,
    progress: Progress,
    log: Callable[[str], None],
    prior_texts: Sequence[str] = (),
) -> Extended:
    """Adds each labelled attribute that the model lacks. Writes the whole folder, or nothing."""
    check_unused(out)
    old, seen = model.spec, SeenCrops.of(model)
    weights = model.weights() if old.weights else None
    labelled, missing = adapting.read_labelled(
        model, data, lambda each: [each.train, each.validation], log
    )
    vocabulary = _wider_vocabulary(model, labelled, log)
    first, labels = len(old.attributes), labelled.labels_in(vocabulary)
    labels[:, :first] = np.nan
    rows = np.flatnonzero(~np.isnan(labels).all(axis=1))
    labelled, labels, names = labelled.take(rows), labels[rows], vocabulary.attributes[first:]
    adapting.check_enough_people(labelled)
    priors = parse_priors(prior_texts, names)
    log(f"Fitting {len(names)} new attributes on {len(labelled):,} crops.")

    colours = [n for n in new_members(old, old.needs_colour, labelled.vocabulary) if n in names]
    needs_colour = (*old.needs_colour, *colours)
    gates = widened_gates(old, labelled.vocabulary, vocabulary.attributes)
    people, given = labelled.people(), labels[:, first:]
    crops = adapting.decoded(model, labelled, progress)
    fp32 = unmasked_graph(model, "fp32")
    features = Features.of(fp32, crops[:1])
    blocks = features.new_blocks()
    old_logits = features.extract(fp32, crops, blocks)
    heads = shifted(_fit(model, features, blocks, crops, given, labelled), given, priors)
    held_out = sigmoid(np.hstack([old_logits, heads.held_out[: len(given)]]))
    checked = CheckedGraphs(log, vocabulary.mask_for(needs_colour, gates))
    labels = visible_labels(checked.mask.colours, crops, labels)
    own = labels[:, first:]
    both = has_both_classes(own)
    resampled = {at: resampled_rows(own[:, at], prior) for at, prior in priors.items() if both[at]}
    thresholds = _thresholds(old, names, held_out[:, first:], own, people, resampled)
    rules = rules_by_set(vocabulary, thresholds)

    some = slice(min(FP32_CROPS, len(crops)))
    new_logits = heads.logits(np.hstack([block[some] for block in blocks]))
    expected = sigmoid(np.hstack([old_logits[some], new_logits]))
    reference = parity.Reference("the starting model and the fitted heads", crops[some], expected)
    checked.add_fp32(features.with_heads(fp32, heads), reference)
    if "int8" in model.precisions:
        int8 = features.with_heads(unmasked_graph(model, "int8"), heads)
        _add_int8(checked, model, int8, crops, rules)

    hashes = fingerprints(labelled.paths)
    trained_on = np.isin(hashes, seen.network)
    found = _verdicts(held_out, labels, people, rules, trained_on, names, log)
    for at, rows in resampled.items():
        sample = held_out[rows], labels[rows], people[rows], rules, trained_on[rows]
        found[at] = _verdicts(*sample, names, log=lambda _: None)[at]
    spec = replace(
        old,
        attributes=vocabulary.attributes,
        groups=vocabulary.groups,
        thresholds=thresholds,
        provenance=adapting.provenance_with(model, labelled),
        extensions=(*old.extensions, adapting.record(model, labelled, names)),
        marks=old.marks | marks_by_attribute(found, ()),
        needs_colour=needs_colour,
        gates=gates,
    )
    method = (
        f"Figures of `model.onnx` on the {len(labelled):,} crops of its last extension, "
        f"cross-validated by person. The earlier attributes have the scores and marks of the "
        "model that was extended, whose card has their figures."
    )
    card = partial(model_card, out.resolve().name, about_in(model.path), found, method)
    seen = SeenCrops(seen.network, np.union1d(seen.heads, hashes))
    spec = write_model(out, spec, checked, weights, seen, card)
    shares = {names[at]: rate for at, rate in enumerate(np.nanmean(given, 0)) if at not in priors}
    model_labelled = any(source.labelled_by for source in labelled.sources)
    return Extended(spec, found, shares, model_labelled, missing)


def _wider_vocabulary(
    model: ModelFolder, labelled: LabelledCrops, log: Callable[[str], None]
) -> Vocabulary:
    """The model's attributes and groups, and then those that the labels can teach."""
    old, given = model.spec, labelled.vocabulary
    learnable = dict(zip(given.attributes, has_both_classes(labelled.labels), strict=True))
    known = [name for name in given.attributes if name in old.attributes]
    one_sided = [name for name in given.attributes if name not in known and not learnable[name]]
    new = [name for name in given.attributes if name not in (*known, *one_sided)]
    if known:
        log(f"{model.name} has these already, and they stay as they are: {', '.join(known)}")
    if one_sided:
        log(f"Left out, for lack of positive or negative labels: {', '.join(one_sided)}")
    if not new:
        raise DropnetError(
            f"The data has no new attribute with both positive and negative labels. To refit "
            f"attributes that {model.name} has, use dropnet calibrate or dropnet train --from."
        )

    vocabulary = vocabulary_of([*old.attributes, *new], widened_groups(old, given))
    for group, members in vocabulary.groups.items():
        joined = ", ".join(name for name in members if name in new)
        if joined and group in old.groups:
            log(f"These join the group {group}, and compete for its tag: {joined}")
        elif joined and group not in given.groups:
            log(
                "These do not compete with the model's own categories, since the table lacks some "
                f"of those: {joined}"
            )
    return vocabulary


def _fit(
    model: ModelFolder,
    features: Features,
    blocks: Sequence[RowFile],
    crops: Rows,
    labels: Labels,
    labelled: LabelledCrops,
) -> Heads:
    """Fits on the FP32 features, followed by the INT8 features of up to `_INT8_CROPS` crops.

    Something new to the network, such as a glaring colour, may exceed the 8-bit ranges. With both
    kinds of features, the heads learn to rely on what the two precisions agree on.
    """
    rows = np.arange(len(crops))
    if "int8" in model.precisions:
        again = np.sort(np.random.default_rng(0).permutation(rows)[: _int8_crops(model)])
        features.extract(unmasked_graph(model, "int8"), crops[again], blocks)
        rows = np.concatenate([rows, again])
    folds = fold_numbers(split_units(labelled))
    return fit_heads(blocks, labels[rows], labelled.people()[rows], folds[rows])


def _thresholds(
    old: ModelSpec,
    names: Sequence[str],
    scores: Scores,
    labels: Labels,
    people: Indices,
    resampled: Mapping[int, Indices],
) -> dict[str, dict[str, float]]:
    """The old thresholds, and the new attributes'. A resampled one is fitted again on its rows."""
    thresholds = {key: dict(values) for key, values in old.thresholds.items()}
    together = np.arange(len(names)), np.arange(len(labels))
    for columns, rows in (together, *((np.array([at]), rows) for at, rows in resampled.items())):
        cells, chosen = np.ix_(rows, columns), [names[at] for at in columns]
        fitted = fit_thresholds_under(
            old, chosen, scores[cells], labels[cells], people[rows], positive_rates(labels[cells])
        )
        for key, values in fitted.items():
            thresholds[key] |= values
    return thresholds


def _int8_crops(model: ModelFolder) -> int:
    return LARGE_INT8_CROPS if model.spec.is_large else _INT8_CROPS


def _add_int8(
    checked: CheckedGraphs,
    model: ModelFolder,
    graph: bytes,
    crops: Rows,
    rules: Mapping[str, DecisionRule],
) -> None:
    """Holds the new outputs to FP32, and the old ones to the INT8 file that has passed already.

    The labels fitted the heads, so they cannot judge them. A limit on each score stands in.
    """
    sample, _ = augmented_sample(crops, _int8_crops(model))
    expected, first = checked.scores(sample), len(model.spec.attributes)
    expected[:, :first] = score_in_batches(CpuRunner(model.graph("int8"), "int8"), sample)
    earlier, share = model.spec.parity["int8"], first / expected.shape[1]
    checked.add_int8_against(
        graph,
        parity.Reference("FP32", sample, expected),
        rules,
        max_difference=parity.MAX_DIFFERENCES["int8"],
        unequal_before={key: share * (100 - value) for key, value in earlier.agreement.items()},
    )


def _verdicts(
    scores: Scores,
    labels: Labels,
    people: Indices,
    rules: Mapping[str, DecisionRule],
    trained_on: Decisions,
    names: Sequence[str],
    log: Callable[[str], None],
) -> list[Verdict]:
    """Judges on the crops that did not train the network, where those have enough labels.

    A network may know its own crops by heart, which flatters a head for a related attribute.
    """

    def judged_on(known: Labels) -> list[Verdict]:
        return verdicts(list(rules["f1"].thresholds), scores, known, people, rules)[-len(names) :]

    on_all = judged_on(labels)
    if not trained_on.any():
        return on_all
    on_unseen = judged_on(np.where(trained_on[:, None], np.float32("nan"), labels))
    lacking = [verdict.attribute for verdict in on_unseen if verdict.kind == "too few labels"]
    log(f"{trained_on.sum():,} of these crops trained the network, so the verdicts leave them out.")
    if lacking:
        log(
            "The other crops are too few for these, whose verdicts count all crops and may be too "
            f"kind if the model knows a similar attribute: {', '.join(lacking)}"
        )
    pairs = zip(on_all, on_unseen, strict=True)
    return [whole if whole.attribute in lacking else unseen for whole, unseen in pairs]
