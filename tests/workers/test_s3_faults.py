"""The object store against a loopback S3 server that injects faults."""

import asyncio
import os
import random
import threading
from contextlib import suppress
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from workers.errors import UnavailableError
from workers.storage import object_store
from workers.storage.object_store import ObjectStore

MIB = 2**20


class FaultyS3Handler(BaseHTTPRequestHandler):
    """Serves one object. The attributes of the server select the faults."""

    def log_message(self, *_):
        pass

    def send_body(self, status, body=b"", headers=(), max_bytes=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", self.server.etag)
        self.send_header("Last-Modified", "Mon, 04 Jan 2027 10:00:00 GMT")
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:max_bytes])

    def do_GET(self):
        server, content = self.server, self.server.content
        if server.deny_access:
            return self.send_body(403)
        if content is None:
            return self.send_body(404)
        if self.headers.get("If-Match", server.etag) != server.etag:
            return self.send_body(412)
        offset = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        server.offsets.append(offset)
        headers = [("Content-Range", f"bytes {offset}-{len(content) - 1}/{len(content)}")]
        status = 206 if "Range" in self.headers else 200
        return self.send_body(status, content[offset:], headers, server.max_response_bytes)

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.conflict_count:
            self.server.conflict_count -= 1
            return self.send_body(409)
        if "partNumber" in self.path:
            self.server.part_received.set()
        else:
            self.server.content = body
        return self.send_body(200)

    def do_POST(self):
        result = "<UploadId>1</UploadId>"
        body = f"<InitiateMultipartUploadResult>{result}</InitiateMultipartUploadResult>"
        self.send_body(200, body.encode())

    def do_DELETE(self):
        self.server.was_aborted = "uploadId" in self.path
        self.send_body(204)


@pytest.fixture
def bucket(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), FaultyS3Handler) as server:
        server.content = server.max_response_bytes = None
        server.deny_access = server.was_aborted = False
        server.etag, server.conflict_count, server.offsets = '"1"', 0, []
        server.part_received = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name in list(os.environ):
            if name.startswith("AWS_") or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test-secret")
        # Every fault then occurs after obstore has stopped retrying.
        monkeypatch.setattr(object_store, "_RETRY_TIMEOUT", timedelta(0))
        yield server
        server.shutdown()


@pytest.fixture
def store(bucket):
    return ObjectStore("s3://bucket")


def test_interrupted_download_resumes(bucket, store):
    bucket.content, bucket.max_response_bytes = random.Random(0).randbytes(20 * MIB), 3 * MIB
    assert asyncio.run(store.read_object("key")) == bucket.content
    assert len(bucket.offsets) >= 7 and bucket.offsets == sorted(set(bucket.offsets))


def test_download_without_progress_fails(bucket, store):
    bucket.content, bucket.max_response_bytes = bytes(MIB), 0
    with pytest.raises(UnavailableError):
        asyncio.run(store.read_object("key"))


def test_download_never_mixes_object_versions(bucket, store):
    bucket.content, bucket.max_response_bytes = bytes(5 * MIB), 3 * MIB

    async def replace_during_download():
        _, chunks = await store.stream_object("key")
        bucket.etag = '"2"'
        return [chunk async for chunk in chunks]

    with pytest.raises(UnavailableError):
        asyncio.run(replace_during_download())


def test_conflict_without_stored_object_is_retried(bucket, store):
    bucket.conflict_count = 2
    assert asyncio.run(store.create_object("key", b"record"))
    assert bucket.content == b"record"


def test_conflict_with_stored_object_is_not_retried(bucket, store):
    bucket.conflict_count, bucket.content = 1, b"first"
    assert not asyncio.run(store.create_object("key", b"second"))
    assert bucket.content == b"first"


def test_denied_access_is_reported(bucket, store):
    bucket.deny_access = True
    for operation in (store.read_object("key"), store.list_objects(""), store.check_health()):
        with pytest.raises(UnavailableError, match="denied access"):
            asyncio.run(operation)


@pytest.mark.parametrize("interruption", ["cancellation", "source error"])
def test_interrupted_upload_is_aborted(bucket, store, interruption):
    async def interrupt_upload():
        source_failed = asyncio.Event()

        async def generate_chunks():
            for _ in range(20):
                yield bytes(MIB)
            await source_failed.wait()
            raise EOFError

        task = asyncio.create_task(store.write_object("key", generate_chunks()))
        assert await asyncio.to_thread(bucket.part_received.wait, 60)
        (task.cancel if interruption == "cancellation" else source_failed.set)()
        with suppress(asyncio.CancelledError, EOFError):
            await task

    asyncio.run(interrupt_upload())
    assert bucket.was_aborted
