"""Tests which models `batching: auto` accepts. Those must give each row its own answer."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from lightgbm import LGBMClassifier
from onnx import helper
from scipy.special import softmax
from skl2onnx import to_onnx
from sklearn import ensemble, linear_model, naive_bayes, neural_network, preprocessing, svm
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import NMF, PCA
from sklearn.dummy import DummyClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier

from cortex.lib.client import onnx_independence
from cortex.lib.client.onnx import inspect_graph
from cortex.lib.client.tabular.sklearn_independence import find_obstacle
from tests.support import models
from tests.support.random_graphs import RandomGraph, session_of

X = np.random.default_rng(0).random((30, 4), np.float32)
LABELS = np.arange(30) % 3


@pytest.fixture
def obstacle(tmp_path):
    def obstacle(model):
        (tmp_path / "m.onnx").write_bytes(model)
        return inspect_graph(tmp_path / "m.onnx")[0]

    return obstacle


def assert_rows_are_independent(model, name, batch):
    session = session_of(model)
    together = session.run(None, {name: batch})
    for at in range(len(batch)):
        for alone, whole in zip(session.run(None, {name: batch[[at]]}), together, strict=True):
            if isinstance(whole, list):
                assert alone == [pytest.approx(whole[at], abs=1e-4)]
            else:
                np.testing.assert_allclose(alone, whole[[at]], 1e-3, 1e-4, strict=True)


def test_every_accepted_random_graph_gives_each_row_what_it_gets_alone(obstacle):
    accepted = [x for x in map(RandomGraph, range(1500)) if obstacle(x.model()) is None]
    assert len(accepted) > 300
    for each in accepted:
        assert_rows_are_independent(each.model(), "x", each.batch)
        # A wrong size could make a later Reshape seem to keep the rows apart.
        sizes = onnx_independence.follow_rows(onnx.load_from_string(each.model()).graph)[
            each.last
        ].shape
        for inferred, real in zip(sizes[1:], each.shapes[each.last][1:], strict=True):
            assert inferred in (real, None)


@pytest.mark.parametrize(
    "estimator",
    [
        neural_network.MLPClassifier(4, max_iter=1, tol=0),
        ensemble.GradientBoostingClassifier(n_estimators=2),
        ensemble.VotingRegressor([("a", linear_model.Ridge()), ("b", svm.SVR())]),
        make_pipeline(SimpleImputer(), PCA(2), linear_model.LogisticRegression()),
        make_pipeline(preprocessing.MinMaxScaler(), SelectKBest(k=2), svm.SVC()),
        naive_bayes.GaussianNB(),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
@pytest.mark.filterwarnings("ignore")
def test_scikit_learn_exports_are_accepted(obstacle, estimator):
    model = to_onnx(estimator.fit(X, LABELS), X[:1], target_opset=17).SerializeToString()
    assert obstacle(model) is None
    assert_rows_are_independent(model, "X", X[:4])


@pytest.mark.parametrize(("flat", "is_accepted"), [([-1, 2048], True), ([-1, 1024], False)])
def test_resnet_is_accepted_if_its_reshape_keeps_the_rows(obstacle, flat, is_accepted):
    model = onnx.load(Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx")
    weights = {each.name: each for each in model.graph.initializer}
    (image,) = (each for each in model.graph.input if each.name not in weights)
    image.type.tensor_type.shape.dim[0].dim_param = "N"
    (name,) = (node.input[1] for node in model.graph.node if node.op_type == "Reshape")
    weights[name].CopyFrom(onnx.numpy_helper.from_array(np.int64(flat), name))
    found = obstacle(model.SerializeToString())
    assert found is None if is_accepted else found.startswith('the operator "Reshape"')


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (helper.make_node("DynamicQuantizeLinear", ["x"], "yab"), '"DynamicQuantizeLinear"'),
        (helper.make_node("Relu", ["x"], ["y"], domain="custom"), '"Relu"'),
        (helper.make_node("RandomUniformLike", ["x"], ["y"]), '"RandomUniformLike"'),
        (helper.make_node("Dropout", ["x", "", "is_training"], ["y"]), '"Dropout"'),
        (helper.make_node("Transpose", ["x"], ["y"]), 'the output "y"'),
        (helper.make_node("MaxPool", ["x"], ["a", "y"], kernel_shape=[1]), 'the output "y"'),
        (helper.make_node("Add", ["x", "y"], ["y"]), "cannot be read"),
    ],
)
def test_reason_not_to_batch_a_graph_is_given(obstacle, node, expected):
    inputs = [models.tensor("x", shape=["N", 2, 2])]
    model = models.graph([node], inputs, [models.tensor("y")], is_training=np.array(True))
    assert expected in obstacle(model)


@pytest.mark.parametrize(
    "estimator",
    [
        make_pipeline(
            make_column_transformer((preprocessing.OneHotEncoder(), [0]), remainder="passthrough"),
            SelectKBest(k=2),
            ensemble.RandomForestClassifier(2),
        ),
        make_pipeline(preprocessing.FunctionTransformer(np.log1p), XGBClassifier(n_estimators=2)),
        GridSearchCV(LGBMClassifier(verbose=-1, n_jobs=1), {"n_estimators": [2]}, cv=2),
        ensemble.HistGradientBoostingClassifier(max_iter=2),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_the_libraries_own_estimators_are_accepted(estimator):
    assert find_obstacle(estimator.fit(X, LABELS)) is None


class Centred(linear_model.Ridge):
    pass


def patched():
    estimator = linear_model.Ridge()
    estimator.predict = patched
    return estimator


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (Centred(), '"Centred" is custom code'),
        (ensemble.BaggingRegressor(Centred(), 2), '"Centred" is custom code'),
        (patched(), '"patched" is custom code'),
        (preprocessing.FunctionTransformer(lambda x: x), 'calls "<lambda>"'),
        (preprocessing.FunctionTransformer(preprocessing.scale), 'calls "scale"'),
        (TransformedTargetRegressor(func=np.cumsum, inverse_func=np.diff), 'calls "cumsum"'),
        (KNeighborsRegressor(weights=softmax), 'calls "softmax"'),
        (DummyClassifier(strategy="uniform"), 'the step "DummyClassifier"'),
        (NMF(), 'the step "NMF"'),
    ],
)
def test_reason_not_to_batch_a_pickle_is_given(step, expected):
    assert expected in find_obstacle(make_pipeline(SimpleImputer(), step))
