"""Exports a run as a shipped model: small enough for the wheel, and with its fingerprints.

    python train/ship.py RUN models/NAME

The graph's largest kernels are rounded to FP16 before the parity checks, and stored so. The weights
to fine-tune from are stored in 8 bits, which changes no score, since only fine-tuning reads them.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
import torch
from msgspec.structs import replace
from onnx import TensorProto, helper, numpy_helper

from dropnet.export.job import export_run
from dropnet.files import sha256, write_atomically
from dropnet.model.spec import ModelFile, document_bytes
from dropnet.model.weights import SCALE_SUFFIX, Weights
from dropnet.model_folder import SPEC_FILE, ModelFolder
from dropnet.scoring.seen_crops import SeenCrops
from dropnet.train.network import DropNet

LEAST_VALUES = 40_000  # The smaller, early layers suffer more from 8 bits, and save little.
# These follow a ReLU, so equalisation has only scaled their input, and not shifted it.
ROUNDED = ("conv_head.weight", "pw_proj.conv.weight")
WITHOUT_SHORTCUT = "backbone.blocks.3.0."  # All that follows this block passes through its errors.


def large_kernels(model: onnx.ModelProto) -> Iterator[tuple[TensorProto, np.ndarray]]:
    for tensor in model.graph.initializer:
        if tensor.name.endswith(ROUNDED):
            yield tensor, numpy_helper.to_array(tensor)


@torch.no_grad()
def round_kernels(model: onnx.ModelProto, network: DropNet) -> None:
    """The graph's kernels are the network's, with scaled channels, so both change by one ratio."""
    for tensor, exact in large_kernels(model):
        rounded = exact.astype(np.float16).astype(np.float32)
        ratios = np.divide(rounded, exact, out=np.ones_like(exact), where=exact != 0)
        network.get_parameter(tensor.name).mul_(torch.from_numpy(ratios))
        tensor.CopyFrom(numpy_helper.from_array(rounded, tensor.name))


def in_16_bits(graph: bytes) -> bytes:
    """Each rounded kernel is stored in FP16, and cast back when the graph is loaded."""
    model = onnx.load_from_string(graph)
    for tensor, values in large_kernels(model):
        assert (values.astype(np.float16) == values).all()
        name, stored = tensor.name, f"{tensor.name}.fp16"
        model.graph.node.insert(0, helper.make_node("Cast", [stored], [name], to=TensorProto.FLOAT))
        tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float16), stored))
    return model.SerializeToString()


def in_8_bits(weights: Weights) -> bytes:
    stored = safetensors.numpy.load(weights.to_bytes())
    kept = (WITHOUT_SHORTCUT, *weights.classifier_layers)
    for name, values in weights.tensors.items():
        if values.size >= LEAST_VALUES and not name.startswith(kept):
            inputs = tuple(range(1, values.ndim))
            scales = np.abs(values).max(inputs, keepdims=True).astype(np.float32).clip(1e-12) / 127
            stored[name] = np.rint(values / scales).astype(np.int8)
            stored[name + SCALE_SUFFIX] = scales
    return safetensors.numpy.save(stored, {"attributes": json.dumps(weights.attributes)})


def ship(run: Path, out: Path) -> None:
    def written(file: ModelFile, content: bytes) -> ModelFile:
        write_atomically(out / file.name, content)
        return replace(file, sha256=sha256(content))

    spec = export_run(run, out, print, round_kernels)
    model = ModelFolder.open(out)
    spec = replace(
        spec,
        files=spec.files | {"fp32": written(spec.files["fp32"], in_16_bits(model.graph("fp32")))},
        weights=written(spec.weights, in_8_bits(model.weights())),
        fingerprints=written(spec.fingerprints, SeenCrops.of(model).to_bytes()),
    )
    write_atomically(out / SPEC_FILE, document_bytes(spec))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    ship(*map(Path, sys.argv[1:]))
