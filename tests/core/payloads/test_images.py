"""Payloads that are annotated as images."""

import base64
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cortex
from cortex.core.payloads.images import ImagePayload
from cortex.jobs.runner.calls import LazyBody
from cortex.lib.errors import HTTPError

PREDICTOR = """
import PIL.Image

class PythonPredictor:
    def predict(self, payload: PIL.Image.Image):
        return {"mode": payload.mode, "size": payload.size, "corner": payload.getpixel((0, 0))}
"""
RED = {"mode": "RGB", "size": [3, 2], "corner": [255, 0, 0]}


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def red(kind="PNG", **options):
    return saved(Image.new("RGB", (3, 2), "red"), kind, **options)


def test_image_comes_raw_as_an_upload_or_in_base64(engine, serve, project):
    server = serve(project("name: m\npredictor: {path: predictor.py}", PREDICTOR))
    data, form = red(), {"Content-Type": "application/x-www-form-urlencoded"}
    text = base64.b64encode(data).decode()
    for request in (
        {"data": data},
        {"data": data, "headers": {"Content-Type": "image/jpeg"}},
        {"data": data, "headers": form},
        {"files": {"anything": data}, "data": {"note": "beside it"}},
        {"data": {"image": text}},
        {"data": base64.encodebytes(data).replace(b"\n", b"\r\n"), "headers": form},
        {"data": "\ufeff".encode() + text.encode(), "headers": {"Content-Type": "text/plain"}},
        {"json": text},
        {"json": base64.urlsafe_b64encode(data).decode().rstrip("=")},
        {"json": {"image": f"data:image/png;base64,{text}"}},
        {"json": {"image": {"b64": text}}},
    ):
        assert server.post(**request).json() == RED, request
    assert server.predict({"inputs": [{"b64": text}]}, "/v1/models/m:predict")["outputs"] == RED
    assert server.predict({"binData": text}, "/api/v1.0/predictions")["jsonData"] == RED
    assert server.predict(server.request("GET", "/predict").json()["example"])["mode"] == "RGB"
    assert "expected one image, got 2" in server.post(files={"a": data, "b": data}).text


def test_image_is_upright_and_in_rgb(load):
    api = load(
        PREDICTOR.replace("import PIL.Image", "from PIL import Image").replace("PIL.Image.", "")
    )
    sideways, exif = Image.new("RGB", (2, 3), "blue"), Image.Exif()
    sideways.putpixel((0, 2), (255, 0, 0))
    exif[0x0112] = 6
    for kind in ("PNG", "TIFF", "WEBP"):
        assert api.predict(saved(sideways, kind, exif=exif, lossless=True)) == RED
    assert api.predict(saved(sideways, "JPEG", exif=exif))["size"] == [3, 2]
    for mode, kind in (("RGBA", "PNG"), ("P", "GIF"), ("CMYK", "TIFF"), ("RGB", "BMP")):
        assert api.predict(saved(Image.new("RGB", (3, 2), "red").convert(mode), kind)) == RED
    for mode in ("RGBA", "LA"):
        assert api.predict(saved(Image.new(mode, (3, 2))))["corner"] == [255, 255, 255]
    deep = Image.fromarray(np.full((2, 3), 100 * 257, np.uint16))
    assert api.predict(saved(deep))["corner"] == [100, 100, 100]
    assert api.predict(Image.new("RGB", (3, 2), "red")) == RED


@pytest.mark.parametrize(
    ("payload", "status", "problem"),
    [
        (
            saved(Image.new("1", (101, 100))),
            413,
            "of 101 by 100 is over the limit of 10,000 pixels",
        ),
        (saved(Image.effect_noise((90, 90), 50))[:2000], 400, "cut short or damaged"),
        (saved(Image.new("F", (2, 2)), "TIFF"), 400, "32 bits"),
        (red("EPS"), 400, "expected an image"),
        (b"", 400, "expected an image"),
        ({"url": "http://127.0.0.1:1/cat.png"}, 400, "expected an image"),
        ({"a": 1, "b": 2}, 400, 'got 2 values ("a", "b")'),
    ],
    ids=range(7),
)
def test_what_is_no_image_or_too_large_is_refused(load, payload, status, problem):
    api = load(PREDICTOR, "limits: {max_image_pixels: 10000}")
    with pytest.raises(cortex.HTTPError) as caught:
        api.predict(payload)
    assert caught.value.status == status and problem in caught.value.message


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from(["PNG", "JPEG", "GIF", "TIFF", "BMP"]),
    st.integers(0, 150),
    st.binary(max_size=4),
)
def test_damaged_file_is_read_or_refused(kind, at, patch):
    data, images = red(kind), ImagePayload(10_000)
    try:
        image = images.finish(images.read(LazyBody(lambda: data[:at] + patch + data[at + 2 :])))
    except HTTPError as error:
        assert error.status in (400, 413)
    else:
        assert image.mode == "RGB" and image.width * image.height <= 10_000


def test_image_is_found_beside_other_fields_and_in_an_unescaped_form(serve, project):
    server = serve(project("predictor: {path: predictor.py}", PREDICTOR))
    text = base64.b64encode(red("BMP") + b"\xfb\xef\xbe" * 2).decode()
    assert "+" in text and server.predict({"id": 3, "image": text}) == RED
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert server.post(data=f"id=3&image={text}", headers=form).json() == RED
    assert "is a HEIC" in server.post(data=b"\0\0\0\x18ftypheic" + bytes(40)).text
    assert "cut short" in server.post(data=red("AVIF")[:60]).text
