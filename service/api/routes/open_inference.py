"""The Open Inference Protocol (`/v2`), which the clients of Triton and KServe use."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response

from models.segmentation.options import SegmentOptions
from service import __version__
from service.api.dependencies import get_backend, get_health_state
from service.api.query import classify_option_errors
from service.api.segmentation_exchange import SegmentationExchange
from service.api.tensor_codec import (
    HEADER_LENGTH,
    OUTPUT_DATATYPES,
    InferenceRequest,
    decode_request,
    encode_response,
)
from workers.errors import InvalidOptionError
from workers.model_registry import ServedModel

# The protocol has its own specification, so these routes are not in the OpenAPI document.
router = APIRouter(prefix="/v2", include_in_schema=False)

_FIXED_OPTIONS = {"format": "npy", "output": "npz"}


@router.get("")
async def get_server_metadata() -> dict[str, Any]:
    return {"name": "echosweep", "version": __version__, "extensions": ["binary_tensor_data"]}


@router.get("/health/live")
async def check_liveness() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready")
async def check_readiness(request: Request) -> dict[str, bool]:
    await get_health_state(request).check_segmentation_readiness()
    return {"ready": True}


@router.get("/models/{name}")
@router.get("/models/{name}/versions/{version}")
async def get_model_metadata(request: Request) -> dict[str, Any]:
    model = await _get_model(request)
    class_count = len(model.manifest.scheme.categories)
    return {
        "name": model.name,
        "versions": [model.digest],
        "platform": "echosweep",
        "inputs": [{"name": "points", "datatype": "FP32", "shape": [-1, -1]}],
        "outputs": [
            {
                "name": name,
                "datatype": datatype,
                "shape": [-1, class_count] if name == "logits" else [-1],
            }
            for name, datatype in OUTPUT_DATATYPES.items()
        ],
    }


@router.get("/models/{name}/ready")
@router.get("/models/{name}/versions/{version}/ready")
async def check_model_readiness(request: Request) -> dict[str, Any]:
    model = await _get_model(request)
    await get_health_state(request).check_segmentation_readiness()
    return {"name": model.name, "ready": True}


@router.post("/models/{name}/infer")
@router.post("/models/{name}/versions/{version}/infer")
async def run_inference(request: Request) -> Response:
    model = await _get_model(request)
    async with SegmentationExchange(request) as exchange:
        inference = await asyncio.to_thread(
            decode_request, await exchange.read_body(), request.headers.get(HEADER_LENGTH)
        )
        result = await exchange.segment_cloud(inference.npy_file, _parse_options(inference), model)
        body, header_length = await asyncio.to_thread(encode_response, inference, result)
        if header_length is None:
            return await exchange.build_response(body, "application/json")
        headers = {HEADER_LENGTH: str(header_length)}
        return await exchange.build_response(body, "application/octet-stream", headers)


async def _get_model(request: Request) -> ServedModel:
    """Return the model in the path. The protocol's version is the model's digest."""
    name, version = request.path_params["name"], request.path_params.get("version")
    return await get_backend(request).registry.get_model(f"{name}@{version}" if version else name)


def _parse_options(inference: InferenceRequest) -> SegmentOptions:
    if conflicts := sorted(inference.parameters.keys() & {"model", *_FIXED_OPTIONS}):
        raise InvalidOptionError(f"the protocol determines {conflicts[0]!r}: omit that parameter")
    logits = {"logits": "logits" in inference.is_binary_by_output}
    with classify_option_errors():
        return SegmentOptions.from_query(inference.parameters | _FIXED_OPTIONS | logits)
