"""How columns and rows become the inputs of a model with no code."""

import json

import numpy as np
import pytest
from onnx import helper

from cortex.jobs.runner.model import ModelScorer
from cortex.lib.client.onnx import OnnxModel
from cortex.lib.errors import JobError
from tests.jobs.inputs.reading import parquet_of
from tests.support.models import echo, graph, identity, tensor


@pytest.fixture
def score(model_app, files):
    """Return a function that gives each row's outputs, or its error."""

    def score(model, data, name="a.csv", predictor="", **options):
        api = model_app(model, predictor).api
        scorer = ModelScorer(api, next(iter(api.repository.entries())).name, None, 1)
        batches = files({name: data}, **options).batches(has_code=False)
        lines = b"".join(scorer.score(*each).lines for each in batches).splitlines()
        return [x.get("error") or x["result"] for x in map(json.loads, lines)]

    return score


@pytest.mark.parametrize(
    ("shape", "data", "options", "rows"),
    [
        (["N", 2], "b,a\n1,2\n3,4\n", {}, [[1, 2], [3, 4]]),
        (["N", 2], ",a,b\n0,1,2\n", {}, [[1, 2]]),
        (["N", 2], "1,2\n3,4\n", {"has_header": False}, [[1, 2], [3, 4]]),
        (["N", 2], "a,id,b\n1,9,2\n", {"keep": ("ID",)}, [[1, 2]]),
        (["N", 2], "a,b,c\n1,2,3\n", {"columns": ("c", "a"), "keep": ("a",)}, [[3, 1]]),
        (["N", 2], "a;b\n1,5;2\n", {}, [[1.5, 2]]),
        (["N", 3], "x,y,z\n1,2,3\n4,5,6\n", {}, [[1, 2, 3], [4, 5, 6]]),
        (["N", "M"], "x,y\n1,2\n", {"columns": ("y", "x")}, [[2, 1]]),
        (["N", "M"], "x,y\n1,2\n", {}, [1]),
        (["N", 3], 'id,X\na,"[1, 2, 3]"\nb,"[4,5,6]"\n', {}, [[1, 2, 3], [4, 5, 6]]),
        (["N", "M"], 'v\n"[1,2]"\n"[3,4,5]"\n', {}, [[1, 2], [3, 4, 5]]),
        (["N"], "note,x\na,1\nb,2\n", {"keep": ("x",)}, [1, 2]),
        (["N", 1], "a\n1\n2\n", {}, [1, 2]),
        ([], "a\n1\n2\n", {}, [1, 2]),
        ([2], "a,b\n1,2\n3,4\n", {}, [[1, 2], [3, 4]]),
        ([2, 2], 'x\n"[[1,2],[3,4]]"\n', {}, [[[1, 2], [3, 4]]]),
        (["N", 2], "[1,2]\n[3,4]\n", {"name": "a.jsonl"}, [[1, 2], [3, 4]]),
        (["N", 2], '{"id":7,"x":[1,2]}\n[3,4]\n', {"name": "a.jsonl"}, [[1, 2], [3, 4]]),
        (
            ["N", 2],
            '{"a":1,"b":2}\n{"b":4,"a":3}\n',
            {"name": "a.jsonl", "columns": ("a", "b")},
            [[1, 2], [3, 4]],
        ),
    ],
)
def test_single_input(score, shape, data, options, rows):
    assert score(identity(shape=shape), data, **options) == [{"y": row} for row in rows]


@pytest.mark.parametrize("name", ["text", "Review Text", "X"])
def test_header_above_text_is_known_by_its_name(score, name):
    assert score(identity("object", ["N"]), f"{name}\ngood\n") == [{"y": "good"}]


def test_single_input_takes_a_partition_column_only_where_it_is_put(score):
    model, data = identity(shape=["N", "M"]), parquet_of({"a": [1], "b": [3]})
    assert score(model, data, "k=2/a.parquet") == [{"y": [1, 3]}]
    assert score(model, data, "k=2/a.parquet", columns=("a", "k", "b")) == [{"y": [1, 2, 3]}]


def test_parquet_list_is_a_tensor(score):
    data = parquet_of({"id": ["a", "b"], "x": [[1, 2, 3], [4, 5, 6]]})
    assert score(identity(shape=[3]), data, "a.parquet") == [{"y": [1, 2, 3]}, {"y": [4, 5, 6]}]


@pytest.mark.parametrize(
    ("dtype", "good", "cell", "error"),
    [
        ("float32", "1", "abc", 'expected a number, got "abc"'),
        ("float32", "1", "1e39", "1e+39 is too large for float32"),
        ("float32", "1", "NA", "is null; send a value, or set predictor.missing_values to nan"),
        (
            "float32",
            "[1]",
            "[1. 2.]",
            'expected a list as in JSON, such as [1.5, 2], got "[1. 2.]"',
        ),
        ("int8", "1", "128", "128 does not fit int8, which holds -128 to 127"),
        ("int64", "1", "1.5", 'expected a whole number, got "1.5"'),
        ("bool", "true", "maybe", 'expected true or false, got "maybe"'),
    ],
)
def test_bad_cell_fails_alone(score, dtype, good, cell, error):
    data = "\n".join(["v", *[good] * 6, cell, *[good] * 6])
    rows = score(identity(dtype, ["N", 1]), data)
    assert rows.pop(6).startswith(f'column "v": {error}')
    assert rows == [{"y": 1}] * 12


def test_inputs_are_found_by_name_and_gaps_are_filled(score):
    model = echo(tensor("unit_price", shape=["N", 1]), tensor("city", "object", ["N", 1]))
    fills = "missing_values: {unit_price: -1, city: unknown}"
    assert score(model, "City,other,Unit Price\n,x,\nNA,x,2\n", predictor=fills) == [
        {"unit_price_out": -1, "city_out": "unknown"},
        {"unit_price_out": 2, "city_out": "NA"},
    ]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            identity(shape=["N", 2]),
            'the input "x" has the shape [N, 2], and there are 3 columns for it: "a", "b", "c"; '
            "leave some out with --keep, or name those that it takes with --columns",
        ),
        (
            identity(shape=["N", 4]),
            'the input "x" has the shape [N, 4], and there are 3 columns for it: "a", "b", "c"; '
            "name all that it takes with --columns, which may include those of --keep",
        ),
        (
            identity(shape=[8, 3]),
            'the input "x" has the shape [8, 3]; '
            "export the model with a first dimension of 1, or of any size",
        ),
        (echo(tensor("a"), tensor("d")), 'the model needs the columns "d"; got "a", "b", "c"'),
        (
            graph(
                [helper.make_node("Neg", ["k"], ["y"])],
                [tensor("k", shape=[1])],
                [tensor("y")],
                k=np.float32([1]),
            ),
            'the model needs the columns "k"; got "a", "b", "c"',
        ),
    ],
    ids=range(5),
)
def test_columns_that_fit_no_row_end_the_job(score, model, message):
    with pytest.raises(JobError) as caught:
        score(model, "a,b,c\n1,2,3\n")
    assert str(caught.value) == message


def test_named_inputs_ask_for_a_header_row(score):
    with pytest.raises(JobError, match="add a header row that names them"):
        score(echo(tensor("a"), tensor("b")), "1,2\n", has_header=False)


def test_rows_that_would_affect_each_other_run_apart(score):
    node = helper.make_node("CumSum", ["x", "axis"], ["y"])
    model = graph([node], [tensor("x", shape=["N"])], [tensor("y")], axis=np.array(0))
    assert score(model, "x\n" + "1\n" * 10) == [{"y": 1}] * 10


BAD_CSV = ["1,2,3", "1", "x,2", ",2", "1e39,2", "1,1.5"]
BAD_JSON = ['{"a":1}', "{", '{"a":"x","b":2}', '{"a":null,"b":2}', '{"a":1e39,"b":2}', "[1]"]


@pytest.mark.parametrize(
    ("name", "header", "good", "bad"),
    [("a.csv", ["a,b"], "{},2", BAD_CSV), ("a.jsonl", [], '{{"a":{},"b":2}}', BAD_JSON)],
)
def test_bad_rows_cost_the_model_no_runs(score, monkeypatch, name, header, good, bad):
    runs, run = [], OnnxModel.run_by_column
    monkeypatch.setattr(
        OnnxModel,
        "run_by_column",
        lambda self, feed: runs.append(len(feed["a"])) or run(self, feed),
    )
    model = echo(tensor("a", shape=["N"]), tensor("b", "int64", ["N"]))
    lines = [line for n, x in enumerate(bad) for line in (*[good.format(n)] * 4, x)]
    rows = score(model, "\n".join([*header, *lines]), name)
    assert [x for x in runs if x > 1] == [24]
    assert [x for x in rows if isinstance(x, dict)] == [
        {"a_out": n, "b_out": 2} for n in range(6) for _ in range(4)
    ]
    alone = [score(model, "\n".join([*header, good.format(0), x]), name)[1] for x in bad]
    assert rows[4::5] == alone
    assert all(isinstance(x, str) for x in alone)


@pytest.mark.parametrize(
    ("data", "options"),
    [("1,x\n2,y\n", {"has_header": False}), ('[1,"x"]\n[2,"y"]', {"name": "a.jsonl"})],
)
def test_columns_with_no_names_go_by_position(score, data, options):
    model = echo(tensor("a", shape=["N"]), tensor("b", "object", ["N"]))
    assert score(model, data, **options) == [{"a_out": 1, "b_out": "x"}, {"a_out": 2, "b_out": "y"}]
