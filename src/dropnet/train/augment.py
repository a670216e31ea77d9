"""Random changes to a whole batch at once, on its device. Each keeps a colour its name."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from dropnet.train.recipe import Augmentation

_REFRAMING = 2.5  # times the usual zoom and sideways shift: a very tight box, or a very loose one
_MOST_SHARPENING = 2.5
_MOST_GRAIN = 14  # as a standard deviation, of 255
_DUSK_GAINS = (0.25, 0.7)
_MOST_BLOTCHING = 9  # likewise, in each colour


def augment(pixels: Tensor, settings: Augmentation) -> Tensor:
    """pixels: float [N, 3, H, W], from 0 to 255."""
    pixels = _move(pixels, settings)
    if settings.light:
        pixels = _relight(pixels, settings.light)
    if settings.cast:
        gains = torch.stack([1 + _spread(pixels, settings.cast) for _ in "RGB"], dim=1)
        pixels = (pixels * gains.view(-1, 3, 1, 1)).clamp(0, 255)
    if settings.roughen:
        pixels = _roughen(pixels, settings.roughen)
    if settings.dusk:
        pixels = _darken(pixels, settings.dusk)
    if settings.erase:
        pixels = _erase(pixels, settings.erase)
    return pixels


def _spread(pixels: Tensor, limit: float) -> Tensor:
    """One value from -limit to limit for each crop."""
    return (torch.rand(len(pixels), device=pixels.device) * 2 - 1) * limit


def _chosen(pixels: Tensor, share: float) -> Tensor:
    return _spread(pixels, 1).abs() < share


def _rows(pixels: Tensor, share: float) -> Tensor:
    return torch.randperm(len(pixels), device=pixels.device)[: math.ceil(share * len(pixels))]


def _move(pixels: Tensor, settings: Augmentation) -> Tensor:
    _, _, height, width = pixels.shape
    reach = 1.0 + (_REFRAMING - 1) * _chosen(pixels, settings.reframe) if settings.reframe else 1.0
    scale = (1 + _spread(pixels, settings.zoom)) ** reach
    x_scale = scale * (1 + _spread(pixels, settings.zoom / 2)) ** (2 * reach - 1)
    if settings.mirror:
        x_scale = torch.where(_spread(pixels, 1) < 0, -x_scale, x_scale)
    angle = _spread(pixels, math.radians(settings.rotation))
    cos, sin = angle.cos(), angle.sin()
    # The grid runs from -1 to 1 on both axes, whatever the crop's shape.
    across, down = (_spread(pixels, 2 * settings.shift) for _ in range(2))
    x_row = [x_scale * cos, -scale * sin * height / width, across * reach]
    y_row = [x_scale * sin * width / height, scale * cos, down]
    matrices = torch.stack(x_row + y_row, dim=1).view(-1, 2, 3)
    grid = functional.affine_grid(matrices, list(pixels.shape), align_corners=False)
    return functional.grid_sample(pixels, grid, padding_mode="border", align_corners=False)


def _relight(pixels: Tensor, limit: float) -> Tensor:
    brightness, contrast = (1 + _spread(pixels, limit).view(-1, 1, 1, 1) for _ in range(2))
    mean = pixels.mean(dim=(1, 2, 3), keepdim=True)
    return (pixels * (contrast * brightness) + mean * (1 - contrast) * brightness).clamp(0, 255)


def _roughen(pixels: Tensor, share: float) -> Tensor:
    """Sharpens and adds grain. Moving smooths every crop, so a crisp one would look foreign."""
    rows = _rows(pixels, share)
    some = pixels[rows]
    sharpening, grain = (
        _spread(some, most).abs().view(-1, 1, 1, 1) for most in (_MOST_SHARPENING, _MOST_GRAIN)
    )
    detail = some - functional.avg_pool2d(some, 3, 1, 1, count_include_pad=False)
    rough = some + sharpening * detail + grain * torch.randn_like(some)
    return pixels.index_put((rows,), rough.clamp(0, 255))


def _darken(pixels: Tensor, share: float) -> Tensor:
    """Darkens a whole crop, with the coloured blotches that a camera adds in poor light."""
    rows = _rows(pixels, share)
    some = pixels[rows]
    gains = some.new_empty(len(some), 1, 1, 1).uniform_(*_DUSK_GAINS)
    coarse = torch.randn_like(some[:, :, ::4, ::4])
    coarse *= _spread(some, _MOST_BLOTCHING).view(-1, 1, 1, 1)
    blotches = functional.interpolate(coarse, some.shape[2:], mode="bilinear")
    return pixels.index_put((rows,), (some * gains + blotches).clamp(0, 255))


def _erase(pixels: Tensor, share: float) -> Tensor:
    """Hides a rectangle in `share` of the crops, as something in front of a person would."""

    def band(length: int) -> Tensor:
        places = torch.linspace(-1, 1, length, device=pixels.device)
        reach = 0.3 + _spread(pixels, 0.15)
        return (places - _spread(pixels, 1)[:, None]).abs() < reach[:, None]

    chosen = _chosen(pixels, share).view(-1, 1, 1)
    hidden = chosen & band(pixels.shape[2])[:, :, None] & band(pixels.shape[3])[:, None, :]
    return pixels.masked_fill(hidden[:, None], 127)
