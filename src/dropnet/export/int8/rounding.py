"""Rounds convolution weights to integers so that the errors cancel on real crops.

Neighbouring inputs are correlated, so the error from rounding one weight can be made up by those
not yet rounded (GPTQ, Frantar et al. 2023). What is left of the mean error goes into the bias
(bias correction). Pairs of weights are kept so small that no CPU's fast kernels saturate.
"""

from typing import Any

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view

from dropnet.arrays import Crops, Floats
from dropnet.export.graph_edit import GraphIndex, node_settings, tensor_values
from dropnet.export.int8.packing import with_one_pixel_scale
from dropnet.runners.saturation import MOST_OF_A_PAIR, pair_sums

_LEVELS = 127
_DAMPING = 0.01
_MOST_PATCHES = 4096  # of each batch
_BLOCK = 64


def with_rounded_weights(
    model: onnx.ModelProto, crops: Crops
) -> tuple[onnx.ModelProto, dict[str, Floats]]:
    """A copy whose weights are still floats and lie on an 8-bit grid, and each kernel's scales."""
    model = with_one_pixel_scale(model)
    index = GraphIndex(model)
    layers = list(filter(index.owns_weights, model.graph.node))
    shapes = [tuple(index.initializers[layer.input[1]].dims) for layer in layers]
    moments = [_Moments() for _ in layers]
    for batch in tensor_values(model, list({layer.input[0] for layer in layers}), crops):
        for layer, shape, moment in zip(layers, shapes, moments, strict=True):
            moment.add(_patches(batch[layer.input[0]], layer, shape))
    scales = {}
    for layer, shape, moment in zip(layers, shapes, moments, strict=True):
        mean, covariance = moment.mean_and_covariance()
        kernel = index.get(layer.input[1])
        peaks = np.abs(kernel).max(axis=(1, 2, 3)).clip(min=1e-30)
        own = np.maximum(peaks / _LEVELS, pair_sums(kernel) / MOST_OF_A_PAIR)
        scales[layer.input[1]], steps = own, own.reshape(len(mean), -1, 1)
        weights = kernel.reshape(len(mean), -1, mean.shape[1])
        rounded = _round(weights / steps, covariance, shape) * steps
        drift = _mean_error(weights - rounded, mean)
        index.set(layer.input[1], rounded.reshape(shape))
        index.set(layer.input[2], index.get(layer.input[2]) + drift)
    return model, scales


def _mean_error(errors: Floats, mean: Floats) -> Floats:
    """What the weights' errors take from each output channel, on the mean input."""
    return (errors @ mean[:, :, None]).ravel()


class _Moments:
    def __init__(self) -> None:
        self.count = 0
        self.total: Floats = np.zeros(1)
        self.products: Floats = np.zeros(1)

    def add(self, patches: Floats) -> None:
        self.count += patches.shape[1]
        self.total = self.total + patches.sum(axis=1, dtype=np.float64)
        self.products = self.products + patches.transpose(0, 2, 1) @ patches

    def mean_and_covariance(self) -> tuple[Floats, Floats]:
        mean = self.total / self.count
        return mean, self.products / self.count - mean[:, :, None] * mean[:, None, :]


def _patches(values: Floats, layer: onnx.NodeProto, shape: tuple[int, ...]) -> Floats:
    """What the kernel sees at each place: [groups, places, weights of one output channel]."""
    settings = node_settings(layer)
    top, left, bottom, right = settings.get("pads", (0, 0, 0, 0))
    (down, across), gaps = settings.get("strides", (1, 1)), settings.get("dilations", (1, 1))
    reach = [(side - 1) * gap + 1 for side, gap in zip(shape[2:], gaps, strict=True)]
    padded = np.pad(values, ((0, 0), (0, 0), (top, bottom), (left, right)))
    windows = sliding_window_view(padded, tuple(reach), axis=(2, 3))
    windows = windows[:, :, ::down, ::across, :: gaps[0], :: gaps[1]].transpose(0, 2, 3, 1, 4, 5)
    places = np.random.default_rng(0).permutation(np.prod(windows.shape[:3]))[:_MOST_PATCHES]
    patches: Floats = windows[np.unravel_index(places, windows.shape[:3])]
    return patches.reshape(len(places), -1, np.prod(shape[1:])).transpose(1, 0, 2)


def _round(wanted: Floats, covariance: Floats, shape: tuple[int, ...]) -> Floats:
    """wanted: [groups, outputs, inputs]. covariance: [groups, inputs, inputs]."""
    inputs, levels = wanted.shape[2], wanted.astype(np.float64)
    damping = _DAMPING * np.trace(covariance, axis1=1, axis2=2) / inputs + 1e-9
    inverse = np.linalg.inv(covariance + damping[:, None, None] * np.eye(inputs))
    factor = np.linalg.cholesky(inverse).transpose(0, 2, 1)
    errors = np.zeros_like(levels)
    for start in range(0, inputs, _BLOCK):
        block = slice(start, start + _BLOCK)
        levels[:, :, block] -= errors[:, :, :start] @ factor[:, :start, block]
        for i in range(inputs)[block]:
            best = levels[:, :, i] - (errors[:, :, start:i] @ factor[:, start:i, i, None])[..., 0]
            levels[:, :, i] = best.round().clip(*_limits(levels, i, shape))
            errors[:, :, i] = (best - levels[:, :, i]) / factor[:, i, i, None]
    rounded: Floats = levels
    return rounded


def _limits(levels: Floats, at: int, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """The least and the most that a weight of such a kernel may be, beside those before it."""
    _, channels, height, width = shape
    if channels > 1 and channels % 2:
        return -MOST_OF_A_PAIR // 2, MOST_OF_A_PAIR // 2
    is_second = at // (height * width) % 2
    partner = levels[:, :, at - height * width] if is_second else 0
    least, most = -MOST_OF_A_PAIR - partner, MOST_OF_A_PAIR - partner
    return np.maximum(least, -_LEVELS), np.minimum(most, _LEVELS)
