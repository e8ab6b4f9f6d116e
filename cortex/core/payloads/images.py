"""Reads payloads that are annotated as Pillow images."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from cortex.core.context import Body
from cortex.core.payloads.annotations import Column
from cortex.lib.errors import InputError
from cortex.lib.images import IMAGE_ADVICE, ImageDecoder, example_image
from cortex.lib.mappings import MultiValues
from cortex.lib.wording import listing, quote


class ImagePayload:
    """Finds the image in a request, and decodes it to upright RGB.

    A small file may hold a large image, so only its header is read before the request is queued.
    """

    def __init__(self, max_pixels: int) -> None:
        self.columns: dict[str, Column] = {}
        self._decoder = ImageDecoder(max_pixels)

    def read(self, body: Body) -> bytes:
        # Whatever the content type: `curl --data-binary` calls a file a form.
        raw: bytes = getattr(body, "raw", b"")
        if (data := self._decoder.find(raw)) is None:
            value = _single_value(body.payload())
            given = value.encode(errors="replace") if isinstance(value, str) else value
            if not isinstance(given, bytes) or (data := self._decoder.find(given)) is None:
                raise InputError(f"expected an image, got {quote(value)}; {IMAGE_ADVICE}")
        return data

    def finish(self, read: Any) -> Image.Image:
        return read if isinstance(read, Image.Image) else self._decoder.decode(read)

    def example(self) -> object | None:
        return {"image": example_image()}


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
            raise InputError(
                f"expected an image's file, and not an array of numbers; {IMAGE_ADVICE}"
            )
        elif isinstance(payload, np.ndarray | list):
            values = payload if isinstance(payload, list) else payload.ravel().tolist()
        else:
            return payload
        if len(values) != 1:
            got = listing(payload) if isinstance(payload, Mapping) else "a list"
            raise InputError(
                f"expected one image, got {len(values)} values ({got}); {IMAGE_ADVICE}"
            )
        payload = values[0]
