"""A job whose submitter, workers and runners are killed at random, on each queue."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

from benchmarks.jobs.shell import CORTEX, environment, results_in
from benchmarks.models.claims import Claim, exactly
from benchmarks.models.minio import minio
from benchmarks.models.waiting import until
from benchmarks.processes import end, family, free_port

ROWS, BAD_EVERY, WORKERS = 20_000, 1000, 2
LIFE_SECONDS = (0.5, 3.0)  # between two kills
_MINISTACK = Path(__file__).parents[2] / ".tools/ministack/bin/ministack"
_PREDICTOR = f"""
import time

class PythonPredictor:
    def __init__(self, config):
        self.log = config["log"]

    def predict(self, payload):
        time.sleep(0.004)
        if payload["n"] % {BAD_EVERY} == 7:
            raise ValueError("a bad row")
        return 3 * payload["n"]

    def on_job_complete(self):
        with open(self.log, "a") as file:
            file.write("complete\\n")
"""


def run(folder):
    columns = {"SQLite, local": _claims(folder / "sqlite", "sqlite", None)}
    with minio(folder / "minio") as bucket, _sqs(folder):
        columns["SQS, S3"] = _claims(folder / "sqs", "sqs", bucket)
    return columns


def _claims(folder, queue, bucket):
    folder.mkdir()
    source, output, log = folder / "rows.jsonl", folder / "out", folder / "completions"
    source.write_text("".join(f'{{"n":{n}}}\n' for n in range(ROWS)))
    spec = {
        "name": "kills",
        "predictor": {"path": "predictor.py", "config": {"log": str(log)}},
        "queue": {"type": queue, "lease": "2s"},
    }
    places = [source, output]
    if bucket:
        bucket.put("rows.jsonl", source.read_bytes())
        spec["jobs"], places = (
            {"state": bucket.url("state")},
            map(bucket.url, ("rows.jsonl", "out")),
        )
    (folder / "cortex.yaml").write_text(json.dumps(spec))
    (folder / "predictor.py").write_text(_PREDICTOR)
    submit = ["job", "submit", "--json", "--batch-size", "100"]
    submit += [word for pair in zip(("--input", "--output"), places, strict=True) for word in pair]
    status, kills = _under_fire(folder, [submit, *[["worker"]] * WORKERS])
    if bucket:
        bucket.fetch_all("out/", output)

    lines = list(results_in(output))
    seen = Counter(line["row"] for line in lines)
    bad = {n for n in range(ROWS) if n % BAD_EVERY == 7}
    right = sum("error" in x if x["row"] in bad else x.get("result") == 3 * x["row"] for x in lines)
    return [
        *(Claim(f"Kills of {name}", kills[name], "some", kills[name] > 0) for name in _VICTIMS),
        exactly("Rows with one line", sum(seen[n] == 1 for n in range(ROWS)), ROWS),
        exactly("Lines that are right", right, ROWS),
        exactly("Lines out of order", sum(x["row"] != n for n, x in enumerate(lines)), 0),
        exactly("Rows counted as succeeded", status["rows"]["succeeded"], ROWS - len(bad)),
        exactly("Rows counted as failed", status["rows"]["failed"], len(bad)),
        Claim(
            "Runs of on_job_complete", n := len(log.read_text().split()), "1, unless killed", n > 0
        ),
    ]


_VICTIMS = ("the submitter", "a worker", "a predictor's process")


def _under_fire(folder, commands):
    """Each is started again as soon as it is killed. Gives the status that the first prints."""
    draw, kills = random.Random(0), Counter()

    def start(at):
        with (folder / "log").open("a") as log, (folder / f"{at}.out").open("w") as out:
            return subprocess.Popen(
                [CORTEX, *map(str, commands[at])],
                cwd=folder,
                env=environment(folder),
                stdout=out,
                stderr=log,
                start_new_session=True,
            )

    processes = list(map(start, range(len(commands))))
    try:
        while time.sleep(draw.uniform(*LIFE_SECONDS)) or processes[0].poll() is None:
            at = draw.randrange(len(processes))
            with suppress(OSError):  # it has just ended
                if draw.random() < 0.4 and (runners := family(processes[at].pid)[1:]):
                    os.kill(runners[0], signal.SIGKILL)
                    kills[_VICTIMS[2]] += 1
                    continue
            processes[at].kill()
            processes[at].wait()
            processes[at] = start(at)
            kills[_VICTIMS[at > 0]] += 1
    finally:
        for process in processes:
            end(process)
    return json.loads((folder / "0.out").read_text() or (folder / "log").read_text()), kills


@contextmanager
def _sqs(folder):
    if not _MINISTACK.exists():
        sys.exit("this run needs MiniStack; run `make sqs-server`")
    port = free_port()
    settings = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "BIND_HOST": "127.0.0.1",
        "MINISTACK_HOST": "127.0.0.1",
        "GATEWAY_PORT": str(port),
        "SFTP_ENABLED": "0",
        "IOT_MTLS_ENABLED": "0",
        "DOCKER_HOST": f"unix://{folder}/none.sock",  # or it would tidy the real one's containers
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    process = subprocess.Popen([_MINISTACK], env=settings, start_new_session=True, **quiet)
    os.environ["AWS_ENDPOINT_URL_SQS"] = url = f"http://127.0.0.1:{port}"

    def is_ready():
        with suppress(OSError), urlopen(f"{url}/_ministack/health", timeout=10):
            return True
        return False

    try:
        until(is_ready, "MiniStack to start")
        yield
    finally:
        end(process)
