"""The main job: an installed package pulls a real model from S3, serves it, and feeds statsd."""

import json
import os
import re
import socket
from pathlib import Path

import msgspec
import numpy as np
import onnxruntime
import pytest

from tests.support import models
from tests.support.process import Process, free_port
from tests.support.server import ROOT

TOPICS = {
    "sport": "football, tennis, teams, matches and athletes",
    "cooking": "recipes, ingredients, baking and kitchens",
    "finance": "banks, markets, interest rates and shares",
}
SENTENCES = {
    "The striker scored twice in the second half.": "sport",
    "Simmer the onions in butter until they are soft.": "cooking",
    "Bond yields rose after the inflation report.": "finance",
    "Crème brûlée needs egg yolks and a blowtorch.": "cooking",
}


@pytest.fixture(scope="session")
def minilm():
    from huggingface_hub import hf_hub_download

    names = ("onnx/model.onnx", "tokenizer.json")
    return {name: Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", name)) for name in names}


@pytest.fixture
def daemon(tmp_path):
    """Etsy's statsd, which prints what it has counted at each flush."""
    port = free_port(socket.SOCK_DGRAM)
    backend = tmp_path / "backend.js"
    backend.write_text(
        "exports.init = (start, config, events) => "
        "events.on('flush', (time, metrics) => console.log(JSON.stringify(metrics.counters)));"
    )
    settings = {
        "address": "127.0.0.1",
        "port": port,
        "mgmt_address": "127.0.0.1",
        "mgmt_port": free_port(),
        "flushInterval": 200,
        "backends": [str(backend)],
    }
    (tmp_path / "statsd.js").write_text(json.dumps(settings))
    script = ROOT / ".tools/statsd/node_modules/statsd/stats.js"
    with Process(["node", script, tmp_path / "statsd.js"]) as process:
        process.expect("packets_received")
        process.port = port
        yield process


def totals(daemon):
    """Everything counted so far. A marker sent last shows that the rest has been flushed."""
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(b"marker:1|c", ("127.0.0.1", daemon.port))
    daemon.expect('"marker":1.*\n')
    flushes = [json.loads(line) for line in daemon.log.splitlines() if line.startswith("{")]
    return {name: sum(flush.get(name, 0) for flush in flushes) for name in flushes[-1]}


def embed_directly(minilm, sentences):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(minilm["tokenizer.json"]))
    session = onnxruntime.InferenceSession(minilm["onnx/model.onnx"])
    for sentence in sentences:
        (tokens,) = tokenizer.encode_batch([sentence])
        ids, mask = np.int64([tokens.ids]), np.int64([tokens.attention_mask])
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        mean = session.run(None, feed)[0][mask == 1].mean(axis=0)
        yield mean / np.linalg.norm(mean)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_main_job(origin, request, install, bucket, minilm, daemon, serve):
    """The wheel serves our own spec in JSON, and the git install a Cortex 0.13 spec in msgpack."""
    for name, path in minilm.items():
        bucket.put(f"models/minilm/1/{name}", path.read_bytes())
    predictor = (Path(__file__).parent / "topics/predictor.py").read_bytes()
    bucket.put("projects/p1.zip", models.zipped({"predictor.py": predictor}))
    spec = {
        "name": "topics",
        "id": "a1",
        "project_key": "projects/p1.zip",
        "metadata_root": "apis/topics/metadata",
        "tracker": {"model_type": "classification", "key": "topic"},
        "predictor": {
            "type": "onnx",
            "path": "predictor.py",
            "model": f"{bucket.url}/models/minilm",
            "config": {"topics": TOPICS},
        },
    }
    if origin == "wheel":
        package, stored = request.getfixturevalue("wheel"), json.dumps(spec | {"spec_version": 1})
    else:
        package, stored = (
            f"git+{request.getfixturevalue('source').as_uri()}",
            msgspec.msgpack.encode(spec),
        )
    settings = {
        "CORTEX_API_SPEC": bucket.put("apis/topics/spec", stored),
        "CORTEX_STATSD": f"127.0.0.1:{daemon.port}",
        "PATH": os.defpath,
    }
    server = serve(command=[install(package, "tokenizers<1")], env=settings)

    for (sentence, topic), expected in zip(
        SENTENCES.items(), embed_directly(minilm, SENTENCES), strict=True
    ):
        reply = server.predict({"text": sentence})
        assert reply["topic"] == topic
        np.testing.assert_array_equal(np.float32(reply["embedding"]), expected, strict=True)

    debug = server.post("/predict?debug=true", json={"text": "A late penalty won the cup."})
    assert re.findall(r"(\w+);dur", debug.headers["Server-Timing"]) == [
        "decode",
        "queue",
        "predict",
        "model",
        "encode",
    ]
    assert server.stop() == 0
    shown = re.findall(rf"\[{debug.headers['X-Request-Id']}\] ([a-z ]+):", server.log)
    assert shown == ["payload", "model input", "model output", "prediction"]

    counted, tags = totals(daemon), "APIName=topics;APIID=a1"
    assert counted[f"StatusCode;{tags};Code=2XX"] == 5
    assert counted[f"Latency;{tags}"] > 0  # this daemon adds a histogram's values up
    assert [counted[f"Prediction;{tags};Class={topic}"] for topic in TOPICS] == [2, 2, 1]
    assert counted["statsd.bad_lines_seen"] == 0
    assert len(bucket.objects("apis/topics/metadata/")) == 3
