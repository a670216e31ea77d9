"""Writes a model folder: the graphs, the weights to fine-tune from, the card and the spec."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from dropnet.export.card import CARD_FILE, WITHOUT_VNNI
from dropnet.export.checks import CheckedGraphs
from dropnet.export.new_folder import write_new_folder
from dropnet.files import sha256
from dropnet.model.spec import FORMAT_VERSION, ModelFile, ModelSpec, document_bytes
from dropnet.model.weights import Weights
from dropnet.model_folder import SPEC_FILE
from dropnet.runners.saturation import can_saturate
from dropnet.scoring.seen_crops import SeenCrops

GRAPH_FILES = {"fp32": "model.onnx", "int8": "model.int8.onnx"}
WEIGHTS_FILE = "weights.safetensors"


def graph_files(checked: CheckedGraphs) -> dict[Any, ModelFile]:
    return {
        key: ModelFile(GRAPH_FILES[key], sha256(graph)) for key, graph in checked.graphs.items()
    }


def write_model(
    out: Path,
    spec: ModelSpec,
    checked: CheckedGraphs,
    weights: Weights | None,
    seen: SeenCrops,
    card: Callable[[ModelSpec], str],
) -> ModelSpec:
    """Writes the whole folder or nothing, and returns the spec with its files' hashes."""
    files = {GRAPH_FILES[precision]: graph for precision, graph in checked.graphs.items()}

    def listed(name: str, content: bytes) -> ModelFile:
        files[name] = content
        return ModelFile(name, sha256(content))

    spec = replace(
        spec,
        format_version=FORMAT_VERSION,
        files=graph_files(checked),
        parity=checked.parity,
        terms=spec.provenance.terms(),
        weights=listed(WEIGHTS_FILE, weights.to_bytes()) if weights else None,
        classifier_layers=weights.classifier_layers if weights else (),
        fingerprints=seen.keep(checked.log) if seen else spec.fingerprints,
    )
    text = card(spec)
    if "int8" in checked.graphs and can_saturate(checked.graphs["int8"]):  # From an older folder.
        text += f"\n{WITHOUT_VNNI}\n"
    files |= {CARD_FILE: text.encode(), SPEC_FILE: document_bytes(spec)}
    write_new_folder(out, files)
    return spec
