"""From a tower with a fitted head to a model folder as it ships, without the tower."""

from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from large.features import Tower, load_crops, tensor_names
from large.samples import Sample

from dropnet.data.fingerprints import fingerprints
from dropnet.export.card import model_card
from dropnet.export.checks import CheckedGraphs
from dropnet.export.graph import to_onnx
from dropnet.export.job import spec_of
from dropnet.export.model_files import GRAPH_FILES, write_model
from dropnet.files import write_atomically
from dropnet.model.shipped_files import PARTS_FILE
from dropnet.model.spec import CROP_ATTRIBUTE, DataSource, Provenance, Vocabulary
from dropnet.model.thresholds import rules_by_set
from dropnet.model.tower import download_tower, without_tower
from dropnet.runs.finish import crop_threshold
from dropnet.scoring.calibration import fit_calibration, fit_thresholds_under, positive_rates
from dropnet.scoring.parity import Reference
from dropnet.scoring.seen_crops import SeenCrops
from dropnet.scoring.verdicts import verdicts

PARITY_CROPS = 64


def write_folder(
    out: Path,
    tower: Tower,
    vocabulary: Vocabulary,
    parts: Sequence[Sample],
    sources: Sequence[DataSource],
    seen_before: Sequence[int] = (),
) -> None:
    """`parts` are of training and of validation. `seen_before` trained the adapter."""
    recipe, network, names = tower.recipe, tower.network, vocabulary.attributes
    training, validation = parts
    _, labels, people, _ = validation
    logits = network.classifier(torch.tensor(tower.features(validation.paths))).detach().numpy()
    calibration = fit_calibration(logits, labels, people)
    scores, priors = calibration.scores(logits), positive_rates(training.labels)
    thresholds = fit_thresholds_under(recipe, names, scores, labels, people, priors)
    for key, own in thresholds.items():
        own[CROP_ATTRIBUTE] = crop_threshold(recipe, key)

    checked = CheckedGraphs(print, vocabulary.mask_for(recipe.needs_colour, recipe.gates))
    crops = load_crops(recipe, validation.paths[:: len(scores) // PARITY_CROPS][:PARITY_CROPS])
    reference = Reference("PyTorch", crops, calibration.scores(network.predict(crops)))
    checked.add_fp32(
        to_onnx(network, calibration, recipe.input_size).SerializeToString(), reference
    )

    provenance = Provenance(
        data=tuple(dict.fromkeys([*sources, *recipe.credits])),
        training_crops=len(training.paths),
        validation_crops=len(scores),
        backbone=recipe.backbone,
        pretrained=True,
        loss=recipe.loss.name,
        epochs=0,
        dropnet_version=version("dropnet"),
        backbone_licence=network.backbone.pretrained_cfg["license"],
    )
    found = verdicts(names, scores, labels, people, rules_by_set(vocabulary, thresholds))
    spec = spec_of(recipe, vocabulary, thresholds, checked, provenance, found)
    method = (
        f"Figures on {len(scores):,} validation crops, from features in bfloat16. The thresholds "
        "were fitted on these crops, so measure on your own with `dropnet eval`."
    )
    seen = SeenCrops(np.union1d(np.array(seen_before, np.uint32), fingerprints(training.paths)))
    card = partial(model_card, out.name, recipe.about, found, method)
    spec = write_model(out, spec, checked, None, seen, card)
    file = download_tower()
    shipped = without_tower(checked.graphs, file, tower.adapter, tensor_names(file))
    write_atomically(out / PARTS_FILE, shipped)
    write_atomically(out / spec.fingerprints.name, seen.to_bytes())
    (out / GRAPH_FILES["fp32"]).unlink()
