"""Makes a graph also return the features that its classifier reads."""

from typing import Any

from dropnet.errors import DropnetError
from dropnet.runners.onnx_outline import outline

_CLASSIFIERS = ("Gemm", "MatMul", "QGemm", "Conv")


def with_features(graph: bytes) -> bytes:
    """The graph with the classifier's input as a further output."""
    model = outline(graph)
    model.graph.output.add(name=_classifier_input(model.graph))
    return bytes(model.SerializeToString())


def features_tensor(graph: bytes) -> str:
    """The name of the tensor that the classifier reads."""
    return _classifier_input(outline(graph).graph)


def _classifier_input(graph: Any) -> str:
    """Walks back from the scores, along each node's first input, to a layer with weights."""
    producers = {name: node for node in graph.node for name in node.output}
    tensor = graph.output[0].name
    while (node := producers.pop(tensor, None)) is not None and node.input:
        tensor = node.input[0]
        if node.op_type in _CLASSIFIERS:
            return str(tensor)
    raise DropnetError("The model's graph ends in no linear classifier, so it has no embedding.")
