"""Reads the keys for work that goes through a queue: `kind`, `async`, `queue` and `jobs`."""

import os
import re
from collections.abc import Mapping

from cortex.lib.spec import schema
from cortex.lib.spec.api_spec import JobsSpec, Kind, QueueSpec
from cortex.lib.spec.selection import Selection
from cortex.lib.storage import urls
from cortex.lib.wording import quote

STATE_VARIABLE = "CORTEX_JOB_STATE"
LEASES = (1.0, 3600.0)

_KINDS: dict[str | None, Kind] = {"BatchAPI": "batch", "AsyncAPI": "async", "TaskAPI": "task"}
_OPERATORS = {"batch": "CORTEX_JOB_SPEC", "task": "CORTEX_TASK_SPEC", "async": "CORTEX_QUEUE_URL"}
_QUEUE_URL = re.compile(r"https?://[^\s/@]+/\S+")


def kind_of(entry: schema.Entry) -> Kind:
    return _KINDS.get(entry.kind, "realtime")


def read_jobs(selection: Selection, folder: str, environ: Mapping[str, str]) -> JobsSpec:
    entry, dialect, given = selection.entry, selection.dialect, selection.entry.jobs
    if entry.async_ and kind_of(entry) in ("batch", "task"):
        raise selection.error("async", f"it is for a realtime API, and this is a {entry.kind}")
    predictor, speaks = entry.predictor, entry.protocols.predict
    is_seldon = speaks == "seldon" or (speaks is None and predictor and predictor.type == "seldon")
    if is_seldon and (entry.async_ or kind_of(entry) == "async"):
        problem = "async requests have the bodies of Cortex; set protocols.predict to cortex"
        raise selection.error("async" if entry.async_ else "kind", problem)
    if not given.result_ttl:
        raise selection.error("jobs.result_ttl", "expected a duration above zero")

    def place(key: str, text: str, seen_from: str = folder) -> str:
        url = urls.resolve(seen_from, text)
        if urls.problem(text) or (urls.is_remote(url) and not urls.is_s3(url)):
            problem = f"expected a local folder or s3://bucket/prefix, got {quote(text)}"
            raise selection.error(key, problem)
        return url.rstrip("/") or "/"

    state = given.state and place("jobs.state", given.state)
    if STATE_VARIABLE in environ:
        state = place("jobs.state", environ[STATE_VARIABLE], os.getcwd())
    timeout = dialect.call_timeout if given.call_timeout is None else given.call_timeout
    return JobsSpec(
        queue=_queue(selection),
        takes_requests=entry.async_ or kind_of(entry) == "async",
        state=state,
        allowed_prefixes=tuple(place("jobs.allowed_prefixes", x) for x in given.allowed_prefixes),
        max_workers=given.max_workers,
        max_active=given.max_active,
        max_tries=given.max_tries or dialect.max_tries,
        call_timeout=timeout or None,
        max_backlog=given.max_backlog,
        result_ttl=given.result_ttl,
        operator=environ.get(_OPERATORS.get(kind_of(entry), "")),
    )


def _queue(selection: Selection) -> QueueSpec:
    given = selection.entry.queue
    kind = given.type or ("sqs" if given.url or given.fifo else "sqlite")
    url = given.url and given.url.strip().rstrip("/")
    if url and not _QUEUE_URL.fullmatch(url):
        example = "https://sqs.us-east-1.amazonaws.com/123456789012/name"
        raise selection.error("queue.url", f"expected a URL such as {example}, got {quote(url)}")
    if kind == "sqlite" and (url or given.fifo):
        raise selection.error("queue.type", '"url" and "fifo" are for type sqs')
    if url and given.fifo and not url.endswith(".fifo"):
        raise selection.error("queue.fifo", "the URL of a FIFO queue ends in .fifo")
    if not LEASES[0] <= given.lease <= LEASES[1]:
        raise selection.error("queue.lease", "expected 1s to 1h")
    return QueueSpec(kind, url, given.fifo, float(given.lease))
