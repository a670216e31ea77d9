"""The FP32 ONNX graph: uint8 [N, H, W, 3] RGB in, calibrated probabilities [N, A] out."""

import logging
import warnings
from typing import Any

import onnx
import onnxscript  # noqa: F401 (torch.onnx needs it, and would say so only halfway through)
import torch
from torch import Tensor, nn

from dropnet.arrays import Crops, Scores
from dropnet.calibration import Calibration
from dropnet.errors import DropnetError
from dropnet.spec import InputSize
from dropnet.train.network import DropNet, as_pixels

OPSET = 18


class Scorer(nn.Module):
    """All that the graph computes, in PyTorch."""

    slopes: Tensor
    offsets: Tensor

    def __init__(self, network: DropNet, calibration: Calibration) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("slopes", torch.tensor(calibration.slopes))
        self.register_buffer("offsets", torch.tensor(calibration.offsets))
        self.eval()

    def forward(self, crops: Tensor) -> Tensor:
        # In channels-last order, pooling is exported as a long chain of index arithmetic.
        logits = self.network(as_pixels(crops).contiguous())
        return torch.sigmoid(logits * self.slopes + self.offsets)

    @torch.no_grad()
    def score(self, crops: Crops) -> Scores:
        return self.forward(torch.from_numpy(crops)).numpy()


def to_onnx(scorer: Scorer, size: InputSize) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            program = torch.onnx.export(
                scorer,
                (torch.zeros(2, size.height, size.width, 3, dtype=torch.uint8),),
                input_names=["crops"],
                output_names=["scores"],
                dynamic_shapes=({0: torch.export.Dim("N")},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise DropnetError(f"PyTorch cannot export this backbone to ONNX: {error}") from error
    assert program
    model: onnx.ModelProto = program.model_proto
    # The exporter's notes hold stack traces, with the paths of this machine.
    graph = model.graph
    parts: list[Any] = [model, graph, *graph.node, *graph.initializer, *graph.input, *graph.output]
    for part in parts:
        del part.metadata_props[:]
    del graph.value_info[:]
    return model
