"""The job routes on stored records: version 1, a newer version, and corrupt data."""

import json

from tests.service.harness import assert_problem
from tests.service.samples import (
    ANN_TENANT_ID,
    FINISHED_JOB_ID,
    FINISHED_JOB_URL,
    SPEC_RECORD,
    VERSION_1_OBJECTS,
    write_objects,
)


def test_version_1_job_is_served(service):
    write_objects(service.store, VERSION_1_OBJECTS)
    job = service.ann.get(FINISHED_JOB_URL).json()
    expected = {
        "id": FINISHED_JOB_ID,
        "status": "succeeded",
        "stage": "done",
        "progress": 1,
        "step": 300,
        "steps": 300,
        "resumed_from_step": 120,
        "warnings": ["early", "late"],
        "error": None,
        "files": ["report.json"],
        "options": {"steps": 300, "seed": 0},
        "created_at": "2027-01-04T10:00:00Z",
        "started_at": "2027-01-04T10:00:01Z",
        "finished_at": "2027-01-04T10:01:02Z",
    }
    assert {name: job[name] for name in expected} == expected
    assert service.ann.get("/reconstruct").json()["jobs"] == [job]
    assert service.ann.get(f"{FINISHED_JOB_URL}/files/report.json").json() == {"kept": True}
    assert service.submit_job(b"x", steps=300, **{"Idempotency-Key": "first"}) == FINISHED_JOB_URL
    assert service.ann.delete(FINISHED_JOB_URL).status_code == 204
    assert not service.list_stored_keys()


def test_newer_record_is_retryable_and_corrupt_record_is_deletable(embedded):
    http, spec_key = embedded.ann, f"jobs/{ANN_TENANT_ID}/{FINISHED_JOB_ID}.json"
    newer_record = json.dumps(json.loads(SPEC_RECORD) | {"version": 2}).encode()
    write_objects(embedded.store, {spec_key: newer_record})
    assert "newer release" in assert_problem(http.get(FINISHED_JOB_URL), 503, "unavailable")
    write_objects(embedded.store, {spec_key: SPEC_RECORD[:50]})
    assert_problem(http.get(FINISHED_JOB_URL), 500, "corrupt_record")
    assert http.get("/reconstruct").json()["jobs"] == []
    assert http.delete(FINISHED_JOB_URL).status_code == 204
