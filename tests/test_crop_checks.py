"""Padding and colour, on the example crops."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image
from support import FACES, PEOPLE

from dropnet.arrays import InputSize
from dropnet.crop_checks import lacks_colour
from dropnet.images import decode, load_crop
from dropnet.images.padding import trim_padding

CROPS = [decode(path) for path in PEOPLE]
SIZE = InputSize(128, 64)
BARS = [(0, 0, 30, 31), (0, 0, 0, 70), (25, 0, 0, 0), (0, 20, 0, 45), (20, 20, 20, 20)]


def padded(crop, bars, colour):
    return cv2.copyMakeBorder(crop, *bars, cv2.BORDER_CONSTANT, value=colour)


def as_jpeg(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=75)
    return file.getvalue()


@pytest.mark.parametrize("colour", [(0, 0, 0), (114, 114, 114), (255, 255, 255), (0, 0, 255)])
@pytest.mark.parametrize("bars", BARS)
def test_bars_are_cut_off_exactly_and_after_jpeg_to_within_a_pixel(bars, colour):
    for crop in CROPS:
        letterboxed = padded(crop, bars, colour)
        assert np.array_equal(load_crop(letterboxed, SIZE, trim=True), load_crop(crop, SIZE))
        found = trim_padding(decode(as_jpeg(letterboxed)))
        np.testing.assert_allclose(found.shape, crop.shape, atol=2)


def test_bars_are_cut_off_a_picture_that_was_resized_with_them():
    enlarged = cv2.resize(padded(CROPS[0], BARS[0], (0, 0, 0)), None, fx=2, fy=2)
    np.testing.assert_allclose(trim_padding(enlarged).shape[1], 2 * CROPS[0].shape[1], atol=2)


def test_a_mark_in_a_bars_corner_does_not_keep_the_bar():
    crop = np.asarray(Image.open(PEOPLE[0]).resize((64, 128)))
    marked = np.pad(crop, ((0, 0), (32, 32), (0, 0)))
    marked[-3:, -3:] = 12
    assert trim_padding(marked).shape == crop.shape


def test_real_crops_plain_backdrops_and_blank_pictures_are_not_cut():
    backdrop = cv2.ellipse(
        np.full((160, 120, 3), 255, np.uint8), (60, 80), (25, 60), 0, 0, 360, (90, 40, 40), -1
    )
    blank = np.zeros((40, 40, 3), np.uint8)
    for pixels in (*CROPS, *map(decode, FACES), backdrop, blank, blank[:1], blank[:, :9]):
        assert trim_padding(pixels).shape == pixels.shape


@pytest.mark.parametrize(
    "gains",
    [(1, 1, 1), (0.95, 1, 0.95), (1, 0.7, 0.95), (1, 0.85, 0.7)],
    ids=["grey", "tinted", "pink infrared", "sepia"],
)
def test_monochrome_crops_lack_colour_also_after_jpeg(gains):
    greys = [(crop.mean(axis=2, keepdims=True) * gains).astype(np.uint8) for crop in CROPS]
    crops = [load_crop(image, SIZE) for grey in greys for image in (grey, as_jpeg(grey))]
    assert lacks_colour(np.array(crops)).all()


def test_dull_crops_and_those_of_one_strong_colour_have_colour():
    dull = [
        (0.6 * crop + 0.4 * crop.mean(axis=2, keepdims=True)).astype(np.uint8) for crop in CROPS
    ]
    all_red = CROPS[0] * np.uint8([1, 0, 0])
    assert not lacks_colour(np.array([load_crop(crop, SIZE) for crop in (*dull, all_red)])).any()
