"""One embedded server that starts on the stored object store."""

import pytest

from tests.contracts import samples
from tests.support.servers import Sandbox


@pytest.fixture(scope="package")
def http(tmp_path_factory):
    directory = tmp_path_factory.mktemp("contracts")
    samples.extract_store(directory / "store")
    with Sandbox(directory) as sandbox:
        yield (
            sandbox.start_server(**samples.create_server_settings(directory))
            .wait_until_ready()
            .http
        )


@pytest.fixture(scope="package")
def new_job_id(http):
    """The id of a job that the current code ran from the start."""
    job = samples.wait_for_job(http, samples.submit_job(http, steps=1))
    assert job["status"] == "succeeded", job
    return job["id"]
