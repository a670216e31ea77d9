"""Tells whether a graph's INT8 weights can overflow the fast kernels of x86 without VNNI.

Those multiply bytes up to 255 by the weights of two neighbouring input channels, and add each such
pair of products in 16 bits.
"""

import numpy as np
from numpy.typing import NDArray

from dropnet.runners.onnx_outline import outline

MOST_OF_A_PAIR = (2**15 - 1) // 255
_INT8 = 3  # ONNX's number for the type


def can_saturate(graph: bytes) -> bool:
    tensors = outline(graph).graph.initializer
    weights = (t for t in tensors if t.data_type == _INT8 and len(t.dims) > 1)
    return any(
        not t.raw_data or _overflows(np.frombuffer(t.raw_data, np.int8).reshape(t.dims))
        for t in weights
    )


def pair_sums(weights: NDArray[np.generic]) -> NDArray[np.float32]:
    """The largest sum of each output's pairs, for a kernel [outputs, inputs, ...]."""
    values = weights.astype(np.float32).reshape(*weights.shape[:2], -1)
    if values.shape[1] == 1:  # A depthwise kernel adds in 32 bits.
        return np.zeros(len(values), np.float32)
    # With an odd number of inputs, any two weights may meet.
    sums = 2 * values if values.shape[1] % 2 else values[:, ::2] + values[:, 1::2]
    return np.asarray(np.abs(sums).max(axis=(1, 2)))


def _overflows(weights: NDArray[np.int8]) -> bool:
    return bool(pair_sums(weights.T if weights.ndim == 2 else weights).max() > MOST_OF_A_PAIR)
