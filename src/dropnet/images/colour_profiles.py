"""Converts a picture to 8-bit sRGB on white, with LittleCMS."""

import io
import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageCms

from dropnet.arrays import Floats, Pixels

_MODES = {b"RGB ": "RGB", b"CMYK": "CMYK", b"GRAY": "L"}  # by a profile's colour space
# A file may state its colours as code points of ITU-T H.273 in place of a profile: in an "nclx" box
# of AVIF or HEIC, or in PNG's cICP chunk.
_CODE_POINTS = re.compile(rb"(?:colrnclx\0|\0\0\0\x04cICP)(.)\0?(.)", re.DOTALL)
_PRIMARIES = {  # x and y of white, red, green and blue
    9: (0.3127, 0.329, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),  # BT.2020
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # DCI P3
    12: (0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # Display P3
}
_D50 = (0.9642, 1, 0.8249)  # the white of a profile's XYZ
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
_SRGB, _PQ, _HLG = 13, 16, 18


def code_points_in(start_of_file: bytes) -> dict[str, int] | None:
    """What Pillow leaves out of an AVIF or PNG image's `info`, in the form that HEIC has there."""
    found = _CODE_POINTS.search(start_of_file)
    return found and {"color_primaries": ord(found[1]), "transfer_characteristics": ord(found[2])}


def profile_of(info: Mapping[Any, Any]) -> bytes | None:
    """The ICC profile that an opened image's `info` holds or describes, unless that is sRGB."""
    profile, nclx = info.get("icc_profile"), info.get("nclx_profile")
    if not profile and nclx:
        primaries = _PRIMARIES.get(nclx["color_primaries"])
        profile = _described_profile(primaries, nclx["transfer_characteristics"])
    elif not profile and "chromaticity" in info and "srgb" not in info:  # PNG's cHRM chunk
        with suppress(ValueError, struct.error):  # Viewers ignore impossible primaries too.
            profile = _described_profile(info["chromaticity"], _SRGB)
    return profile if profile and _to_srgb(profile) else None


def in_srgb(image: Image.Image, profile: bytes | None) -> Pixels:
    """The image's pixels in sRGB. Transparent ones become white."""
    if image.mode.startswith("I"):
        levels = np.asarray(image).clip(0, 65535)
        levels[levels == image.info.get("transparency", -1)] = 65535
        image = Image.fromarray((levels >> 8).astype(np.uint8))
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
def _described_profile(primaries: tuple[float, ...] | None, transfer: int) -> bytes:
    """LittleCMS's own sRGB profile, with the stated primaries and transfer curve put in."""
    tags = {}
    for name, xyz in zip(
        (b"rXYZ", b"gXYZ", b"bXYZ"), _in_xyz(primaries) if primaries else (), strict=False
    ):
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


def _in_xyz(primaries: tuple[float, ...]) -> Floats:
    """Red, green and blue as rows of XYZ, adapted to D50 by the Bradford transform."""
    x, y = np.reshape(primaries, (4, 2)).T
    cones = _BRADFORD @ np.array([x, y, 1 - x - y])
    white, colours = cones[:, 0], cones[:, 1:]
    if white.min() <= 0:
        raise ValueError("there is no such white")
    adapted = colours * np.linalg.solve(colours, white) * (_BRADFORD @ _D50 / white)[:, None]
    return np.asarray(np.linalg.solve(_BRADFORD, adapted).T)


def _hdr_light(signal: Floats, transfer: int) -> Floats:
    """Linear light by ITU-R BT.2100, as a multiple of BT.2408's reference white."""
    if transfer == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, bright) / 0.265
    root = signal ** (1 / 78.84375)
    ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
    light: Floats = ratio ** (1 / 0.1593017578125) * 10_000 / 203
    return light
