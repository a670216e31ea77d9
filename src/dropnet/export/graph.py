"""The FP32 ONNX graph: uint8 [N, H, W, 3] RGB in, calibrated probabilities [N, A] out."""

import logging
import warnings
from typing import Any

import onnx
import onnxscript  # noqa: F401 (torch.onnx needs it, and would say so only halfway through)
import torch
from torch import Tensor, nn

from dropnet.arrays import InputSize
from dropnet.errors import DropnetError
from dropnet.scoring.calibration import Calibration
from dropnet.train.network import DropNet

OPSET = 18


class _Graph(nn.Module):
    """Normalisation, the backbone, Platt scaling and the sigmoid, arranged for export."""

    mean: Tensor
    std: Tensor
    slopes: Tensor
    offsets: Tensor

    def __init__(self, network: DropNet, calibration: Calibration, size: InputSize) -> None:
        super().__init__()
        self.backbone = network.backbone
        # A row long: broadcast three values at a time, they would take 40% of INT8's time.
        self.register_buffer("mean", network.mean.flatten().repeat(size.width, 1))
        self.register_buffer("std", network.std.flatten().repeat(size.width, 1))
        self.register_buffer("slopes", torch.tensor(calibration.slopes))
        self.register_buffer("offsets", torch.tensor(calibration.offsets))
        self.eval()

    def forward(self, crops: Tensor) -> Tensor:
        # In channels-last order, pooling is exported as a long chain of index arithmetic.
        pixels = ((crops.float() - self.mean) / self.std).permute(0, 3, 1, 2).contiguous()
        return torch.sigmoid(self.backbone(pixels) * self.slopes + self.offsets)


def to_onnx(network: DropNet, calibration: Calibration, size: InputSize) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            program = torch.onnx.export(
                _Graph(network, calibration, size),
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
