"""The baseline: an ONNX model behind plain Flask, Waitress, `json` and statsd.

python recipe.py MODEL PORT STATSD_PORT
"""

import logging
import sys
import time

import numpy as np
import onnxruntime
import waitress
from datadog import DogStatsd
from flask import Flask, g, jsonify, request

model, port, statsd_port = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
statsd = DogStatsd("127.0.0.1", int(statsd_port), disable_telemetry=True)
tags = ["APIName:recipe", "APIID:1"]
app = Flask(__name__)


@app.before_request
def start_clock():
    g.started = time.perf_counter()


@app.after_request
def send_metrics(response):
    statsd.increment("StatusCode", tags=[*tags, f"Code:{response.status_code // 100}XX"])
    statsd.histogram("Latency", (time.perf_counter() - g.started) * 1000, tags=tags)
    return response


@app.post("/predict")
def predict():
    (y,) = session.run(None, {"x": np.array(request.get_json()["x"], np.float32)})
    return jsonify(y=y.tolist())


logging.getLogger("waitress.queue").disabled = True  # or it logs each request that waits
waitress.serve(app, host="127.0.0.1", port=int(port))
