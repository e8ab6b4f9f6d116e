"""Reading a reference, and finding its columns in payloads."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortex.lib.drift.cells import NO_CELL, predicted_cells
from cortex.lib.drift.files import read_columns
from cortex.lib.drift.reference import Reference
from cortex.lib.drift.report import Profile, compare, count_bins
from cortex.lib.errors import BadInput

FRAME = pd.DataFrame(
    {
        "Petal Width": [None if n % 9 == 0 else n / 10 for n in range(60)],
        "city": ["Zürich", "Lyon", None] * 20,
        "member": [True, False] * 30,
    }
)
CLEAN = FRAME.to_csv(index=False)


def parquet(frame):
    frame.to_parquet(file := io.BytesIO())
    return file.getvalue()


def profiles(data, suffix):
    return Reference(read_columns(data, suffix)).columns


@pytest.mark.parametrize(
    ("data", "suffix"),
    [
        (FRAME.to_csv(lineterminator="\r\n").encode("utf-8-sig"), ".csv"),
        (FRAME.to_csv(index=False, sep=";", decimal=",", na_rep="NA").encode(), ".CSV"),
        (FRAME.to_json(orient="records", lines=True).encode("utf-8-sig") + b"\r\n", ".jsonl"),
        (parquet(FRAME.set_axis(list(range(120, 0, -2)))), ".parquet"),
    ],
    ids=["excel", "decimal commas", "json lines", "parquet"],
)
def test_file_as_people_save_it_gives_the_same_bins(data, suffix):
    assert profiles(data, suffix) == profiles(CLEAN.encode(), ".csv")


@pytest.mark.parametrize(
    ("data", "suffix", "message"),
    [
        (CLEAN.encode("utf-16"), ".csv", "not UTF-8"),
        (CLEAN.encode("cp1252"), ".csv", "not UTF-8"),
        (b"", ".csv", "no rows"),
        (b"a,b\n1,2\n", ".csv", "it has 1 rows, and needs at least 20"),
        (b'{"a": 1}\n{"a": \n', ".jsonl", "line 2"),
        (CLEAN.encode(), ".parquet", "cannot be read as Parquet"),
    ],
    ids=range(6),
)
def test_bad_file_is_refused_with_its_cause(data, suffix, message):
    with pytest.raises(BadInput, match=message):
        read_columns(data, suffix)


@pytest.mark.parametrize(
    "payload",
    [
        {"petal_width": "0.5", "city": "Lyon", "member": "true", "other": [1, 2]},
        [{"Petal Width": 0.5, "city": "Lyon", "member": 1}],
        {"Petal_Width": np.float32([[0.5]]), "city": np.array([b"Lyon"]), "member": np.array(True)},
        {"instances": [[0.5, "Lyon", True]]},
        {"dataframe_split": {"columns": list(FRAME)[::-1], "data": [[True, "Lyon", 0.5]]}},
        [0.5, "Lyon", True],
    ],
)
def test_each_form_of_a_row_gets_the_same_bins(payload):
    reference = Reference(read_columns(CLEAN.encode(), ".csv"))
    assert reference.bin_rows([(reference.cells_of(payload, 9), ())]) == [[bytes([1, 0, 1])]]


@given(st.lists(st.floats() | st.integers() | st.none() | st.text(max_size=3), min_size=20))
def test_references_own_rows_have_its_own_counts(cells):
    reference = Reference({"x": cells, "y": [1] * len(cells)})
    (rows,) = reference.bin_rows([({"x": cells, "y": [1] * len(cells)}, ())])
    counted = count_bins(Profile("", "", "", "", reference.columns), rows)
    assert counted == [[*each.counts, 0, each.missing] for each in reference.columns]


@pytest.mark.parametrize(
    ("result", "cells"),
    [
        ({"label": "a", "odds": 0.5}, ["a"]),
        ([{"label": "a", "odds": 1}, {"label": "b", "odds": 1}], ["a", "b"]),
        ({"only": np.float64([[0.5], [2]])}, [0.5, 2]),
        ({"label": np.float32([[0.1, 0.9], [0.8, 0.2]]), "other": 1}, [1, 0]),
        (3, [3]),
    ],
)
def test_prediction_is_found_in_each_form_of_result(result, cells):
    assert predicted_cells(result, "label", 9) == cells


def test_large_result_is_not_kept():
    assert predicted_cells({"image": "x" * 10**6}, "label", 9) == ["x" * 200]
    assert predicted_cells({"label": {"a": [1]}}, "label", 9) == [NO_CELL]


def test_stray_label_unreadable_requests_and_flat_scores_raise_no_alarm():
    reference = Reference({"x": [1, 2] * 50, "label": [0, 1] * 50})
    reference.set_predictions([[0.9, 0.1], [0.1, 0.9]] * 50)
    requests = [({"x": [1]}, [0.8, 0.2]), ({"x": [2]}, [0.3, 0.7]), ({}, ())] * 100
    binned = reference.bin_rows([({"x": [1], "label": [0]}, [0]), *requests])
    profile = Profile("", "", "", "", reference.columns)
    report = compare(profile, count_bins(profile, [row for (row,) in binned]), 301, "rows")
    assert report.status == "ok" and report.prediction.score < 0.01


@pytest.mark.parametrize(
    ("data", "suffix", "known", "missing"),
    [
        (parquet(pd.DataFrame({"region": ["EU", "NA"] * 10})), ".parquet", set(), 0),
        (b"region,n\n" + b"EU,\nNA,1\n" * 10, ".csv", set(), 0),
        (b"region,n\n" + b"EU,2\nNA,1\n" * 10, ".csv", {"NA"}, 0),
        (b"region,n\n" + b"EU,2\nNA,1\n" * 10, ".csv", set(), 10),
    ],
    ids=["typed", "gaps are empty", "the model knows it", "as R writes a gap"],
)
def test_word_for_a_gap_is_a_category_where_that_can_be_told(data, suffix, known, missing):
    reference = Reference(read_columns(data, suffix, known))
    assert reference.columns[0].missing == missing
    ((word, null),) = reference.bin_rows([({"region": ["NA", None]}, ())])
    assert (word == null) == bool(missing)
