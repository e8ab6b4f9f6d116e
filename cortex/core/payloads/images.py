"""Reads payloads that are annotated as Pillow images."""

import base64
import binascii
import io
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from cortex.core.context import Body
from cortex.core.payloads.annotations import Column
from cortex.lib.errors import HTTPError, InputError, TooLarge
from cortex.lib.mappings import MultiValues
from cortex.lib.wording import listing, quote

# Not all that Pillow reads: it would run Ghostscript for EPS.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_ADVICE = "send a JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF: raw, as an upload, or in base64"
_PREFIX = re.compile(rb"(\xef\xbb\xbf)?\s*(data:[^,]{0,100};base64,)?", re.IGNORECASE)
_BASE64 = re.compile(rb"[A-Za-z0-9+/_\s-]+[=\s]*")
_URLSAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_EXAMPLE_SIZE = 32, 32


class ImagePayload:
    """Finds the image in a request, and decodes it to upright RGB.

    A small file may hold a large image, so only its header is read before the request is queued.
    """

    def __init__(self, max_pixels: int) -> None:
        self.columns: dict[str, Column] = {}
        self._max_pixels = max_pixels
        Image.init()
        self._formats = [name for name in FORMATS if name in Image.OPEN]

    def read(self, body: Body) -> bytes:
        # Whatever the content type: `curl --data-binary` calls a file a form.
        raw: bytes = getattr(body, "raw", b"")
        if (data := self._image_in(raw)) is None:
            value = _single_value(body.payload())
            given = value.encode(errors="replace") if isinstance(value, str) else value
            if not isinstance(given, bytes) or (data := self._image_in(given)) is None:
                raise InputError(f"expected an image, got {quote(value)}; {_ADVICE}")
        return data

    def finish(self, read: Any) -> Image.Image:
        if isinstance(read, Image.Image):
            return read
        with self._translate_errors():
            image: Image.Image = Image.open(io.BytesIO(read), formats=self._formats)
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

    def example(self) -> object | None:
        Image.new("RGB", _EXAMPLE_SIZE, "grey").save(file := io.BytesIO(), "PNG")
        return {"image": base64.b64encode(file.getvalue()).decode()}

    def _image_in(self, data: bytes) -> bytes | None:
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


def _single_value(payload: Any) -> Any:
    """Return the only value, or the one named `image`, of a form, object, list or tensor."""
    while True:
        if type(payload) is MultiValues:
            values = [value for _, value in payload.multi_items()]
            files = [x.file.getvalue() for x in values if not isinstance(x, str)]
            # A "+" that was not escaped has become a space.
            values = files or [x.replace(" ", "+") for x in payload.getlist("image") or values]
        elif isinstance(payload, Mapping):
            values = [payload["image"]] if "image" in payload else list(payload.values())
        elif isinstance(payload, np.ndarray) and payload.dtype.kind in "biuf":
            raise InputError(f"expected an image's file, and not an array of numbers; {_ADVICE}")
        elif isinstance(payload, np.ndarray | list):
            values = payload if isinstance(payload, list) else payload.ravel().tolist()
        else:
            return payload
        if len(values) != 1:
            got = listing(payload) if isinstance(payload, Mapping) else "a list"
            raise InputError(f"expected one image, got {len(values)} values ({got}); {_ADVICE}")
        payload = values[0]
