"""The large models' INT8 graph, on one layer of a transformer."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from support import ROOT

GRAPH = """
<ir_version: 9, opset_import: ["": 18]>
block (float[N, 6, 64] tokens) => (float[N, 6, 64] hidden, float[N, 6, 64] pooled) {
    inputs = Identity(tokens)
    hidden = MatMul(inputs, first)
    normed = LayerNormalization(hidden, "backbone.norm.weight")
    pooled = MatMul(normed, last)
}
"""


def test_a_huge_token_spoils_no_other_and_the_pooling_stays_in_float(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "train")
    from large.int8 import LAST_NORM, with_int8_products

    rng, model = np.random.default_rng(0), onnx.parser.parse_model(GRAPH)
    first, last = rng.normal(size=(2, 64, 64)).astype(np.float32)
    weights = {"first": first, "last": last, LAST_NORM: np.ones(64, np.float32)}
    model.graph.initializer.extend(map(numpy_helper.from_array, weights.values(), weights))
    int8 = with_int8_products(model)
    assert {"last"} == {"first", "last"} & {tensor.name for tensor in int8.graph.initializer}

    tokens = rng.normal(size=(3, 6, 64)).astype(np.float32)
    tokens[0, 0] *= 1000
    tokens[1, 0] = 0
    session = onnxruntime.InferenceSession(int8.SerializeToString())
    [hidden], expected = session.run(["hidden"], {"tokens": tokens}), tokens @ first
    errors, sizes = (np.linalg.norm(each, axis=2) for each in (hidden - expected, expected))
    assert (errors <= 0.03 * sizes).all()
