"""Reads an image file as a viewer shows it: upright, in 8-bit sRGB, and on white where it is transparent."""

import io
import re
from contextlib import suppress
from itertools import product

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageCms, UnidentifiedImageError
from PIL.Image import Transpose

from baton import limits
from baton.ops.elementary import power

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "AVIF", "TIFF", "ICO")  # Pillow runs other programs for some others
_OTHER_FORMATS = {
    "HEIC": rb"....ftyp(hei|hev|mif1|msf1)",
    "JPEG XL": rb"\xff\x0a|....JXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|....jP  ",
    "SVG": rb".*<svg",
    "PDF": rb"%PDF",
    "PSD": rb"8BPS",
}
_TOO_LARGE = (
    f"an image over the limit of {limits.MAX_IMAGE_PIXELS} pixels, "
    f"or of {limits.MAX_IMAGE_SIDE_PIXELS} along a side; scale it down"
)
# EXIF orientation -> the transpose, whether upright rows are stored as columns, and whether the top one is last.
_ORIENTATIONS = {
    2: (Transpose.FLIP_LEFT_RIGHT, False, False),
    3: (Transpose.ROTATE_180, False, True),
    4: (Transpose.FLIP_TOP_BOTTOM, False, True),
    5: (Transpose.TRANSPOSE, True, False),
    6: (Transpose.ROTATE_270, True, False),
    7: (Transpose.TRANSVERSE, True, True),
    8: (Transpose.ROTATE_90, True, True),
}
_STRIP_PIXELS = 2**20
_PNG_DEPTH_OFFSET = 24
_GREY_MODES = ("1", "L", "LA")
_DEEP_MODES = ("I;16", "I;16B", "I;16L", "I", "F")  # all are grey
_SCREEN_GAMMA = 2.2

Box = tuple[int, int, int, int]


class UnreadableImageError(Exception):
    """Its message is a noun phrase, such as "a damaged image", that completes "<field> has ..."."""


class DecodedImage:
    """An image, or an animation's first frame. Conversions run in strips, so only the decoded file is held whole."""

    def __init__(self, content: bytes) -> None:
        self._image = image = _open(content)
        if image.info.get("default_image"):  # an animated PNG's fallback image, which browsers do not show
            image.seek(1)
        image.load()
        orientation: tuple[Transpose | None, bool, bool] = (None, False, False)
        with suppress(Exception):  # viewers overlook damaged metadata
            orientation = _ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1), orientation)
        self._transpose, self._is_sideways, self._is_reversed = orientation
        self.size = (image.height, image.width) if self._is_sideways else image.size
        self._levels = _black_and_white(image) if image.mode in _DEEP_MODES else None
        self._low_bytes = None
        if image.format == "PNG" and "transparency" in image.info:
            depth_bits = content[_PNG_DEPTH_OFFSET]
            if image.mode == "L":  # Pillow widens pixels of 2 or 4 bits, and not the transparent level
                image.info["transparency"] *= 255 // (2**depth_bits - 1)
            elif image.mode == "RGB" and depth_bits == 16:
                self._low_bytes = _low_bytes(content)
        self._to_srgb = _srgb_transform(image)
        self._gamma_table = _gamma_table(image)

    def resized(self, size: tuple[int, int], resample: int) -> Image.Image:
        """A large image is scaled one channel at a time, which gives the same pixels in a quarter of the memory."""
        image, (width, height) = self._image, self.size
        is_changed = self._transpose is not None or self._to_srgb or self._gamma_table or image.has_transparency_data
        if image.mode in ("RGB", "L") and not is_changed:
            return image.resize(size, resample).convert("RGB")
        if width * height <= 4 * _STRIP_PIXELS:
            return self._rows(0, height).resize(size, resample)
        plane, step, channels = Image.new("L", self.size), _STRIP_PIXELS // width, []
        for channel in "RGB":
            for top in range(0, height, step):
                plane.paste(self._rows(top, min(top + step, height)).getchannel(channel), (0, top))
            channels.append(plane.resize(size, resample))
        return Image.merge("RGB", channels)

    def _rows(self, top: int, bottom: int) -> Image.Image:
        width, height = self.size
        start, end = (height - bottom, height - top) if self._is_reversed else (top, bottom)
        strip = self._in_8_bits((start, 0, end, width) if self._is_sideways else (0, start, width, end))
        alpha = None
        if strip.has_transparency_data:
            strip = strip.convert("RGBA")
            alpha = strip.getchannel("A")
        if self._to_srgb:
            strip = self._to_srgb.apply(strip.convert(self._to_srgb.input_mode))
        elif self._gamma_table:
            strip = strip.convert("RGB").point(self._gamma_table)
        if alpha:
            strip.putalpha(alpha)
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip)
        strip = strip.convert("RGB")
        return strip if self._transpose is None else strip.transpose(self._transpose)

    def _in_8_bits(self, box: Box) -> Image.Image:
        strip, transparent = self._image.crop(box), self._image.info.get("transparency")
        if self._levels:
            black, white = self._levels
            samples = np.asarray(strip)
            grey = np.clip((samples.astype(np.float64) - black) * (255 / (white - black)), 0, 255)
            strip = Image.fromarray(grey.round().astype(np.uint8))
            if transparent is not None:
                strip.putalpha(Image.fromarray(samples != transparent))
        elif self._low_bytes:
            samples = np.asarray(strip, np.uint16) << 8 | np.asarray(self._low_bytes.crop(box))
            del strip.info["transparency"]
            strip.putalpha(Image.fromarray(np.any(samples != transparent, axis=2)))
        return strip


def _open(content: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)  # reads only the header
    except Image.DecompressionBombError:
        raise UnreadableImageError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        names = [name for name, start in _OTHER_FORMATS.items() if re.match(start, content[:1024], re.DOTALL)]
        found = f"an image in {names[0]}, which" if names else "a file that is damaged or"
        raise UnreadableImageError(f"{found} is none of {', '.join(_FORMATS)}") from None
    if image.width * image.height > limits.MAX_IMAGE_PIXELS or max(image.size) > limits.MAX_IMAGE_SIDE_PIXELS:
        raise UnreadableImageError(_TOO_LARGE)
    return image


def _black_and_white(image: Image.Image) -> tuple[float, float]:
    """The black and white levels. 32-bit samples have no standard range, so this picks the first usual one to fit."""
    tags = getattr(image, "tag_v2", {})
    depth_bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    if image.mode.startswith("I;16"):
        white = 2**depth_bits - 1
    else:
        step = _STRIP_PIXELS // image.width
        boxes = [(0, top, image.width, min(top + step, image.height)) for top in range(0, image.height, step)]
        extremes = np.array([(each.min(), each.max()) for each in map(np.asarray, map(image.crop, boxes))], float)
        least, most = extremes.min(), extremes.max()
        whites = (1, 255, 65535) if image.mode == "F" else (255, 65535, 2**31 - 1) if depth_bits == 32 else (32767,)
        # Filters overshoot a little, and viewers clip that.
        if not (fitting := [each for each in whites if least >= -0.25 * each and most <= 1.25 * each]):
            raise UnreadableImageError(f"an image with samples from {least:g} to {most:g}; save it with 8 or 16 bits")
        white = fitting[0]
    return (white, 0) if tags.get(ExifTags.Base.PhotometricInterpretation) == 0 else (0, white)


def _low_bytes(content: bytes) -> Image.Image:
    """The low bytes of a 16-bit PNG. Pillow drops them, but matching the transparent colour needs all 16 bits."""
    image = Image.open(io.BytesIO(content), formats=["PNG"])
    image.tile = [tile._replace(args="RGB;16L") for tile in image.tile]
    image.load()
    return image


def _srgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """None if the image is in sRGB already, so that rounding changes none of its pixels."""
    if not (profile := image.info.get("icc_profile")):
        return None
    mode = "L" if image.mode in _GREY_MODES + _DEEP_MODES else "CMYK" if image.mode == "CMYK" else "RGB"
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:  # viewers overlook a profile that is damaged, or for other channels
        return None
    colours = bytes(level for colour in product(range(0, 256, 51), repeat=3) for level in colour)
    sample = Image.frombytes("RGB", (len(colours) // 3, 1), colours).convert(mode)
    change = ImageChops.difference(transform.apply(sample), sample.convert("RGB"))
    return transform if max(change.tobytes()) > 2 else None


def _gamma_table(image: Image.Image) -> list[int] | None:
    """A lookup table for a PNG that has an unusual gamma and no other colour information."""
    gamma = image.info.get("gamma")
    if not gamma or image.info.keys() & {"srgb", "icc_profile"} or abs(gamma * _SCREEN_GAMMA - 1) < 0.05:
        return None
    return [round(255 * power(level / 255, 1 / (gamma * _SCREEN_GAMMA))) for level in range(256)] * 3
