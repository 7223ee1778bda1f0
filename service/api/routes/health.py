"""`/healthz`, `/readyz` and `/metrics`, which workers also serve."""

import math
from typing import Literal

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel

from service.api.dependencies import get_health_state
from service.api.errors import describe_error_responses
from workers import metrics
from workers.errors import UnavailableError

router = APIRouter(tags=["operations"], responses=describe_error_responses())
_UNAUTHENTICATED: dict[str, list[str]] = {"security": []}


class ProbeResponse(BaseModel):
    """The result of a successful probe."""

    status: Literal["ok", "ready"]


@router.get("/healthz", openapi_extra=_UNAUTHENTICATED)
async def check_liveness() -> ProbeResponse:
    """Succeed whenever the process is running."""
    return ProbeResponse(status="ok")


@router.get("/readyz", openapi_extra=_UNAUTHENTICATED)
async def check_readiness(request: Request) -> ProbeResponse:
    """Succeed once the models are loaded or, in a cluster, while Redis or the store responds."""
    await get_health_state(request).check_readiness()
    return ProbeResponse(status="ready")


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_metrics(request: Request) -> Response:
    """Return this process's metrics in the Prometheus text format."""
    for queue in get_health_state(request).queues:
        try:
            metrics.QUEUE_DEPTH.labels(queue.name).set(await queue.get_depth())
        except UnavailableError:
            metrics.QUEUE_DEPTH.labels(queue.name).set(math.nan)
    return Response(generate_latest(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
