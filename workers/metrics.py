"""All Prometheus metrics. No label holds client input, so their cardinality is bounded."""

from prometheus_client import Counter, Gauge, Histogram

_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)

REQUESTS = Counter("echosweep_requests", "HTTP requests", ["method", "route", "status"])
REQUEST_SECONDS = Histogram(
    "echosweep_request_seconds",
    "Time from the request headers to the last response byte",
    ["method", "route"],
    buckets=_BUCKETS_S,
)
STAGE_SECONDS = Histogram(
    "echosweep_segment_stage_seconds",
    "Duration of each segmentation stage",
    ["stage"],
    buckets=_BUCKETS_S,
)
QUEUE_DEPTH = Gauge("echosweep_queue_depth", "Tasks that are waiting or running", ["queue"])
TASKS = Counter("echosweep_tasks", "Tasks that this worker processed", ["queue", "outcome"])
TASK_SECONDS = Histogram(
    "echosweep_task_seconds",
    "Duration of a task in a worker",
    ["queue"],
    buckets=(*_BUCKETS_S, 300, 600, 1800),
)
COMPUTE_CRASHES = Counter("echosweep_compute_crashes", "Compute process crashes", ["queue"])
