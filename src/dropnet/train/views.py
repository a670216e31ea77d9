"""Random views of pictures: how they are framed, and how they are rendered.

A view is a few numbers, so a teacher can label it once at its own size, and the student can render
it again. Coordinates run from -1 to 1 over the source picture. Nothing here waits for the device.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dropnet.arrays import InputSize
from dropnet.train.augment import chosen, from_ycbcr, per_crop, to_ycbcr, uniform
from dropnet.train.pictures import CropStore, Pictures
from dropnet.train.recipe import Augmentation

_BOX_JITTER = 2.5  # times the usual zoom and rotation: a very tight box, or a very loose one
_BACKGROUND_FRACTION = 0.6  # of the jittered boxes, which get a negative picture around the crop


class Views(NamedTuple):
    rows: Tensor  # [N], of the store
    affine: Tensor  # [N, 2, 3]: from the view's coordinates to the picture's
    partners: Tensor  # [N]: a second picture, to mix in or to stand around the first
    region: Tensor  # [N, 4]: left, right, top and bottom of where the partner is mixed in
    opacity: Tensor  # [N], of the partner there
    surround: Tensor  # [N]: 1 if the partner fills what lies beyond the picture
    bars: Tensor  # [N]: the grey level of letterbox bars, or -1 for none
    band: Tensor  # [N, 2]: top and bottom of where the hue is turned
    hue: Tensor  # [N], in radians
    saturation: Tensor  # [N]

    def take(self, rows: Tensor | slice) -> "Views":
        return Views(*(values[rows] for values in self))


def concatenate(parts: Sequence[Views]) -> Views:
    return Views(*map(torch.cat, zip(*parts, strict=True)))


def plain_views(rows: Tensor) -> Views:
    zeros = torch.zeros(len(rows), device=rows.device)
    identity = torch.eye(2, 3, device=rows.device).repeat(len(rows), 1, 1)
    region, band = zeros[:, None].repeat(1, 4), zeros[:, None].repeat(1, 2)
    return Views(rows, identity, rows, region, zeros, zeros, zeros - 1, band, zeros, zeros + 1)


def framed(rows: Tensor, settings: Augmentation, size: InputSize, pictures: Pictures) -> Views:
    """Draws views that keep their labels true: zoomed, shifted, rotated, flipped or letterboxed."""
    aspect, jittered = size.height / size.width, chosen(rows, settings.reframe)
    reach = 1 + (_BOX_JITTER - 1) * jittered
    y_scale = (1 + settings.zoom * uniform(rows)) ** reach
    x_scale = y_scale * (1 + settings.zoom / 2 * uniform(rows)) ** (2 * reach - 1)
    # In a loose box, the subject may stand anywhere.
    across = uniform(rows) * (2 * settings.shift + 0.7 * jittered * (x_scale - 1).clamp(min=0))
    down = uniform(rows) * 2 * settings.shift
    letterboxed = chosen(rows, settings.letterbox)
    x_scale = torch.where(letterboxed, y_scale * uniform(rows, 1.1, 1.25 * max(aspect, 1)), x_scale)
    angle = math.radians(settings.rotation) * reach * uniform(rows)
    cos, sin = angle.cos(), angle.sin()
    x_row = [x_scale * cos, -y_scale * sin * aspect, across * ~letterboxed]
    y_row = [x_scale * sin / aspect, y_scale * cos, down]
    views = plain_views(rows)._replace(
        affine=torch.stack(x_row + y_row, dim=1).view(-1, 2, 3),
        bars=torch.where(letterboxed, uniform(rows, -200, 330).clamp(0, 255), -1),
    )
    if pictures.negatives:
        surround = jittered & ~letterboxed & chosen(rows, _BACKGROUND_FRACTION)
        partners = pictures.negatives.draw(len(rows))
        views = views._replace(partners=partners, surround=surround.float())
    return flipped(views) if settings.mirror else views


def flipped(views: Views) -> Views:
    """Mirrors half of the views."""
    affine = views.affine.clone()
    affine[:, :, 0] *= 1 - 2 * chosen(views.rows, 0.5)[:, None].float()
    return views._replace(affine=affine)


def render(store: CropStore, views: Views, size: InputSize, *, edits: bool = True) -> Tensor:
    """Returns float [N, 3, H, W], from 0 to 255. Without `edits`, only the framing is applied."""
    ys, xs = (
        (torch.arange(length, device=store.device) + 0.5) * (2 / length) - 1
        for length in (size.height, size.width)
    )
    # Not affine_grid, whose matrix product may run in TF32, which is too coarse for coordinates.
    affine = views.affine[:, :, :, None, None]
    both = affine[:, :, 0] * xs + (affine[:, :, 1] * ys[:, None] + affine[:, :, 2])
    x, y = both.chunk(2, dim=1)
    grid = torch.stack([x[:, 0], y[:, 0]], dim=3)
    pixels = functional.grid_sample(store[views.rows], grid, "bilinear", "border", False)
    if not edits:
        return pixels

    partner = functional.grid_sample(store[views.partners], grid, "bilinear", "reflection", False)
    left, right, top, bottom = map(per_crop, views.region.unbind(1))
    inside = (x >= left) & (x <= right) & (y >= top) & (y <= bottom)
    beyond = ((torch.maximum(x.abs(), y.abs()) - 1) * 15 + 0.5).clamp(0, 1)
    weight = inside * per_crop(views.opacity) + beyond * per_crop(views.surround)
    luma, blue, red = to_ycbcr(pixels.lerp(partner, weight)).chunk(3, dim=1)

    start, end = map(per_crop, views.band.unbind(1))
    angle = (torch.minimum(y - start, end - y) * 12 + 0.5).clamp(0, 1) * per_crop(views.hue)
    cos, sin = per_crop(views.saturation) * angle.cos(), per_crop(views.saturation) * angle.sin()
    pixels = from_ycbcr(torch.cat([luma, cos * blue - sin * red, sin * blue + cos * red], dim=1))
    barred = (beyond > 0.5) & per_crop(views.bars >= 0)
    return torch.where(barred, per_crop(views.bars), pixels.clamp(0, 255))
