import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import OpenAPIV31SpecValidator

from tests.support import models
from tests.support.server import ROOT

JSON = "application/json"
TYPED = """
from pydantic import BaseModel, Field, computed_field

class Person(BaseModel):
    age: int = Field(ge=18, alias="Age")

    @computed_field
    def months(self) -> int:
        return 12 * self.age

class PythonPredictor:
    def predict(self, payload: Person) -> Person:
        return payload
"""
PLAIN = "class PythonPredictor:\n    def predict(self, payload{}): ...\n"


class Described:
    def __init__(self, document):
        OpenAPIV31SpecValidator(document).validate()
        self.document, self.post = document, document["paths"]["/predict"]["post"]

    def takes(self, value):
        return self._fits(self.post["requestBody"], value)

    def gives(self, value):
        return self._fits(self.post["responses"]["200"], value)

    def _fits(self, part, value):
        schema = part["content"][JSON]["schema"] | {"components": self.document["components"]}
        return Draft202012Validator(schema).is_valid(value)


def described(server, **options):
    return Described(server.request("GET", "/openapi.json", **options).json())


def test_annotations_describe_the_request_and_the_reply(serve, project):
    server = serve(project("predictor: {path: predictor.py}", TYPED), env={"CORTEX_API_KEYS": "k"})
    assert server.status("/openapi.json") == 401
    api = described(server, headers={"X-API-Key": "k"})
    example = api.post["requestBody"]["content"][JSON]["example"]
    assert api.takes(example) and not api.takes({"Age": 17}) and not api.takes({"age": 20})
    assert api.gives(server.post(json=example, headers={"X-API-Key": "k"}).json())
    assert not api.gives({"age": 18})
    assert api.document["security"] == [{"bearer": []}, {"header": []}]


def test_signature_describes_a_model_with_no_code(model_app):
    client = model_app((ROOT / "examples/iris/model.onnx").read_bytes())
    api, row = Described(client.get("/openapi.json").json), [5.1, 3.5, 1.4, 0.2]
    for request in (
        row,
        [row],
        {"measurements": row},
        {"measurements": [row]},
        [{"measurements": row}],
    ):
        assert api.takes(request) and api.gives(client.post("/predict", json=request).json)
    for request in (row[:3], [["a"] * 4], {"other": row}):
        assert not api.takes(request) and client.post("/predict", json=request).status_code == 400
    assert not api.gives({"output_label": [1], "output_probability": []})


def test_columns_and_what_is_not_finite(model_app):
    columns = models.tensor("age", shape=["N", 1]), models.tensor("city", "O", ["N", 1])
    client = model_app(models.echo(*columns))
    api = Described(client.get("/openapi.json").json)
    for request in ({"age": float("inf"), "city": "Oslo"}, [{"age": 3, "city": "Bern"}]):
        assert api.takes(request) and api.gives(client.post("/predict", json=request).json)
    assert not api.takes({"age": 3, "city": 4})


@pytest.mark.parametrize(
    ("top", "code", "mark"),
    [
        ("", PLAIN.format(""), JSON),
        ("", "import PIL.Image\n" + PLAIN.format(": PIL.Image.Image"), "multipart/form-data"),
        ("", PLAIN.format("").replace("...", "yield 1"), "text/event-stream"),
        ("kind: BatchAPI", PLAIN.format(""), "item_list"),
        ("async: true", PLAIN.format(""), "/predict/{id}"),
        ("protocols: {predict: seldon}", PLAIN.format(""), "SeldonMessage"),
    ],
    ids=["plain", "image", "stream", "batch", "async", "seldon"],
)
def test_each_kind_of_api_has_a_valid_description(serve, project, top, code, mark):
    server = serve(project(f"predictor: {{path: predictor.py}}\n{top}", code))
    assert mark in str(described(server).document)
