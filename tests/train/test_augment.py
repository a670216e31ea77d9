"""Views, augmentation and sampling."""

import io

import cv2
import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image
from support import PEOPLE

from dropnet.arrays import InputSize
from dropnet.distillation.teacher import edited
from dropnet.images import load_crop
from dropnet.runs.inputs import sampling_weights
from dropnet.train.augment import _compress, augment
from dropnet.train.network import as_pixels
from dropnet.train.pictures import CropStore, Pictures, Sampler, epoch_batches
from dropnet.train.recipe import Augmentation, Distillation, Recipe
from dropnet.train.views import framed, render

CPU, SIZE = torch.device("cpu"), InputSize(32, 32)
OFF = Augmentation(mirror=False, zoom=0, shift=0, rotation=0, light=0, erase=0)
ROWS = torch.zeros(200, dtype=torch.long)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pictures_of(crop, *negatives):
    samplers = (
        Sampler(first, np.ones(count), CPU)
        for first, count in ((0, 1), (1, 0), (1, len(negatives)))
    )
    return Pictures(
        CropStore(np.stack([crop, *negatives]).astype(np.uint8), CPU),
        InputSize(*crop.shape[:2]),
        *samplers,
    )


def views_of(pictures, settings, edits=None, size=SIZE):
    views = framed(ROWS, settings, SIZE, pictures)
    return render(pictures.store, edited(views, ROWS, edits) if edits else views, size)


def test_augmentation_that_is_turned_off_changes_nothing():
    pictures = pictures_of(np.random.default_rng(0).integers(0, 256, (32, 32, 3)))
    np.testing.assert_allclose(
        augment(views_of(pictures, OFF), OFF), pictures.store[ROWS], atol=0.01
    )


def test_training_sees_tighter_and_looser_crops_and_box_jitter_widens_the_range():
    face = np.zeros((32, 32, 3))
    face[10:22, 10:22] = 255
    usual, jittered = (
        views_of(pictures_of(face), Augmentation(reframe=p)).sum(dim=(1, 2, 3)) / face.sum()
        for p in (0, 0.5)
    )
    assert jittered.min() < 0.65 < usual.min() < 0.85
    assert jittered.max() > 1.7 > usual.max() > 1.2


def test_a_view_shows_the_same_at_the_teachers_size_and_the_students():
    pictures = pictures_of(cv2.blur(load_crop(PEOPLE[0], InputSize(64, 64)), (5, 5)))
    views = edited(
        framed(ROWS, Augmentation(reframe=0.5), SIZE, pictures),
        ROWS,
        Distillation(recolour=0.5, truncate=0.5),
    )
    small, large = (render(pictures.store, views, InputSize(side, side)) for side in (32, 64))
    assert (torch.nn.functional.avg_pool2d(large, 2) - small).abs().mean() < 2
    assert (small[1:] - small[:-1]).abs().mean() > 10


def test_loose_boxes_show_a_negative_picture_around_the_crop():
    pictures = pictures_of(np.zeros((32, 32, 3)), np.full((32, 32, 3), 255))
    pixels = views_of(pictures, Augmentation(reframe=1))
    assert pixels[:, :, 16, 16].max() < 1 and 40 < (pixels.amax(dim=(1, 2, 3)) > 250).sum() < 130


def test_letterboxed_views_have_plain_bars_at_both_sides():
    pixels = views_of(pictures_of(np.full((32, 32, 3), (200, 30, 30))), replace(OFF, letterbox=1))
    assert (pixels[..., 0] == pixels[:, :1, :1, -1]).all()
    assert (pixels[:, 0, :, 16] > 199).all()


def test_greyscale_and_truncation_do_what_they_say():
    person = np.concatenate(
        [np.full((28, 32, 3), (200, 30, 30)), np.full((4, 32, 3), (30, 30, 200))]
    )
    grey = views_of(pictures_of(person), OFF, Distillation(mixup=0, cutmix=0, greyscale=1))
    assert grey.std(dim=1).max() < 0.1
    top = views_of(pictures_of(person), OFF, Distillation(mixup=0, cutmix=0, truncate=1))
    assert (top[:, 0] > top[:, 2]).all()


@pytest.mark.parametrize("colour", [(200, 30, 30), (30, 160, 30), (30, 30, 200), (220, 210, 40)])
def test_the_strongest_changes_preserve_hue(colour):
    settings = Augmentation(erase=0, cast=0.06, light=0.2, sharpen=1, low_light=0.5, degrade=1)
    pixels = as_pixels(torch.tensor(colour).expand(200, 32, 16, 3))
    means = augment(pixels, settings).mean(dim=(2, 3)).numpy()
    hues = cv2.cvtColor(np.float32([[colour, *means]]), cv2.COLOR_RGB2HSV)[0, :, 0]
    assert 0 < np.abs((hues[1:] - hues[0] + 180) % 360 - 180).max() < 15


def test_low_light_darkens_its_fraction_of_the_crops():
    light = augment(torch.full((200, 3, 32, 16), 200.0), replace(OFF, low_light=0.25)).mean(
        dim=(1, 2, 3)
    )
    assert (light < 145).sum() == 50 and (light > 199).sum() == 150
    assert 45 < light.min() < 60


def test_sharpening_strengthens_the_edges_of_its_fraction_of_the_crops():
    pixels = torch.tensor([100.0, 150.0]).repeat(200, 3, 16, 8)
    contrast = augment(pixels, replace(OFF, sharpen=0.25)).std(dim=(1, 2, 3))
    assert (contrast > 25.02).sum() == 50 and contrast.max() > 60


def test_the_jpeg_artefacts_are_as_strong_as_a_real_encoders():
    crop, errors = load_crop(PEOPLE[0], InputSize(100, 44)), []  # not a multiple of 8
    for quality in (15, 95):
        Image.fromarray(crop).save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=0)
        errors.append(np.abs(np.asarray(Image.open(file), float) - crop).mean())
    pixels = as_pixels(torch.tensor(crop).expand(20, -1, -1, -1))
    ours = (_compress(pixels) - pixels).abs().mean(dim=(1, 2, 3))
    assert errors[1] < ours.min() < ours.max() < errors[0]


def test_by_person_draws_a_person_with_many_crops_no_more_than_others():
    people, recipe = np.r_[np.zeros(91, int), 1:10], Recipe(by_person=1, batch_size=10)
    rows = epoch_batches(recipe, sampling_weights(recipe, people, 0 * people), 0)
    assert np.bincount(people[rows.ravel()])[1:].tolist() == [10] * 9


def test_without_balancing_an_epoch_has_each_crop_once():
    assert sorted(epoch_batches(Recipe(batch_size=10), np.ones(100), 3).ravel()) == [*range(100)]


def test_by_set_draws_a_small_set_as_often_as_a_large_one():
    sets = (np.arange(100) >= 90).astype(int)
    weights = sampling_weights(Recipe(by_set=1), np.arange(100), sets)
    rows = Sampler(1000, weights, CPU).draw(10_000).numpy() - 1000
    assert sets[rows].mean() == pytest.approx(0.5, abs=0.02)
