"""A model folder's weights, from which it can be fine-tuned."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

# A tensor in 8 bits is followed by one of this suffix, with a factor for each output channel.
SCALE_SUFFIX = ".int8_scale"


@dataclass(frozen=True)
class Weights:
    """A DropNet's state dict. Its classifier lacks the attributes that `extend` has added."""

    tensors: Mapping[str, NDArray[Any]]
    attributes: Sequence[str]  # the classifier's, in order
    classifier_layers: tuple[str, ...]  # Some backbones average two.

    @classmethod
    def from_bytes(cls, content: bytes, classifier_layers: tuple[str, ...]) -> "Weights":
        tensors = safetensors.numpy.load(content)
        for name in [name for name in tensors if name.endswith(SCALE_SUFFIX)]:
            scaled = name.removesuffix(SCALE_SUFFIX)
            tensors[scaled] = tensors[scaled] * tensors.pop(name)
        # safetensors gives the metadata only of a file. The header follows its own length.
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        return cls(tensors, json.loads(header["__metadata__"]["attributes"]), classifier_layers)

    def calibrated(
        self, attributes: Sequence[str], slopes: Sequence[float], offsets: Sequence[float]
    ) -> "Weights":
        """Folds the Platt scaling of these attributes into the classifier."""
        rows = [attributes.index(name) for name in self.attributes]
        scale, shift = np.array([slopes, offsets], np.float32)[:, rows]
        tensors = dict(self.tensors)
        for layer in self.classifier_layers:
            tensors[f"{layer}.weight"] = (tensors[f"{layer}.weight"].T * scale).T
            tensors[f"{layer}.bias"] = tensors[f"{layer}.bias"] * scale + shift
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
