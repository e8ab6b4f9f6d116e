"""One model answers every wire form with the same bits, or the form is refused."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from onnx import TensorProto
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression

from tests.support import models
from tests.support.shared_server import shared_server
from tests.support.tensor_callers import (
    BFLOAT16,
    CALLERS,
    STRING,
    TYPES,
    Refused,
    seldon_json,
    seldon_tftensor,
)

_ONNX_TYPES = {"bfloat16": TensorProto.BFLOAT16, "object": TensorProto.STRING}
CLASSIFIER = LogisticRegression().fit([[0, 0], [1, 1], [2, 1]], [7, 3, 3])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files = {f"m/{x}/m.onnx": models.identity(_ONNX_TYPES.get(x, x)) for x in TYPES}
    exported = to_onnx(CLASSIFIER, initial_types=[("x", _two_floats())])
    files["m/classifier/m.onnx"] = exported.SerializeToString()
    files["cortex.yaml"] = "predictor: {models: {dir: m}}"
    with shared_server(tmp_path_factory, files) as server:
        yield server


def _two_floats():
    from skl2onnx.common.data_types import FloatTensorType

    return FloatTensorType([None, 2])


@st.composite
def tensors(draw, name):
    dtype = np.dtype(name)
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3))
    if dtype == STRING:
        return draw(arrays.arrays(dtype, shape, elements=st.text(max_size=3).map(str.encode)))
    if dtype == BFLOAT16:
        x = np.asarray(draw(arrays.arrays(np.uint16, shape))).view(dtype).copy()
    else:
        x = draw(arrays.arrays(dtype, shape))
    with np.errstate(invalid="ignore"):
        x[x != x] = np.nan if dtype.kind not in "biu" else 0  # text has only the one NaN
    return x


def cannot_carry(form, x):
    if form == "V2 gRPC typed":
        return TYPES[x.dtype.name][1] is None
    return form == "TF Serving rows" and (x.ndim == 0 or len(x) == 0)


def bits(x):
    return x.dtype, x.shape, x.tolist() if x.dtype == STRING else x.tobytes()


@pytest.mark.parametrize("name", TYPES)
@settings(max_examples=12)
@given(data=st.data())
def test_any_tensor_survives_bit_for_bit_or_is_refused(server, name, data):
    x = data.draw(tensors(name))
    for form, call in CALLERS.items():
        if cannot_carry(form, x):
            with pytest.raises(Refused):
                call(server, name, x)
        elif form in ("TF Serving rows", "TF Serving columns") and not x.size:
            assert call(server, name, x)["y"].size == 0  # nesting cannot show what follows a 0
        else:
            assert bits(call(server, name, x)["y"]) == bits(x), form


@pytest.mark.parametrize("name", TYPES)
@settings(max_examples=12)
@given(data=st.data())
def test_any_tensor_survives_seldons_forms(server, name, data):
    x = np.atleast_1d(data.draw(tensors(name).filter(np.size)))
    widened = x.astype(np.float32) if x.dtype == BFLOAT16 else x
    assert bits(seldon_tftensor(server, name, x)) == bits(widened)
    assert bits(seldon_json(server, name, x, "ndarray")) == bits(x)
    if x.dtype != STRING and x.dtype != bool:
        assert bits(seldon_json(server, name, x, "tensor")) == bits(x)


@pytest.mark.parametrize("form", CALLERS)
def test_large_tensor_and_the_ends_of_each_range(server, form):
    floats = np.finfo(np.float32)
    ends = [floats.max, floats.smallest_subnormal, -0.0, np.inf, -np.inf, np.nan]
    large = np.random.default_rng(0).normal(size=(50, 200)).astype(np.float32)
    for x in (large, np.float32(ends), np.int64([-(2**63), 2**63 - 1]), np.uint64([2**64 - 1, 0])):
        assert bits(CALLERS[form](server, x.dtype.name, x)["y"]) == bits(x)


@pytest.mark.parametrize("form", ["V2 binary", "V2 gRPC raw", "TF Serving gRPC content"])
def test_raw_forms_keep_the_bits_of_a_nan(server, form):
    x = np.uint32([0x7FC12345, 0xFFC00001]).view(np.float32)
    assert bits(CALLERS[form](server, "float32", x)["y"]) == bits(x)


@pytest.mark.parametrize("form", CALLERS)
def test_bytes_that_are_not_text_are_refused_by_a_model_of_text(server, form):
    with pytest.raises(Refused, match="UTF-8"):
        CALLERS[form](server, "object", np.array([b"\xff"], object))


@pytest.mark.parametrize("form", [x for x in CALLERS if "rows" not in x and "columns" not in x])
def test_classifiers_maps_become_a_table_and_its_classes(server, form):
    outputs = CALLERS[form](server, "classifier", np.float32([[0, 0], [2, 1]]))
    assert outputs["output_label"].tolist() == CLASSIFIER.predict([[0, 0], [2, 1]]).tolist()
    assert outputs["output_probability_classes"].tolist() == [[3, 7], [3, 7]]
    maps = server.predict([[0, 0], [2, 1]], "/predict?model=classifier")["output_probability"]
    table = outputs["output_probability"]
    assert bits(table) == bits(np.float32([[row["3"], row["7"]] for row in maps]))
    np.testing.assert_allclose(table, CLASSIFIER.predict_proba([[0, 0], [2, 1]]), atol=1e-6)


def test_generate_feeds_a_models_only_input_of_text(server):
    reply = server.predict({"text_input": "hi", "stream": False}, "/v2/models/object/generate")
    assert (reply["text_output"], reply["model_version"]) == ("hi", "1")


def test_classifier_in_metadata_rows_and_classify(server):
    outputs = server.request("GET", "/v2/models/classifier").json()["outputs"]
    assert [tuple(each.values()) for each in outputs] == [
        ("output_label", "INT64", [-1]),
        ("output_probability", "FP32", [-1, -1]),
        ("output_probability_classes", "INT64", [-1, -1]),
    ]
    low, high = map(pytest.approx, CLASSIFIER.predict_proba([[0, 0]])[0])
    (row,) = server.predict({"instances": [[0, 0]]}, "/v1/models/classifier:predict")["predictions"]
    assert (row["output_probability"], row["output_probability_classes"]) == ([low, high], [3, 7])
    reply = server.predict({"examples": [{"x": [0.0, 0.0]}]}, "/v1/models/classifier:classify")
    assert reply == {"results": [[["3", low], ["7", high]]]}
