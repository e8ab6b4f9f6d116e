"""Runs one load test: reads the bodies, starts a server if needed, warms up and measures."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import IO

from cortex.lib.errors import StartError
from cortex.lib.log import escape
from cortex.lib.wording import listing
from cortex.tools.bench.client import BadArgument, Endpoint, ReplyParser, parse_headers
from cortex.tools.bench.load import LoadGenerator, LoadSettings, defer_interrupt, on_stop_signals
from cortex.tools.bench.report import Report, Totals, make_report, read_totals

MAX_FILE_BYTES = 256 * 1024**2
MAX_BODIES = 100_000
JSON = "application/json"

_SCRAPE_SECONDS = 5.0
_STOP_SECONDS = 5.0
_SHOWN_CHARACTERS = 500
_SHORTEST_KEY = 4
_JSON_ERRORS = (ValueError, LookupError, TypeError, RecursionError)
_SERVING_LINE = re.compile(r"serving \S+ at (http://127\.0\.0\.1:\d+)/")
# These name a real server's files and ports, or would redirect the log line that gives the port.
_VARIABLES_NOT_INHERITED = (
    "CORTEX_READINESS_FILE",
    "CORTEX_LIVENESS_FILE",
    "CORTEX_REQUESTS_DIR",
    "CORTEX_LOG_CONFIG_FILE",
    "CORTEX_GRPC_PORT",
    "CORTEX_FLATBUFFERS_PORT",
)


def run_load_test(
    target: str,
    settings: LoadSettings,
    *,
    serve_flags: Mapping[str, object],
    data: str | None,
    content_type: str | None,
    header_lines: Sequence[str],
    progress: Callable[[str], None],
) -> Report:
    """Test a URL, or anything that `cortex serve` takes, which is then served with `serve_flags`.

    Raises StartError, or KeyboardInterrupt for any signal to stop.
    """
    headers = parse_headers(header_lines)
    if content_type is not None and not re.fullmatch(r"[!-~]+/[ -~]+", content_type):
        raise BadArgument(f"--content-type: expected a type such as {JSON}, got {content_type!r}")
    bodies: list[bytes] = []
    if data is not None:
        bodies, content_type = _read_bodies(data, content_type)
    if re.fullmatch(r"[\w.-]+:\d+(/\S*)?", target) and not os.path.exists(target):
        raise BadArgument(f"for a running server, write http://{target}")

    with on_stop_signals(signal.default_int_handler), ExitStack() as stack:
        if not target.lower().startswith(("http://", "https://")):
            progress("starting the server")
            target = stack.enter_context(_temporary_server(target, serve_flags))
        elif serve_flags:
            raise BadArgument(f"--{min(serve_flags)} is for a server that is started, not a URL")
        endpoint = Endpoint(target, headers)

        progress("trying one request")
        summary = endpoint.call(endpoint.get(), settings.timeout)
        api = _api_name(summary)
        bodies = bodies or [_example_in(summary, endpoint)]
        requests = [endpoint.post(body, content_type or JSON) for body in bodies]
        if (reply := endpoint.call(requests[0], settings.timeout)).status >= 300:
            raise StartError(f"the first request to {endpoint.url} got {_describe(reply, headers)}")

        generator = stack.enter_context(closing(LoadGenerator(settings, endpoint, requests)))
        if settings.warmup:
            generator.run(settings.warmup, "warming up", progress)
        before = _scrape(endpoint, api)
        stats = generator.run(settings.duration, "measuring", progress)
        return make_report(endpoint.url, settings, stats, before, _scrape(endpoint, api))


def _api_name(summary: ReplyParser) -> str | None:
    """Return the name that a Cortex server gives in its reply to a GET. Raises StartError."""
    with suppress(*_JSON_ERRORS):
        about = json.loads(summary.body)
        if "apis" in about:
            raise StartError(
                f"the server has the APIs {listing(about['apis'])}; choose one with --api, or in "
                "the URL"
            )
        return str(about["name"])
    return None


def _example_in(reply: ReplyParser, endpoint: Endpoint) -> bytes:
    """Return the example request that a Cortex server gives in its reply to a GET."""
    with suppress(*_JSON_ERRORS):
        if reply.status == 200 and (example := json.loads(reply.body)["example"]) is not None:
            return _to_json(example)
    found = "has no example" if reply.status == 200 else f"got {_describe(reply, endpoint.headers)}"
    advice = "a key with --header" if reply.status == 401 else "one with --data TEXT or @FILE"
    raise StartError(f"no request to send: GET {endpoint.url} {found}\ngive {advice}")


def _scrape(endpoint: Endpoint, api: str | None) -> Totals:
    """Return the totals at the server's /metrics, or {} if it has none."""
    try:
        reply = endpoint.call(endpoint.get(metrics=True), _SCRAPE_SECONDS)
        return read_totals(bytes(reply.body), api)
    except StartError:
        return {}


def _describe(reply: ReplyParser, headers: Mapping[str, str]) -> str:
    """Return a reply's status and the start of its body, without any key that it repeats."""
    text = reply.body.decode(errors="replace").strip()
    for name, value in headers.items():
        key = value.rpartition(" ")[2]  # without a scheme, such as Bearer
        if len(key) >= _SHORTEST_KEY:
            text = text.replace(key, f"<{name}>")
    if len(text) > _SHOWN_CHARACTERS:
        text = text[:_SHOWN_CHARACTERS] + "..."
    return f"{reply.status}: {escape(text)}" if text else str(reply.status)


def _read_bodies(data: str, content_type: str | None) -> tuple[list[bytes], str]:
    """Return the bodies that `--data TEXT` or `--data @FILE` gives, and their content type."""
    if not data.startswith("@"):
        is_file = data.lower().endswith((".json", ".jsonl", ".npy")) and os.path.isfile(data)
        if is_file and content_type is None:
            raise BadArgument(
                f"--data: write @{data} for the file; for that text, add --content-type"
            )
        text = os.fsencode(data)
        # Broken JSON goes as JSON too, so that the server says what is wrong with it.
        is_json = text.lstrip().startswith((b"{", b"[")) or _is_json(text)
        return [text], content_type or (JSON if is_json else "text/plain")

    try:
        with open(path := os.path.expanduser(data[1:]), "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadArgument(f"--data: cannot read {path!r}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise BadArgument(f"--data: {path!r} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    if path.lower().endswith(".jsonl"):
        return _requests_in_lines(path, _as_utf8(content)), content_type or JSON
    if content_type is None and content.startswith(b"\x93NUMPY"):
        content_type = "application/x-npy"
    elif content_type is None:
        is_json = path.lower().endswith(".json") or _is_json(content)
        content_type = JSON if is_json else "application/octet-stream"
    return [_as_utf8(content) if content_type == JSON else content], content_type


def _requests_in_lines(path: str, content: bytes) -> list[bytes]:
    requests = []
    for number, line in enumerate(content.splitlines(), 1):
        if not line.strip():
            continue
        try:
            requests.append(_to_json(json.loads(line)["request"]))
        except _JSON_ERRORS:
            raise BadArgument(f'{path}:{number}: expected a line of {{"request": ...}}') from None
        if len(requests) > MAX_BODIES:
            raise BadArgument(f"--data: {path!r} is over the limit of {MAX_BODIES:,} requests")
    if not requests:
        raise BadArgument(f'--data: {path!r} is empty; expected lines of {{"request": ...}}')
    return requests


def _as_utf8(content: bytes) -> bytes:
    """Return JSON text as UTF-8 with no byte order mark, which many servers refuse."""
    try:
        return content.decode(json.detect_encoding(content)).encode()
    except UnicodeError:
        return content


def _is_json(content: bytes) -> bool:
    try:
        json.loads(content)
    except _JSON_ERRORS:
        return False
    return True


def _to_json(value: object) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")  # Half a surrogate pair stays a JSON escape.


@contextmanager
def _temporary_server(target: str, flags: Mapping[str, object]) -> Iterator[str]:
    """Run `cortex serve` on a free port, and yield its URL once it is ready.

    It leaves a real server's statsd, probe files, state folder and TF Serving alone.
    """
    with ExitStack() as stack:
        with defer_interrupt():
            state = stack.enter_context(tempfile.TemporaryDirectory(prefix="cortex-bench-"))
            statsd = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            statsd.bind(("127.0.0.1", 0))  # It is never read: the kernel drops what does not fit.
            server = subprocess.Popen(
                _serve_command(target, flags, state, statsd.getsockname()[1]),
                env={k: v for k, v in os.environ.items() if k not in _VARIABLES_NOT_INHERITED},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            stack.callback(_stop, server)
        assert server.stdout
        log = _ServerLog(server.stdout)
        while not log.has_url_or_ended.wait(0.1) and server.poll() is None:
            pass  # Poll, as the server's children may keep the pipe open after it has exited.
        log.has_url_or_ended.wait(1)
        if log.url is None:
            raise StartError(f"the server did not start:\n{''.join(log.last_lines.copy())}")
        yield log.url


def _serve_command(
    target: str, flags: Mapping[str, object], state_dir: str, statsd_port: int
) -> list[str]:
    command = [sys.executable]
    # -m puts this folder first on the path, where a project's queue.py would hide Python's.
    if sys.version_info >= (3, 11) and os.getcwd() not in sys.path:
        command.append("-P")
    command += ["-m", "cortex", "serve", "--no-own-tf-serving", "--log-format=text"]
    command += (f"--{x}" if value is True else f"--{x}={value}" for x, value in flags.items())
    command += ["--host=127.0.0.1", "--port=0", f"--state-dir={state_dir}"]
    command.append(f"--statsd=127.0.0.1:{statsd_port}")
    return [*command, "--", target] if target else command


def _stop(server: subprocess.Popen[bytes]) -> None:
    try:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(_STOP_SECONDS)
    finally:
        server.kill()  # Its workers end with it.
        server.wait()


class _ServerLog:
    """Finds the URL in a server's output, and reads the rest so that the pipe never fills."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self.url: str | None = None
        self.has_url_or_ended = threading.Event()
        self.last_lines: deque[str] = deque(maxlen=60)
        threading.Thread(target=self._read, args=(pipe,), daemon=True).start()

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            while self.url is None and (line := pipe.readline(8192).decode(errors="replace")):
                self.last_lines.append(line)
                if match := _SERVING_LINE.search(line):
                    self.url = match[1]
            self.has_url_or_ended.set()
            while os.read(pipe.fileno(), 65536):
                pass
