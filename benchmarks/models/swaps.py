"""Replaces a model again and again under full load."""

import sys
import time
from statistics import median

from benchmarks import processes
from benchmarks.caller import Caller, Refusal
from benchmarks.memory import resident_mib
from benchmarks.models import full_load, marked
from benchmarks.models.claims import Claim, at_most, exactly
from benchmarks.models.project import serving_models
from benchmarks.models.waiting import until
from benchmarks.verdicts import Ratio

SWAPS, ROUNDS, WORKERS = 100, 5, 2
WEIGHTS = 5_000_000  # of 4 bytes
QUIET_SECONDS = 2
EARLY, LATE = slice(10, 30), slice(-20, None)  # the first swaps still fill pools and heaps
MOST_GROWTH = 1.05
POOL_THREADS = 4  # come and go; a thread lost with each swap would add about 70
BODY = marked.request(WEIGHTS)


def usage(pid):
    """MiB, threads and file descriptors, over all of a server's processes."""
    family = processes.family(pid)
    return (
        resident_mib(pid),
        sum(processes.figure(each, "Threads") for each in family),
        sum(len(processes.open_files(each)) for each in family),
    )


class Publisher:
    """Leaves the last two versions in storage, so that retiring one is the server's own doing."""

    def __init__(self, bucket, prefix):
        self._bucket, self._prefix = bucket, prefix
        self.version = 0

    def publish(self):
        self.version += 1
        self._bucket.put(self._key(self.version), marked.model(self.version, WEIGHTS))
        if self.version > 2:
            self._bucket.remove(self._key(self.version - 2))

    def _key(self, version):
        return f"{self._prefix}/{version}/model.onnx"


def answers_as(server, version, failures):
    try:
        with Caller(server.port) as caller:
            return marked.is_from(caller.post(BODY)[0], version)
    except (Refusal, OSError) as error:
        failures.append(error)
        print(f"while waiting for version {version}: {error!r}", file=sys.stderr)
        return False


def swap(server, publisher, failures):
    """Gives the server's usage once the new version answers and the old one's files are gone."""
    old = server.copies()
    publisher.publish()
    version = publisher.version
    until(lambda: answers_as(server, version, failures), f"version {version} to serve")
    until(lambda: old.isdisjoint(server.copies()), f"version {version - 1} to leave the disk")
    return usage(server.pid)


def measure(server, publisher):
    samples, quiet, swapping, failures = [], [], [], []
    family = set(processes.family(server.pid))

    def rest():
        time.sleep(QUIET_SECONDS)

    def swap_some():
        samples.extend(swap(server, publisher, failures) for _ in range(SWAPS // ROUNDS))

    warming = full_load.during(rest, server.port, BODY)
    for _ in range(ROUNDS):
        quiet.append(full_load.during(rest, server.port, BODY))
        swapping.append(full_load.during(swap_some, server.port, BODY))
    loads = [warming, *quiet, *swapping, full_load.during(rest, server.port, BODY)]

    def total(name):
        return sum(getattr(each, name) for each in loads)

    def ratio(name):
        return Ratio(*([getattr(each, name) for each in side] for side in (swapping, quiet)))

    seen = set().union(*(each.versions for each in loads))
    files = (each for each in (server.folder / "cache").rglob("*") if each.is_file())
    on_disk = sum(each.stat().st_size for each in files) / (4 * WEIGHTS)
    swaps_a_second = SWAPS / sum(each.count / each.rate for each in swapping)
    return [
        Claim("answers checked", total("count")),
        exactly("failed", total("failed") + len(failures), 0),
        exactly("mixed", total("mixed"), 0),
        exactly("not of their `X-Model-Version`", total("mislabelled"), 0),
        exactly("versions that answered", len(seen), SWAPS + 1),
        exactly("loads", server.loads(), WORKERS * (SWAPS + 1)),
        exactly("processes replaced", len(family - set(processes.family(server.pid))), 0),
        *growth(samples),
        at_most("the download cache at the end, in models", on_disk, 1.01, f"{on_disk:.2f}"),
        Claim("swaps a second", f"{swaps_a_second:.1f}"),
        Claim("rate, to that with no swaps", ratio("rate")),
        Claim("p99, to that with no swaps", ratio("p99_ms")),
        Claim("slowest answer, to that with no swaps", ratio("slowest_ms")),
    ]


def growth(samples):
    memory, threads, files = (
        (median(values[LATE]), median(values[EARLY])) for values in zip(*samples, strict=True)
    )
    for name, (late, early) in {"memory, MiB": memory, "file descriptors": files}.items():
        shown = f"{late:.0f} to {early:.0f}: {late / early:.2f}"
        yield at_most(f"{name}, late to early", late / early, MOST_GROWTH, shown)
    yield at_most("threads, late less early", round(threads[0] - threads[1]), POOL_THREADS)


def run(folder, bucket, engines):
    columns = {}
    for engine in engines:
        publisher = Publisher(bucket, engine)
        publisher.publish()
        models = {"path": bucket.url(f"{engine}/"), "poll_interval": "50ms"}
        predictor = {"models": models, "processes_per_replica": WORKERS}
        with serving_models(folder, predictor, bucket.port, engine) as server:
            columns[engine] = measure(server, publisher)
    return columns
