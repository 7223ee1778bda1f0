"""Builds the two ASGI applications: the full API, and the probe server."""

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp

from service import __version__
from service.api.dependencies import Backend, HealthState
from service.api.errors import install_error_handlers
from service.api.middleware.auth import AuthMiddleware
from service.api.middleware.telemetry import TelemetryMiddleware
from service.api.openapi import finalise_document
from service.api.routes import (
    health,
    models,
    open_inference,
    reconstruct,
    render,
    resumable_uploads,
    segment,
    web,
)

_DESCRIPTION = "Segments LiDAR sweeps and reconstructs hidden scenes from single-photon histograms."


def build_api_app(backend: Backend, health_state: HealthState) -> ASGIApp:
    app = FastAPIOffline(
        title="echosweep",
        description=_DESCRIPTION,
        version=__version__,
        redoc_url=None,
        static_url="/docs/static",
        swagger_ui_parameters={"validatorUrl": None},
        redirect_slashes=False,
    )
    app.state.backend, app.state.health = backend, health_state
    for module in (
        segment,
        models,
        open_inference,
        reconstruct,
        render,
        resumable_uploads,
        health,
        web,
    ):
        app.include_router(module.router)
    app.mount("/static", web.StaticAssets(directory=web.WEB_DIRECTORY, check_dir=False))
    install_error_handlers(app)
    api_keys = backend.settings.keys
    finalise_document(app.openapi(), requires_api_key=bool(api_keys))
    return TelemetryMiddleware(AuthMiddleware(app, api_keys))


def build_probe_app(health_state: HealthState) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    app.state.health = health_state
    app.include_router(health.router)
    install_error_handlers(app)
    return app
