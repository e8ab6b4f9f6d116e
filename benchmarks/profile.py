"""Shows where a server's processor time goes, by library, in microseconds for each request.

Needs Linux's perf, and the right to sample the kernel with it.
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks import cores, environments, processes, tables, trial
from benchmarks.contestants import CONTESTANTS, choose
from benchmarks.servers import ENGINES
from benchmarks.workloads import WORKLOADS

# By the name of the file that holds the code.
PARTS = {
    "model": "onnxruntime",
    "simdjson": "simdjson",
    "uvloop, httptools": r"^(loop|parser|url_parser)\.",
    "mosec's Rust": "mosec",
    "NumPy": "_multiarray",
    "kernel": r"\[kernel",
    "Python": "python",
    "libc": r"libc\.",
    "other": "",
}


def profile(contestant, workload, seconds, output):
    bodies = list(map(contestant.format_for(workload).encode, workload.inputs))
    with trial.warm(contestant, workload, bodies) as server:
        pids = ",".join(map(str, processes.family(server.pid)))
        record = ["perf", "record", "-q", "-e", "cpu-clock", "-F", "1000", "-o", output, "-p", pids]
        with subprocess.Popen([*record, "--", "sleep", str(seconds)]):
            _, cpu_ms = server.timed(seconds)
    report = ["perf", "report", "-q", "--stdio", "-i", output, "--sort", "dso"]
    shares = Counter()
    for share, file in re.findall(r"([\d.]+)% +(\S+)", subprocess.check_output(report, text=True)):
        shares[next(x for x, pattern in PARTS.items() if re.search(pattern, file))] += float(share)
    return [cpu_ms * 1000 * shares[part] / shares.total() for part in PARTS]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.profile", description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("servers", nargs="+", choices=CONTESTANTS)
    parser.add_argument("--seconds", type=int, default=5)
    parser.add_argument("--before", metavar="REVISION", help="an earlier commit to profile too")
    arguments, rows = parser.parse_args(), []
    for server in arguments.servers:
        if arguments.workload not in (known := CONTESTANTS[server].workloads):
            parser.error(f"{server} runs {', '.join(known)}, and not {arguments.workload}")
        if server not in ENGINES:
            environments.install(server)
    earlier = arguments.before and environments.install_earlier(arguments.before)
    with tempfile.TemporaryDirectory() as name, cores.on(cores.CALLERS):
        workload = WORKLOADS[arguments.workload](Path(name))
        for server, contestant in choose(arguments.servers, earlier).items():
            parts = profile(contestant, workload, arguments.seconds, f"{name}/{server}.perf")
            rows.append([contestant.title, *(f"{x:,.0f}" for x in (sum(parts), *parts))])
    tables.print_table(workload.name, ["server", "all", *PARTS], rows)


main()
