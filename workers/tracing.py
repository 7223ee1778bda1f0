"""OpenTelemetry traces, which are off unless an OTLP endpoint is set.

The tracer provider is private. A global one would also enable the spans of FastAPI, which record
query strings, and of pydocket, which follow a ticket instead of the request that it serves.
"""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_PROPAGATOR = TraceContextTextMapPropagator()
_tracer: trace.Tracer | None = None


@contextmanager
def export_traces(default_service_name: str) -> Iterator[None]:
    """Export the spans of the enclosed block, if the environment names an endpoint."""
    global _tracer
    if not any(map(os.environ.get, _ENDPOINT_VARIABLES)):
        yield
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    service_name = os.environ.get("OTEL_SERVICE_NAME") or default_service_name
    provider = TracerProvider(resource=Resource.create({"service.name": service_name}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    _tracer = provider.get_tracer("echosweep")
    try:
        yield
    finally:
        _tracer = None
        provider.shutdown()


def open_span(
    name: str, kind: trace.SpanKind, parent_headers: Mapping[str, str]
) -> AbstractContextManager[trace.Span]:
    """Return a context for this process's part of the trace in `parent_headers`."""
    if _tracer is None:
        return nullcontext(trace.INVALID_SPAN)
    # Exception messages are not recorded, because only the log redacts secrets.
    return _tracer.start_as_current_span(
        name,
        _PROPAGATOR.extract(parent_headers),
        kind,
        record_exception=False,
        set_status_on_exception=False,
    )


def get_trace_headers() -> dict[str, str]:
    """Return the W3C trace context of the current span, which is empty if tracing is off."""
    headers: dict[str, str] = {}
    _PROPAGATOR.inject(headers)
    return headers


def record_stage_spans(stage_seconds: Mapping[str, float]) -> None:
    """Add a child span for each of the consecutive stages that have just ended."""
    if _tracer is None:
        return
    start_ns = time.time_ns() - int(1e9 * sum(stage_seconds.values()))
    for stage, duration_s in stage_seconds.items():
        end_ns = start_ns + int(1e9 * duration_s)
        _tracer.start_span(stage, start_time=start_ns).end(end_ns)
        start_ns = end_ns
