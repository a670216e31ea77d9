"""Runs an ONNX graph with ONNX Runtime."""

from typing import Any, cast

import onnxruntime

from dropnet.arrays import Crops, Scores
from dropnet.errors import DropnetError

# For programs that imported onnxruntime before dropnet could set its switch.
onnxruntime.disable_telemetry_events()


def session_options() -> Any:
    options = onnxruntime.SessionOptions()
    # Callers run batches side by side, which scales better than threads within a small network.
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    # On x86 without VNNI, the fastest INT8 kernels saturate. This picks exact ones there.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return options


class CpuRunner:
    device = "cpu"

    def __init__(self, graph: bytes, precision: str) -> None:
        self.precision = precision
        try:
            self._session = onnxruntime.InferenceSession(
                graph, session_options(), providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise DropnetError(f"ONNX Runtime cannot load the {precision} file: {error}") from error
        self._input = self._session.get_inputs()[0].name

    def __call__(self, crops: Crops) -> Scores:
        return cast(Scores, self._session.run(None, {self._input: crops})[0])
