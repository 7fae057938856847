"""An image is read as a viewer shows it, in little memory, and only for as long as its request lasts."""

import asyncio
import base64
import io
import random
import struct
import subprocess
import sys
import zlib
from contextlib import closing
from hashlib import shake_128

import numpy as np
import psutil
import pytest
from PIL import Image, ImageCms, ImageOps

from baton.api.media import read_source
from baton.api.python.arguments import as_data_url
from baton.errors import RequestError
from baton.images.decoding import DecodedImage, UnreadableImageError
from baton.images.preprocessor import ImagePreprocessor, TiledImage
from baton.models.vision.tiling import Tiling

LANCZOS = Image.Resampling.LANCZOS
TILING = Tiling(32, 64, True, LANCZOS)
NOISE = np.random.default_rng(0).integers(0, 256, (16, 16, 4), np.uint8)
COLOUR, GREY = NOISE[..., :3], NOISE[..., 0]
DEEP_GREY = GREY.astype(np.uint16) * 257
WHITE = [255, 255, 255]


def saved(image, kind="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def shown(content):
    image = DecodedImage(content)
    return np.asarray(image.resized(image.size, LANCZOS)).astype(int)


def png(size, depth_bits, colour_type, rows, **chunks):
    """Pillow writes few of the kinds that it reads."""
    header = struct.pack(">IIBBBBB", *size, depth_bits, colour_type, 0, 0, 0)
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress(b"".join(b"\0" + row for row in rows), 1), "IEND": b""}
    bodies = [name.encode() + body for name, body in chunks.items()]
    framed = [struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body)) for body in bodies]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def deep_png(samples, colour_type, **chunks):
    samples = np.array(samples, ">u2")
    return png(samples.shape[1::-1], 16, colour_type, [row.tobytes() for row in samples], **chunks)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    "content",
    [
        saved(DEEP_GREY),
        deep_png(np.dstack([DEEP_GREY] * 3), 2),
        deep_png(np.dstack([DEEP_GREY, np.full_like(DEEP_GREY, 65535)]), 4),
        saved(DEEP_GREY, "TIFF"),
        saved(DEEP_GREY.astype(">u2"), "TIFF"),
        saved(~DEEP_GREY, "TIFF", tiffinfo={262: 0}),
        saved(DEEP_GREY.astype(np.int32), "TIFF"),
        saved(GREY.astype(np.int32), "TIFF"),
        saved(GREY.astype(np.float32) / 255, "TIFF"),
        saved(GREY.astype(np.float32), "TIFF"),
        saved(GREY, "ICO", sizes=[(16, 16)]),
        saved(GREY, "GIF", save_all=True, append_images=[Image.fromarray(~GREY)]),
        saved(GREY, "WEBP", save_all=True, append_images=[Image.fromarray(~GREY)], lossless=True),
        saved(
            ~GREY, save_all=True, append_images=[Image.fromarray(GREY), Image.new("L", (16, 16))], default_image=True
        ),
        saved(GREY, exif=b"Exif\0\0damaged"),
        saved(GREY, icc_profile=b"damaged"),
        *(
            base64.b64decode(as_data_url(Image.fromarray(samples)).partition(",")[2])
            for samples in (DEEP_GREY, GREY.astype(np.float32) / 255)
        ),
    ],
    ids=lambda content: "",
)
def test_each_depth_and_format_gives_the_pixels_of_8_bits(content):
    assert (shown(content) == GREY[..., None]).all()


@pytest.mark.parametrize(("kind", "mode"), [("AVIF", "RGB"), ("JPEG", "CMYK"), ("TIFF", "CMYK"), ("TIFF", "LAB")])
def test_lossy_colour(kind, mode):
    content = saved(Image.new("RGB", (16, 16), (200, 90, 30)).convert(mode), kind)
    assert np.abs(shown(content) - (200, 90, 30)).max() <= 4


@pytest.mark.parametrize(
    ("content", "second"),
    [
        (deep_png([[0x1000, 0x1001]], 0, tRNS=b"\x10\x00"), [16] * 3),
        (deep_png([[[0x1000] * 3, [0x1001] * 3]], 2, tRNS=b"\x10\x00" * 3), [16] * 3),
        (deep_png([[[0, 0], [0, 65535]]], 4), [0] * 3),
        (png((2, 1), 1, 0, [b"\x80"]), [0] * 3),
        (png((2, 1), 2, 0, [b"\x60"], tRNS=b"\0\1"), [170] * 3),
        (png((2, 1), 4, 0, [b"\x12"], tRNS=b"\0\1"), [34] * 3),
        (png((2, 1), 8, 3, [b"\0\1"], PLTE=bytes(6), tRNS=b"\0\x80"), [127] * 3),
        (png((2, 1), 8, 4, [b"\0\0\0\x80"]), [127] * 3),
    ],
    ids=lambda value: "",
)
def test_what_is_transparent_is_white(content, second):
    assert shown(content).tolist() == [[WHITE, second]]


def test_colour_profiles_and_gamma():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert (shown(saved(COLOUR, icc_profile=srgb)) == COLOUR).all()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    for kind, options in (("PNG", {}), ("TIFF", {}), ("WEBP", {"lossless": True})):
        assert np.abs(shown(saved(COLOUR, kind, icc_profile=swapped, **options)) - COLOUR[..., ::-1]).max() <= 1
    clear = np.array([[[9, 9, 9, 0], [255, 0, 0, 255]]], np.uint8)
    assert shown(saved(clear, icc_profile=swapped)).tolist() == [[WHITE, [0, 0, 255]]]
    for gamma, level in ((45455, 55), (100000, 127)):
        assert (shown(png((1, 1), 8, 0, [bytes([55])], gAMA=struct.pack(">I", gamma))) == level).all()


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_orientation(kind):
    assert (shown(saved(COLOUR[:8], kind, exif=turned(6))) == np.rot90(COLOUR[:8], -1)).all()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\0\0\0\x18ftypheic" + bytes(40), "in HEIC"),
        (b"\xff\x0a" + bytes(40), "in JPEG XL"),
        (b'<?xml version="1.0"?>\n<svg></svg>', "in SVG"),
        (saved(np.full((2, 2), np.nan, np.float32), "TIFF"), "samples from nan"),
        (saved(np.full((2, 2), -1e6, np.float32), "TIFF"), "samples from -1e"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(content, words):
    with pytest.raises(UnreadableImageError, match=words):
        DecodedImage(content)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_strips_give_the_pixels_of_the_whole(orientation):
    """Stored pages are keyed by them."""
    rng = random.Random(orientation)
    size = [(2100, 2050), (270, 16000), (16000, 270), (1500, 2900)][orientation % 4]
    noise = np.random.default_rng(orientation).integers(0, 256, (size[1], size[0], 4), np.uint8)
    mode, resample = ("RGBA", "L", "RGB")[orientation % 3], (1, 1, 1, 1, 1, 0, 2, 3, 4)[orientation]
    content = saved(Image.fromarray(noise).convert(mode), exif=turned(orientation), compress_level=0)
    whole = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGBA")
    whole = Image.alpha_composite(Image.new("RGBA", whole.size, "white"), whole).convert("RGB")
    for tiling in (Tiling(512, rng.choice([1536, 2048]), True, resample), Tiling(512, None, False, resample)):
        target = tiling.sizes(whole.size)[0]
        assert DecodedImage(content).resized(target, resample).tobytes() == whole.resize(target, resample).tobytes()


@pytest.mark.parametrize(("colour_type", "pixel_bytes"), [(6, 4), (0, 1)])
def test_memory_is_near_the_decoded_size(colour_type, pixel_bytes):
    content = png((8192, 8192), 8, colour_type, [bytes(8192 * pixel_bytes)] * 8192)
    code = (
        "import re, sys; from baton.images.process import Tiling, cut\n"
        "peak_kb = lambda: int(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])\n"
        "before_kb = peak_kb(); cut(sys.stdin.buffer.read(), Tiling(512, 2048, True, 2)); print(peak_kb() - before_kb)"
    )
    grown_kb = int(subprocess.run([sys.executable, "-c", code], input=content, capture_output=True, check=True).stdout)
    assert grown_kb * 1024 < 8192**2 * pixel_bytes + 128 * 2**20


def test_two_images_are_decoded_at_once_and_none_after_its_request():
    content = png((8192, 8192), 8, 0, [bytes(8192)] * 8192)

    async def read():
        return content

    def decoders():
        [server] = [each for each in psutil.Process().children() if "baton.images.process" in each.cmdline()]
        return server.children()

    async def main():
        with closing(ImagePreprocessor()) as preprocessor:
            await preprocessor.preprocess(lambda: asyncio.sleep(0, saved(GREY)), TILING, "image")
            async with asyncio.timeout(30):
                while decoders():
                    await asyncio.sleep(0.01)
                requests = [asyncio.create_task(preprocessor.preprocess(read, TILING, "image")) for _ in range(6)]
                while len(decoders()) < 2:
                    await asyncio.sleep(0.01)
                assert len(decoders()) == 2
                for request in requests:
                    request.cancel()
                while decoders():
                    await asyncio.sleep(0.01)

    asyncio.run(main())


def test_tiles_are_bounded_over_requests():
    preprocessor, picture = ImagePreprocessor(), TiledImage(1, 1, [bytes(2**20)], b"")
    preprocessor._most_tile_bytes = 2**20
    for _ in range(2):
        with (
            preprocessor.holding(picture),
            pytest.raises(RequestError, match="set aside"),
            preprocessor.holding(picture),
        ):
            pass


def test_base64_in_pieces():
    content = random.Random(0).randbytes(2**21)
    source = base64.encodebytes(content).decode()
    assert asyncio.run(read_source(source, "image", [], allows_paths=False)) == content
    with pytest.raises(RequestError, match="not base64"):
        asyncio.run(read_source(source.rstrip("=\n"), "image", [], allows_paths=False))


def test_resizing_gives_the_same_pixels_on_every_machine():
    """Pillow's Lanczos filter takes sines from the C library, and then rounds its taps to 22 bits."""
    image = Image.frombytes("RGB", (97, 61), shake_128(b"pixels").digest(97 * 61 * 3))
    resized = [image.resize(size, Image.Resampling.LANCZOS).tobytes() for size in ((512, 322), (40, 33))]
    assert shake_128(b"".join(resized)).hexdigest(8) == "4e9e94dba591846e"
