import pickle
import struct
import subprocess
import sys
import warnings
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageOps
from skimage import data

from petdino_core import PetDinoError
from petdino_core.data import UnreadableImageError, crop_image, is_image_name, read_header, read_image
from petdino_core.data import pixels as pixels_module
from petdino_core.errors import UsageError

PHOTO = data.astronaut()[100:196, 150:290]
GREY = data.coins()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once_for_every_input_type(tmp_path, suffix, orientation):
    stored = Image.fromarray(PHOTO)
    path = tmp_path / f"a.{suffix}"
    stored.getexif()[0x0112] = orientation
    expected = np.asarray(ImageOps.exif_transpose(stored), float)
    options = {} if suffix == "tif" else {"quality": 100}
    stored.save(path, exif=stored.getexif(), **options)

    for image in read_image(path), read_image(Image.open(path)), read_image(read_image(path)):
        assert np.abs(np.asarray(image) - expected).mean() < 3
    header = read_header(path)
    assert (header.size, header.stored_size, header.orientation) == (image.size, stored.size, orientation)


@pytest.mark.parametrize("white_level", [255, 1023, 4095, 16383, 65535])
@pytest.mark.parametrize("pixels", [GREY, PHOTO], ids=["grey", "colour"])
@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"byteorder": ">"}], ids=str)
def test_16_bit_tiff_is_scaled_by_its_bit_depth(tmp_path, white_level, pixels, options):
    tifffile.imwrite(tmp_path / "a.tif", (pixels * (white_level / 255)).round().astype(np.uint16), **options)
    assert np.array_equal(read_image(tmp_path / "a.tif"), read_image(pixels))


@pytest.mark.parametrize("level", [20, 100, 600, 3000, 40000])
def test_noise_in_uniform_image_is_not_amplified(tmp_path, level):
    tifffile.imwrite(tmp_path / "a.tif", np.random.default_rng(0).normal(level, 4, (64, 64)).astype(np.uint16))
    assert np.asarray(read_image(tmp_path / "a.tif")).std() < 1.5


def test_hot_pixel_does_not_change_inferred_bit_depth():
    pixels = GREY.astype(np.uint16) * 16
    pixels[0, 0] = 65535
    assert np.asarray(read_image(pixels)).mean() == pytest.approx(GREY.mean(), abs=1)


@pytest.mark.parametrize("pixels", [PHOTO / 255, PHOTO.astype(np.float32), PHOTO.astype(np.int64)])
def test_array_dtype_does_not_change_image(pixels):
    assert np.array_equal(read_image(pixels), PHOTO)


def test_channels_first_array_raises():
    with pytest.raises(PetDinoError, match=r"\(3, 96, 140\).*\[height, width, channels\]"):
        read_image(PHOTO.transpose(2, 0, 1))


@pytest.mark.parametrize("suffix", ["tif", "gif"])
def test_multi_page_file_raises(tmp_path, suffix):
    pages = [Image.fromarray(GREY // divisor) for divisor in (1, 2, 3)]
    pages[0].save(tmp_path / f"a.{suffix}", save_all=True, append_images=pages[1:])
    with pytest.raises(PetDinoError, match="stack of 3 pages"):
        read_image(tmp_path / f"a.{suffix}")


def test_embedded_thumbnails_do_not_count_as_pages(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(PHOTO)
        file.write(PHOTO[::2, ::2], subfiletype=1)
    Image.fromarray(PHOTO).save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))])
    assert np.array_equal(read_image(tmp_path / "a.tif"), PHOTO)
    assert read_image(tmp_path / "a.jpg").size == (140, 96)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_composited_on_white(tmp_path, mode):
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).convert(mode).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png").getpixel((1, 1)) == (255, 255, 255)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "bmp"])
@pytest.mark.parametrize("retained_fraction", [0, 0.01, 0.6])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_truncated_file_raises_picklable_error(tmp_path, suffix, retained_fraction):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(PHOTO).save(path)
    path.write_bytes(path.read_bytes()[: int(retained_fraction * path.stat().st_size)])
    with pytest.raises(PetDinoError, match=f"Cannot read .*a.{suffix}") as raised:
        read_image(path)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def write_png_with_declared_size(path, width, height):
    Image.new("L", (1, 1)).save(path)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    return path


def test_pixel_limit_is_checked_before_decoding(tmp_path):
    assert read_header(write_png_with_declared_size(tmp_path / "a.png", 20_000, 15_000)).size == (20_000, 15_000)
    for side in 23_000, 100_000:
        with pytest.raises(PetDinoError, match="more than 500 megapixels"):
            read_image(write_png_with_declared_size(tmp_path / "a.png", side, side))


def test_image_names_ignore_case_and_exclude_hidden_files():
    assert [is_image_name(name) for name in ("a/B.JPG", "c.heic", "._a.jpg", "a.txt")] == [True, True, False, False]


PHOTO_12_BIT = (PHOTO * (4095 / 255)).round().astype(np.uint16)
GREY_12_BIT = (GREY * (4095 / 255)).round().astype(np.uint16)
RAMP = np.tile(np.arange(256, dtype=np.uint8), (8, 1))
NIR_BAND = PHOTO_12_BIT[..., 1] * 16
TIFF_CASES = {
    "near infrared": (np.dstack([PHOTO_12_BIT, NIR_BAND]), {"photometric": "rgb", "extrasamples": [0]}, PHOTO),
    "six bands": (np.dstack([PHOTO_12_BIT] * 2), {"photometric": "minisblack", "planarconfig": "contig"}, PHOTO),
    "planar": (PHOTO_12_BIT.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, PHOTO),
    "tiled lzw bigtiff": (PHOTO_12_BIT, {"tile": (32, 32), "compression": "lzw", "bigtiff": True}, PHOTO),
    "packed 12 bits": (GREY_12_BIT, {"bitspersample": 12}, GREY),
    "min is white, 8 bits": (255 - GREY, {"photometric": "miniswhite"}, GREY),
    "min is white, 12 bits": (4095 - GREY_12_BIT, {"photometric": "miniswhite"}, GREY),
    "min is white, 12 of 16 bits": (65535 - GREY_12_BIT, {"photometric": "miniswhite"}, GREY),
    "uint32": (RAMP * np.uint32(16843009), {}, RAMP),
    "int16": (RAMP.astype(np.int16) * 16 - 1024, {}, RAMP),
    "float16 colour": ((PHOTO / 255).astype(np.float16), {"photometric": "rgb"}, PHOTO),
    "float64 colour": (PHOTO / 255, {"photometric": "rgb", "compression": "zstd", "predictor": True}, PHOTO),
    "decibels": (RAMP / np.float32(8) - 40, {}, RAMP),
    "kelvins": (RAMP / np.float32(8) + 280, {}, RAMP),
    "small floats": (RAMP / np.float32(1e5), {}, RAMP),
    "complex": (RAMP * np.complex64(1j), {}, RAMP),
    "palette": (GREY, {"colormap": np.tile(np.arange(256, dtype=np.uint16) * 257, (3, 1))}, GREY),
}


@pytest.mark.parametrize(("pixels", "options", "expected"), TIFF_CASES.values(), ids=TIFF_CASES)
def test_scientific_tiff_is_decoded(pixels, options, expected, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", pixels, **options)
    assert np.array_equal(read_image(tmp_path / "a.tif"), read_image(expected))
    assert read_header(tmp_path / "a.tif").size == expected.shape[1::-1]


@pytest.mark.parametrize("nodata", [np.nan, -3.4e38, -9999, -500])
def test_nodata_is_black_and_does_not_affect_scaling(nodata, tmp_path):
    heights = RAMP / np.float32(2) + 1200
    heights[:3] = nodata
    tifffile.imwrite(tmp_path / "a.tif", heights, extratags=[(42113, "s", 0, "-500")])
    decoded = np.asarray(read_image(tmp_path / "a.tif"))[..., 0]
    assert not decoded[:3].any()
    assert np.array_equal(decoded[3:], RAMP[3:])


@pytest.mark.parametrize(("alpha_type", "red"), [("unassalpha", 255), ("assocalpha", 128)])
def test_tiff_alpha_is_composited_on_white(alpha_type, red, tmp_path):
    pixels = np.full((4, 4, 4), (red, 0, 0, 128), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb", extrasamples=[alpha_type])
    assert read_image(tmp_path / "a.tif").getpixel((1, 1)) == (255, 127, 127)


@pytest.mark.parametrize("options", [{"imagej": True, "truncate": True}, {"ome": True}, {"volumetric": True}], ids=str)
def test_tiff_stack_raises(options, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([GREY] * 5), **options)
    with pytest.raises(UnreadableImageError, match="stack of 5 pages"):
        read_image(tmp_path / "a.tif")


def test_corrupt_compressed_tiff_raises(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PHOTO_12_BIT, compression="zlib")
    content = (tmp_path / "a.tif").read_bytes()
    for corrupt in content[:-500], content[:-500] + bytes(500):
        with pytest.raises(UnreadableImageError):
            read_image(corrupt)


@pytest.mark.parametrize(
    "encode",
    [
        imagecodecs.png_encode,
        lambda pixels: imagecodecs.jpeg2k_encode(pixels, reversible=True),
        lambda pixels: b"P6 140 96 65535\n" + pixels.astype(">u2").tobytes(),
    ],
    ids=["png", "jpeg2000", "ppm"],
)
def test_12_bit_colour_in_16_bit_file_is_scaled(encode):
    assert np.array_equal(read_image(encode(PHOTO_12_BIT)), PHOTO)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_large_image_is_oriented_in_spooled_strips(orientation, suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(pixels_module, "_STRIP_PIXELS", 1000)
    monkeypatch.setattr(pixels_module, "_LARGE_IMAGE_PIXELS", 2000)
    stored = Image.fromarray(PHOTO)
    stored.getexif()[0x0112] = orientation
    stored.save(tmp_path / f"a.{suffix}", exif=stored.getexif())
    assert np.array_equal(read_image(tmp_path / f"a.{suffix}"), ImageOps.exif_transpose(stored))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize(("name", "bytes_per_pixel"), [("a.tif", 6), ("a.jpg", 4)])
def test_decoding_holds_one_copy_of_a_large_image(name, bytes_per_pixel, tmp_path):
    if name == "a.tif":
        tifffile.imwrite(tmp_path / name, shape=(8200, 8000, 3), dtype=np.uint16)
    else:
        exif = Image.Exif()
        exif[0x0112] = 6
        Image.new("RGB", (8200, 8000)).save(tmp_path / name, exif=exif)
    code = "import sys, petdino_core.data as d; d.read_image(sys.argv[1]); print(open('/proc/self/status').read())"
    status = subprocess.check_output([sys.executable, "-c", code, tmp_path / name], text=True)
    peak_bytes = 1024 * int(status.partition("VmHWM:")[2].split()[0])
    assert peak_bytes < (bytes_per_pixel + 3) * 8200 * 8000


def test_memory_error_becomes_unreadable_image_error(tmp_path, monkeypatch):
    def fail_allocation(*args):
        raise MemoryError

    Image.fromarray(GREY).save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "new", fail_allocation)
    with pytest.raises(UnreadableImageError, match=r"a\.png: there is not enough memory"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "gif"])
@pytest.mark.filterwarnings("error")
def test_pillow_pixel_limit_is_neither_applied_nor_changed(suffix, tmp_path, monkeypatch):
    Image.fromarray(PHOTO).save(tmp_path / f"a.{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2000)
    monkeypatch.setattr(pixels_module, "_STRIP_PIXELS", 1000)
    filters = list(warnings.filters)
    image = read_image(tmp_path / f"a.{suffix}")
    assert np.array_equal(crop_image(image, (5, 7, 130, 90)), np.asarray(image)[7:90, 5:130])
    assert (Image.MAX_IMAGE_PIXELS, warnings.filters) == (2000, filters)


def test_import_leaves_pillow_limit_and_warning_filters_unchanged():
    code = "import warnings, numpy; from PIL import Image\n"
    code += "before = Image.MAX_IMAGE_PIXELS, list(warnings.filters)\n"
    code += "import petdino_core.data.images\n"
    code += "assert before == (Image.MAX_IMAGE_PIXELS, warnings.filters)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_unsupported_image_type_raises_usage_error():

    for source, type_name in (["a.jpg"], "list"), (object(), "object"), (None, "NoneType"):
        with pytest.raises(UsageError, match=f"image must be one path.* not a {type_name}"):
            read_image(source)


@pytest.mark.parametrize("orientation", [1, 6])
def test_heic_is_decoded_upright_or_names_its_extra(orientation, tmp_path):
    stored = Image.fromarray(PHOTO)
    stored.getexif()[0x0112] = orientation
    pillow_heif.from_bytes("RGB", stored.size, stored.tobytes()).save(
        tmp_path / "a.heic", quality=95, exif=stored.getexif().tobytes()
    )
    expected = ImageOps.exif_transpose(stored)
    assert read_header(tmp_path / "a.heic").size == expected.size
    assert np.abs(np.asarray(read_image(tmp_path / "a.heic"), float) - expected).mean() < 4

    code = "import sys; sys.modules['pillow_heif'] = None; import petdino_core.data as d; d.read_header(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", code, tmp_path / "a.heic"], capture_output=True, text=True)
    assert 'pip install ".[heic]"' in result.stderr.splitlines()[-1]
