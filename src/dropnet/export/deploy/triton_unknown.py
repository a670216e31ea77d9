"""Says which attributes a crop cannot show, by the rule of `dropnet tag`.

Triton's Python backend runs this as `model.py`, where dropnet is not installed.
"""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as triton  # type: ignore[import-not-found]


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        parameters = json.loads(arguments["model_config"])["parameters"]
        self._rule = {key: json.loads(value["string_value"]) for key, value in parameters.items()}

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        rule, scores = self._rule, triton.get_input_tensor_by_name(request, "scores").as_numpy()
        best = scores[:, rule["crop_columns"]].max(axis=1, keepdims=True).astype(np.float64)
        is_crop = best.round(rule["decimals"]) >= rule["crop_threshold"]
        may_be_unknown = np.isin(np.arange(scores.shape[1]), rule["may_be_unknown"])
        unknown = (scores == 0) & may_be_unknown & is_crop
        return triton.InferenceResponse([triton.Tensor("unknown", unknown)])
