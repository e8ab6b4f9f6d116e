"""Overloads a server through SIGHUP, a killed worker and SIGTERM, and exits 1 if a promise fails.

Needs Linux and two cores. The server has one, and the callers another.
"""

import argparse
import asyncio
import os
import resource
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median

from benchmarks import processes
from benchmarks.servers import ENGINES, is_ready, serving
from benchmarks.traffic import Traffic

SPEC = "predictor: {path: predictor.py, processes_per_replica: 2}\nlimits: {drain_delay: 1s}"
# Processor time, and not a count of steps, so that the machine's drift does not move the capacity.
PREDICTOR = """
import time

class PythonPredictor:
    def predict(self, payload):
        until = time.thread_time() + {seconds}
        while time.thread_time() < until:
            pass
        return {{"echo": payload["value"]}}
"""
LEAST_KEPT = 0.9
MOST_GROWTH = 1.05
OVERLOAD_SECONDS, PEAK_SECONDS = 15, 1.5


async def rate_of(port, callers):
    """Of callers that each wait for their answer."""
    traffic = Traffic(port)
    traffic.on_answer = traffic.send
    for _ in range(callers):
        traffic.send()
    await asyncio.sleep(0.3)
    before, started = traffic.outcomes["200"], time.monotonic()
    await asyncio.sleep(PEAK_SECONDS)
    rate = (traffic.outcomes["200"] - before) / (time.monotonic() - started)
    await traffic.finish()
    return rate


def usage(pid):
    """MiB, threads and file descriptors, over all of a server's processes."""
    family = [pid, *processes.children(pid)]
    return (
        sum(processes.figure(each, "VmRSS") for each in family) / 1024,
        sum(processes.figure(each, "Threads") for each in family),
        sum(len(processes.open_files(each)) for each in family),
    )


class Run:
    def __init__(self, first, second, requests, rate, peak):
        self._peak, self.peaks = peak, []
        self.first, self.second, self.requests, self.rate = first, second, requests, rate
        self.traffic = Traffic(first.port)
        self.sent = 0
        self.killed_ports, self.lost_before_kill = set(), 0
        self.samples = []

    async def offer(self):
        """At a fixed rate, whatever comes back. Gives the answers per second."""
        faults, started = asyncio.create_task(self._faults()), time.monotonic()
        while self.sent < self.requests:
            if self.sent >= len(self.peaks) * OVERLOAD_SECONDS * self.rate:
                started += await self._measure_peak()
            due = min(int((time.monotonic() - started) * self.rate), self.requests)
            for _ in range(due - self.sent):
                self.traffic.send()
            self.sent = due
            await asyncio.sleep(0.001)
        answered = self.traffic.outcomes["200"] / (time.monotonic() - started)
        await faults
        await asyncio.wait_for(self.traffic.finish(), 120)
        return answered

    async def _measure_peak(self):
        """Now and then, as the machine's speed drifts. Gives how long all else stood still."""
        stopped, running = (
            time.monotonic(),
            [x for x in (self.first, self.second) if x.poll() is None],
        )
        for replica in running:
            os.killpg(replica.pid, signal.SIGSTOP)
        self.peaks.append(await self._peak())
        for replica in running:
            os.killpg(replica.pid, signal.SIGCONT)
        return time.monotonic() - stopped

    async def _after(self, share):
        while self.sent < share * self.requests:
            await asyncio.sleep(0.01)

    async def _faults(self):
        await self._after(0.05)
        before = set(processes.children(self.first.pid))
        self.first.send_signal(signal.SIGHUP)

        await self._after(0.25)
        self.were_replaced = before.isdisjoint(workers := processes.children(self.first.pid))
        os.kill(workers[0], signal.SIGSTOP)  # so that its connections can be listed
        self.killed_ports = processes.callers(workers[0])
        self.lost_before_kill = len(self.traffic.lost)
        os.kill(workers[0], signal.SIGKILL)

        await self._after(0.35)
        self.first.terminate()
        while await asyncio.to_thread(is_ready, self.first.port):
            await asyncio.sleep(0.1)
        self.traffic.move_to(self.second.port)

        for step in (*range(50, 55), *range(95, 100)):
            await self._after(step / 100)
            self.samples.append(await asyncio.to_thread(usage, self.second.pid))


async def measure(first, second, control, requests):
    capacity, callers = max([(await rate_of(control.port, n), n) for n in (4, 16, 64)])
    run = Run(first, second, requests, 2 * capacity, lambda: rate_of(control.port, callers))
    answered = await run.offer()
    capacity = mean(run.peaks)
    outcomes = run.traffic.outcomes
    # A port may be used again, so it excuses one lost request, and none from before the kill.
    own = len(run.killed_ports.intersection(run.traffic.lost[run.lost_before_kill :]))
    closed = outcomes["lost"] - own
    others = requests - sum(outcomes[name] for name in ("200", "503", "wrong", "lost"))
    kept = answered / capacity
    rows = [
        ("requests", f"{requests:,} at {run.rate:.0f} a second", "", True),
        ("answered, with their own value", f"{outcomes['200']:,}", "", True),
        ("503 with `Retry-After`", f"{outcomes['503']:,}", "", True),
        ("lost with the killed worker", f"{own:,}", "", True),
        ("wrong or crossed answers", outcomes["wrong"], "0", not outcomes["wrong"]),
        ("other connections closed without an answer", closed, "0", not closed),
        ("other failures", others, "0", not others),
        ("workers replaced by SIGHUP", run.were_replaced, "True", run.were_replaced),
        ("exit status after SIGTERM", first.poll(), "0", first.poll() == 0),
        (
            "answers a second, to the peak",
            f"{answered:.0f} to {capacity:.0f}: {kept:.3f}",
            f"at least {LEAST_KEPT}",
            kept >= LEAST_KEPT,
        ),
    ]
    names = ("memory, MiB", "threads", "file descriptors")
    for name, values in zip(names, zip(*run.samples, strict=True), strict=True):
        early, late = median(values[:5]), median(values[5:])
        figures = f"{late:.0f} to {early:.0f}: {late / early:.2f}"
        target = f"at most {MOST_GROWTH}"
        rows.append((f"{name}, end to midway", figures, target, late / early <= MOST_GROWTH))
    print("| Measure | Result | Target |\n| --- | --- | --- |")
    for name, result, target, met in rows:
        print(f"| {name} | {result} | {target}{'' if met else ': MISSED'} |")
    if others:
        print(dict(outcomes))
    return all(met for *_, met in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200_000)
    parser.add_argument("--milliseconds", type=float, default=2, help="of work in each call")
    parser.add_argument("--engine", choices=ENGINES, default="waitress")
    arguments = parser.parse_args()
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        sys.exit("the fault run needs two cores")
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "cortex.yaml").write_text(SPEC)
        (folder / "predictor.py").write_text(PREDICTOR.format(seconds=arguments.milliseconds / 1e3))
        flags = ENGINES[arguments.engine]
        replicas = [stack.enter_context(serving(folder, *flags, core=cores[0])) for _ in range(3)]
        os.sched_setaffinity(0, {cores[1]})
        met = asyncio.run(measure(*replicas, arguments.requests))
    sys.exit(0 if met else 1)


main()
