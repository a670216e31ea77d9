import io
import os
import re
import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps
from support import FACES, PEOPLE

from dropnet import images
from dropnet.arrays import InputSize
from dropnet.errors import ImageError
from dropnet.images import decode, load_crop, resize
from dropnet.images.png import decode_plain_png

pillow_heif.register_heif_opener()  # To write the test files.

CLEAN = np.asarray(Image.open(FACES[0]))
LOSSLESS = {"PNG": {}, "TIFF": {}, "BMP": {}, "PPM": {}, "WEBP": {"lossless": True}}
LOSSY = {"JPEG": {"quality": 95}, "AVIF": {"quality": 90, "speed": 10}, "HEIF": {"quality": 90}}
FORMATS = LOSSLESS | LOSSY


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file, kind, **FORMATS.get(kind, {}), **options)
    return file.getvalue()


def png_of(width, height, depth, colour, rows, interlaced=0, **chunks):
    header = struct.pack(">2I5B", width, height, depth, colour, 0, 0, interlaced)
    file = b"\x89PNG\r\n\x1a\n"
    for kind, body in {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}.items():
        chunk = kind.encode() + body
        file += struct.pack(">I", len(body)) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return file


def distance(pixels, expected=CLEAN):
    assert pixels.dtype == np.uint8
    assert pixels.shape == expected.shape
    return np.abs(pixels.astype(int) - expected).mean()


def error_code(image):
    with pytest.raises(ImageError) as raised:
        decode(image)
    return raised.value.code


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_gives_the_clean_image_whatever_its_name(kind, tmp_path):
    path = tmp_path / "ü 写真 #1.JPG"
    path.write_bytes(encoded(CLEAN, kind))
    assert distance(decode(path)) <= (3 if kind in LOSSY else 0)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_exif_rotation_is_applied_once(kind, orientation):
    stored = Image.fromarray(CLEAN[:96, :64])
    stored.getexif()[0x0112] = orientation
    upright = np.asarray(ImageOps.exif_transpose(stored))
    file = encoded(stored, kind, exif=stored.getexif().tobytes())
    assert distance(decode(file), upright) < 3
    assert distance(decode(Image.open(io.BytesIO(file))), upright) < 3


def test_damaged_exif_does_not_cost_the_image():
    assert distance(decode(encoded(CLEAN, exif=b"Exif\0\0nonsense"))) == 0


def test_transparent_pixels_are_white_whatever_they_hide():
    rgba = np.dstack([CLEAN, np.full(CLEAN.shape[:2], 255, np.uint8)])
    rgba[:50, :, 3] = 0
    expected = CLEAN.copy()
    expected[:50] = 255
    assert distance(decode(encoded(rgba)), expected) == 0
    palette = Image.new("P", (20, 20))
    assert (decode(encoded(palette, "GIF", transparency=0)) == 255).all()


def test_grey_and_16_bits_keep_their_levels():
    grey = CLEAN[:, :, 1]
    for image in (grey, grey.astype(np.uint16) * 257):
        for kind in ("PNG", "TIFF", "PPM"):
            assert distance(decode(encoded(image, kind)), np.dstack([grey] * 3)) == 0
    for suffix in (".png", ".tiff"):
        deep = cv2.imencode(suffix, CLEAN[:, :, ::-1].astype(np.uint16) * 257)[1].tobytes()
        assert distance(decode(deep)) == 0


def test_cmyk_keeps_its_colours():
    assert distance(decode(encoded(Image.fromarray(CLEAN).convert("CMYK"), "JPEG"))) < 3


def blue_first_profile():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


def test_a_colour_profile_is_applied_even_if_named_srgb_and_a_broken_one_ignored():
    swapped = blue_first_profile()
    assert distance(decode(encoded(CLEAN[:, :, ::-1].copy(), icc_profile=swapped))) < 1
    assert distance(decode(encoded(CLEAN, icc_profile=b"nonsense"))) == 0


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("share", [0, 0.002, 0.6])
def test_a_cut_off_file_is_an_error(kind, share):
    file = encoded(CLEAN, kind)
    assert error_code(file[: int(share * len(file))]) == "unreadable_image"


@pytest.mark.parametrize("path", PEOPLE, ids=lambda path: path.stem)
def test_a_jpeg_that_was_filled_up_with_zeros_is_an_error(path):
    file = path.read_bytes()
    assert error_code(file[: len(file) // 2].ljust(len(file), b"\0")) == "unreadable_image"
    assert distance(decode(file + bytes(99)), decode(file)) == 0


@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {}),
        ("L", {}),
        ("CMYK", {}),
        ("RGB", {"progressive": True}),
        ("RGB", {"restart_marker_rows": 1}),
        ("RGB", {"exif": Image.Exif().tobytes()}),
    ],
)
def test_a_cut_off_jpeg_that_was_given_an_end_is_an_error(mode, options, share):
    file = encoded(Image.fromarray(CLEAN).convert(mode), "JPEG", **options)
    assert error_code(file[: int(share * len(file))] + b"\xff\xd9") == "unreadable_image"


@pytest.mark.parametrize("end", [b"\xff\xd9", bytes(500_000)], ids=["marker", "zeros"])
@pytest.mark.parametrize("kind", ["JPEG", "MPO"])
def test_a_cut_off_photo_is_an_error_also_at_a_reduced_size(kind, end):
    photo = Image.fromarray(CLEAN).resize((600, 1100))
    second = {"save_all": True, "append_images": [photo.resize((8, 8))]} if kind == "MPO" else {}
    file = encoded(photo, kind, **second)
    assert load_crop(file, InputSize(32, 16)).shape == (32, 16, 3)
    with pytest.raises(ImageError, match="cut off"):
        load_crop(file[: len(file) // 2] + end, InputSize(32, 16))


def test_a_whole_jpeg_may_end_in_grey():
    padded = np.pad(CLEAN, ((0, 64), (0, 0), (0, 0)), constant_values=128)
    assert distance(decode(encoded(padded, "JPEG", exif=Image.Exif().tobytes())), padded) < 3


@pytest.mark.parametrize("mode", ["I", "F"])
def test_32_bits_of_unknown_range_are_an_error(mode):
    assert error_code(Image.fromarray(CLEAN).convert(mode)) == "unreadable_image"


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 12_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    file = bytearray(encoded(CLEAN, "JPEG"))
    struct.pack_into(">HH", file, file.index(b"\xff\xc0") + 5, side, side)
    assert error_code(file[:1000]) == "image_too_large"


def test_what_is_no_file_is_an_error_and_never_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    assert error_code(tmp_path / "pipe.jpg") == "unreadable_image"
    assert error_code(tmp_path / "gone.jpg") == "file_not_found"


@pytest.mark.parametrize("shape", [(1280, 640), (100, 640), (1280, 50)])
@pytest.mark.parametrize("method", ["area", "linear"])
def test_shrinking_averages_fine_patterns(shape, method):
    rng = np.random.default_rng(0)
    speckle = (255 * rng.integers(0, 2, (*shape, 3))).astype(np.uint8)
    assert resize(speckle, InputSize(128, 64, method)).std() < 45


@pytest.mark.parametrize("size", [(31, 80), (64, 300), (178, 218), (128, 256), (900, 700)])
def test_the_linear_resize_is_close_to_the_area_resize_and_never_a_view(size):
    pixels = cv2.resize(CLEAN, size)
    linear = resize(pixels, InputSize(128, 64, "linear"))
    assert distance(linear, resize(pixels, InputSize(128, 64))) < 2
    assert not np.shares_memory(linear, pixels)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {"subsampling": 0}),
        ("RGB", {"subsampling": 1}),
        ("RGB", {"subsampling": 2}),
        ("RGB", {"progressive": True}),
        ("RGB", {"keep_rgb": True}),
        ("L", {}),
    ],
)
def test_a_small_jpeg_has_the_same_pixels_with_and_without_metadata(mode, options):
    image = Image.fromarray(CLEAN[:77, :45]).convert(mode)
    plain = encoded(image, "JPEG", **options)
    expected = np.asarray(Image.open(io.BytesIO(plain)).convert("RGB"))
    for file in (plain, encoded(image, "JPEG", exif=Image.Exif().tobytes(), **options)):
        assert distance(decode(file), expected) == 0


def test_a_jpeg_is_turned_by_its_xmp_and_recoloured_by_its_profile():
    turned = encoded(CLEAN[:96, :64], "JPEG", xmp=b'<rdf:Description tiff:Orientation="6"/>')
    assert distance(decode(turned), np.rot90(CLEAN[:96, :64], -1)) < 3
    swapped = encoded(CLEAN[:, :, ::-1].copy(), "JPEG", icc_profile=blue_first_profile())
    assert distance(decode(swapped)) < 3


def test_a_jpeg_with_stray_bytes_is_read_in_silence(capfd):
    file = encoded(CLEAN, "JPEG")
    assert distance(decode(file.replace(b"\xff\xc4", b"??\xff\xc4", 1)), decode(file)) == 0
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("orientation", "shape"), [(1, (602, 302)), (6, (603, 1203))])
def test_a_large_jpeg_is_decoded_small_and_gives_nearly_the_same_crop(orientation, shape):
    photo, size = Image.fromarray(CLEAN).resize((1205, 2405)), InputSize(128, 64)
    photo.getexif()[0x0112] = orientation
    file = encoded(photo, "JPEG", exif=photo.getexif())
    assert decode(file, for_size=size).shape[:2] == shape
    whole = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    assert decode(file).shape == whole.shape
    assert distance(load_crop(file, size), resize(whole, size)) < 1.5  # Odd sides are the worst.


def test_a_jpeg_with_too_many_pixels_is_refused_even_if_it_could_be_decoded_small():
    file = bytearray(encoded(CLEAN, "JPEG"))
    struct.pack_into(">HH", file, file.index(b"\xff\xc0") + 5, 9000, 9000)
    with pytest.raises(ImageError, match="Shrink it"):
        load_crop(file, InputSize(128, 64))


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_the_srgb_profile_changes_no_pixel(kind):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    file = encoded(CLEAN, kind, icc_profile=srgb)
    assert distance(decode(file), decode(encoded(CLEAN, kind))) == 0


@pytest.mark.parametrize(
    ("primaries", "transfer", "stored", "shown"),
    [
        (1, 13, (200, 60, 50), (200, 60, 50)),
        (12, 13, (234, 51, 35), (255, 0, 0)),  # sRGB's red in Display P3, by CSS Color 4
        (9, 16, (148, 148, 148), (255, 255, 255)),  # Reference white is 58% in PQ,
        (9, 16, (97, 97, 97), (101, 101, 101)),  # and the grey card 38%, at 26 of 203 cd/m2.
        (9, 18, (191, 191, 191), (255, 255, 255)),  # In HLG they are 75%
        (9, 18, (97, 97, 97), (118, 118, 118)),  # and 38%, for 18% of the light.
    ],
)
def test_colours_that_are_stated_as_code_points_are_converted(primaries, transfer, stored, shown):
    nclx = {"color_primaries": primaries, "transfer_characteristics": transfer}
    file = encoded(Image.new("RGB", (32, 32), stored), "HEIF", save_nclx_profile=True, **nclx)
    np.testing.assert_allclose(decode(file)[16, 16], shown, atol=7)
    avif = bytearray(encoded(Image.new("RGB", (32, 32), stored), "AVIF"))
    struct.pack_into(">2H", avif, avif.index(b"nclx") + 4, primaries, transfer)
    np.testing.assert_allclose(decode(avif)[16, 16], shown, atol=7)
    png = png_of(1, 1, 8, 2, bytes([0, *stored]), cICP=bytes([primaries, transfer, 0, 1]))
    np.testing.assert_allclose(decode(png)[0, 0], shown, atol=7)


@pytest.mark.parametrize("version", [None, "1.5.0"])
def test_a_heic_names_its_extra_if_that_is_missing_or_unsafe(version, monkeypatch):
    file = encoded(CLEAN[:32, :32], "HEIF")
    if version:
        monkeypatch.setattr(pillow_heif, "__version__", version)
    else:
        monkeypatch.setitem(sys.modules, "pillow_heif", None)
    images._heic_format.cache_clear()
    with pytest.raises(ImageError, match=r"\.\[heic\]") as raised:
        decode(file)
    assert raised.value.code == "missing_extra"
    assert decode(encoded(CLEAN[:32, :32], "AVIF")).shape == (32, 32, 3)


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_that_lacks_only_its_end_marker_is_whole(mode, progressive):
    file = encoded(Image.fromarray(CLEAN).convert(mode), "JPEG", progressive=progressive)
    for end in (b"", b"\xff", bytes(50)):
        assert distance(decode(file[:-2] + end), decode(file)) == 0
    assert error_code(file[:-12]) == "unreadable_image"
    with_stray_bytes = file.replace(b"\xff\xc4", b"??\xff\xc4", 1)
    assert error_code(with_stray_bytes[:-500]) == "unreadable_image"


@pytest.mark.parametrize("end", [b"", b"\xff\xd9"])
def test_a_progressive_jpeg_is_an_error_wherever_it_is_cut(end):
    file = encoded(Image.fromarray(CLEAN).resize((600, 1100)), "JPEG", progressive=True)
    scans = [found.start() for found in re.finditer(b"\xff\xda", file)]
    assert len(scans) == 10
    for cut in (*scans[1:], *(scan + 200 for scan in scans), len(file) - 100):
        with pytest.raises(ImageError, match="cut off"):
            load_crop(file[:cut] + end, InputSize(32, 16))


@pytest.mark.parametrize("shape", [(1, 1), (77, 45), (300, 400)])
def test_the_fast_path_gives_a_plain_pngs_exact_pixels(shape):
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    by_opencv = cv2.imencode(".png", pixels[:, :, ::-1])[1].tobytes()
    for file in (encoded(pixels), encoded(pixels, dpi=(72, 72)), by_opencv):
        assert distance(decode_plain_png(file), pixels) == 0
    assert distance(decode_plain_png(encoded(pixels[:, :, 0])), pixels[:, :, [0, 0, 0]]) == 0


def test_a_damaged_png_is_an_error_in_silence(capfd):
    file = bytearray(encoded(CLEAN[:64, :64]))
    file[200:260] = bytes(60)
    assert error_code(file) == "unreadable_image"
    assert capfd.readouterr().err == ""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It limits memory as Linux does.")
def test_running_out_of_memory_is_not_blamed_on_the_image(tmp_path):
    large = Image.new("RGB", (5000, 5000))
    large.save(tmp_path / "a.png", compress_level=1)
    large.save(tmp_path / "b.jpg")
    large.save(tmp_path / "c.jpg", progressive=True)
    program = """
import resource, sys
from dropnet.images import ImageError, decode
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
for spare, path in zip([40, 40, 90], sys.argv[1:]):
    resource.setrlimit(resource.RLIMIT_AS, (used + spare * 2**20, -1))
    try:
        decode(path)
    except ImageError as error:
        print(error.code)
"""
    codes = subprocess.check_output([sys.executable, "-c", program, *sorted(tmp_path.iterdir())])
    assert codes.split() == [b"out_of_memory"] * 3


@pytest.mark.parametrize(
    ("depth", "colour", "interlaced", "row_lengths"),
    [
        (8, 2, 0, [13] * 4),
        (16, 6, 0, [33] * 4),
        (1, 0, 0, [2] * 4),
        (8, 0, 1, [2, 2, 3, 3, 3, 5, 5]),
    ],
)
def test_a_black_png_is_whole_and_one_with_too_few_rows_is_an_error(
    depth, colour, interlaced, row_lengths
):
    whole, short = (
        png_of(4, 4, depth, colour, bytes(sum(lengths)), interlaced)
        for lengths in (row_lengths, row_lengths[:-1])
    )
    assert decode(whole).shape == (4, 4, 3)
    assert error_code(short) == "unreadable_image"


@pytest.mark.parametrize(("colour", "channels"), [(0, 1), (2, 3)])
def test_the_transparent_colour_of_a_16_bit_png_is_white(colour, channels):
    hidden, shown = b"\x12\x34" * channels, b"\x12\x35" * channels
    pixels = decode(png_of(2, 1, 16, colour, b"\0" + hidden + shown, tRNS=hidden))
    assert pixels.tolist() == [[[255] * 3, [0x12] * 3]]


@pytest.mark.parametrize(
    ("primaries", "shown"),
    [
        ((31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000), (255, 0, 0)),  # Display P3
        ((31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000), (234, 51, 35)),  # sRGB
        ((0,) * 8, (234, 51, 35)),
    ],
)
def test_a_pngs_chromaticities_are_converted(primaries, shown):
    png = png_of(1, 1, 8, 2, bytes([0, 234, 51, 35]), cHRM=struct.pack(">8I", *primaries))
    np.testing.assert_allclose(decode(png)[0, 0], shown, atol=4)
