"""A model folder's weights, from which it can be fine-tuned."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from dropnet.model_folder import ModelFolder
from dropnet.scoring.calibration import Calibration

# A tensor in 8 bits is followed by one of this suffix, with a factor for each output channel.
SCALE_SUFFIX = ".int8_scale"


@dataclass(frozen=True)
class Weights:
    """A DropNet's state dict. Its classifier lacks the attributes that `extend` has added."""

    tensors: Mapping[str, NDArray[Any]]
    attributes: Sequence[str]  # the classifier's, in order
    classifier_layers: tuple[str, ...]  # Some backbones average two.

    @classmethod
    def of(cls, model: ModelFolder) -> "Weights":
        """Raises `DropnetError` if the model has none."""
        tensors = safetensors.numpy.load(model.weights())
        assert model.spec.weights
        for name in [name for name in tensors if name.endswith(SCALE_SUFFIX)]:
            scaled = name.removesuffix(SCALE_SUFFIX)
            tensors[scaled] = tensors[scaled] * tensors.pop(name)
        with safetensors.safe_open(model.path / model.spec.weights.name, "numpy") as file:
            attributes = json.loads(file.metadata()["attributes"])
        return cls(tensors, attributes, model.spec.classifier_layers)

    def calibrated(self, attributes: Sequence[str], calibration: Calibration) -> "Weights":
        """Folds a calibration of these attributes into the classifier."""
        rows = [attributes.index(name) for name in self.attributes]
        slopes, offsets = np.array([calibration.slopes, calibration.offsets], np.float32)[:, rows]
        tensors = dict(self.tensors)
        for layer in self.classifier_layers:
            tensors[f"{layer}.weight"] = (tensors[f"{layer}.weight"].T * slopes).T
            tensors[f"{layer}.bias"] = tensors[f"{layer}.bias"] * slopes + offsets
        return Weights(tensors, self.attributes, self.classifier_layers)

    def to_bytes(self) -> bytes:
        """Matrices and kernels are stored in FP16. Batch statistics need FP32's range."""
        stored = {
            name: np.array(
                values,
                np.float16 if values.ndim > 1 and values.dtype.kind == "f" else None,
                order="C",
            )
            for name, values in self.tensors.items()
        }
        return safetensors.numpy.save(stored, {"attributes": json.dumps(list(self.attributes))})
