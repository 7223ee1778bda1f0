"""Traces, exported to an OTLP receiver that the test runs on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.servers import wait_until


class OtlpHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            resource = {item.key: item.value.string_value for item in group.resource.attributes}
            for scope in group.scope_spans:
                self.server.spans += [(resource["service.name"], span) for span in scope.spans]
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), OtlpHandler) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("queue", "body_fixture", "query", "stages"),
    [
        ("segment", "cloud", "votes=1", {"read", "predict", "write"}),
        ("reconstruct", "capture", "steps=5", {"starting", "calibrating", "fitting", "writing"}),
    ],
)
def test_trace_spans_api_and_worker(
    request, sandbox, redis, collector, queue, body_fixture, query, stages
):
    settings = {
        "redis_url": redis.url,
        "threads": 1,
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "OTEL_BSP_SCHEDULE_DELAY": 50,
    }
    worker, api = sandbox.start_worker(queue, **settings), sandbox.start_server(**settings)
    worker.wait_until_ready()
    trace_id, client_span_id = "1" * 32, "2" * 16
    api.http.post(
        f"/{queue}?{query}",
        content=request.getfixturevalue(body_fixture),
        headers={"traceparent": f"00-{trace_id}-{client_span_id}-01"},
    ).raise_for_status()
    wait_until(
        lambda: {queue, f"POST /{queue}"} <= {span.name for _, span in collector.spans}, "the spans"
    )
    spans = {span.name: (service_name, span) for service_name, span in collector.spans}
    (api_name, api_span), (worker_name, worker_span) = spans[f"POST /{queue}"], spans[queue]
    assert (api_name, worker_name) == ("echosweep-api", f"echosweep-{queue}")
    assert {span.trace_id.hex() for _, span in collector.spans} == {trace_id}
    assert api_span.parent_span_id.hex() == client_span_id
    assert worker_span.parent_span_id == api_span.span_id
    assert {spans[stage][1].parent_span_id for stage in stages} == {worker_span.span_id}
    assert query not in str(collector.spans)
