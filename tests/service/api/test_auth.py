"""Authentication, origin checks and the redaction of secrets in logs."""

import json

import pytest

from tests.service.harness import (
    SECRETS,
    assert_problem,
    create_client,
    read_response,
    send_post_headers,
)
from tests.support.servers import make_auth_headers


def test_only_public_paths_need_no_api_key(embedded):
    http = embedded.api.http
    for path in ("/healthz", "/readyz", "/docs", "/openapi.json"):
        assert http.get(path).status_code == 200
    for path in ("/models", "/metrics", "/reconstruct", "/unknown", "/healthz/"):
        response = http.get(path)
        assert "requires an API key" in assert_problem(response, 401, "unauthorized")
        assert response.headers["WWW-Authenticate"] == "Bearer"
    assert http.get("/static/%2e%2e/settings.py").status_code == 404
    for invalid_secret in ("ann", f"ann:{SECRETS['ann']}", SECRETS["ann"][:-1]):
        response = http.get("/models", headers=make_auth_headers(invalid_secret))
        assert "not valid" in assert_problem(response, 401, "unauthorized")
    assert embedded.unnamed.get("/models").status_code == 200


@pytest.mark.parametrize("path", ["/segment", "/reconstruct"])
def test_key_options_and_size_are_checked_before_body_is_read(embedded, path):
    for status, code, arguments in (
        (401, "unauthorized", (path, 1000, "invalid")),
        (413, "limit_exceeded", (path, 10**12)),
        (422, "invalid_option", (f"{path}?typo=1", 1000)),
    ):
        with send_post_headers(embedded.api, *arguments) as connection:
            assert_problem(read_response(connection), status, code)


def test_server_without_api_keys_rejects_cross_origin_requests(sandbox, redis):
    api = sandbox.start_server(redis_url=redis.url).wait_until_ready()
    port = api.url.rpartition(":")[2]
    for headers in (
        {"Host": f"rebound.example:{port}"},
        {"Host": "127.0.0.1.example"},
        {"Origin": "http://site.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
    ):
        assert_problem(api.http.get("/reconstruct", headers=headers), 403, "forbidden_origin")
        assert_problem(api.http.post("/segment", headers=headers), 403, "forbidden_origin")
    for headers in (
        {},
        {"Host": f"[::1]:{port}"},
        {"Host": f"localhost:{port}", "Origin": f"http://localhost:{port}"},
        {"Origin": api.url, "Sec-Fetch-Site": "same-origin"},
    ):
        response = api.http.get("/reconstruct", headers=headers)
        assert response.status_code == 200
        assert "Access-Control-Allow-Origin" not in response.headers


def test_logs_are_json_and_contain_no_secret(cluster, s3):
    secret = SECRETS["ann"]
    cluster.ann.get(f"/{secret}?key={secret}", headers={"X-Request-Id": secret})
    create_client(cluster.api, "a-mistyped-secret").get("/models")
    cluster.unnamed.get("/models")
    cluster.ann.get("/line%0Abreak")
    all_secrets = [*SECRETS.values(), "a-mistyped-secret", cluster.redis.password]
    all_secrets.append(s3.settings["AWS_SECRET_ACCESS_KEY"])
    for server in (cluster.api, *cluster.workers.values()):
        text = server.log.read_text()
        assert not [secret for secret in all_secrets if secret in text]
        for line in text.splitlines():
            assert {"time", "level", "event"} <= json.loads(line).keys()
    assert "/***" in [event["path"] for event in cluster.api.read_events("request")]
