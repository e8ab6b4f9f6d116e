"""A job gives a scikit-learn model's own answers, however its table was saved."""

import codecs
import json
import pickle
import unicodedata
from contextlib import ExitStack
from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction import DictVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from cortex.config.target import load_spec
from cortex.core.loading import ApiLoader, silent_recorder
from cortex.jobs.runner.model import ModelScorer
from cortex.lib.client.tabular.model import TableModel
from cortex.lib.errors import JobError
from cortex.models.loader import ModelOptions

FRAME = pd.DataFrame(
    {
        "income": [1234.5, np.nan, 0.25, 98765.125, -3.75, 12.0],
        "calls": [1, 2, 3, 4, 5, 6],
        "city": ["Zürich", "Paris, TX", np.nan, 'The "Hub"', "Zürich", "a;b"],
        "branch": ["0150", "0150", "2000", "0700", "2000", "0150"],
        "member": [True, False, True, True, False, False],
    }
)
TARGET = [3.0, 1.0, 4.0, 1.5, 9.0, 2.6]


@cache
def pipeline():
    words = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder())
    columns = make_column_transformer(
        (SimpleImputer(), ["income"]), (words, ["city", "branch"]), remainder="passthrough"
    )
    return make_pipeline(columns, Ridge()).fit(FRAME, TARGET)


@pytest.fixture
def score(files, tmp_path, cache):
    """Return a function that gives each row's prediction, or its error."""
    stack = ExitStack()

    def score(model, data, name="a.csv", size=100, **options):
        (path := tmp_path / "model.pkl").write_bytes(pickle.dumps(model))
        spec = load_spec(str(path), cache, {})
        recorder = silent_recorder(spec)
        loader = ApiLoader(spec, None, recorder, ModelOptions(cache, 1, *[None] * 3, True, True))
        loader.open({}, ())
        loader.start(loader.build, lambda _: 0)
        loader.confirm()
        api = loader.api
        for each in (recorder, api, api.executor):
            stack.callback(each.close)
        scorer = ModelScorer(api, next(iter(api.repository.entries())).name, None, 1)
        batches = files({name: data}, **options).batches(size, has_code=False)
        lines = b"".join(scorer.score(*each).lines for each in batches).splitlines()
        return [x.get("error") or x["result"]["prediction"] for x in map(json.loads, lines)]

    with stack:
        yield score


def saved(frame=FRAME, **options):
    """Return the table as Excel writes CSV: with CRLF, and booleans in capitals."""
    text = frame.to_csv(**{"index": False, "lineterminator": "\r\n", **options})
    return text.replace("True", "TRUE").replace("False", "FALSE")


def with_income(write):
    return FRAME.assign(income=FRAME.income.map(write, na_action="ignore"))


SAVED = {
    "CSV UTF-8": saved().encode("utf-8-sig"),
    "German Excel": saved(sep=";", decimal=",").encode("utf-8-sig"),
    "Unicode text": codecs.BOM_UTF16_LE + saved(sep="\t").encode("utf-16-le"),
    "Macintosh line ends": saved(lineterminator="\r"),
    "sep line": "sep=;\r\n" + saved(sep=";"),
    "PowerShell": "#TYPE System.Object\r\n" + saved(quoting=1),
    "title rows": "Customers,,,,\r\n,,,,\r\n" + saved(),
    "cleared rows below": saved() + ",,,,\r\n" * 3,
    "cleared columns": saved().replace("\r\n", ",,\r\n"),
    "end-of-file mark": saved() + "\x1a",
    "#N/A for a gap": saved(FRAME.assign(income=FRAME.income.astype(object).fillna("#N/A"))),
    "NA for a gap, as R writes": saved(na_rep="NA"),
    "spaces around text": saved(FRAME.assign(city=" " + FRAME.city + "\xa0")),
    "accents apart, as on a Mac": unicodedata.normalize("NFD", saved()),
    "codes without their zeros": saved(FRAME.astype({"branch": int})),
    "thousands": saved(with_income("{:,.3f}".format)),
    "scientific format": saved(with_income("{:.8E}".format)),
    "whole numbers with decimals": saved(FRAME.astype({"calls": float})),
    "header in capitals": saved(FRAME.rename(columns=lambda name: f" {name.upper()} ")),
    "columns moved and added": saved(FRAME.iloc[:, ::-1].assign(note="two\nlines")),
    "index of pandas": saved(index=True),
}


@pytest.mark.parametrize("form", SAVED)
def test_saved_table_gets_the_pipelines_own_answers(score, form):
    assert score(pipeline(), SAVED[form]) == pytest.approx(pipeline().predict(FRAME))


def test_category_that_the_model_knows_keeps_its_spelling(score):
    """pandas leaves the space after a comma in the text, so a model may be fitted with it."""
    table = pd.DataFrame({"n": 1, "kind": [" State-gov", "NA", "b", "b "]})
    model = make_pipeline(OneHotEncoder(), Ridge()).fit(table, [1, 2, 3, 4])
    found = score(model, "n, kind\n1, State-gov\n1, NA\n1, b\n1, b \n1, b  \n")
    assert found.pop() == 'column "kind": the model has not seen the category "b  "'
    assert found == pytest.approx(model.predict(table))


def test_windows_code_page_is_refused_until_it_is_named(score):
    with pytest.raises(JobError, match=r"line 2 is not UTF-8.*--encoding, such as cp1252"):
        score(pipeline(), saved().encode("cp1252"))
    found = score(pipeline(), saved().encode("cp1252"), encoding="cp1252")
    assert found == pytest.approx(pipeline().predict(FRAME))


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_rows_that_the_model_refuses_fail_alone_in_one_run(score, monkeypatch, name):
    runs, run = [], TableModel.run_by_column

    def counted(self, feed):
        runs.append(len(feed["calls"]))
        return run(self, feed)

    monkeypatch.setattr(TableModel, "run_by_column", counted)
    table = pd.concat([FRAME] * 4, ignore_index=True)
    table.loc[[3, 20], "city"], table.loc[7, "calls"] = "Oslo", None
    data = {
        "a.csv": saved(table),
        "a.jsonl": table.to_json(orient="records", lines=True),
        "a.parquet": table.to_parquet(),
    }
    found = score(pipeline(), data[name], name)
    assert [x for x in runs if x > 1] == [23, 21]
    unseen = 'column "city": the model has not seen the category "Oslo"'
    assert (found.pop(20), '"calls": is null' in found.pop(7), found.pop(3)) == (
        unseen,
        True,
        unseen,
    )
    assert found == pytest.approx(pipeline().predict(table.drop([3, 7, 20])))


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_vectoriser_gets_each_row_as_a_record(score, name):
    table = FRAME.dropna()
    records = table.to_dict("records")
    model = make_pipeline(DictVectorizer(), Ridge()).fit(records, table.calls)
    data = {
        "a.csv": saved(table),
        "a.jsonl": table.to_json(orient="records", lines=True),
        "a.parquet": table.to_parquet(index=False),
    }
    found = score(model, data[name], name, size=1, keep=("city",))
    assert found == pytest.approx(model.predict(records))


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_matrix_of_mixed_cells(score, name):
    table = FRAME[["branch", "calls"]]
    columns = make_column_transformer((OneHotEncoder(), [0]), remainder="passthrough")
    model = make_pipeline(columns, Ridge()).fit(table.to_numpy(), TARGET)
    data = (
        saved(table) if name == "a.csv" else "\n".join(map(json.dumps, table.to_numpy().tolist()))
    )
    assert score(model, data, name, size=2) == pytest.approx(model.predict(table.to_numpy()))


@cache
def untyped_model():
    """Return a model that does not show the type of its column, and tells 1500 from "1500"."""
    is_text = FunctionTransformer(pd.DataFrame.isin, kw_args={"values": ["1500"]})
    return make_pipeline(is_text, Ridge(1e-9)).fit(pd.DataFrame({"code": ["1500", "x"]}), [1, 0])


def test_untyped_column_in_doubt_asks_for_its_type(score):
    data = "code\n" + "1500\n" * 8 + "none yet\nunknown\n"
    with pytest.raises(JobError, match='say --type "code=text" or --type "code=integer"'):
        score(untyped_model(), data)
    found = score(untyped_model(), data, types={"code": "text"})
    assert found == pytest.approx([1] * 8 + [0] * 2, abs=1e-6)


def test_only_column_of_a_model_must_have_its_name(score):
    with pytest.raises(JobError, match='the model needs the columns "code"; got "age"'):
        score(untyped_model(), "age\n1500\n")


def test_untyped_column_has_one_type_in_every_batch(job_project):
    """Only the last row shows that the column holds codes."""
    (job_project.folder / "m.pkl").write_bytes(pickle.dumps(untyped_model()))
    job_project.spec(code="predictor: {model: m.pkl}")
    job_project.input = job_project.put("in/a.csv", ["code", *["1500"] * 5, "0150"])
    job = job_project.submit(None, "--batch-size", 2, "--allow-pickle")
    assert job.wait() == 0, job.log
    assert [round(x["result"]["prediction"]) for x in job_project.results()] == [1] * 5 + [0]
