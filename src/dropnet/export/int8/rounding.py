"""Rounds convolution weights to integers so that the errors cancel on real crops.

Neighbouring inputs are correlated, so the error from rounding one weight can be made up by those
not yet rounded (GPTQ, Frantar et al. 2023). What is left of the mean error goes into the bias
(bias correction).
"""

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view

from dropnet.arrays import Crops, Floats
from dropnet.export.graph_edit import GraphIndex, node_settings, tensor_values
from dropnet.export.int8.packing import with_one_pixel_scale

_LEVELS = {7: 64, 8: 127}  # The largest integer that ONNX Runtime's quantiser gives, by bits.
_DAMPING = 0.01
_MOST_PATCHES = 4096  # of each batch
_BLOCK = 64


def with_rounded_weights(model: onnx.ModelProto, crops: Crops, bits: int) -> onnx.ModelProto:
    """A copy whose weights are still floats, and lie on their channel's integer grid."""
    model = with_one_pixel_scale(model)
    index = GraphIndex(model)
    layers = list(filter(index.owns_weights, model.graph.node))
    shapes = [tuple(index.initializers[layer.input[1]].dims) for layer in layers]
    moments = [_Moments() for _ in layers]
    for batch in tensor_values(model, list({layer.input[0] for layer in layers}), crops):
        for layer, shape, moment in zip(layers, shapes, moments, strict=True):
            moment.add(_patches(batch[layer.input[0]], layer, shape))
    for layer, shape, moment in zip(layers, shapes, moments, strict=True):
        mean, covariance = moment.mean_and_covariance()
        weights = index.get(layer.input[1]).reshape(len(mean), -1, mean.shape[1])
        rounded = _round(weights, covariance, _LEVELS[bits])
        drift = _mean_error(weights - rounded, mean)
        index.set(layer.input[1], rounded.reshape(shape))
        index.set(layer.input[2], index.get(layer.input[2]) + drift)
    return model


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


def _round(weights: Floats, covariance: Floats, most: int) -> Floats:
    """weights: [groups, outputs, inputs]. covariance: [groups, inputs, inputs]."""
    inputs = weights.shape[2]
    scales = np.abs(weights).max(axis=2, keepdims=True).clip(min=1e-30) / most
    levels = (weights / scales).astype(np.float64)
    # The largest weight stays where it is, so that the quantiser finds the same grid.
    pinned = np.where(np.abs(levels) > most - 1e-3, levels.round(), np.nan)
    damping = _DAMPING * np.trace(covariance, axis1=1, axis2=2) / inputs + 1e-9
    inverse = np.linalg.inv(covariance + damping[:, None, None] * np.eye(inputs))
    factor = np.linalg.cholesky(inverse).transpose(0, 2, 1)
    errors = np.zeros_like(levels)
    for start in range(0, inputs, _BLOCK):
        block = slice(start, start + _BLOCK)
        levels[:, :, block] -= errors[:, :, :start] @ factor[:, :start, block]
        for i in range(inputs)[block]:
            wanted = levels[:, :, i] - (errors[:, :, start:i] @ factor[:, start:i, i, None])[..., 0]
            nearest = wanted.round().clip(-most, most)
            levels[:, :, i] = np.where(np.isnan(pinned[:, :, i]), nearest, pinned[:, :, i])
            errors[:, :, i] = (wanted - levels[:, :, i]) / factor[:, i, i, None]
    rounded: Floats = levels * scales
    return rounded
