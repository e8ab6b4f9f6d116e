"""What callers send, through the app, to an ONNX model with no code."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from cortex.lib.errors import ModelError, SpecError
from tests.support.in_process import answer, refusal
from tests.support.models import echo, graph, identity, tensor

PEOPLE = echo(
    tensor("age", "int64", [None, 1]),
    tensor("home_city", "O", [None, 1]),
    tensor("_2nd_income", "float32", [None, 1]),
)
ANN = {"age": 31, "home city": "Oslo", "2nd income": 0.5}


def test_null_is_refused_by_name_or_means_what_is_configured(model_app):
    model = identity(shape=["N", 2])
    error = refusal(model_app(model), [[1.0, None]])
    assert 'input "x" at [0, 1]: is null' in error
    assert "missing_values" in error
    assert answer(model_app(model, "missing_values: {x: -1}"), [[1.0, None]]) == {"y": [[1, -1]]}
    assert (
        model_app(model, "missing_values: nan").post("/predict", json=[[1.0, None]]).text
        == '{"y":[[1.0,null]]}'
    )


@pytest.mark.parametrize(("predictor", "top"), [("missing_values: nan", ""), ("", "compat: 0.13")])
def test_null_reaches_the_model_as_nan(model_app, predictor, top):
    model = graph([helper.make_node("IsNaN", ["x"], ["y"])], [tensor("x")], [tensor("y", "bool")])
    assert answer(model_app(model, predictor, top), [1.0, None, math.nan]) == {
        "y": [False, True, True]
    }


@pytest.mark.parametrize(
    ("fills", "problem"), [("{agee: 1}", 'did you mean "age"'), ("{age: 1.5}", "whole number")]
)
def test_wrong_fill_stops_the_start(model_app, fills, problem):
    with pytest.raises(SpecError, match=problem):
        model_app(PEOPLE, f"missing_values: {fills}")


@pytest.mark.parametrize(
    ("dtype", "rows"), [("float32", [[1, 2]]), ("float32", [[0.37, 2.5]]), ("int32", [[7, 8]])]
)
def test_numbers_take_the_declared_width(model_app, dtype, rows):
    assert answer(model_app(identity(dtype, ["N", 2])), rows) == {"y": rows}


@pytest.mark.parametrize("repeats", [1, 2000], ids=["lists", "buffers"])
@pytest.mark.parametrize(
    ("dtype", "value", "problem"),
    [
        ("uint8", [300], "at [0]: 300 does not fit uint8"),
        ("int64", [1.7], "at [0]: expected a whole number (int64), got 1.7"),
        ("bool", ["false"], 'at [0]: expected true or false, got "false"'),
        ("float32", [1e39], "at [0]: 1e+39 is too large for float32"),
        ("float32", [[1, 2], [3]], "at [1]: is a list of 1 where the first is a list of 2"),
    ],
)
def test_values_that_do_not_fit(model_app, dtype, value, problem, repeats):
    assert refusal(model_app(identity(dtype)), value * repeats).startswith(f'input "x" {problem}')


def test_open_and_missing_dimensions(model_app):
    assert answer(model_app(identity("int64", ["rows", "tokens"])), [[4, 5, 6]]) == {
        "y": [[4, 5, 6]]
    }
    client = model_app(identity(shape=["N", 2]))
    assert answer(client, [1, 2]) == {"y": [[1, 2]]}
    assert client.post("/predict", json=[1, 2, 3]).json == {
        "error": 'input "x": expected shape [N, 2], got [3]',
        "example": {"x": [[0, 0]]},
    }


def test_image_is_never_reshaped(model_app):
    error = refusal(model_app(identity(shape=["batch", 3, 8, 8])), np.zeros((1, 8, 8, 3)).tolist())
    assert error.endswith("[batch, 3, 8, 8], got [1, 8, 8, 3]; the channels may need to come first")


def test_inputs_with_defaults(model_app):
    inputs = [tensor("x", shape=[1]), tensor("k", shape=[1])]
    node = helper.make_node("Mul", ["x", "k"], ["y"])
    client = model_app(graph([node], inputs, [tensor("y")], k=np.float32([2])))
    assert answer(client, {"x": [3]}) == answer(client, [3]) == {"y": [6]}
    assert answer(client, {"x": [3], "k": [10]}) == {"y": [30]}
    assert 'missing input "x"' in refusal(client, {"k": [10]})


def test_columns_one_record_and_many(model_app):
    client = model_app(PEOPLE)
    one = {"age_out": [[31]], "home_city_out": [["Oslo"]], "_2nd_income_out": [[0.5]]}
    assert answer(client, ANN | {"id": "extra"}) == one
    assert answer(client, {key.upper(): [value] for key, value in ANN.items()}) == one
    assert client.post("/predict", data=ANN).json == one
    assert answer(client, [ANN, {"_2nd_income": "2", "home_city": "", "age": 7.0}]) == [
        {"age_out": 31, "home_city_out": "Oslo", "_2nd_income_out": 0.5},
        {"age_out": 7, "home_city_out": "", "_2nd_income_out": 2},
    ]
    assert answer(client, []) == []
    assert answer(client, client.get("/predict").json["example"])["home_city_out"] == [["text"]]


@pytest.mark.parametrize(
    ("payload", "problem"),
    [
        ([ANN, ANN | {"age": "old"}], 'row 1, column "age": expected a number, got "old"'),
        ([ANN, ANN | {"home city": None}], 'row 1, column "home city": is null'),
        ([ANN, {"age": 1, "home city": ""}], 'row 1: missing column "_2nd_income"'),
        ([ANN, 3], "row 1: expected a record"),
        (ANN | {"age": [1, 2]}, 'column "home_city" has 1 rows and column "age" has 2'),
        (ANN | {"home-city": "Bern"}, 'could be the input "home_city"; send one'),
        ([1, 2, 3], 'row 0, column "home_city": expected text, got 2'),
        (3, 'expected an object with the inputs "age"'),
    ],
)
def test_errors_name_the_row_and_the_column(model_app, payload, problem):
    assert problem in refusal(model_app(PEOPLE), payload)


def test_list_sent_as_a_form_is_not_cut_to_its_last_value(model_app):
    response = model_app(identity(shape=["N"])).post("/predict", data={"x": ["1", "2"]})
    assert response.json["error"] == 'the form repeats "x"; send arrays as JSON'


def test_output_without_rows_is_not_split_into_records(model_app):
    node = helper.make_node("ReduceSum", ["x"], ["y"])
    client = model_app(graph([node], [tensor("x", shape=["N"])], [tensor("y")]))
    assert 'output "y" has the shape [1], and no' in refusal(client, [{"x": 1}, {"x": 2}])


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        *[
            (f"{u}int{n}", [int(np.iinfo(f"{u}int{n}").min), int(np.iinfo(f"{u}int{n}").max)])
            for u in ("", "u")
            for n in (8, 16, 32, 64)
        ],
        ("float16", [0.1, 65500.0]),
        ("float64", [0.1, 5e-324]),
        ("bool", [True, False]),
        ("O", ["", "naïve\0 🙂"]),
        ("float32", 1.5),
    ],
)
def test_every_tensor_type_passes_through(model_app, dtype, values):
    assert answer(model_app(identity(dtype)), {"x": values}) == {"y": values}


def test_sequences_and_optionals(model_app):
    floats = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    client = model_app(
        echo(
            helper.make_value_info("items", helper.make_sequence_type_proto(floats)),
            helper.make_value_info("maybe", helper.make_optional_type_proto(floats)),
        )
    )
    assert answer(client, [[1], [2, 3]]) == {"items_out": [[1], [2, 3]], "maybe_out": None}
    assert answer(client, {"items": [], "maybe": [4]}) == {"items_out": [], "maybe_out": [4]}
    assert 'input "items" at [1, 0]: expected a number' in refusal(client, [[1], ["x"]])


@pytest.mark.parametrize(
    ("key", "vocabulary"),
    [
        (TensorProto.STRING, {"string_vocabulary": ["1", "2"]}),
        (TensorProto.INT64, {"int64_vocabulary": [1, 2]}),
    ],
)
def test_maps(model_app, key, vocabulary):
    kind = helper.make_map_type_proto(key, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    node = helper.make_node("DictVectorizer", ["x"], ["y"], domain="ai.onnx.ml", **vocabulary)
    client = model_app(graph([node], [helper.make_value_info("x", kind)], [tensor("y")]))
    assert answer(client, {"2": 5}) == answer(client, {"x": {"2": "5"}}) == {"y": [[0, 5]]}
    assert 'at ["2"]: 1e+39 is too large' in refusal(client, {"2": 1e39})
    assert "at least one entry" in refusal(client, {})


def test_bfloat16_is_rounded_as_its_own_library_does(model_app):
    client = model_app(identity(TensorProto.BFLOAT16))
    values = np.float32([1.00390625, 1.01171875, *np.random.default_rng(0).normal(size=200)])
    expected = values.astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(np.float32(answer(client, values.tolist())["y"]), expected)
    assert answer(client, math.nan) == {"y": None}
    assert "too large for bfloat16" in refusal(client, [3.4e38])


def test_float8_output_is_numbers_and_not_bits(model_app):
    node = helper.make_node("Cast", ["x"], ["y"], to=TensorProto.FLOAT8E4M3FN)
    client = model_app(graph([node], [tensor("x")], [tensor("y", TensorProto.FLOAT8E4M3FN)]))
    every = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(np.float32(answer(client, every.tolist())["y"]), every)


def test_type_with_no_json_form_stops_the_start(model_app):
    with pytest.raises(ModelError, match=r'"x" is of type tensor\(float8e5m2\)'):
        model_app(identity(TensorProto.FLOAT8E5M2))


def test_unknown_category_is_the_callers_fault_and_not_offered_as_an_example(model_app):
    node = helper.make_node(
        "OneHotEncoder", ["x"], ["y"], domain="ai.onnx.ml", cats_strings=["Oslo"], zeros=0
    )
    client = model_app(graph([node], [tensor("x", "O", ["N"])], [tensor("y")]))
    assert answer(client, ["Oslo"]) == {"y": [[1]]}
    assert "Unknown Category" in refusal(client, ["oslo"])
    assert client.get("/predict").json["example"] is None


def test_sizes_that_the_model_cannot_combine_are_the_callers_fault(model_app):
    node = helper.make_node("Add", ["x", "k"], ["y"])
    error = refusal(
        model_app(graph([node], [tensor("x")], [tensor("y")], k=np.float32([1, 2]))), [1, 2, 3]
    )
    assert "broadcast" in error
    assert "/" not in error


def test_plain_text_that_opens_with_a_bracket(model_app):
    response = model_app(identity("O")).post(
        "/predict", data="[URGENT] hi", content_type="text/plain"
    )
    assert response.json == {"y": "[URGENT] hi"}


def test_input_that_the_model_itself_refuses_is_the_callers_fault(model_app):
    nodes = [
        helper.make_node("Gather", ["table", "i"], ["g"]),
        helper.make_node("Add", ["g", "b"], ["y"]),
    ]
    inputs = [tensor("i", "int64", ["N", "T"]), tensor("b", shape=["N", "T"])]
    client = model_app(graph(nodes, inputs, [tensor("y")], table=np.float32([1, 2])))
    assert "out of data bounds" in refusal(client, {"i": [5], "b": [0]})
    assert '"T" is 3 here and 2 in "i"' in refusal(client, {"i": [0, 1], "b": [0, 0, 0]})
