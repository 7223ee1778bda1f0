"""Uploads that are oversized, slow or malformed, and stores that cannot accept them."""

import io
import pickle
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest

from tests.service.harness import (
    SECRETS,
    assert_problem,
    create_client,
    linux_only,
    open_connection,
    read_metric,
    read_response,
    send_post_headers,
)
from tests.service.samples import encode_npz
from tests.support.servers import wait_until

MIB = 2**20
CODES_BY_STATUS = {413: "limit_exceeded", 422: "invalid_input"}


@contextmanager
def limit_resource(process, resource, soft_limit):
    original_limits = process.rlimit(resource)
    process.rlimit(resource, (soft_limit, original_limits[1]))
    try:
        yield
    finally:
        process.rlimit(resource, original_limits)


def limit_memory_growth(process):
    return limit_resource(process, psutil.RLIMIT_DATA, process.memory_info().data + 200 * MIB)


def encode_npy_header(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    return buffer.getvalue()


def encode_pcd_header(point_count, encoding):
    return (
        "VERSION .7\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1\n"
        f"WIDTH {point_count}\nHEIGHT 1\nPOINTS {point_count}\nDATA {encoding}\n"
    ).encode()


class UnpickleDetector:
    """Creates `marker_path` when it is unpickled."""

    def __init__(self, marker_path):
        self.marker_path = marker_path

    def __reduce__(self):
        return Path.touch, (self.marker_path,)


@linux_only
def test_oversized_clouds_are_rejected_within_memory_limit(embedded, cloud):
    laz = bytearray(embedded.ann.post("/segment?output=laz", content=cloud).content)
    laz[247:255] = (10**10).to_bytes(8, "little")  # the header's point count
    ply_header = "ply\nformat binary_little_endian 1.0\nelement vertex 4000000000\n"
    ply_header += "".join(f"property float {axis}\n" for axis in "xyz") + "end_header\n"
    lzf_header = encode_pcd_header(10, "binary_compressed") + np.uint32([4, 4 * 10**9]).tobytes()
    cases = {
        "npy that declares 16 TB": ("", encode_npy_header((10**12, 4)) + cloud),
        "pcd that declares 48 GB": ("", encode_pcd_header(4 * 10**9, "binary") + cloud),
        "pcd that decompresses to 4 GB": ("", lzf_header + cloud),
        "ply that declares 48 GB": ("", ply_header.encode() + cloud),
        "laz that declares ten billion points": ("", bytes(laz)),
        "too many points": ("", cloud * (9_000_000 // len(cloud))),
        "too many lines": ("format=xyz", b"1 2 3\n" * 1_500_000),
        "one 8 MB line": ("format=csv", b"1," * 4_000_000),
        "oversized chunked body": ("", iter([cloud] * 1000)),
        "zip bomb": ("", encode_npz({}, {"scan.bin": [bytes(MIB)] * 300})),
        "random bytes": ("", np.random.default_rng(0).bytes(100_001)),
    }
    process = embedded.wait_for_compute_process("segment")
    with limit_memory_growth(psutil.Process(embedded.api.pid)), limit_memory_growth(process):
        for name, (query, body) in cases.items():
            response = embedded.ann.post(f"/segment?{query}", content=body)
            status = response.status_code
            assert status in CODES_BY_STATUS, name
            detail = assert_problem(response, status, CODES_BY_STATUS[status])
            assert "worker's memory" not in detail, name
        assert embedded.ann.post("/segment", content=cloud).status_code == 200
    assert process.is_running()


@linux_only
def test_oversized_and_corrupt_captures_are_rejected_within_memory_limit(
    embedded, capture_arrays, capture
):
    with h5py.File(sparse_hdf5 := io.BytesIO(), "w") as file:
        histograms = file.create_dataset("histograms", (100, 1000, 1000, 1000), "u2", chunks=True)
        histograms[0, 0, 0, 0] = 1
    missing_data = {"histograms.npy": [encode_npy_header((10, 99, 99, 9999))]}
    large_intrinsics = {"intrinsics.npy": [encode_npy_header((2**26,)), *[bytes(MIB)] * 256]}
    cases = [
        (413, "histograms", sparse_hdf5.getvalue()),
        (422, "histograms", encode_npz(capture_arrays, missing_data)),
        (422, "intrinsics", encode_npz(capture_arrays, large_intrinsics)),
        (422, "cannot be read", capture[: len(capture) // 2]),
        (422, "cannot be read", sparse_hdf5.getvalue()[:600]),
        (422, "HDF5", b"not a capture"),
    ]
    with limit_memory_growth(psutil.Process(embedded.api.pid)):
        for status, cause, body in cases:
            response = embedded.ann.post("/reconstruct", content=body)
            assert cause in assert_problem(response, status, CODES_BY_STATUS[status])
    assert not embedded.list_stored_keys()


def test_unknown_signature_is_rejected_before_upload_ends(service):
    with send_post_headers(service.api, "/reconstruct", 10**8) as connection:
        connection.sendall(b"MATLAB 5.0 MAT-file")
        detail = assert_problem(read_response(connection), 422, "invalid_input")
    assert "echosweep convert" in detail


def test_uploads_are_never_unpickled(embedded, capture_arrays, tmp_path):
    marker_path = tmp_path / "unpickled"
    object_array = np.array([UnpickleDetector(marker_path)], object)
    np.save(npy := io.BytesIO(), object_array)
    for path, body in (
        ("/segment", npy.getvalue()),
        ("/segment?format=npy", pickle.dumps(object_array)),
        ("/reconstruct", pickle.dumps(object_array)),
        ("/reconstruct", encode_npz(capture_arrays | {"cycles": object_array})),
    ):
        assert_problem(embedded.ann.post(path, content=body), 422, "invalid_input")
    assert not marker_path.exists()
    np.load(io.BytesIO(npy.getvalue()), allow_pickle=True)
    assert marker_path.exists()


def test_malformed_multipart_body_is_reported(embedded, cloud):
    def get_detail(**arguments):
        return assert_problem(embedded.ann.post("/segment", **arguments), 422, "invalid_input")

    assert "'scan'" in get_detail(files={"scan": cloud})
    assert "second file" in get_detail(files=[("file", cloud), ("file", cloud)])
    assert "options in the query" in get_detail(files={"file": cloud}, data={"votes": "2"})
    headers = {"Content-Type": "multipart/form-data; boundary=edge"}
    part_header = b'--edge\r\nContent-Disposition: form-data; name="file"\r\n\r\n'
    assert "truncated" in get_detail(content=part_header + cloud, headers=headers)
    assert "no file" in get_detail(content=cloud, headers=headers)
    assert "malformed" in get_detail(content=b"--edge\r\n" + cloud, headers=headers)
    assert "Content-Encoding" in get_detail(content=cloud, headers={"Content-Encoding": "gzip"})


def test_oversized_headers_close_connection(embedded):
    with open_connection(embedded.api) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\nFiller: ")
        for _ in range(100):
            connection.sendall(b"a" * MIB)


def test_slow_clients_time_out(sandbox, redis):
    api = sandbox.start_server(redis_url=redis.url, upload_stall_seconds=2).wait_until_ready()
    with (
        open_connection(api) as idle,
        send_post_headers(api, "/reconstruct", 1000) as stalled,
        send_post_headers(api, "/segment?typo=1", 1000) as rejected,
        send_post_headers(api, "/segment", 10**6) as slow,
    ):
        with suppress(ConnectionError):
            while not read_metric(api, "echosweep_requests_total", route="/segment", status="408"):
                slow.sendall(b"-")
                time.sleep(0.1)
        assert_problem(read_response(stalled), 408, "upload_timeout")
        assert_problem(read_response(rejected), 422, "invalid_option")
        assert [connection.recv(1) for connection in (idle, stalled, rejected)] == [b""] * 3
    wait_until(
        lambda: not any(key.endswith("slots") for key in redis.list_keys()), "the slots' release"
    )


def test_idle_connection_is_closed_after_keep_alive_timeout(sandbox, redis):
    api = sandbox.start_server(redis_url=redis.url, keep_alive_seconds=1).wait_until_ready()
    with open_connection(api) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert read_response(connection).status_code == 200
        connection.settimeout(60)  # below the default
        assert connection.recv(1) == b""


def test_unread_response_holds_slot_until_timeout(cluster, sandbox, cloud):
    settings = cluster.settings | {"download_stall_seconds": 3, "segment_queue": 1}
    api, large_cloud = sandbox.start_server(**settings).wait_until_ready(), cloud * 90
    http, path = create_client(api, SECRETS["ann"]), "/segment?output=npz&logits=true"
    body = http.post(path, content=large_cloud).content
    assert np.load(io.BytesIO(body))["logits"].shape == (len(large_cloud) // 16, 19)
    with send_post_headers(api, path, len(large_cloud)) as connection:
        connection.sendall(large_cloud)
        assert connection.recv(12) == b"HTTP/1.1 200"
        assert_problem(http.post("/segment", content=cloud), 429, "queue_full")
        wait_until(lambda: http.post("/segment", content=cloud).is_success, "a free slot")


def test_aborted_upload_leaves_no_objects(service):
    def count_disconnects():
        labels = {"route": "/reconstruct", "status": "499"}
        return read_metric(service.api, "echosweep_requests_total", **labels)

    initial_count = count_disconnects()
    with send_post_headers(service.api, "/reconstruct", 100 * MIB) as connection:
        connection.sendall(b"PK" + bytes(20 * MIB))
    wait_until(lambda: count_disconnects() > initial_count, "the API to detect the disconnect")
    assert not service.list_stored_keys()
    if directory := service.store.directory:
        wait_until(lambda: not any(p.is_file() for p in directory.rglob("*")), "an empty store")


def test_api_memory_is_independent_of_upload_size(service, capture_arrays, tmp_path):
    path = tmp_path / "large.npz"
    np.savez(path, **capture_arrays, padding=np.zeros(250 * MIB, np.uint8))
    api_process, rss_samples = psutil.Process(service.api.pid), []

    def iterate_chunks():
        with path.open("rb") as file:
            while chunk := file.read(MIB):
                rss_samples.append(api_process.memory_info().rss)
                yield chunk

    service.submit_job(iterate_chunks())
    path.unlink()
    assert max(*rss_samples, api_process.memory_info().rss) < rss_samples[0] + 100 * MIB


@linux_only
def test_full_disk_returns_507(sandbox, redis, capture):
    api = sandbox.start_server(redis_url=redis.url, max_capture_bytes=10**18).wait_until_ready()
    with send_post_headers(api, "/reconstruct", 10**17) as connection:
        assert_problem(read_response(connection), 507, "storage_full")
    with limit_resource(psutil.Process(api.pid), psutil.RLIMIT_FSIZE, len(capture) // 2):
        assert_problem(api.http.post("/reconstruct", content=capture), 507, "storage_full")
    assert not [path for path in (sandbox.directory / "store").rglob("*") if path.is_file()]
    assert api.http.post("/reconstruct", content=capture).status_code == 202


class ReadOnlyBucketHandler(BaseHTTPRequestHandler):
    def send_body(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.send_body(200, b"<ListBucketResult></ListBucketResult>")

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_body(403, b"<Error><Code>AccessDenied</Code></Error>")


def test_read_only_bucket_is_distinguished_from_unreachable_bucket(sandbox, redis, capture):
    with ThreadingHTTPServer(("127.0.0.1", 0), ReadOnlyBucketHandler) as bucket:
        threading.Thread(target=bucket.serve_forever, daemon=True).start()
        api = sandbox.start_server(
            redis_url=redis.url,
            store="s3://bucket",
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{bucket.server_port}",
            AWS_ACCESS_KEY_ID="reader",
            AWS_SECRET_ACCESS_KEY="reader-secret",
        ).wait_until_ready()
        assert_problem(api.http.post("/reconstruct", content=capture), 507, "write_rejected")
        bucket.shutdown()
    response = api.http.post("/reconstruct", content=capture)
    assert "store is unreachable" in assert_problem(response, 503, "unavailable")
    assert api.http.get("/readyz").status_code == 200  # it can still serve /segment
