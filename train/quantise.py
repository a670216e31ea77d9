"""Makes a shipped model's INT8 file from its FP32 graph, and writes it if it passes parity.

    python train/quantise.py MODEL_FOLDER TABLE.csv [TABLE.csv ...] [--others FOLDER ...]

The tables are those that trained the model, and the folders hold held-out negative pictures.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from large.features import adapter_in, tensor_names
from large.int8 import with_int8_products
from msgspec.structs import replace
from photographs import images

from dropnet.arrays import Crops
from dropnet.data import read_data_set
from dropnet.data.labelled import merge
from dropnet.export.card import CARD_FILE, files_table
from dropnet.export.checks import CheckedGraphs
from dropnet.export.graph_mask import unmasked_graph
from dropnet.export.job import add_int8, parity_sample
from dropnet.export.model_files import GRAPH_FILES, graph_files
from dropnet.files import write_atomically
from dropnet.images import load_crop
from dropnet.model.shipped_files import PARTS_FILE
from dropnet.model.spec import document_bytes
from dropnet.model.thresholds import rules_by_set
from dropnet.model.tower import download_tower, without_tower
from dropnet.model_folder import SPEC_FILE, ModelFolder
from dropnet.runs.run_folder import Samples
from dropnet.scoring.parity import Reference

TRAINING_CROPS, VALIDATION_CROPS, LARGE_VALIDATION_CROPS = 2048, 8192, 1024
CROPS_PER_NEGATIVE = 16


def samples_of(model: ModelFolder, tables: Sequence[Path], others: Sequence[Path]) -> Samples:
    spec, draws = model.spec, np.random.default_rng(0)

    def loaded(paths: Sequence[Path]) -> Crops:
        return np.stack([load_crop(p, spec.input_size, trim=spec.trim_padding) for p in paths])

    sets = [read_data_set(table) for table in tables]
    training, validation = merge([s.train for s in sets]), merge([s.validation for s in sets])
    count = LARGE_VALIDATION_CROPS if spec.is_large else VALIDATION_CROPS
    training = training.take(draws.permutation(len(training))[:TRAINING_CROPS])
    validation = validation.take(draws.permutation(len(validation))[:count])
    negatives = draws.permutation([path for folder in others for path in images(folder)])
    paths = [*validation.paths, *negatives[: count // CROPS_PER_NEGATIVE]]
    labels = np.full((len(paths), len(spec.attributes)), np.nan, np.float32)
    labels[: len(validation)] = validation.labels_in(spec)
    labels[:, -1] = np.nan_to_num(labels[:, -1], nan=1) * (np.arange(len(paths)) < len(validation))
    return Samples(loaded(training.paths), loaded(paths), labels, np.arange(len(paths)))


def quantise(folder: Path, tables: Sequence[Path], others: Sequence[Path]) -> None:
    model = ModelFolder.open(folder.absolute())
    old, samples = model.spec, samples_of(model, tables, others)
    checked = CheckedGraphs(print, old.mask(), {"fp32": model.graph("fp32")}, dict(old.parity))
    graph = onnx.load_from_string(unmasked_graph(model, "fp32"))
    rules = rules_by_set(old, old.thresholds)
    if model.lacks_tower:
        crops, labels = parity_sample(samples, mirror=False)
        reference = Reference("FP32", crops, checked.scores(crops), labels)
        int8 = with_int8_products(graph).SerializeToString()
        # One batch size will do, since each token has its own scale.
        checked.add_int8_against(int8, reference, rules, batch_sizes=[7])
    else:
        validation = parity_sample(samples, mirror=True)
        add_int8(checked, graph, old.activation_ranges, samples.training_crops, validation, rules)
    if "int8" not in checked.graphs:
        sys.exit("Nothing was written.")

    if model.lacks_tower:
        tower, adapter = download_tower(), adapter_in(folder / PARTS_FILE)
        parts = without_tower(checked.graphs, tower, adapter, tensor_names(tower))
        write_atomically(folder / PARTS_FILE, parts)
    else:
        write_atomically(folder / GRAPH_FILES["int8"], checked.graphs["int8"])
    spec = replace(old, files=graph_files(checked), parity=checked.parity)
    card = (folder / CARD_FILE).read_text("utf-8").replace(files_table(old), files_table(spec))
    write_atomically(folder / CARD_FILE, card.encode())
    write_atomically(folder / SPEC_FILE, document_bytes(spec))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--others", type=Path, nargs="*", default=[])
    quantise(**vars(parser.parse_args()))
