"""Recognises image files, and decodes them within a limit on their size."""

import base64
import binascii
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from cortex.lib.errors import HTTPError, InputError, TooLarge

# Not all that Pillow reads: it would run Ghostscript for EPS.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
IMAGE_ADVICE = "send a JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF: raw, as an upload, or in base64"
_PREFIX = re.compile(rb"(\xef\xbb\xbf)?\s*(data:[^,]{0,100};base64,)?", re.IGNORECASE)
_BASE64 = re.compile(rb"[A-Za-z0-9+/_\s-]+[=\s]*")
_URLSAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_EXAMPLE_SIZE = 32, 32


def example_image() -> str:
    """Return a small PNG in base64."""
    Image.new("RGB", _EXAMPLE_SIZE, "grey").save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


class ImageDecoder:
    """Reads images of up to `max_pixels`. Its methods raise HTTPError."""

    def __init__(self, max_pixels: int) -> None:
        self._max_pixels = max_pixels
        Image.init()
        self._formats = [name for name in FORMATS if name in Image.OPEN]

    def decode(self, data: bytes) -> Image.Image:
        """Return a file's image, upright and in RGB."""
        if not self._is_image(data):
            raise InputError(f"the file is not an image; {IMAGE_ADVICE}")
        with self._translate_errors():
            image: Image.Image = Image.open(io.BytesIO(data), formats=self._formats)
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PNG"):
                # Pillow would make white of all but the darkest 256 of its levels.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            elif image.mode in ("I", "F"):
                raise InputError("the image has 32 bits a pixel, and no RGB form; send 8 or 16")
            elif "transparency" in image.info or image.mode in ("RGBA", "LA", "PA"):
                # Without its alpha, a black drawing on a clear canvas would be black all over.
                image = image if image.mode == "RGBA" else image.convert("RGBA")
                (background := Image.new("RGB", image.size, "white")).paste(image, mask=image)
                return background
            return image.convert("RGB")

    def find(self, data: bytes) -> bytes | None:
        """Return the image file that the bytes hold, as it is or in base64, or None."""
        if self._is_image(data):
            return data
        prefix = _PREFIX.match(data)
        assert prefix is not None
        if not _is_base64(data, prefix.end()):
            return None
        try:
            data = base64.b64decode(data[prefix.end() :].translate(_URLSAFE_TO_STANDARD) + b"==")
        except binascii.Error:
            return None
        return data if self._is_image(data) else None

    def _is_image(self, data: bytes) -> bool:
        with self._translate_errors():
            try:
                width, height = Image.open(io.BytesIO(data), formats=self._formats).size
            except UnidentifiedImageError:
                if data[4:12] == b"ftypavif" and "AVIF" in self._formats:
                    raise
                if data[4:11] in (b"ftyphei", b"ftypmif"):
                    raise InputError("the image is a HEIC; convert it to JPEG") from None
                return False
        if width * height > self._max_pixels:
            raise self._too_large(f" of {width} by {height}")
        return True

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise self._too_large("") from None
        except (HTTPError, MemoryError):
            raise
        except Exception:  # each decoder raises errors of its own
            raise InputError("the image is cut short or damaged") from None

    def _too_large(self, size: str) -> TooLarge:
        limit = f"{self._max_pixels:,} pixels (limits.max_image_pixels)"
        return TooLarge(f"the image{size} is over the limit of {limit}")


def _is_base64(data: bytes, start: int) -> bool:
    """Tell whether the rest of the data is base64. `fullmatch` would backtrack if it is not."""
    match = _BASE64.match(data, start)
    return match is not None and match.end() == len(data)
