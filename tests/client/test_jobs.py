import numpy as np
import pytest
from echosweep_client import Client, InputError, JobError, NotFoundError, WaitTimeout

from models.spl.job import RESULT_FILES

pytestmark = pytest.mark.filterwarnings("ignore::echosweep_client.ServerWarning")


def test_job_from_arrays_returns_depth_and_files(server, client, capture, tmp_path, capsys):
    job = client.wait(client.submit(capture | {"response": None}, steps=10))
    assert "succeeded: 100%" in capsys.readouterr().err.splitlines()[-1]
    assert job.options["steps"] == 10
    assert job.created_at <= job.finished_at < job.expires_at

    depth = client.depth(job)
    assert depth["hidden"].shape == (3, 12, 16)
    files = client.download(job.id, tmp_path / "new")
    assert set(files) == {path.name for path in (tmp_path / "new").iterdir()} == set(RESULT_FILES)
    np.testing.assert_array_equal(np.load(files["depth.npz"])["hidden"], depth["hidden"])
    assert list(client.download(job, tmp_path, "report.json")) == ["report.json"]
    with pytest.raises(NotFoundError, match="not a valid"):
        client.download(job, tmp_path, ["../depth.npz"])

    with Client(server.url, "bøb-key") as other_tenant:
        assert not list(other_tenant.jobs())
    assert client.cancel(job).status == "succeeded"


def test_wait_times_out_and_job_is_cancelled(client, capture, tmp_path, capsys):
    np.savez(path := tmp_path / "capture.npz", **capture)
    job = client.submit(path, steps=200_000, idempotency_key="räume/a", progress=False)
    assert (
        client.submit(path, steps=200_000, idempotency_key="räume/a", progress=False).id == job.id
    )
    assert next(client.jobs()).id == job.id
    with pytest.raises(WaitTimeout):
        client.wait(job, timeout=0, progress=False)
    assert client.cancel(job).ended
    with pytest.raises(JobError, match="was cancelled") as error_info:
        client.wait(job, progress=False)
    assert error_info.value.job.status == "cancelled"
    with pytest.raises(NotFoundError, match="no files"):
        client.download(job, tmp_path)
    assert not capsys.readouterr().err


def test_invalid_capture_is_rejected_with_cause(client, capture):
    with pytest.raises(InputError, match="bin_width_s"):
        client.submit(capture | {"bin_width_s": None})
    with pytest.raises(InputError, match="type ndarray: expected a path"):
        client.submit(capture["histograms"])
