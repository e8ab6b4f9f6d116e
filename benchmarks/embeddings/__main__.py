"""Measures an embedder and a reranker against Infinity and fastembed.

Exits 1 if a target is missed. Needs Linux, two cores and the Hugging Face Hub. The first run
installs the peers under .tools/peers.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import cores, environments, machine, tables
from benchmarks.caller import Caller
from benchmarks.embeddings import peers
from benchmarks.embeddings.texts import EMBEDDER, RERANKER, make_texts
from benchmarks.options import add_list, count
from benchmarks.servers import ENGINES, serving
from benchmarks.verdicts import Ratio, Verdict
from scripts.install import ensure_environment

CALLERS, DOCUMENTS, TOLERANCE, MOST_MEGABYTES = 32, 8, 1e-4, 450
CACHE = environments.ROOT / ".tools/hub"


@dataclass(frozen=True)
class Workload:
    model: str
    tokens: tuple[int, int]
    count: int  # of texts
    infinity: tuple[str, int]  # the engine and batch size with which it did best
    targets: dict[str, float]  # the least ratio to each peer's rate
    fastembed_batch: int | None = None  # the size with which it did best


WORKLOADS = {
    "mixed": Workload(
        EMBEDDER, (8, 200), 256, ("optimum", 2), {"Infinity": 1.5, "fastembed": 1}, 4
    ),
    "short": Workload(
        EMBEDDER, (8, 24), 1024, ("optimum", 4), {"Infinity": 2, "fastembed": 1.3}, 32
    ),
    "rerank": Workload(RERANKER, (8, 200), 256, ("torch", 4), {"Infinity": 1}),
}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embeddings", description=__doc__)
    add_list(parser, "--parts", [*WORKLOADS, "start"], "What to measure.")
    parser.add_argument("--rounds", type=count, default=3, help="Default: 3.")
    return parser.parse_args()


def ours(target, engine="waitress"):
    return serving(target, "--cache-dir", CACHE, *ENGINES[engine], core=cores.SERVER)


def requests_for(workload, texts):
    """Gives the requests' bodies, and the texts or pairs in them."""
    if workload.model == EMBEDDER:
        return [{"input": [text], "encoding_format": "float"} for text in texts], texts
    queries = make_texts(len(texts) // DOCUMENTS, 6, 12)
    lists = [texts[at : at + DOCUMENTS] for at in range(0, len(texts), DOCUMENTS)]
    bodies = [{"query": a, "documents": b} for a, b in zip(queries, lists, strict=True)]
    return bodies, [[body["query"], text] for body in bodies for text in body["documents"]]


def send(server, prefix, bodies):
    """Gives the texts a second, and each text's vector or logit."""
    path = prefix + ("/embeddings" if "input" in bodies[0] else "/rerank")

    def post(waiting, replies):
        with Caller(server.port, path) as caller:
            for at, body in waiting:
                replies[at] = caller.post(json.dumps(body).encode())[0]

    for sent in (bodies[: len(bodies) // 8], bodies):  # the first warms it up
        waiting, replies, started = enumerate(sent), [None] * len(sent), time.perf_counter()
        with ThreadPoolExecutor(CALLERS) as pool:
            list(pool.map(post, [waiting] * CALLERS, [replies] * CALLERS))
        seconds = time.perf_counter() - started
    answers = [
        each.get("embedding") or -np.log(1 / each["relevance_score"] - 1)
        for reply in map(json.loads, replies)
        for each in sorted(reply.get("data") or reply["results"], key=lambda x: x["index"])
    ]
    return len(answers) / seconds, answers


def served(start, prefix, bodies):
    with start() as server:
        return send(server, prefix, bodies)


def judge_rates(name, workload, rounds, folder):
    bodies, inputs = requests_for(workload, make_texts(workload.count, *workload.tokens))
    expected = np.array(peers.call("infinity", "reference", model=workload.model, inputs=inputs))
    url, export, (engine, size) = f"hf://{workload.model}", folder / "export", workload.infinity
    (int8 := folder / "cortex.yaml").write_text(
        f"predictor: {{models: {{path: '{url}'}}, precision: int8}}"
    )
    model = "." if engine == "optimum" else workload.model  # it fails on any other folder's name
    runs = {x: partial(served, partial(ours, url, x), "/v1", bodies) for x in ENGINES} | {
        "int8": partial(served, partial(ours, int8), "/v1", bodies),
        "Infinity": partial(
            served, partial(peers.infinity, model, engine, size, export), "", bodies
        ),
    }
    if size := workload.fastembed_batch:
        options = {"model": EMBEDDER, "folder": str(export), "inputs": inputs, "batch_size": size}
        runs["fastembed"] = partial(peers.call, "fastembed", "fastembed", **options)
    rates, errors = defaultdict(list), defaultdict(float)
    for turn in range(rounds):
        for title in list(runs)[:: -1 if turn % 2 else 1]:
            rate, answers = runs[title]()
            rates[title].append(rate)
            errors[title] = max(errors[title], np.abs(np.array(answers) - expected).max())
            assert title == "int8" or errors[title] < TOLERANCE, f"{title} gave a wrong answer"
    rows = [
        [x, tables.number(median(rates[x])), Ratio(rates[x], rates["waitress"]), f"{errors[x]:.0e}"]
        for x in runs
    ]
    tables.print_table(name, ["", "Texts a second", "To Waitress's", "Largest error"], rows)
    for engine in ENGINES:
        for peer, target in workload.targets.items():
            ratio = Ratio(rates[engine], rates[peer])
            yield Verdict(engine, name, "texts a second", peer, ratio, "at least", target)


def seconds_to_answer(start, path):
    started = time.perf_counter()
    with start() as server, Caller(server.port, path) as caller:
        caller.post(b'{"input": ["A cat sleeps."]}')
        return time.perf_counter() - started


def judge_start(rounds, folder):
    peers.call("infinity", "reference", model=EMBEDDER, inputs=["a"])  # which fills its cache
    starts = (
        (partial(ours, f"hf://{EMBEDDER}"), "/v1/embeddings"),
        (partial(peers.infinity, EMBEDDER, "torch", 32, folder), "/embeddings"),
    )
    _, *seconds = [[seconds_to_answer(*each) for each in starts] for _ in range(rounds + 1)]
    ratio = Ratio(*zip(*seconds, strict=True))
    yield Verdict("waitress", "start", "first answer, s", "Infinity", ratio, "at most", 0.2)
    assert ensure_environment(folder / "venv", [f"{environments.ROOT}[huggingface]"])
    ratio = Ratio([megabytes(folder / "venv")], [MOST_MEGABYTES])
    yield Verdict("waitress", "install", "MB", "the limit", ratio, "below", 1)
    print(f"Infinity's environment has {megabytes(environments.HOME / 'infinity'):,.0f} MB.\n")


def megabytes(folder):
    return sum(path.lstat().st_size for path in folder.rglob("*")) / 1e6


def main():
    arguments, verdicts = parse_arguments(), []
    machine.check()
    for peer in ("infinity", "fastembed"):
        environments.install(peer)
    machine.prepare()
    with tempfile.TemporaryDirectory() as name:
        peers.write_export((folder := Path(name)) / "export")
        for part in arguments.parts:
            if part in WORKLOADS:
                verdicts += judge_rates(part, WORKLOADS[part], arguments.rounds, folder)
            else:
                verdicts += judge_start(arguments.rounds, folder)
    tables.print_verdicts(verdicts)
    return not all(verdict.is_met for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
