"""Payloads that are annotated as dataclasses or Pydantic models."""

import json
from dataclasses import asdict, dataclass, field

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cortex
from cortex.core.payloads.records import RecordPayload
from cortex.jobs.runner.calls import LazyBody
from cortex.lib.errors import InputError
from tests.support.concurrent_requests import ask_together
from tests.support.server import CORTEX

ECHO = """
class PythonPredictor:
    def predict(self, payload: Order) -> Order:
        assert type(payload) is Order and all(type(x) is Item for x in payload.items)
        return payload
"""
FIELDS = """
{decorator}
class Item{base}:
    price: float

{decorator}
class Order{base}:
    age: Annotated[int, {bound}]
    city: Literal["Oslo", "Bern"] = "Oslo"
    tags: tuple[str, ...] = ()
    items: tuple[Item, ...] = ()
"""
TOP = "from typing import Annotated, Literal\nfrom dataclasses import dataclass\n"
STYLES = {
    "dataclass": ("from msgspec import Meta", "@dataclass", "", "Meta(ge=18)"),
    "dataclass with Field": ("from pydantic import Field", "@dataclass", "", "Field(ge=18)"),
    "pydantic": ("from pydantic import BaseModel, Field", "", "(BaseModel)", "Field(ge=18)"),
    "pydantic 1": ("from pydantic.v1 import BaseModel, Field", "", "(BaseModel)", "Field(ge=18)"),
}


def code(style, top=""):
    imports, decorator, base, bound = STYLES[style]
    return top + TOP + imports + FIELDS.format(decorator=decorator, base=base, bound=bound) + ECHO


def refusal(api, payload, status=400):
    with pytest.raises(cortex.HTTPError) as caught:
        api.predict(payload)
    assert caught.value.status == status
    return caught.value.message


@pytest.mark.parametrize("top", ["", "from __future__ import annotations\n"])
@pytest.mark.parametrize("style", STYLES)
def test_payload_is_validated_and_a_refusal_names_the_field(load, style, top):
    api = load(code(style, top))
    order = {"age": "31", "items": [{"price": 2}], "other": 1}
    assert api.predict(order) == {"age": 31, "city": "Oslo", "tags": [], "items": [{"price": 2.0}]}
    assert refusal(api, {}).startswith('field "age": ')
    assert refusal(api, {"age": 17}).startswith('field "age": ')
    assert refusal(api, {"age": 31, "city": "Rome"}).startswith('field "city": ')
    for item in ({"price": "x"}, {}):
        problem = refusal(api, {"age": 31, "items": [{"price": 1}, item]})
        assert problem.startswith('field "items[1].price": ')
    assert refusal(api, 5).startswith("the payload: ")
    assert api.predict(api.example)["age"] == 18


@pytest.mark.parametrize("style", STYLES)
def test_attributes_are_in_the_order_of_the_class_and_not_of_the_request(load, style):
    api = load(code(style).replace("return payload", "return list(vars(payload))"))
    assert api.predict({"items": [], "age": 31}) == ["age", "city", "tags", "items"]


def test_key_may_spell_a_field_as_a_header_does():
    @dataclass
    class Flower:
        petal_width: float = 1.0
        kind: str = ""

    def read(value, annotation=Flower):
        return RecordPayload(annotation, "predict").read(LazyBody(lambda: value))

    assert read({"Petal Width": 2, "other": 3}) == Flower(2.0)
    assert read({"Petal Width": 2, "petal_width": 3}) == Flower(3.0)
    assert read([{"KIND": "a"}, {"petal.width": 2}], list[Flower]) == [
        Flower(kind="a"),
        Flower(2.0),
    ]
    with pytest.raises(InputError, match='both "Petal Width" and "petal-width"'):
        read({"Petal Width": 2, "petal-width": 3})


def test_every_way_in_gives_the_same_object(serve, project, statsd):
    spec = (
        "name: m\npredictor: {path: predictor.py}\ntracker: {model_type: classification, key: city}"
    )
    server = serve(project(spec, code("pydantic").replace("-> Order", "")))
    whole = {"age": 31, "city": "Bern", "tags": ["a"], "items": []}
    fields = {"age": 31, "city": "Bern", "tags": ["a"]}
    assert server.post(data=fields).json() == whole
    assert server.post(data=fields, files={"other": b"x"}).json() == whole
    assert server.predict({"jsonData": fields}, "/api/v1.0/predictions")["jsonData"] == whole
    columns = {"age": [31], "city": ["Bern"], "tags": ["a"]}
    assert server.predict({"inputs": columns}, "/v1/models/m:predict")["outputs"] == whole
    assert server.metrics()['cortex_predictions_total{class="Bern"}'] == 4
    reply = server.post(json={"age": []})
    assert (reply.status_code, reply.json()["example"]) == (400, {"age": 18})


def test_list_of_records_is_made_from_columns_too(serve, project):
    predictor = """
        from dataclasses import dataclass

        @dataclass
        class Row:
            x: int
            pair: list[int]

        class PythonPredictor:
            def predict(self, payload: list[Row]) -> list[Row]:
                return [Row(row.x + 1, row.pair[::-1]) for row in payload]
    """
    server = serve(project("name: m\npredictor: {path: predictor.py}", predictor))
    rows = [{"x": 1, "pair": [1, 2]}, {"x": 2, "pair": [3, 4]}]
    answers = [{"x": 2, "pair": [2, 1]}, {"x": 3, "pair": [4, 3]}]
    assert server.predict(rows) == answers
    assert server.predict({"instances": rows}, "/v1/models/m:predict") == {"predictions": answers}
    uneven = server.post("/v1/models/m:predict", json={"inputs": {"x": [1, 2], "pair": [[1]]}})
    assert "the same number of rows" in uneven.text


def test_bad_request_fails_alone_in_a_batch(serve, project):
    predictor = """
        from dataclasses import dataclass

        @dataclass
        class Row:
            x: int

        class PythonPredictor:
            def predict_batch(self, payloads: list[Row]):
                return [2 * each.x for each in payloads]
    """
    server = serve(project("predictor: {path: predictor.py}", predictor))
    one, bad, other = ask_together(server, [{"x": 1}, {"x": "a"}, {"x": 3}])
    assert (one, other) == ((200, 2), (200, 6))
    assert bad[0] == 400 and 'field \\"x\\"' in bad[1]


def test_validator_chooses_its_status_and_a_bug_in_one_is_a_500(load):
    api = load("""
        import cortex, pydantic

        class Ask(pydantic.BaseModel):
            x: int

            @pydantic.field_validator("x")
            def check(cls, x):
                raise [ValueError("too odd"), cortex.HTTPError(422, "mine"), KeyError("bug")][x]

        class PythonPredictor:
            def predict(self, payload: Ask) -> "NotImported":
                return 1
    """)
    assert refusal(api, {"x": 0}) == 'field "x": too odd'
    assert refusal(api, {"x": 1}, 422) == "mine"
    assert "KeyError('bug')" in refusal(api, {"x": 2}, 500)
    assert api.example is None


def test_many_faults_make_a_short_message(load):
    problem = refusal(load(code("pydantic")), {"age": 31, "items": [{}] * 5000})
    assert problem.count("field ") == 20 and problem.endswith("and 4,990 more")


def test_annotation_with_no_json_form_stops_the_start(load):
    with pytest.raises(cortex.StartError, match=r"PythonPredictor.predict: .* it holds socket"):
        load("""
            import dataclasses, socket

            @dataclasses.dataclass
            class Ask:
                x: socket.socket

            class PythonPredictor:
                def predict(self, payload: Ask): ...
        """)


def test_other_annotations_leave_the_payload_alone(load):
    api = load("class PythonPredictor:\n    def predict(self, payload: dict): return payload")
    assert api.predict([1]) == [1]


@dataclass
class Tree:
    size: int
    name: str = ""
    twigs: "list[Tree]" = field(default_factory=list)


KEYS = st.sampled_from(["size", "name", "twigs"])
ANYTHING = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)
TREES = RecordPayload(Tree, "predict")


@given(ANYTHING)
def test_any_json_is_read_or_refused(value):
    try:
        tree = TREES.read(LazyBody(lambda: value))
    except InputError as error:
        assert error.message.startswith(("field ", "the payload"))
    else:
        assert tree.size == float(value["size"]) or tree.size == value["size"]
        assert TREES.read(LazyBody(lambda: asdict(tree))) == tree


CUSTOMER = """
    import dataclasses, enum

    class Plan(enum.Enum):
        FREE, PRO = "free", "pro"

    @dataclasses.dataclass
    class Customer:
        zip: str
        plan: Plan
        age: float | None = None

    class PythonPredictor:
        def predict(self, payload: Customer):
            return payload
"""


def test_fields_types_hold_for_forms_tensors_and_csv(serve, launch, project, tmp_path):
    spec = "name: m\npredictor: {path: predictor.py}"
    folder = project(spec, CUSTOMER, {"in.csv": "zip,plan,age\n90210,pro,\n"})
    server, expected = serve(folder), {"zip": "90210", "plan": "pro", "age": None}
    assert server.post(data=expected | {"age": ""}).json() == expected
    columns = {"inputs": {"zip": ["90210"], "plan": ["pro"], "age": [3]}}
    assert server.predict(columns, "/v1/models/m:predict")["outputs"] == expected | {"age": 3}
    problem = server.post(json=expected | {"plan": "gold"}).json()["error"]
    assert problem.endswith('expected one of "free", "pro"')

    places = f"--input={folder}/in.csv", f"--output={tmp_path}/out"
    assert launch(folder, *places, command=(CORTEX, "job", "submit")).wait() == 0
    (results,) = tmp_path.glob("out/results-*")
    assert json.loads(results.read_text())["result"] == expected


def test_signature_that_the_annotation_has_outgrown_is_warned_of(serve, project):
    spec = "predictor: {path: predictor.py, signature: {inputs: {x: float32}}}"
    assert 'predictor.signature has the inputs "x", and' in serve(project(spec, CUSTOMER)).log


@pytest.mark.parametrize("style", STYLES)
def test_number_that_is_not_finite_is_refused_at_any_depth(load, style):
    api = load(code(style))
    for price in (float("nan"), "nan", "NaN", float("-inf"), "inf", "1e999"):
        problem = refusal(api, {"age": 31, "items": [{"price": 1}, {"price": price}]})
        assert problem.startswith('field "items[1].price": ')


def test_nan_that_the_predictor_asks_for_or_makes_itself_is_let_in(load):
    api = load("""
        import math
        from pydantic import BaseModel, Field, field_validator

        class Row(BaseModel):
            name: str = ""
            asked: float = Field(0, allow_inf_nan=True)
            default: float = math.nan
            filled: float | None = 0

            @field_validator("filled")
            def fill(cls, value):
                return math.nan if value is None else value

        class PythonPredictor:
            def predict(self, payload: Row):
                return [math.isnan(x) for x in (payload.asked, payload.default, payload.filled)]
    """)
    assert api.predict({"name": "Nan", "asked": "nan"}) == [True, True, False]
    for name in ("finance", "Nan"):
        assert api.predict({"name": name, "filled": None}) == [False, True, True]
    assert refusal(api, {"default": "nan"}).startswith('field "default": expected a finite')


def test_missing_values_may_let_nan_in_but_not_infinity(project):
    spec = "predictor: {path: predictor.py, missing_values: nan}"
    with cortex.load(project(spec, code("dataclass"))) as api:
        assert api.predict({"age": 31, "items": [{"price": "nan"}]})["items"] == [{"price": None}]
        assert "got infinity" in refusal(api, {"age": 31, "items": [{"price": "inf"}]})
