"""`GET /models`."""

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from service.api.dependencies import get_backend
from service.api.errors import describe_error_responses
from workers.model_registry import ServedModel

router = APIRouter(tags=["segmentation"], responses=describe_error_responses())


class ClassDescription(BaseModel):
    """A semantic class."""

    name: str
    raw_id: int = Field(description="The id of this class in `label` and point cloud outputs.")
    raw_ids: list[int] = Field(description="All ids that were mapped to this class in training.")
    colour: tuple[int, int, int] = Field(description="Red, green and blue, from 0 to 255.")


class ModelDescription(BaseModel):
    """A served segmentation model."""

    name: str
    digest: str = Field(description="A content hash. `model=name@digest` pins a request to it.")
    scheme: str = Field(description="The name of the class scheme.")
    classes: list[ClassDescription] = Field(description="The classes that `labels` indexes.")
    votes: int = Field(description="The default of the `votes` option.")
    voxel_size_m: float
    notice: str = Field(description="The licence terms of the training data.")


class ModelListResponse(BaseModel):
    """All served models."""

    default: str = Field(description="The model for requests that specify none.")
    models: list[ModelDescription]


@router.get("/models")
async def list_models(request: Request) -> ModelListResponse:
    """List the served models and their classes."""
    registry = get_backend(request).registry
    return ModelListResponse(
        default=registry.default_spec.partition("@")[0],
        models=[_describe_model(model) for model in await registry.list_models()],
    )


def _describe_model(model: ServedModel) -> ModelDescription:
    manifest = model.manifest
    return ModelDescription(
        name=model.name,
        digest=model.digest,
        scheme=manifest.scheme.name,
        classes=[
            ClassDescription(
                name=category.name,
                raw_id=category.raw_ids[0],
                raw_ids=list(category.raw_ids),
                colour=category.colour,
            )
            for category in manifest.scheme.categories
        ],
        votes=manifest.votes,
        voxel_size_m=1 / manifest.architecture.voxels_per_metre,
        notice=manifest.notice,
    )
