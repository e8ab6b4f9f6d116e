"""Times a poll of few and of many models, beside a plain listing of the same files."""

import json
import os
import signal
import time
from contextlib import ExitStack
from functools import partial
from statistics import median
from urllib.request import urlopen

from benchmarks import cores
from benchmarks.models import marked
from benchmarks.models.claims import Claim, at_most
from benchmarks.models.minio import Bucket
from benchmarks.models.project import serving_models
from benchmarks.models.relay import Relay
from benchmarks.models.waiting import until
from benchmarks.verdicts import Ratio

FEW, MANY = SIZES = 100, 1000
FILES = ("model.onnx", "README.md")  # two, so that the larger listing has more than one page
ROUNDS = 11
NOISE = 1.25
COUNTED_POLLS = 3
PAUSE_SECONDS = 0.1
_GOOD_POLLS = 'cortex_model_polls_total{[^}]*result="good"[^}]*}'


def files(size):
    model = marked.model(1, marked.ELEMENTS)
    return {f"{size}/m{at:04}/1/{name}": model for at in range(size) for name in FILES}


def walk(folder):
    found = os.walk(folder)
    return len([os.stat(os.path.join(top, name)) for top, _, names in found for name in names])


def serving_folder(parent, url, interval, s3_port):
    models = {"dir": url, "poll_interval": interval, "cache_size": 20, "disk_cache_size": 40}
    return serving_models(parent, {"models": models}, s3_port)


def polls(server):
    return int(*server.metrics(_GOOD_POLLS))


def poll_seconds(server):
    """Of a poll that neither a stop nor a scrape has held up. The server is left stopped."""
    os.killpg(server.pid, signal.SIGCONT)
    before, pause = polls(server), 0.5
    while True:
        time.sleep(pause)
        count, seconds = server.metrics(_GOOD_POLLS, "cortex_model_poll_duration_seconds")
        if count >= before + 2:
            os.killpg(server.pid, signal.SIGSTOP)
            return seconds
        if pause > 30:
            raise TimeoutError("the server no longer polls")
        before, pause = count, 2 * pause


def listing_seconds(listing, size):
    """On the server's core, and like a poll, after a pause."""
    with cores.on(cores.SERVER):
        for _ in range(2):  # the first only warms, as the poll before the timed one does
            time.sleep(PAUSE_SECONDS)
            started = time.perf_counter()
            found = listing()
            seconds = time.perf_counter() - started
    if found != size * len(FILES):
        raise AssertionError(f"the listing of {size} models found {found} files")
    return seconds


def timings(parent, places, s3_port):
    """`places` has a URL and its plain listing for each size."""
    servers, ours, plain = {}, {x: [] for x in SIZES}, {x: [] for x in SIZES}
    with ExitStack() as stack:
        for size, (url, _) in places.items():
            server = stack.enter_context(serving_folder(parent, url, f"{PAUSE_SECONDS}s", s3_port))
            with urlopen(f"http://127.0.0.1:{server.port}/models", timeout=30) as reply:
                if (found := len(json.load(reply)["models"])) != size:
                    raise AssertionError(f"the server has found {found} of {size} models")
            os.killpg(server.pid, signal.SIGSTOP)
            servers[size] = server
        for _ in range(ROUNDS):
            for size, (_, listing) in places.items():
                ours[size].append(poll_seconds(servers[size]))
                plain[size].append(listing_seconds(listing, size))
    growth, plain_growth = (Ratio(side[MANY], side[FEW]) for side in (ours, plain))
    relative = Ratio(growth.rounds, plain_growth.rounds)
    return [
        *(Claim(f"a poll of {x:,}, ms", f"{1e3 * median(ours[x]):.1f}") for x in SIZES),
        *(Claim(f"a poll of {x:,}, to the listing", Ratio(ours[x], plain[x])) for x in SIZES),
        Claim(f"the poll's growth from {FEW} to {MANY:,}", f"{growth.median:.1f}"),
        Claim("the listing's growth", f"{plain_growth.median:.1f}"),
        at_most("the poll's growth, to the listing's", relative.median, NOISE, relative),
    ]


def requests(parent, bucket, size):
    """Counted just after a poll, when the next is far off."""
    with Relay(bucket.port) as relay:
        Bucket(relay.port).count(f"{size}/")
        plain = len(relay.requests)
        with serving_folder(parent, bucket.url(f"{size}/"), "2s", relay.port) as server:

            def requests_after(count):
                until(lambda: polls(server) == count, f"poll {count}", pause=0.1)
                return len(relay.requests)

            first = polls(server) + 1
            before = requests_after(first)
            ours = (requests_after(first + COUNTED_POLLS) - before) / COUNTED_POLLS
    measure = f"S3 requests for {size:,}, poll and listing"
    return Claim(measure, f"{ours:g} and {plain}", "equal", ours == plain > 0)


def run(folder, bucket, engines):
    """The supervisor polls, so the engine plays no part."""
    objects = files(FEW) | files(MANY)
    bucket.put_all(objects)
    for key, data in objects.items():
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(data)
    remote = {x: (bucket.url(f"{x}/"), partial(bucket.count, f"{x}/")) for x in SIZES}
    local = {x: (f"{folder}/{x}", partial(walk, f"{folder}/{x}")) for x in SIZES}
    counts = [requests(folder, bucket, size) for size in SIZES]
    blanks = [Claim(each.measure, "") for each in counts]
    return {
        "MinIO": [*timings(folder, remote, bucket.port), *counts],
        "a local folder": [*timings(folder, local, bucket.port), *blanks],
    }
