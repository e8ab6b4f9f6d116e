"""One load test, in the order in which it happens."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing

from cortex.lib.log import escape
from cortex.tools.bench.bodies import Body, check_content_type, example_body, read_bodies
from cortex.tools.bench.breakdown import Totals, read_totals
from cortex.tools.bench.caller import Caller, Reply
from cortex.tools.bench.child import serving
from cortex.tools.bench.endpoint import Endpoint, is_url, read_headers, read_url
from cortex.tools.bench.errors import BadArgument, BenchError
from cortex.tools.bench.interruption import interruptible
from cortex.tools.bench.load import Load
from cortex.tools.bench.plan import Plan
from cortex.tools.bench.report import Report, make_report
from cortex.tools.bench.tally import Tally

_SCRAPE_SECONDS = 5.0
_SHOWN_CHARACTERS = 500
_SHORTEST_KEY = 4
_ADDRESS = re.compile(r"[\w.-]+:\d+(/\S*)?")


def run(
    target: str | None,
    plan: Plan,
    *,
    serve_flags: Mapping[str, object],
    data: str | None,
    content_type: str | None,
    header_lines: Sequence[str],
    progress: Callable[[str], None],
) -> Report:
    """Raises BenchError, or KeyboardInterrupt for any signal to stop."""
    headers = read_headers(header_lines)
    check_content_type(content_type)
    bodies = None if data is None else read_bodies(data, content_type)
    with interruptible(), ExitStack() as stack:
        if target and _ADDRESS.fullmatch(target) and not os.path.exists(target):
            raise BadArgument(f"for a running server, write http://{target}")
        if not target or not is_url(target):
            progress("starting the server")
            target = stack.enter_context(serving(target, serve_flags))
        elif serve_flags:
            raise BadArgument(f"--{min(serve_flags)} is for a server that is started, not a URL")
        endpoint = read_url(target, headers)
        caller = Caller(endpoint)

        progress("trying one request")
        bodies = bodies or [_example(caller, content_type, plan.timeout)]
        requests = [endpoint.post(body) for body in bodies]
        if (reply := caller.call(requests[0], plan.timeout)).status >= 300:
            raise BenchError(f"the first request to {endpoint} got {_shown(reply, endpoint)}")

        load = stack.enter_context(closing(Load(plan, caller, requests)))
        if plan.warmup:
            load.run(plan.warmup, _counting(progress, "warming up", plan.warmup))
        before = _scrape(caller)
        tally = load.run(plan.duration, _counting(progress, "measuring", plan.duration))
        return make_report(str(endpoint), plan, tally, before, _scrape(caller))


def _example(caller: Caller, content_type: str | None, timeout: float) -> Body:
    endpoint = caller.endpoint
    reply = caller.call(endpoint.get_summary(), timeout)
    if reply.status == 200 and (body := example_body(reply.body, content_type)):
        return body
    found = "has no example" if reply.status == 200 else f"got {_shown(reply, endpoint)}"
    way_out = "a key with --header" if reply.status == 401 else "one with --data TEXT or @FILE"
    raise BenchError(f"no request to send: GET {endpoint} {found}\ngive {way_out}")


def _scrape(caller: Caller) -> Totals:
    try:
        return read_totals(caller.call(caller.endpoint.get_metrics(), _SCRAPE_SECONDS).body)
    except BenchError:
        return {}


def _shown(reply: Reply, endpoint: Endpoint) -> str:
    """Some servers repeat the key that they refuse."""
    text = reply.body.decode(errors="replace").strip()
    for name, value in endpoint.headers:
        key = value.rpartition(" ")[2]  # without a scheme, such as Bearer
        if len(key) >= _SHORTEST_KEY:
            text = text.replace(key, f"<{name}>")
    cut = escape(text[:_SHOWN_CHARACTERS]) + "..." * (len(text) > _SHOWN_CHARACTERS)
    return f"{reply.status}: {cut}" if cut else str(reply.status)


def _counting(
    progress: Callable[[str], None], phase: str, seconds: float
) -> Callable[[float, Tally], None]:
    return lambda elapsed, tally: progress(
        f"{phase}: {elapsed:.0f} of {seconds:g} s, {tally.successes:,} succeeded"
    )
