"""The files of XGBoost and LightGBM, in the cases that one table of training rows does not show."""

import json
import pickle

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost

import cortex
from tests.support.estimators import (
    AMOUNT,
    BINARY,
    CATEGORIES,
    MATRIX,
    THREE,
    as_json,
    assert_same,
    by_output,
    fitted,
    lgb,
    own_answers,
    xgb,
)


@pytest.fixture
def load(tmp_path):
    def load(model, name):
        if isinstance(model, bytes):
            (tmp_path / name).write_bytes(model)
        else:
            getattr(model, "booster_", model).save_model(tmp_path / name)
        return cortex.load(tmp_path / name, allow_pickle=name.endswith(".pkl"))

    return load


def one_by_one(api, rows):
    return by_output([api.predict([row]) for row in as_json(rows)])


def cities(*names):
    frame = pd.DataFrame({"city": pd.Categorical(names * 10)})
    return frame, np.arange(len(frame)) % len(names) * 1.0


@pytest.mark.parametrize(
    ("kind", "target", "options"),
    [
        (xgboost.XGBRegressor, AMOUNT, {}),
        (xgboost.XGBRegressor, np.c_[AMOUNT, -AMOUNT], {"max_cat_to_onehot": 8}),
        (xgboost.XGBClassifier, BINARY, {"grow_policy": "lossguide", "max_depth": 0}),
        (xgboost.XGBClassifier, THREE, {"num_parallel_tree": 2}),
    ],
)
def test_xgboost_runs_one_row_without_the_library_and_agrees(
    load, monkeypatch, kind, target, options
):
    model = xgb(kind, **options).fit(CATEGORIES, target)
    rows = CATEGORIES.mask(np.random.default_rng(1).random(CATEGORIES.shape) < 0.2)
    rows = rows.astype({"is member": float})
    expected = own_answers(model, rows)
    with load(model, "m.ubj") as api:
        monkeypatch.delattr(xgboost.Booster, "inplace_predict")
        got = one_by_one(api, rows)
    assert_same(got, expected)
    if kind is xgboost.XGBRegressor:
        assert got["prediction"] == expected["prediction"].tolist()


def test_early_stopping_counts_as_it_does_for_the_object_that_was_saved(load):
    model = xgboost.XGBRegressor(n_estimators=30, early_stopping_rounds=3, n_jobs=1)
    model.fit(MATRIX[:60], AMOUNT[:60], eval_set=[(MATRIX[60:], AMOUNT[60:])], verbose=False)
    best, every = model.predict(MATRIX), model.get_booster().predict(xgboost.DMatrix(MATRIX))
    assert (best != every).any()
    for saved, expected in ((model, best), (model.get_booster(), every)):
        with load(saved, "m.json") as api:
            assert api.predict(MATRIX.tolist())["prediction"] == expected.tolist()
            assert one_by_one(api, MATRIX)["prediction"] == expected.tolist()


def test_pickled_boosters_and_a_marker_for_missing_values(load):
    rows = np.where(MATRIX == 10, -999, MATRIX)
    marked = xgb(xgboost.XGBRegressor, missing=-999).fit(np.where(rows == 35, -999, rows), AMOUNT)
    light = lightgbm.train({"verbose": -1}, lightgbm.Dataset(rows, AMOUNT), 3)
    booster = xgboost.train({}, xgboost.DMatrix(rows, AMOUNT), 3)
    for model, expected in (
        (marked, marked.predict(rows)),
        (light, light.predict(rows)),
        (booster, booster.inplace_predict(rows)),
    ):
        with load(pickle.dumps(model), "m.pkl") as api:
            assert api.predict(rows.tolist())["prediction"] == expected.tolist()


def test_unseen_category_is_refused_by_xgboost_and_missing_for_lightgbm(load):
    row = as_json(CATEGORIES[:1])[0] | {"home city": "Paris"}
    with load(fitted("xgboost")[0], "m.ubj") as api, pytest.raises(cortex.HTTPError) as caught:
        api.predict(row)
    assert 'column "home city": the model has not seen the category "Paris"' in str(caught.value)
    model, frame = fitted("lightgbm")[0], CATEGORIES[:1].assign(**{"home city": "Paris"})
    with load(model, "m.txt") as api:
        assert_same(api.predict(row), own_answers(model, frame.astype({"home city": "category"})))


@pytest.mark.parametrize(
    "names",
    [("Genève", "Zürich"), ("Oslo", "Zürich", "Århus"), ("Besançon", "Málaga", "Wolfsburg")],
)
def test_xgboost_categories_outside_ascii(load, names):
    frame, target = cities(*names)
    model = xgb(xgboost.XGBRegressor).fit(frame, target)
    with load(model, "m.ubj") as api:
        assert_same(one_by_one(api, frame), own_answers(model, frame))


@pytest.mark.parametrize("suffix", ["json", "ubj"])
def test_xgboost_model_that_has_lost_categories_does_not_load(load, suffix):
    model = xgb(xgboost.XGBRegressor).fit(*cities("Genève", "Köln", "Zürich", "Åre"))
    if xgboost.__version__.startswith(("3.1.", "3.2.", "3.3.")):
        with pytest.raises(cortex.StartError, match='lost the last categories of "city"'):
            load(model, f"m.{suffix}")
    else:
        load(model, f"m.{suffix}").close()


def test_xgboost_file_of_a_later_version_has_its_categories_whole(load):
    frame, target = cities("a", "b", "c")
    model = xgb(xgboost.XGBRegressor).fit(frame, target)
    saved = json.loads(model.get_booster().save_raw("json")) | {"version": [3, 4, 0]}
    (encoding,) = saved["learner"]["gradient_booster"]["model"]["cats"]["enc"]
    encoding |= {"offsets": [0, 3, 6, 9], "values": [x - 256 for x in "南東西".encode()]}
    with load(json.dumps(saved).encode(), "m.json") as api:
        assert_same(api.predict({"city": list("南東西")}), own_answers(model, frame[:3]))


@pytest.mark.parametrize("name", ["m.json", "m.pkl"])
def test_xgboost_model_from_before_categories_were_saved_asks_for_codes(load, name):
    frame, target = cities(10, 20, 35)
    frame.columns = ["cats"]  # which is also the key under which XGBoost saves categories
    model = xgb(xgboost.XGBRegressor).fit(frame, target)
    expected, saved = own_answers(model, frame[:3]), json.loads(model._Booster.save_raw("json"))
    del saved["learner"]["gradient_booster"]["model"]["cats"]
    model._Booster = xgboost.Booster(model_file=bytearray(data := json.dumps(saved).encode()))
    with load(data if name == "m.json" else pickle.dumps(model), name) as api:
        assert_same(api.predict({"cats_code": [0, 1, 2]}), expected)
        with pytest.raises(cortex.HTTPError, match="cats_code"):
            api.predict({"cats": [10]})


def test_lightgbm_ordered_category_whose_last_level_was_not_in_the_fit(load):
    size = pd.Categorical.from_codes(THREE, ["s", "m", "l", "xl"], ordered=True)
    frame = pd.DataFrame({"count": np.arange(len(size)) % 4, "size": size})
    model = lgb(lightgbm.LGBMRegressor).fit(frame, AMOUNT + frame["count"])
    with load(model, "m.txt") as api:
        assert_same(one_by_one(api, frame), own_answers(model, frame))


def test_lightgbm_ordered_category_beside_a_count_of_the_same_range(load):
    frame = pd.DataFrame({"count": THREE[::-1], "size": np.array(["s", "m", "l"])[THREE]})
    frame["size"] = pd.Categorical(frame["size"], ["s", "m", "l"], ordered=True)
    model = lgb(lightgbm.LGBMRegressor).fit(frame, AMOUNT + frame["count"])
    with load(model, "m.txt") as api:
        assert_same(one_by_one(api, frame), own_answers(model, frame))
    frame["size"] = frame["size"].cat.rename_categories([5, 6, 7])
    with pytest.raises(cortex.StartError, match="has not saved whether"):
        load(lgb(lightgbm.LGBMRegressor).fit(frame, AMOUNT), "n.txt")


def test_files_as_windows_saves_them(load):
    light, rows = fitted("lightgbm")
    tree = fitted("xgboost")[0]
    for model, text, name in (
        (light, light.booster_.model_to_string(), "m.txt"),
        (tree, json.dumps(json.loads(tree.get_booster().save_raw("json")), indent=1), "m.json"),
    ):
        with load(text.replace("\n", "\r\n").encode("utf-8-sig"), name) as api:
            assert_same(by_output([api.predict(as_json(rows))]), own_answers(model, rows))


def test_lightgbm_file_with_a_damaged_tree_is_an_error(load):
    text = fitted("lightgbm")[0].booster_.model_to_string().replace("\nnum_leaves=", "\nleaves=", 1)
    with pytest.raises(cortex.StartError, match="num_leaves"):
        load(text.encode(), "m.txt")
