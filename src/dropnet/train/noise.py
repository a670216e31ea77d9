"""Noise inside the network while it trains.

A network that has learned to ignore it also ignores the rounding of INT8, and memorises less.
"""

import torch
from torch import Tensor, nn

_DRAWS = 8
_MOST_PLACES = 144  # On larger feature maps the noise costs much time, and averages out anyway.


def add_training_noise(network: nn.Module, strength: float) -> None:
    """Adds noise of `strength` standard deviations ahead of each batch normalisation."""

    def disturb(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
        [values] = inputs
        if not layer.training or values[0, 0].numel() > _MOST_PLACES:
            return None
        assert isinstance(layer.running_var, Tensor)
        spread = strength * layer.running_var.sqrt()
        crops, channels, height, width = values.shape
        # Random numbers are slow on a CPU, so crops share a few draws, in channels-last order.
        draws = torch.randn(_DRAWS, height, width, channels, device=values.device) * spread
        noise = draws.to(values.dtype).repeat(-(-crops // _DRAWS), 1, 1, 1)[:crops]
        return values + noise.permute(0, 3, 1, 2)

    for layer in network.modules():
        if strength and isinstance(layer, nn.BatchNorm2d):
            layer.register_forward_pre_hook(disturb)
