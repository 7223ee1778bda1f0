"""The API conforms to its OpenAPI document."""

import subprocess
import sys

import schemathesis

from models.clouds.options import OUTPUT_FORMATS
from tests.service.harness import SECRETS, assert_problem
from tests.service.samples import FINISHED_JOB_URL, VERSION_1_OBJECTS, write_objects


def test_generated_requests_conform_to_document(embedded, sandbox):
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{embedded.api.url}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {SECRETS['ann']}", "--request-timeout", "300"]
    command += ["--max-examples", "20", "--seed", "1", "--suppress-health-check", "all"]
    # A schema cannot describe a valid capture, so 422 is correct for some schema-valid bodies.
    command += ["--checks", "all", "--exclude-checks", "positive_data_acceptance"]
    result = subprocess.run(
        command, cwd=sandbox.directory, env=sandbox.env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_successful_responses_conform_to_document(embedded, cloud, capture):
    http, url = embedded.ann, FINISHED_JOB_URL
    schema = schemathesis.openapi.from_dict(http.get("/openapi.json").json())
    write_objects(embedded.store, VERSION_1_OBJECTS)
    responses = [
        *(
            ("/segment", http.post(f"/segment?output={output}", content=cloud))
            for output in OUTPUT_FORMATS
        ),
        ("/reconstruct", http.post("/reconstruct", content=capture)),
        ("/reconstruct", http.get("/reconstruct?limit=1")),
        ("/reconstruct/{id}", http.get(url)),
        ("/reconstruct/{id}/events", http.get(f"{url}/events")),
        ("/reconstruct/{id}/files/{name}", http.get(f"{url}/files/report.json")),
        ("/reconstruct/{id}/cancel", http.post(f"{url}/cancel")),
        ("/reconstruct/{id}", http.delete(url)),
    ]
    for path, response in responses:
        operation = schema[path][response.request.method]
        status = str(response.raise_for_status().status_code)
        definition = operation.definition.raw["responses"][status]
        if response.content:
            assert response.headers["Content-Type"].partition(";")[0] in definition["content"]
        operation.validate_response(response)


def test_unknown_route_and_method_return_problem_documents(embedded):
    assert "/docs" in assert_problem(embedded.ann.get("/segments"), 404, "not_found")
    response = embedded.ann.put("/reconstruct")
    assert "/docs" in assert_problem(response, 405, "method_not_allowed")
    assert response.headers["Allow"] == "POST, GET"
