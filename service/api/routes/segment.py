"""`POST /segment`."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from models.clouds.options import INPUT_FORMATS, MEDIA_TYPES, METRES_PER_UNIT, OUTPUT_FORMATS
from models.js3c.serialisation.manifest import MAX_VOTES
from models.segmentation.options import OPTION_HELP, SegmentOptions
from service.api.dependencies import get_backend
from service.api.errors import describe_error_responses
from service.api.query import classify_option_errors, read_query
from service.api.segmentation_exchange import SegmentationExchange
from service.api.uploads import describe_request_body
from workers.model_registry import MODEL_SPEC_PATTERN

router = APIRouter(tags=["segmentation"])

_OPTION_SCHEMAS: dict[str, dict[str, Any]] = {
    "format": {"enum": list(INPUT_FORMATS)},
    "model": {"pattern": MODEL_SPEC_PATTERN},
    "votes": {"type": "integer", "minimum": 1, "maximum": MAX_VOTES},
    "output": {"enum": list(OUTPUT_FORMATS), "default": "json"},
    "logits": {"type": "boolean", "default": False},
    "intensity_scale": {"type": "number", "exclusiveMinimum": 0},
    "units": {"enum": ["auto", *METRES_PER_UNIT]},
}
_HEADER_DESCRIPTIONS = {
    "X-Model": "The name of the model that produced the result.",
    "X-Model-Digest": "The digest of that model.",
    "X-Input-Frame": "A JSON object with the `up` and `units` that were used.",
    "X-Warnings": "A JSON list of the warnings. It is omitted if there are none.",
    "Server-Timing": "The duration of each stage in milliseconds.",
}


class LabelsResponse(BaseModel):
    """The response body for `output=json`."""

    labels: list[int] = Field(description="For each input point, an index into `classes`, or -1.")
    confidence: list[float]
    classes: list[str]
    warnings: list[str]
    model: dict[str, Any] = Field(description="The model, vote count, engine and precision.")
    input: dict[str, Any] = Field(description="How the input file was interpreted.")
    counts: dict[str, int] = Field(description="The point count of each class.")


# `SegmentOptions` parses the options, as on the command line, so FastAPI cannot infer them.
_OPENAPI_EXTRA = {
    "requestBody": describe_request_body("A point cloud file, with any Content-Type."),
    "parameters": [
        {
            "name": name,
            "in": "query",
            "description": description,
            "schema": {"type": "string"} | _OPTION_SCHEMAS.get(name, {}),
        }
        for name, description in OPTION_HELP.items()
    ],
}
_SUCCESS_RESPONSE = {
    "description": "A label for every point, in the format given by `output`.",
    "model": LabelsResponse,
    "content": {media_type.partition(";")[0]: {} for media_type in MEDIA_TYPES.values()},
    "headers": {
        name: {"description": description, "schema": {"type": "string"}}
        for name, description in _HEADER_DESCRIPTIONS.items()
    },
}


@router.post(
    "/segment",
    openapi_extra=_OPENAPI_EXTRA,
    responses={200: _SUCCESS_RESPONSE, **describe_error_responses(404, 408, 413, 422, 429, 504)},
)
async def segment_cloud(request: Request) -> Response:
    """Label each point of a point cloud."""
    with classify_option_errors():
        options = SegmentOptions.from_query(read_query(request))
    model = await get_backend(request).registry.get_model(options.model)
    async with SegmentationExchange(request) as exchange:
        result = await exchange.segment_cloud(await exchange.read_body(), options, model)
        return await exchange.build_response(result.body, result.media_type)
