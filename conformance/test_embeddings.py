"""Holds the embeddings example and the benchmark's predictor to sentence-transformers' numbers."""

import json
import shutil
import subprocess
import sys

import numpy as np

from conformance.environments import program
from tests.support.server import ROOT

SENTENCES = [f"Parcel {n} left the depot on day {3 * n}, and was late." for n in range(40)]
# Below the tokeniser's own limit of 128 tokens, between that and the model's 256, and beyond both.
TEXTS = ["", "Ein Kätzchen schläft.", " ".join(SENTENCES[:14]), " ".join(SENTENCES)]
REFERENCE = """
import json, sys
from sentence_transformers import SentenceTransformer

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
print(json.dumps(model.encode(json.load(sys.stdin)).tolist()))
"""


def test_texts_of_any_length_get_the_embeddings_of_sentence_transformers(serve, tmp_path):
    command = [program("sentence-transformers"), "-c", REFERENCE]
    expected = json.loads(subprocess.check_output(command, input=json.dumps(TEXTS).encode()))

    example = shutil.copytree(ROOT / "examples/embeddings", tmp_path / "example")
    subprocess.run([sys.executable, example / "fetch.py"], check=True)
    together = serve(example).predict({"texts": TEXTS})["embeddings"]
    np.testing.assert_allclose(together, expected, rtol=0, atol=1e-5)

    benchmark = shutil.copytree(ROOT / "benchmarks/minilm", tmp_path / "benchmark")
    shutil.copytree(example / "model", benchmark / "model")
    server = serve(benchmark)
    alone = [server.predict({"text": text})["embedding"] for text in TEXTS]
    np.testing.assert_allclose(alone, expected, rtol=0, atol=1e-5)
