"""A backend in place of Triton's `onnxruntime` and `tensorrt`, which its wheel lacks.

It runs the model's file with ONNX Runtime. The stand-in GPU's engines are ONNX graphs too.
"""

from pathlib import Path

import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        folder = Path(arguments["model_repository"], arguments["model_version"])
        self.session = onnxruntime.InferenceSession(min(folder.glob("model.*")).read_bytes())

    def execute(self, requests):
        feeds = ({given.name(): given.as_numpy() for given in r.inputs()} for r in requests)
        scores = (triton.Tensor("scores", self.session.run(None, feed)[0]) for feed in feeds)
        return [triton.InferenceResponse([each]) for each in scores]
