import time

import numpy as np
import pytest
from echosweep_client import Client, ClientError, InputError, NotFoundError, UnavailableError

pytestmark = pytest.mark.filterwarnings("ignore::echosweep_client.ServerWarning")


@pytest.fixture
def sleep_durations(monkeypatch):
    """Replace `time.sleep` with a recorder of its arguments."""
    monkeypatch.setattr(time, "sleep", (durations := []).append)
    return durations


@pytest.fixture
def proxied_client(proxy, sleep_durations):
    with Client(proxy.url, "ann-key") as client:
        yield client


def test_transfer_is_complete_after_each_fault(client, proxied_client, proxy, points, tmp_path):
    points.tofile(scan := tmp_path / "scan.bin")
    expected = client.segment_to(scan, tmp_path / "reference.label").read_bytes()
    for cloud in (scan, points):
        proxy.faults = [429, 503, 502, "drop", "truncate"]
        assert proxied_client.segment_to(cloud, tmp_path / "out/a.label").read_bytes() == expected
    assert proxy.request_count == 12
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["a.label"]


def test_dropped_response_creates_no_duplicate_job(client, proxied_client, proxy, capture):
    existing_ids = {job.id for job in client.jobs()}
    proxy.faults = [429, "drop", 503, "truncate"]
    job = proxied_client.submit(capture, steps=200_000)
    assert {job.id for job in client.jobs()} - existing_ids == {job.id}
    proxy.faults = [None, "drop"]
    proxied_client.delete(job)
    with pytest.raises(NotFoundError):
        client.job(job)


def test_backoff_grows_and_honours_retry_after(proxied_client, proxy, sleep_durations):
    proxy.faults = [503] * 4
    proxied_client.models()
    assert np.all(np.diff(sleep_durations) > 0)
    proxy.faults, proxy.retry_after_s = [429], 30
    proxied_client.models()
    assert 30 <= sleep_durations[-1] <= 40


def test_retry_after_beyond_deadline_fails_immediately(proxied_client, proxy, sleep_durations):
    proxy.faults, proxy.retry_after_s = [503], 3600
    with pytest.raises(UnavailableError, match="503"):
        proxied_client.models()
    assert not sleep_durations


def test_non_retryable_statuses_are_not_retried(proxied_client, proxy):
    proxy.faults = [500, 504]
    for error_type in (ClientError, UnavailableError, InputError):
        with pytest.raises(error_type):
            proxied_client.segment(b"123")
    assert proxy.request_count == 3


def test_unreachable_or_invalid_url_fails_without_retry(proxied_client, proxy, sleep_durations):
    proxy.__exit__()
    with pytest.raises(UnavailableError, match=f"127.0.0.1:{proxy.server_port}"):
        proxied_client.models()
    assert not sleep_durations
    with pytest.raises(InputError, match="http://"):
        Client("localhost:8000")
    with pytest.raises(InputError, match="port"):
        Client("http://localhost:80a")
