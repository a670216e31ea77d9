"""Stores the large matrices of a model's weights.safetensors in 8 bits, to keep the wheel small.

    python train/shrink_weights.py models/NAME

Only fine-tuning reads that file, so the model's scores do not change.
"""

import json
import sys

import numpy as np
import safetensors.numpy
from msgspec.structs import replace

from dropnet.files import sha256, write_atomically
from dropnet.model.spec import document_bytes
from dropnet.model.weights import SCALE_SUFFIX
from dropnet.model_folder import SPEC_FILE, ModelFolder

LEAST_VALUES = 40_000  # The smaller, early layers suffer more from rounding, and save little.
WITHOUT_SHORTCUT = "backbone.blocks.3.0."  # All that follows this block passes through its errors.


def shrink(model: ModelFolder) -> None:
    weights = model.weights()
    stored = safetensors.numpy.load(weights.to_bytes())
    kept = (WITHOUT_SHORTCUT, *weights.classifier_layers)
    for name, values in weights.tensors.items():
        if values.size >= LEAST_VALUES and not name.startswith(kept):
            inputs = tuple(range(1, values.ndim))
            scales = np.abs(values).max(inputs, keepdims=True).astype(np.float32).clip(1e-12) / 127
            stored[name] = np.rint(values / scales).astype(np.int8)
            stored[name + SCALE_SUFFIX] = scales
    content = safetensors.numpy.save(stored, {"attributes": json.dumps(weights.attributes)})
    file = replace(model.spec.weights, sha256=sha256(content))
    write_atomically(model.path / file.name, content)
    write_atomically(model.path / SPEC_FILE, document_bytes(replace(model.spec, weights=file)))


if __name__ == "__main__":
    shrink(ModelFolder.open(sys.argv[1]))
