"""What one would write with pandas: read a whole CSV file, run the model once, write the results.

python pandas_script.py MODEL INPUT OUTPUT
"""

import sys

import pandas as pd


def with_onnx(path, source):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    rows = pd.read_csv(source, index_col="id")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    labels, odds = session.run(None, {"measurements": rows.to_numpy("float32")})
    return labels, pd.DataFrame(odds, rows.index)


def with_pipeline(path, source):
    import joblib

    rows, model = pd.read_csv(source, index_col="id", dtype={"branch": str}), joblib.load(path)
    odds = model.predict_proba(rows)
    return model.classes_[odds.argmax(axis=1)], pd.DataFrame(odds, rows.index, model.classes_)


def main(model, source, output):
    labels, results = (with_onnx if model.endswith(".onnx") else with_pipeline)(model, source)
    results.insert(0, "label", labels)
    if output.endswith(".csv"):
        results.to_csv(output)
    else:
        results.reset_index().to_json(output, orient="records", lines=True)


main(*sys.argv[1:])
