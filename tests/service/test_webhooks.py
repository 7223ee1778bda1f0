"""Webhooks, delivered to a receiver that the test runs on loopback."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from standardwebhooks import Webhook

from models.errors import InputError
from tests.service.harness import assert_problem
from tests.support.servers import wait_until
from workers.errors import InvalidOptionError
from workers.jobs.webhooks import WebhookPolicy

SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()


class ReceiverHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = self.rfile.read(int(self.headers["Content-Length"])), self.server.status
        self.server.requests.append((self.path, dict(self.headers), body, status))
        self.send_response(status)
        self.send_header("Location", "/redirected")
        self.end_headers()


@pytest.fixture
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), ReceiverHandler) as server:
        server.status, server.requests = 307, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_webhook_is_signed_and_retried_after_restart(sandbox, redis, capture, receiver):
    host = f"127.0.0.1:{receiver.server_port}"
    settings = {"redis_url": redis.url, "webhook_hosts": host, "webhook_secret": SECRET}
    api = sandbox.start_server(**settings).wait_until_ready()

    def submit_job(url):
        return api.http.post("/reconstruct", params={"webhook": url}, content=capture)

    unlisted_url = f"http://localhost:{receiver.server_port}/hook"
    assert "WEBHOOK_HOSTS" in assert_problem(submit_job(unlisted_url), 422, "invalid_option")
    job_url = submit_job(f"http://{host}/hook?token=abc123").headers["Location"]
    job = api.http.post(f"{job_url}/cancel").json()
    assert "webhook" not in job["options"]
    api.wait_until(lambda: api.read_events("webhook failed"), "the first attempt")
    assert "abc123" not in api.log.read_text()
    api.kill()
    redis.client.flushall()

    receiver.status = 204
    api = sandbox.start_server(**settings)
    wait_until(lambda: not list(sandbox.directory.glob("store/webhooks/*/*")), "the delivery")
    assert [status for *_, status in receiver.requests].count(204) == 1
    for path, headers, body, _ in receiver.requests:
        assert (path, headers["webhook-id"]) == ("/hook?token=abc123", f"msg_{job['id']}")
        event = Webhook(SECRET).verify(body, headers)
        assert (event["type"], event["data"]) == ("job.cancelled", job)


def test_policy_accepts_only_listed_hosts_and_ports():
    """This only parses the URLs."""
    policy = WebhookPolicy.from_settings("Hooks.test, other.test:8443, tls.test:443", SECRET)
    for url in ("https://HOOKS.test/a", "https://other.test:8443/", "https://tls.test/"):
        assert policy.parse_url(url) == url
        with pytest.raises(InvalidOptionError):
            WebhookPolicy.from_settings(None, None).parse_url(url)
    for url in (
        "https://hooks.test:8443/",
        "https://other.test/",
        "http://tls.test/",
        "https://hooks.test.other.test/",
        "https://hooks.test@other.test/",
        "https://user@hooks.test/",
        "ftp://hooks.test/",
        "http://[hooks.test/",
        "",
    ):
        with pytest.raises(InvalidOptionError):
            policy.parse_url(url)


@pytest.mark.parametrize("secret", [None, "whsec_c2hvcnQ=", "not base64"])
def test_allowed_hosts_require_valid_secret(secret):
    with pytest.raises(InputError, match="ECHOSWEEP_WEBHOOK_SECRET"):
        WebhookPolicy.from_settings("hooks.test", secret)
