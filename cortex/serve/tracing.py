"""Records an OpenTelemetry span for each prediction, as the OTEL_ variables configure."""

import os
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from importlib import import_module
from time import monotonic, time_ns
from typing import Any
from urllib.parse import quote, unquote

from cortex.core.http import HttpRequest
from cortex.lib.errors import SpecError
from cortex.lib.log import logger
from cortex.lib.metrics.prometheus import STAGES, Outcome
from cortex.lib.wording import listing

_JAEGER = re.compile(r"([0-9a-f]{1,32}):([0-9a-f]{1,16}):[0-9a-f]{1,16}:([0-9a-f]{1,2})")
_MAX_TAG = 200
_MAX_PATH = 1000
# The attributes of Flask's request that JAEGER_EXTRA_TAGS may name. None can hold a key or a body.
_TAGS: dict[str, Callable[[HttpRequest], object]] = {
    "method": lambda request: request.method,
    "path": lambda request: request.path,
    "remote_addr": lambda request: request.client,
    "content_length": lambda request: request.length,
    "content_type": lambda request: request.headers.get("content-type"),
    "host": lambda request: request.headers.get("host"),
    "referrer": lambda request: request.headers.get("referer"),
    "user_agent": lambda request: request.headers.get("user-agent"),
}


def start_tracing(name: str) -> "Tracing | None":
    """Return the tracing of the service of that name, or None if it is off.

    Call it after user code has loaded, so that any tracer provider it has set is used.
    """
    get = os.environ.get
    if (
        not (get("OTEL_EXPORTER_OTLP_ENDPOINT") or get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"))
        or get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
        or get("OTEL_TRACES_EXPORTER", "").strip().lower() == "none"
    ):
        return None
    try:
        return Tracing(name)
    except ImportError:  # a cluster may set the variable in every container
        logger.warning("an OTLP endpoint is set, but tracing needs the [otel] extra; it is off")
        return None
    except ValueError as error:
        raise SpecError(f"an OTEL_ variable is wrong: {error}") from None


class Tracing:
    """Starts and ends the spans of requests. It raises ImportError without the [otel] extra."""

    def __init__(self, name: str) -> None:
        from opentelemetry import propagate, trace  # an extra, and slow to import

        self._trace, self._extract = trace, propagate.extract
        self._provider: Any = trace.get_tracer_provider()
        if isinstance(self._provider, trace.ProxyTracerProvider):
            self._provider = _provider(name)
            trace.set_tracer_provider(self._provider)
        self._tracer = self._provider.get_tracer("cortex")
        asked = {x.strip().lower() for x in os.environ.get("JAEGER_EXTRA_TAGS", "").split(",")}
        self._tags = {name: read for name, read in _TAGS.items() if name in asked}
        if unknown := asked - {"", *_TAGS}:
            logger.warning("not acted on in JAEGER_EXTRA_TAGS: %s", listing(sorted(unknown)))
        logger.info("spans go to the OTLP endpoint")

    def begin(self, request: HttpRequest) -> Any:
        """Start the span of a request, dated back to its arrival."""
        pattern, headers = request.route.pattern, request.headers
        route = request.prefix + pattern if pattern else request.trimmed_path()
        first_scheme = headers.get("x-forwarded-proto", "").partition(",")[0].strip().lower()
        attributes = {
            "http.request.method": request.method,
            "http.route": route,
            # As in WSGI, the path has one character for each byte.
            "url.path": quote(request.path[:_MAX_PATH], "/:@", "latin-1", "replace"),
            "url.scheme": "https" if first_scheme == "https" else "http",
        }
        for name, read in self._tags.items():
            if value := read(request):
                attributes[name] = str(value)[:_MAX_TAG]
        return self._tracer.start_span(
            f"{request.method} {route}",
            self._extract(_jaeger_parent(headers) or headers),
            self._trace.SpanKind.SERVER,
            attributes | {"cortex.request_id": request.id, "cortex.api": request.api},
            start_time=time_ns() - int((monotonic() - request.arrived) * 1e9),
        )

    def begin_step(self, name: str) -> Any:
        """Start the span of a call to the API of that name, as a child of the current span."""
        return self._tracer.start_span(f"call {name}", attributes={"cortex.api": name})

    def scope(self, span: Any) -> AbstractContextManager[object]:
        """Return a context in which the spans that user code starts are this span's children."""
        return self._trace.use_span(span, record_exception=False, set_status_on_exception=False)

    def end(self, span: Any, outcome: Outcome) -> None:
        """End a span, with its request's status and the time that each stage took."""
        span.set_attribute("http.response.status_code", outcome.status)
        for stage, seconds in zip(STAGES, outcome.stages, strict=False):
            span.set_attribute(f"cortex.{stage}_seconds", seconds)
        if outcome.status >= 500:
            span.set_status(self._trace.StatusCode.ERROR)
            span.set_attribute("error.type", str(outcome.status))
        span.end()

    def flush(self, seconds: float) -> None:
        """Send the remaining spans, waiting for at most that long."""
        if flush := getattr(self._provider, "force_flush", None):
            flushing = threading.Thread(target=flush, daemon=True)  # it ignores its own timeout
            flushing.start()
            flushing.join(seconds)


def _jaeger_parent(headers: Mapping[str, str]) -> dict[str, str] | None:
    """Return Jaeger's `uber-trace-id` as a `traceparent` header, unless the request has one."""
    if not (given := headers.get("uber-trace-id")) or headers.get("traceparent"):
        return None
    if (match := _JAEGER.fullmatch(unquote(given[:_MAX_TAG]).strip().lower())) is None:
        return None
    return {"traceparent": f"00-{match[1]:0>32}-{match[2]:0>16}-{int(match[3], 16) & 1:02}"}


def _provider(name: str) -> Any:
    """Return a tracer provider that exports by OTLP."""
    # These are an extra, and slow to import.
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    get = os.environ.get
    protocol = get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or get("OTEL_EXPORTER_OTLP_PROTOCOL", "")
    transport = "grpc" if protocol.strip().lower() == "grpc" else "http"
    exporter = import_module(f"opentelemetry.exporter.otlp.proto.{transport}.trace_exporter")
    is_named = get("OTEL_SERVICE_NAME") or "service.name=" in get("OTEL_RESOURCE_ATTRIBUTES", "")
    resource = Resource.create({} if is_named else {"service.name": name})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter.OTLPSpanExporter()))
    return provider
