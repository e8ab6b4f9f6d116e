"""The light examples. conformance/test_docs.py runs all of them, as their README says to."""

import csv
import json
import sys

from tests.support.server import CORTEX, ROOT

EXAMPLES = ROOT / "examples"


def test_iris_passes_its_own_tests(launch):
    tests = launch(EXAMPLES / "iris", command=(sys.executable, "-m", "pytest"))
    assert tests.wait() == 0 and "2 passed" in tests.log, tests.log


def test_streaming_sends_a_word_at_a_time(serve):
    server = serve(EXAMPLES / "streaming")
    lines = server.post(json={"first_word": "waits", "words": 3}).iter_lines()
    assert [json.loads(line)["word"] for line in lines] == ["waits", "for", "a"]
    assert server.post(json={"first_word": "zebra"}).status_code == 422


def test_batch_scores_its_file(launch, tmp_path):
    flags = f"--input={EXAMPLES}/batch/flowers.csv", f"--output={tmp_path}/out", "--format=csv"
    assert launch(EXAMPLES / "batch", *flags, command=(CORTEX, "job", "submit")).wait() == 0
    rows = csv.DictReader((tmp_path / "out/results.csv").read_text().splitlines())
    assert [row["species"] for row in rows] == ["setosa", "versicolor", "virginica", "virginica"]
