"""ONNX's own node cases. Each that ONNX Runtime passes directly must pass as JSON through us."""

import json
import warnings
from collections import Counter

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.loader import load_model_tests

from tests.support.in_process import app_client


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return list(map(plain, value))
    return None if value is None else np.asarray(value)


def as_json(value):
    if isinstance(value, list):
        return list(map(as_json, value))
    return None if value is None else value.tolist()


def run_directly(case, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(case.model.SerializeToString(), options).run(None, feed)


def check(actual, expected, case):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            check(*pair, case)
    elif expected is None:
        assert actual is None
    elif expected.dtype.kind in "OU":
        np.testing.assert_array_equal(actual, expected)
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(actual, expected, rtol=case.rtol, atol=case.atol)


def check_reply(sent, direct, losses):
    """The reply must be ONNX Runtime's own result, exactly. Notes what JSON could not say."""
    if isinstance(direct, list):
        for pair in zip(sent, direct, strict=True):
            check_reply(*pair, losses)
        return
    if direct is None:
        assert sent is None
        return
    if not direct.size:
        assert sent == direct.tolist()
        if np.shape(sent) != direct.shape:
            losses.add("sizes inside an empty dimension")
        return
    cells = np.array(sent, object)
    assert cells.shape == direct.shape
    finite = np.isfinite(direct) if direct.dtype.kind == "f" else np.ones(direct.shape, bool)
    if not finite.all():
        assert set(cells[~finite]) == {None}
        losses.add("NaN or infinity in an output, written as null")
    np.testing.assert_array_equal(cells[finite].astype(direct.dtype), direct[finite])


def test_node_cases(tmp_path, statsd):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    passed, failures, losses = 0, {}, Counter()
    for case in cases:
        inputs, outputs = map(plain, map(list, case.data_sets[0]))
        feed = dict(zip([each.name for each in case.model.graph.input], inputs, strict=True))
        try:
            direct = run_directly(case, feed)
            check(direct, outputs, case)
        except Exception:
            continue
        onnx.save(case.model, tmp_path / "case.onnx")
        try:
            with app_client(tmp_path / "case.onnx", tmp_path, statsd) as client:
                body = json.dumps({name: as_json(value) for name, value in feed.items()})
                response = client.post("/predict", data=body, content_type="application/json")
            assert response.status_code == 200, response.text
            lost = set()
            check_reply(
                [response.json[each.name] for each in case.model.graph.output], direct, lost
            )
        except Exception as error:
            failures[case.name] = repr(error)[:300]
        else:
            passed += 1
            losses.update(lost)

    print(f"\nonnx {onnx.__version__}, ONNX Runtime {onnxruntime.__version__}: {len(cases)} cases")
    print(f"{passed + len(failures)} pass directly, and {passed} of those pass through /predict")
    for loss, count in losses.items():
        print(f"{count} with {loss}")
    assert not failures, "\n".join(f"{name}: {why}" for name, why in failures.items())
    assert passed > 1000
