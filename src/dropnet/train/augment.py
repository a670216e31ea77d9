"""What cameras do to a crop, applied to a whole batch on its device. All of it preserves hue.

Nothing here waits for the device: a costly change takes a fixed number of random rows.
"""

import math
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from dropnet.train.recipe import Augmentation

_DOWNSCALES = (0.3, 0.45, 0.65)
_MAX_SHARPENING = 2.0
_MAX_GRAIN = 10  # as a standard deviation, of 255
_LOW_LIGHT_GAINS = (0.25, 0.7)
_MAX_COLOUR_NOISE = 9  # likewise, in each channel
_RGB_TO_YCBCR = ((0.299, 0.587, 0.114), (-0.1687, -0.3313, 0.5), (0.5, -0.4187, -0.0813))


def augment(pixels: Tensor, settings: Augmentation) -> Tensor:
    """pixels: float [N, 3, H, W], from 0 to 255. It may be changed in place."""
    for scale in _DOWNSCALES:
        _change_some(pixels, settings.degrade / len(_DOWNSCALES), partial(_downscale, scale=scale))
    _change_some(pixels, settings.sharpen, _sharpen)
    if settings.light or settings.cast:
        pixels = _jitter(pixels, settings.light, settings.cast)
    _change_some(pixels, settings.low_light, _darken)
    _change_some(pixels, settings.degrade, _compress)
    return _erase(pixels, settings.erase) if settings.erase else pixels


def uniform(like: Tensor, low: float | Tensor = -1, high: float | Tensor = 1) -> Tensor:
    """Draws one value for each row of `like`."""
    return low + (high - low) * torch.rand(len(like), device=like.device)


def chosen(like: Tensor, probability: float) -> Tensor:
    return uniform(like, 0, 1) < probability


def per_crop(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def to_ycbcr(pixels: Tensor) -> Tensor:
    return _mix_channels(_colour_matrices(pixels.device)[0], pixels)


def from_ycbcr(pixels: Tensor) -> Tensor:
    return _mix_channels(_colour_matrices(pixels.device)[1], pixels)


def _change_some(pixels: Tensor, fraction: float, change: Callable[[Tensor], Tensor]) -> None:
    if fraction:
        rows = uniform(pixels).argsort()[: math.ceil(fraction * len(pixels))]
        pixels[rows] = change(pixels[rows]).clamp(0, 255)


def _downscale(pixels: Tensor, scale: float) -> Tensor:
    height, width = pixels.shape[2:]
    small = functional.adaptive_avg_pool2d(pixels, (int(scale * height), int(scale * width)))
    return functional.interpolate(small, (height, width), mode="bilinear")


def _sharpen(pixels: Tensor) -> Tensor:
    """Sharpens and adds grain. Resampling smooths every view, so crisp crops would look foreign."""
    detail = pixels - functional.avg_pool2d(pixels, 3, 1, 1, count_include_pad=False)
    grain = per_crop(uniform(pixels, -_MAX_GRAIN, _MAX_GRAIN).relu()) * torch.randn_like(pixels)
    return pixels + per_crop(uniform(pixels, 0, _MAX_SHARPENING)) * detail + grain


def _jitter(pixels: Tensor, brightness_limit: float, colour_limit: float) -> Tensor:
    brightness, contrast = (per_crop(1 + brightness_limit * uniform(pixels)) for _ in range(2))
    channels = torch.stack([1 + colour_limit * uniform(pixels) for _ in "RGB"], dim=1)
    gains = brightness * channels.view(-1, 3, 1, 1)
    mean = pixels.mean(dim=(1, 2, 3), keepdim=True)
    return torch.addcmul(mean * (1 - contrast) * gains, pixels, contrast * gains).clamp_(0, 255)


def _darken(pixels: Tensor) -> Tensor:
    """Darkens each crop, and adds the coloured blotches that a camera makes in poor light."""
    strength = per_crop(uniform(pixels, 0, _MAX_COLOUR_NOISE))
    coarse = torch.randn_like(pixels[:, :, ::4, ::4]) * strength
    blotches = functional.interpolate(coarse, pixels.shape[2:], mode="bilinear")
    return pixels * per_crop(uniform(pixels, *_LOW_LIGHT_GAINS)) + blotches


def _compress(pixels: Tensor) -> Tensor:
    """Adds JPEG's artefacts, by quantising the cosine transform of each block of 8 by 8 pixels."""
    count, _, height, width = pixels.shape
    padded = functional.pad(to_ycbcr(pixels), (0, -width % 8, 0, -height % 8), mode="replicate")
    blocks = padded.reshape(count, 3, -1, 8, padded.shape[3] // 8, 8).transpose(3, 4).flatten(4)
    basis, table = _jpeg_tables(pixels.device)
    steps = table.view(1, 3, 1, 1, 64) * uniform(pixels, 0.2, 1.3).view(count, 1, 1, 1, 1)
    rounded = ((blocks @ basis.T / steps).round() * steps) @ basis
    restored = torch.unflatten(rounded, 4, (8, 8)).transpose(3, 4).reshape(padded.shape)
    return from_ycbcr(restored[:, :, :height, :width])


def _erase(pixels: Tensor, probability: float) -> Tensor:
    """Random erasing: hides a rectangle, as something in front of a person would."""

    def band(length: int) -> Tensor:
        places = torch.linspace(-1, 1, length, device=pixels.device)
        return (places - uniform(pixels)[:, None]).abs() < uniform(pixels, 0.15, 0.45)[:, None]

    rows = band(pixels.shape[2]) & chosen(pixels, probability)[:, None]
    return pixels.masked_fill_(rows[:, None, :, None] & band(pixels.shape[3])[:, None, None], 127)


def _mix_channels(matrix: Tensor, pixels: Tensor) -> Tensor:
    columns = matrix.T.reshape(3, 1, 3, 1, 1)
    mixed = pixels[:, :1] * columns[0]
    return mixed.addcmul_(pixels[:, 1:2], columns[1]).addcmul_(pixels[:, 2:], columns[2])


@cache
def _colour_matrices(device: torch.device) -> tuple[Tensor, Tensor]:
    matrix = torch.tensor(_RGB_TO_YCBCR)
    return matrix.to(device), matrix.inverse().to(device)


@cache
def _jpeg_tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the transform's basis [64, 64], and steps [3, 64] close to the standard tables."""
    index = torch.arange(8.0)
    cosines = torch.cos((2 * index + 1) * index[:, None] * math.pi / 16) / 2
    cosines[0] /= math.sqrt(2)
    frequency = (index[:, None] + index).flatten()
    luma, chroma = 10 + 7 * frequency, (17 + 20 * frequency).clamp(max=99)
    return torch.kron(cosines, cosines).to(device), torch.stack([luma, chroma, chroma]).to(device)
