"""The public names in the OpenAPI document, which generated clients depend on.

FastAPI derives them from Python function and class names. These tables override that, so a
refactoring cannot change them. A route or schema that is missing here fails at startup.
"""

from typing import Any

from pydantic import BaseModel

from service.api.errors import ProblemDocument
from service.api.job_schemas import JobListResponse, JobResponse
from service.api.routes.health import ProbeResponse
from service.api.routes.models import ClassDescription, ModelDescription, ModelListResponse
from service.api.routes.segment import LabelsResponse

OPERATION_IDS = {
    "POST /segment": "segment_segment_post",
    "GET /models": "list_models_models_get",
    "POST /reconstruct": "create_job_reconstruct_post",
    "GET /reconstruct": "list_jobs_reconstruct_get",
    "GET /reconstruct/{id}": "read_job_reconstruct__id__get",
    "DELETE /reconstruct/{id}": "delete_job_reconstruct__id__delete",
    "GET /reconstruct/{id}/events": "follow_job_reconstruct__id__events_get",
    "POST /reconstruct/{id}/cancel": "cancel_job_reconstruct__id__cancel_post",
    "POST /reconstruct/{id}/render": "render_job",
    "GET /reconstruct/{id}/files/{name}": "read_file_reconstruct__id__files__name__get",
    "GET /healthz": "healthz_healthz_get",
    "GET /readyz": "readyz_readyz_get",
    "GET /metrics": "read_metrics_metrics_get",
    "GET /sample": "sample_sample_get",
    "GET /sample/capture": "sample_capture_sample_capture_get",
}
SCHEMA_NAMES: dict[type[BaseModel], str] = {
    ClassDescription: "Class",
    JobResponse: "Job",
    LabelsResponse: "Labels",
    ModelDescription: "Model",
    ModelListResponse: "Models",
    JobListResponse: "Page",
    ProblemDocument: "Problem",
    ProbeResponse: "Status",
}
_REFERENCE_PREFIX = "#/components/schemas/"


def finalise_document(document: dict[str, Any], requires_api_key: bool) -> None:
    """Apply the public names to `document` in place, and add what the middleware contributes."""
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            operation["operationId"] = OPERATION_IDS[f"{method.upper()} {path}"]

    components = document["components"]
    public_names = {model.__name__: name for model, name in SCHEMA_NAMES.items()}
    schemas = components["schemas"] | {
        ProblemDocument.__name__: ProblemDocument.model_json_schema()
    }
    components["schemas"] = {
        public_names[name]: schema | {"title": public_names[name]}
        for name, schema in schemas.items()
    }
    _rename_references(document, public_names)

    if requires_api_key:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]


def _rename_references(node: object, public_names: dict[str, str]) -> None:
    """Rewrite each `$ref` under `node` whose target is a key of `public_names`."""
    if isinstance(node, list):
        for child in node:
            _rename_references(child, public_names)
    elif isinstance(node, dict):
        if "$ref" in node:
            name = node["$ref"].removeprefix(_REFERENCE_PREFIX)
            node["$ref"] = _REFERENCE_PREFIX + public_names.get(name, name)
        for child in node.values():
            _rename_references(child, public_names)
