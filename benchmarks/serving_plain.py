"""The baseline of serving.py: the service that BentoML's guide leads to, around the FP32 file."""

import os

import bentoml
import onnxruntime
from PIL import Image

from dropnet.images import load_crop
from dropnet.model_folder import ModelFolder


@bentoml.service
class Plain:
    def __init__(self) -> None:
        self.model = ModelFolder.open(os.environ["BENCHMARK_MODEL"])
        options = onnxruntime.SessionOptions()
        # Spinning threads would take the cores from the server, and flatter the comparison.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(
            self.model.graph("fp32"), options, providers=["CPUExecutionProvider"]
        )
        self.input = self.session.get_inputs()[0].name

    @bentoml.api
    def predict(self, image: Image.Image) -> dict:
        crop = load_crop(image, self.model.spec.input_size)
        scores = self.session.run(None, {self.input: crop[None]})[0][0].tolist()
        return {"results": [{"scores": dict(zip(self.model.spec.attributes, scores, strict=True))}]}
