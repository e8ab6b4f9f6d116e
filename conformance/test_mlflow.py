"""Folders that MLflow has saved give the answers that MLflow does."""

import base64
import json
import os
import subprocess

import lightgbm
import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import cortex
from tests.support.estimators import as_json, fitted
from tests.support.grpc_caller import V2
from tests.support.server import CORTEX

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
mlflow = pytest.importorskip("mlflow")
types = pytest.importorskip("mlflow.types.schema")

FRAME = pd.DataFrame({"age": [20.0, 30, 60, 70], "visits": [5, 4, 1, 0]})
LABELS = ["stays", "stays", "goes", "goes"]
CUSTOM = """
import mlflow, pandas

class Model(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        return {}

mlflow.models.set_model(Model())
"""


@pytest.mark.parametrize("example", [None, FRAME, FRAME.values], ids=["none", "columns", "tensor"])
def test_sklearn_flavour(serve, refused, tmp_path, example):
    rows = FRAME if example is None else example
    model = LogisticRegression().fit(rows, LABELS)
    mlflow.sklearn.save_model(
        model,
        tmp_path / "m/1",
        input_example=example,
        pip_requirements=[],
        serialization_format="cloudpickle",
    )
    assert "--allow-pickle" in refused(tmp_path / "m")
    server = serve(tmp_path / "m", "--allow-pickle")
    assert server.predict(FRAME.values.tolist())["prediction"] == LABELS
    if rows is FRAME:
        assert [x["prediction"] for x in server.predict(FRAME.to_dict("records"))] == LABELS
    assert server.post(json={"other": 1}).status_code == 400
    tensor = {"name": "input", "datatype": "FP64", "shape": [1, 2], "data": [70, 0]}
    assert server.predict({"inputs": [tensor]}, "/v2/models/m/infer")["outputs"][0]["data"] == [
        "goes"
    ]


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("model_input.assign(age=model_input.age / 2)", {"age": [10, 15], "visits": [5, 4]}),
        ("model_input.sum(axis=1).to_numpy()", {"prediction": [25, 34]}),
        ("[str(x) for x in model_input.visits]", {"prediction": ["5", "4"]}),
    ],
)
def test_custom_pyfunc(serve, tmp_path, result, expected):
    (code := tmp_path / "code.py").write_text(CUSTOM.format(result))
    mlflow.pyfunc.save_model(
        tmp_path / "m", python_model=code, input_example=FRAME, pip_requirements=[]
    )
    server = serve(tmp_path / "m/MLmodel", "--allow-pickle")
    assert server.predict(FRAME[:2].to_dict("list")) == expected
    assert '\\"visits\\"' in server.post(json={"age": 1, "visits": 1.5}).text
    assert (
        server.predict(server.request("GET", "/predict").json()["example"]).keys()
        == expected.keys()
    )


def test_declared_params_reach_the_model_and_others_are_refused(serve, tmp_path):
    result = "model_input.age.to_numpy() * params['factor'] + sum(params['offsets'])"
    (code := tmp_path / "code.py").write_text(CUSTOM.format(result))
    example = FRAME[["age"]], {"factor": 1.0, "offsets": [0]}
    mlflow.pyfunc.save_model(
        tmp_path / "m", python_model=code, input_example=example, pip_requirements=[]
    )
    server = serve(tmp_path / "m", "--allow-pickle", "--grpc-port=0")
    age = {"name": "age", "datatype": "FP64", "shape": [1]}

    def infer(**parameters):
        body = {"inputs": [age | {"data": [20]}], "parameters": parameters}
        reply = server.post("/v2/models/m/infer", json=body).json()
        return reply.get("error") or reply["outputs"][0]["data"]

    assert infer() == [20]
    assert infer(factor=2, offsets=[1, 2], content_type="pd") == [43]
    assert infer(facter=2) == 'no parameter "facter"; did you mean "factor"?'
    assert infer(factor="two") == 'parameter "factor": expected double, got "two"'
    assert infer(offsets=[1.5]) == 'parameter "offsets": expected a list of long, got [1.5]'
    assert server.predict({"age": [20], "params": {"factor": 3}}) == {"prediction": [60]}

    request = {"model_name": "m", "inputs": [age | {"contents": {"fp64_contents": [20]}}]}
    given = {"factor": {"double_param": 2}, "offsets": {"string_param": "[1, 2]"}}
    reply = server.grpc.call(V2, "ModelInfer", request | {"parameters": given})
    assert reply.outputs[0].contents.fp64_contents == [43]
    wrong = request | {"parameters": {"factor": {"string_param": "two"}}}
    assert server.grpc.refusal(V2, "ModelInfer", wrong)[0] == "INVALID_ARGUMENT"


def save_custom(folder, result, **options):
    (code := folder / "code.py").write_text(CUSTOM.format(result))
    mlflow.pyfunc.save_model(folder / "m", python_model=code, pip_requirements=[], **options)
    return folder / "m"


def own_answer(folder, data, params=None):
    return mlflow.pyfunc.load_model(str(folder)).predict(data, params)


def refusal(api, payload):
    with pytest.raises(cortex.HTTPError) as caught:
        api.predict(payload)
    assert caught.value.status == 400
    return caught.value.message


def run_job(folder, source):
    output = source.with_name("scored")
    command = [
        CORTEX,
        "job",
        "submit",
        folder,
        "--allow-pickle",
        "--input",
        source,
        "--output",
        output,
    ]
    done = subprocess.run(command, capture_output=True, text=True, cwd=source.parent)
    assert output.exists(), done.stderr
    lines = (x for path in sorted(output.glob("*.jsonl")) for x in path.read_text().splitlines())
    return list(map(json.loads, lines)), done.stderr


def rich_signature():
    kinds = types.DataType
    owner = types.Object(
        [
            types.Property("name", kinds.string),
            types.Property("since", kinds.datetime, required=False),
            types.Property("share", kinds.float),
        ]
    )
    columns = {
        "when": kinds.datetime,
        "photo": kinds.binary,
        "sizes": types.Array(kinds.double),
        "grid": types.Array(types.Array(kinds.integer)),
        "owner": owner,
        "counts": types.Map(kinds.long),
        "extra": types.AnyType(),
    }
    optional = {"visits": kinds.long, "is_new": kinds.boolean, "tags": types.Array(kinds.string)}
    specs = [types.ColSpec(kind, name) for name, kind in columns.items()]
    specs += [types.ColSpec(kind, name, required=False) for name, kind in optional.items()]
    return mlflow.models.ModelSignature(types.Schema(specs))


RICH = [
    {
        "when": "2024-01-31T09:30:00",
        "photo": base64.b64encode(b"\xff\0").decode(),
        "sizes": [1, 2.5],
        "grid": [[1], [2, 3]],
        "owner": {"name": "Ada", "since": "2020-05-01", "share": 0.5},
        "counts": {"a": 1},
        "extra": {"any": [1, "thing"]},
        "visits": 3,
        "is_new": True,
        "tags": ["a", "bc"],
    },
    {
        "when": "2024-02-29",
        "photo": "",
        "sizes": [],
        "grid": [],
        "owner": {"name": "Bo", "share": 1},
        "counts": {},
        "extra": "0150",
        "visits": None,
        "is_new": None,
        "tags": None,
    },
]
# It shows each cell with its type, as the model's code sees it.
SHOW = "[repr(row) + repr(dict(model_input.dtypes)) for row in model_input.to_dict('records')]"


def as_python(records):
    """Return the frame that a caller of `predict` would make of the records."""
    frame = pd.DataFrame(records)
    frame["when"] = pd.to_datetime(frame["when"], format="ISO8601")
    frame["photo"] = frame["photo"].map(base64.b64decode)
    frame["sizes"] = [list(map(float, x)) for x in frame["sizes"]]
    frame["grid"] = [[list(map(np.int32, x)) for x in grid] for grid in frame["grid"]]
    frame["owner"] = [x | {"share": np.float32(x["share"])} for x in frame["owner"]]
    return frame


def test_dates_bytes_lists_objects_and_optional_columns_reach_the_model(tmp_path):
    folder = save_custom(tmp_path, SHOW, signature=rich_signature())
    expected, names = own_answer(folder, as_python(RICH)), list(RICH[0])
    split = {"columns": names, "data": [list(x.values()) for x in RICH]}
    required = {name: RICH[0][name] for name in names[:7]}
    with cortex.load(folder, allow_pickle=True) as api:
        assert [x["prediction"] for x in api.predict(RICH)] == expected
        for form in ({"dataframe_split": split}, {k: [x[k] for x in RICH] for k in names}):
            assert api.predict(form) == {"prediction": expected}
        for record in (RICH[0], required):
            assert api.predict(record)["prediction"] == own_answer(folder, as_python([record]))
        assert "'visits': nan" in api.predict(RICH[1])["prediction"][0]

        for cell, problem in [
            ({"when": "31/01/2024"}, 'column "when": expected a date'),
            ({"when": 1706693400000}, 'column "when": expected a date'),
            ({"when": "2024-02-30"}, 'column "when": expected a date'),
            ({"when": "2024-01-31T09:30:00+01:00"}, "takes no time zone"),
            ({"photo": "not base64!"}, 'column "photo": expected text in base64'),
            ({"sizes": [1, "x"]}, 'column "sizes" at [1]: expected a number'),
            ({"grid": [1]}, 'column "grid" at [0]: expected a list'),
            ({"owner": {"name": "Cy"}}, 'column "owner": lacks "share"'),
            ({"counts": {"a": 1.5}}, 'column "counts" at ["a"]'),
        ]:
            message = refusal(api, [RICH[0], RICH[0] | cell])
            assert message.startswith("row 1, ") and problem in message


def test_job_scores_such_columns_and_a_bad_row_fails_alone(tmp_path):
    result = "(model_input.when.dt.day + model_input.sizes.map(sum)).to_numpy()"
    frame = as_python(RICH)[["when", "sizes"]].assign(sizes=[[1.0, 2.5], [4.0]])
    folder = save_custom(tmp_path, result, input_example=frame)
    (source := tmp_path / "in.csv").write_text(frame.to_csv(index=False) + "soon,[1]\n")
    rows, _ = run_job(folder, source)
    assert [x["result"]["prediction"] for x in rows[:2]] == own_answer(folder, frame).tolist()
    assert "expected a date" in rows[2]["error"]


def test_job_reads_such_columns_from_parquet(tmp_path):
    folder = save_custom(tmp_path, SHOW, signature=rich_signature())
    frame = as_python(RICH[:1]).assign(extra="x", owner=[{"name": "Ada", "share": np.float32(1)}])
    counts = pyarrow.array([[("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int64()))
    table = pyarrow.Table.from_pandas(frame.assign(when=frame["when"].dt.tz_localize("UTC")))
    table = table.drop_columns("counts").append_column("counts", counts)
    pyarrow.parquet.write_table(table, source := tmp_path / "in.parquet")
    (row,), _ = run_job(folder, source)
    assert row == {"row": 0, "result": {"prediction": own_answer(folder, frame)[0]}}


@pytest.mark.parametrize("is_declared", [True, False])
def test_dates_bytes_and_lists_come_out_as_mlflow_writes_them(serve, tmp_path, is_declared):
    result = (
        "pandas.DataFrame({'due': model_input.when + pandas.Timedelta(days=1), "
        "'data': [b'\\xff'] * len(model_input), 'pair': [[1, 2]] * len(model_input), "
        "'note': [None if x.day == 29 else 'ok' for x in model_input.when]})"
    )
    frame = as_python(RICH)[["when"]]
    signature = mlflow.models.infer_signature(frame)
    if is_declared:
        signature = mlflow.models.infer_signature(
            frame, eval(result, {"pandas": pd, "model_input": frame})
        )
    server = serve(save_custom(tmp_path, result, signature=signature), "--allow-pickle")
    reply = server.predict([{"when": x["when"]} for x in RICH])
    assert [x if is_declared else x["prediction"] for x in reply] == [
        {"due": "2024-02-01T09:30:00", "data": "/w==", "pair": [1, 2], "note": "ok"},
        {"due": "2024-03-01T00:00:00", "data": "/w==", "pair": [1, 2], "note": None},
    ]
    assert server.post(json=server.request("GET", "/predict").json()["example"]).ok
    if is_declared:
        when = {"name": "when", "datatype": "BYTES", "shape": [1, 1], "data": ["2024-01-31"]}
        outputs = server.predict({"inputs": [when]}, "/v2/models/m/infer")["outputs"]
        assert [x["data"] for x in outputs] == [["2024-02-01T00:00:00"], ["/w=="], [1, 2], ["ok"]]


GAPS = pd.DataFrame(
    {
        "age": [20.0, np.nan, 60, 70, 25, 65],
        "city": ["Oslo", "Bern", None, "Bern", "Oslo", "Bern"],
        "income": [1.0, 2, 3, 4, 1, 5],
    }
)


@pytest.mark.parametrize("example", [GAPS, GAPS.dropna()], ids=["optional", "required"])
def test_missing_values_reach_an_imputer_and_no_other_step(tmp_path, example):
    text = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder())
    steps = (SimpleImputer(), ["age"]), (text, ["city"]), ("passthrough", ["income"])
    model = make_pipeline(make_column_transformer(*steps), LogisticRegression())
    mlflow.sklearn.save_model(
        model.fit(GAPS, [0, 0, 1, 1, 0, 1]),
        folder := tmp_path / "m",
        input_example=example,
        pyfunc_predict_fn="predict_proba",
        pip_requirements=[],
        serialization_format="cloudpickle",
    )
    expected, records = own_answer(folder, GAPS), json.loads(GAPS.to_json(orient="records"))
    with cortex.load(folder, allow_pickle=True) as api:
        alone = [api.predict(each)["prediction"][0] for each in records]
        assert np.allclose(alone, expected, rtol=0, atol=1e-9)
        assert 'input "income": is null' in refusal(api, records[0] | {"income": None})
        assert '"age"' in refusal(api, {"agee": 30, "city": "Bern", "income": 2})
    GAPS.to_csv(source := tmp_path / "in.csv", index=False)
    rows, log = run_job(folder, source)
    assert np.allclose([x["result"]["prediction"] for x in rows], expected, rtol=0, atol=1e-9)
    assert "batching is off" not in log


def test_gap_that_comes_out_as_nan_is_refused(tmp_path):
    result = "(model_input.age * 2 + model_input.visits.fillna(0)).to_numpy()"
    folder = save_custom(tmp_path, result, input_example=FRAME.astype(float))
    with cortex.load(folder, allow_pickle=True) as api:
        assert api.predict({"age": 1, "visits": None}) == {"prediction": [2]}
        assert 'input "age": is null' in refusal(api, {"age": None, "visits": 1})


@pytest.mark.parametrize("has_signature", [True, False])
@pytest.mark.parametrize("library", [xgboost, lightgbm])
def test_booster_flavour_stays_a_pyfunc_model(tmp_path, library, has_signature):
    frame = pd.DataFrame({"age": np.arange(60.0), "visits": np.arange(60.0) % 7})
    labels, folder = frame["age"] > 30, tmp_path / "m"
    if library is xgboost:
        model = xgboost.train({"objective": "binary:logistic"}, xgboost.DMatrix(frame, labels), 3)
    else:
        model = lightgbm.train(
            {"objective": "binary", "verbose": -1}, lightgbm.Dataset(frame, labels), 3
        )
    getattr(mlflow, library.__name__).save_model(
        model, folder, input_example=frame if has_signature else None, pip_requirements=[]
    )
    with pytest.raises(cortex.StartError, match="--allow-pickle"):
        cortex.load(folder)
    expected = own_answer(folder, pd.DataFrame({"age": [50, np.nan], "visits": [1.0, 2]}))
    with cortex.load(folder, allow_pickle=True) as api:
        reply = api.predict([{"visits": 1, "age": 50}, {"visits": 2, "age": None}])
    assert [x["prediction"] for x in reply] == pytest.approx(expected.tolist(), rel=1e-6)


@pytest.mark.parametrize("logged_with", ["nothing", "signature", "input_example"])
@pytest.mark.parametrize("is_wrapped", [True, False])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_booster_with_categories_gives_its_own_answers(tmp_path, library, is_wrapped, logged_with):
    model, rows = fitted(library)
    if not is_wrapped:
        model = model.get_booster() if library == "xgboost" else model.booster_
    expected = getattr(model, "inplace_predict", model.predict)(rows)
    options = {"signature": mlflow.models.infer_signature(rows), "input_example": rows}
    options = {key: each for key, each in options.items() if key == logged_with}
    if library == "lightgbm":
        options["serialization_format"] = "cloudpickle"
    getattr(mlflow, library).save_model(model, tmp_path / "m", pip_requirements=[], **options)
    with cortex.load(tmp_path / "m", allow_pickle=True) as api:
        answers = [each["prediction"] for each in api.predict(as_json(rows))]
    assert answers == pytest.approx(expected.tolist(), abs=1e-6)


@pytest.mark.parametrize("case", ["forest", "none-past-an-imputer"])
def test_gap_in_text_or_booleans_is_the_one_of_the_fit(tmp_path, case):
    model, rows = fitted(case)
    mlflow.sklearn.save_model(
        model,
        tmp_path / "m",
        input_example=rows,
        pyfunc_predict_fn="predict_proba",
        pip_requirements=[],
        serialization_format="cloudpickle",
    )
    with cortex.load(tmp_path / "m", allow_pickle=True) as api:
        together = [each["prediction"] for each in api.predict(as_json(rows))]
        alone = [api.predict([row])[0]["prediction"] for row in as_json(rows[:15])]
    expected = model.predict_proba(rows)
    assert np.allclose(together + alone, [*expected, *expected[:15]], rtol=0, atol=1e-9)


def test_params_go_with_every_form_of_table(tmp_path):
    result = "(model_input.age * params['factor'] + model_input.visits).to_numpy()"
    folder = save_custom(tmp_path, result, input_example=(FRAME, {"factor": 1.0}))
    expected = {"prediction": own_answer(folder, FRAME, {"factor": 3.0}).tolist()}
    orients = [json.loads(FRAME.to_json(orient=x)) for x in ("split", "columns", "index", "table")]
    wrapped = [{"dataframe_split": orients[0]}, {"dataframe_records": FRAME.to_dict("records")}]
    with cortex.load(folder, allow_pickle=True) as api:
        for form in (FRAME.to_dict("list"), *orients, *wrapped):
            reply = api.predict(form | {"params": {"factor": 3}})
            assert expected in (reply, pd.DataFrame(reply).to_dict("list"))


def test_model_with_type_hints(tmp_path):
    (code := tmp_path / "code.py").write_text(
        """
import mlflow, pydantic

class Message(pydantic.BaseModel):
    text: str
    times: int = 1

class Model(mlflow.pyfunc.PythonModel):
    def predict(self, model_input: list[Message]) -> list[Message]:
        return [Message(text=x.text * x.times) for x in model_input]

mlflow.models.set_model(Model())
"""
    )
    mlflow.pyfunc.save_model(folder := tmp_path / "m", python_model=code, pip_requirements=[])
    messages = [{"text": "a", "times": 2}, {"text": "b"}]
    with cortex.load(folder, allow_pickle=True) as api:
        reply = api.predict(messages)
    assert [x["prediction"] for x in reply] == [
        x.model_dump() for x in own_answer(folder, messages)
    ]


def test_pyfunc_with_no_signature_gets_a_frame_or_an_array(tmp_path):
    result = "[type(model_input).__name__ + repr(x) for x in pandas.DataFrame(model_input).values]"
    folder = save_custom(tmp_path, result)
    expected = {"prediction": own_answer(folder, FRAME)}
    with cortex.load(folder, allow_pickle=True) as api:
        assert api.predict(FRAME.to_dict("list")) == expected
        assert api.predict({"dataframe_split": FRAME.to_dict("split")}) == expected
        assert [x["prediction"] for x in api.predict(FRAME.to_dict("records"))] == expected[
            "prediction"
        ]
        assert api.predict(FRAME.values.tolist())["prediction"] == own_answer(folder, FRAME.values)


def test_model_that_cannot_answer_its_own_example_never_serves(refused, tmp_path):
    folder = save_custom(tmp_path, "model_input.age.to_numpy()", input_example=FRAME)
    (folder / "code.py").write_text(CUSTOM.format("model_input.salary"))
    assert "cannot answer its own input example" in refused(folder, "--allow-pickle")
