"""Converts a picture to 8-bit sRGB on white, with LittleCMS."""

import io
import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageCms

from dropnet.arrays import Floats, Pixels

_MODES = {b"RGB ": "RGB", b"CMYK": "CMYK", b"GRAY": "L"}  # by a profile's colour space
# HEIF may state its colours as code points of ITU-T H.273 ("nclx") in place of a profile.
# These are the red, green and blue of two of them, in XYZ under D50, as a profile holds them.
_PRIMARIES = {
    9: ((0.6735, 0.2790, -0.0019), (0.1657, 0.6753, 0.0300), (0.1250, 0.0456, 0.7968)),  # BT.2020
    12: ((0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)),  # P3
}
_PQ, _HLG = 16, 18


def profile_of(info: Mapping[Any, Any]) -> bytes | None:
    """The ICC profile that an opened image's `info` holds or describes, unless that is sRGB."""
    profile, nclx = info.get("icc_profile"), info.get("nclx_profile")
    if not profile and nclx:
        profile = _nclx_profile(nclx["color_primaries"], nclx["transfer_characteristics"])
    return profile if profile and _to_srgb(profile) else None


def in_srgb(image: Image.Image, profile: bytes | None) -> Pixels:
    """The image's pixels in sRGB. Transparent ones become white."""
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if profile and (transform := _to_srgb(profile)):
        mode = transform.input_mode
        # A profile for another kind of picture is ignored, as viewers ignore it.
        if (mode == "CMYK") == (image.mode == "CMYK") and (mode != "L" or _is_grey(image)):
            image = transform.apply(image if image.mode == mode else image.convert(mode))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _is_grey(image: Image.Image) -> bool:
    pixels = np.atleast_3d(np.asarray(image))[..., :3]
    return image.mode != "P" and bool((pixels == pixels[..., :1]).all())


@lru_cache(maxsize=8)
def _to_srgb(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """None for a damaged profile, and for one that changes no colour, whatever its name."""
    try:
        mode, srgb = _MODES[profile[16:20]], ImageCms.createProfile("sRGB")
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except (KeyError, OSError, ImageCms.PyCMSError):
        return None
    cube = np.mgrid[15:256:30, 15:256:30, 15:256:30].astype(np.uint8).reshape(3, 1, -1).T
    probe = Image.fromarray(cube).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 2 else None


@lru_cache(maxsize=8)
def _nclx_profile(primaries: int, transfer: int) -> bytes:
    """LittleCMS's own sRGB profile, with the stated primaries and transfer curve put in."""
    tags = {}
    for name, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), _PRIMARIES.get(primaries, ()), strict=False):
        tags[name] = struct.pack(">4s4x3i", b"XYZ ", *(round(65536 * value) for value in xyz))
    if transfer in (_PQ, _HLG):
        light = _hdr_light(np.linspace(0, 1, 256), transfer).clip(0, 1)
        curve = struct.pack(">4s4xI", b"curv", 256) + (65535 * light).astype(">u2").tobytes()
        tags |= dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), curve)
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for name, body in tags.items():
        struct.pack_into(">2I", profile, profile.index(name, 132) + 4, len(profile), len(body))
        profile += body
    struct.pack_into(">I", profile, 0, len(profile))
    return bytes(profile)


def _hdr_light(signal: Floats, transfer: int) -> Floats:
    """Linear light by ITU-R BT.2100, as a multiple of BT.2408's reference white."""
    if transfer == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, bright) / 0.265
    root = signal ** (1 / 78.84375)
    ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
    light: Floats = ratio ** (1 / 0.1593017578125) * 10_000 / 203
    return light
