"""The web viewer's static files and sample inputs."""

import io
from functools import cache
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

from service.api.errors import describe_error_responses

WEB_DIRECTORY = Path(__file__).parents[2] / "web"
_ASSET_HEADERS = {
    "Cache-Control": "no-cache",  # prevents a browser from mixing the scripts of two releases
    # The viewer may load only same-origin resources, and no site may embed it in a frame.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
}
_BINARY_MEDIA_TYPE = "application/octet-stream"
_SAMPLE_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"content": {_BINARY_MEDIA_TYPE: {}}},
    **describe_error_responses(),
}

router = APIRouter()


class StaticAssets(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_ASSET_HEADERS)
        return response


@router.get("/", include_in_schema=False)
async def get_index_page() -> Response:
    return FileResponse(WEB_DIRECTORY / "index.html", headers=_ASSET_HEADERS)


@router.get("/sample", tags=["segmentation"], response_class=Response, responses=_SAMPLE_RESPONSES)
def get_sample_sweep() -> Response:
    """Return a simulated street sweep in KITTI's `.bin` format."""
    return _build_attachment("sample.bin", _generate_sample_sweep())


@router.get(
    "/sample/capture", tags=["reconstruction"], response_class=Response, responses=_SAMPLE_RESPONSES
)
def get_sample_capture() -> Response:
    """Return a small simulated capture of a room behind a net, in `.npz` format."""
    return _build_attachment("sample.npz", _generate_sample_capture())


def _build_attachment(filename: str, body: bytes) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{filename}"'}
    return Response(body, 200, headers, _BINARY_MEDIA_TYPE)


@cache
def _generate_sample_sweep() -> bytes:
    from models.datasets.synthetic.street import simulate_sweep

    return simulate_sweep().points.tobytes()


@cache
def _generate_sample_capture() -> bytes:
    import numpy as np

    from models.spl.simulate.screen import SimulationConfig, simulate_screen

    np.savez_compressed(buffer := io.BytesIO(), **simulate_screen(SimulationConfig()).capture)
    return buffer.getvalue()
