"""Reads features from a model's graph, and adds heads that read the same features.

The classifier's input has lost much of what the model was not trained to tell, and where in the
crop it was. So the heads also read the last feature map before the final downsampling, averaged
over horizontal stripes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from dropnet.arrays import Crops, Floats, Rows
from dropnet.export.graph_edit import final_sigmoid, node_settings, tensor_values
from dropnet.export.row_file import RowFile
from dropnet.runners.features import features_tensor
from dropnet.scoring.linear_probe import Heads

_STRIPES = 4


@dataclass(frozen=True)
class Features:
    """Where the heads' features are. The places are the same in each precision's graph."""

    prefix: str  # of the new nodes' names
    downsampling: str | None  # The name of the convolution that reads the feature map.
    map_size: tuple[int, ...]  # its height and width

    @classmethod
    def of(cls, fp32: bytes, crop: Crops) -> "Features":
        model = onnx.load_from_string(fp32)
        prefix = f"extension{len(model.graph.node)}"
        convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
        strided = [n for n in convolutions[1:] if max(node_settings(n).get("strides", [1])) > 1]
        if not strided:  # as in a vision transformer
            return cls(prefix, None, ())
        [values] = next(tensor_values(model, strided[-1].input[:1], crop)).values()
        return cls(prefix, strided[-1].name, values.shape[2:])

    def new_blocks(self) -> list[RowFile]:
        """An empty file for each block of features [N, D_i]."""
        return [RowFile() for _ in range(2 if self.downsampling else 1)]

    def extract(self, graph: bytes, crops: Rows, blocks: Sequence[RowFile]) -> Floats:
        """Appends the crops' features to the blocks, and returns the model's own logits."""
        model, names = self._with_features(graph)
        own, logits = final_sigmoid(model).input[0], []
        for batch in tensor_values(model, [*names, own], crops):
            for block, name in zip(blocks, names, strict=True):
                block.append(batch[name])
            logits.append(batch[own].copy())  # The original would pin ONNX Runtime's memory.
        return np.concatenate(logits)

    def with_heads(self, graph: bytes, heads: Heads) -> bytes:
        """The graph, with the heads' scores after its own. Its own nodes stay as they are."""
        model, blocks = self._with_features(graph)
        parameters = [f"{self.prefix}.weight", f"{self.prefix}.bias"]
        values = heads.weights.astype(np.float32), heads.biases.astype(np.float32)
        model.graph.initializer.extend(map(numpy_helper.from_array, values, parameters))
        features = self._add(model, "Concat", blocks, axis=1)
        logits = self._add(model, "Gemm", [features, *parameters])
        joined = self._add(model, "Concat", [final_sigmoid(model).input[0], logits], axis=1)
        final_sigmoid(model).input[0] = joined
        model.graph.output[0].type.tensor_type.shape.dim[1].dim_value += len(heads.biases)
        content: bytes = model.SerializeToString()
        return content

    def _with_features(self, graph: bytes) -> tuple[onnx.ModelProto, list[str]]:
        model, tensors = onnx.load_from_string(graph), [features_tensor(graph)]
        if self.downsampling:
            reader = next(node for node in model.graph.node if node.name == self.downsampling)
            height, width = self.map_size
            stripes = min(_STRIPES, height)
            step = height // stripes
            window = {"kernel_shape": (height - (stripes - 1) * step, width), "strides": (step, 1)}
            tensors.append(self._add(model, "AveragePool", reader.input[:1], **window))
        return model, [self._add(model, "Flatten", [tensor]) for tensor in tensors]

    def _add(self, model: onnx.ModelProto, kind: str, inputs: list[str], **settings: Any) -> str:
        """Inserts a node just ahead of the sigmoid, and returns the name of its output."""
        name = f"{self.prefix}.{kind}.{len(model.graph.node)}"
        place = list(model.graph.node).index(final_sigmoid(model))
        model.graph.node.insert(place, helper.make_node(kind, inputs, [name], name, **settings))
        return name
