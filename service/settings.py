"""The settings of `serve` and `worker`. Each has a default and an ECHOSWEEP_* variable."""

import os
import sys
from typing import Annotated, Any, Literal
from urllib.parse import unquote, urlsplit

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
)

from models.errors import InputError
from workers import logs
from workers.broker.admission import AdmissionLimits
from workers.jobs.webhooks import WebhookPolicy
from workers.settings import WorkerSettings

Port = Annotated[int, Field(ge=0, le=65535)]


class Settings(WorkerSettings):
    """Each field name is public, because it determines an `ECHOSWEEP_*` variable."""

    host: str = Field(
        default="127.0.0.1",
        description="The address to listen on. `serve` requires API keys unless it is loopback.",
    )
    port: Port = Field(default=8000, description="The API's port. 0 selects a free port.")
    metrics_port: Port | None = Field(
        default=None,
        description="An unauthenticated port for `/healthz`, `/readyz` and `/metrics`. It is a "
        "worker's only port.",
    )
    api_keys: SecretStr | None = Field(
        default=None,
        description="Comma-separated `tenant:secret` pairs. A secret without a name is its own "
        "tenant.",
    )

    segment_queue: PositiveInt = Field(
        default=64,
        description="The maximum number of segmentation requests that are uploading, waiting, "
        "running or downloading, across all API processes (status 429).",
    )
    segment_queue_bytes: PositiveInt = Field(
        default=2**30,
        description="The maximum total size of the admitted segmentation requests, each counted "
        "as the larger of its input and its result (status 429).",
    )
    reconstruct_queue: PositiveInt = Field(
        default=64,
        description="The maximum number of uploading, waiting and running jobs (status 429).",
    )
    tenant_requests: PositiveInt = Field(
        default=32,
        description="One tenant's quota of segmentation requests when API keys are set (status "
        "429). The tenant may use the same fraction of the queue's bytes.",
    )
    tenant_jobs: PositiveInt = Field(
        default=16,
        description="One tenant's quota of unfinished jobs when API keys are set (status 429).",
    )
    tenant_streams: PositiveInt = Field(
        default=64,
        description="One tenant's maximum number of open event streams and downloads in each API "
        "process, when API keys are set (status 429).",
    )
    tenant_max_bytes: PositiveInt | None = Field(
        default=None,
        description="One tenant's storage quota, which covers its stored files and the space "
        "reserved for its unfinished jobs (status 507). By default there is none.",
    )
    deadline_seconds: PositiveFloat = Field(
        default=120,
        description="The maximum time from the end of an upload to its labels (status 504).",
    )
    upload_stall_seconds: PositiveFloat = Field(
        default=30,
        description="The idle timeout of an upload (status 408). A connection that sends no "
        "complete headers within this time is closed.",
    )
    upload_min_rate: PositiveInt = Field(
        default=16_384, description="The minimum upload rate in bytes per second (status 408)."
    )
    keep_alive_seconds: PositiveInt = Field(
        default=75,
        description="The time after which an idle connection is closed. It should exceed the idle "
        "timeout of the load balancer.",
    )
    download_stall_seconds: PositiveFloat = Field(
        default=120,
        description="The time after which a client that does not read a response is disconnected.",
    )

    webhook_hosts: str | None = Field(
        default=None,
        description="The comma-separated `host` or `host:port` entries that may receive webhooks. "
        "By default there are none.",
    )
    webhook_secret: SecretStr | None = Field(
        default=None, description="The key that signs webhooks: `whsec_` followed by base64."
    )

    job_ttl_seconds: PositiveFloat = Field(
        default=30 * 86_400, description="The retention time of a finished job and its files."
    )
    upload_ttl_seconds: PositiveFloat = Field(
        default=86_400, description="The retention time of an upload that did not become a job."
    )
    lame_duck_seconds: NonNegativeInt = Field(
        default=0,
        description="The time for which the API still accepts requests after SIGTERM, so that a "
        "load balancer can deregister it.",
    )

    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="The minimum level of logged events."
    )
    log_format: Literal["auto", "json", "text"] = Field(
        default="auto", description="The log format. `auto` is text on a terminal, otherwise JSON."
    )

    @property
    def keys(self) -> list[tuple[str | None, str]]:
        """The parsed `api_keys`, as pairs of an optional tenant name and a secret."""
        if not self.api_keys:
            return []
        keys: list[tuple[str | None, str]] = []
        for entry in filter(str.strip, self.api_keys.get_secret_value().split(",")):
            prefix, separator, suffix = (part.strip() for part in entry.partition(":"))
            keys.append((prefix, suffix) if separator else (None, prefix))
        secrets = {secret for _, secret in keys}
        if not keys or "" in secrets or any(tenant == "" for tenant, _ in keys):
            raise InputError(
                "ECHOSWEEP_API_KEYS has an empty tenant or secret: use tenant:secret,tenant:secret"
            )
        if len(secrets) < len(set(keys)):
            raise InputError(
                "ECHOSWEEP_API_KEYS assigns the same secret to two tenants: use distinct secrets"
            )
        return keys

    @property
    def segment_admission_limits(self) -> AdmissionLimits:
        # Without API keys there is a single tenant, which may use the entire queue.
        tenant_quota = self.tenant_requests if self.api_keys else self.segment_queue
        return AdmissionLimits(self.segment_queue, tenant_quota, self.segment_queue_bytes)

    @property
    def job_admission_limits(self) -> AdmissionLimits:
        tenant_quota = self.tenant_jobs if self.api_keys else self.reconstruct_queue
        return AdmissionLimits(self.reconstruct_queue, tenant_quota, retry_after_s=10)

    @property
    def webhook_policy(self) -> WebhookPolicy:
        secret = self.webhook_secret.get_secret_value() if self.webhook_secret else None
        return WebhookPolicy.from_settings(self.webhook_hosts, secret)

    def configure_logging(self) -> None:
        """Install the log handler, with API keys and passwords registered for redaction."""
        password = urlsplit(self.queue_url).password or ""
        secrets = [secret for _, secret in self.keys] + [password, unquote(password)]
        secrets += [
            os.environ.get(f"AWS_{name}", "") for name in ("SECRET_ACCESS_KEY", "SESSION_TOKEN")
        ]
        if self.webhook_secret:
            secrets.append(self.webhook_secret.get_secret_value().removeprefix("whsec_"))
        as_json = (
            not sys.stderr.isatty() if self.log_format == "auto" else self.log_format == "json"
        )
        logs.configure_logging(self.log_level, as_json, secrets)


def read_settings(**flags: Any) -> Settings:
    """Read the environment, overridden by the `flags` that are not None.

    An error never contains the invalid value, which may be a secret.
    """
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        causes = (
            f"ECHOSWEEP_{str(item['loc'][0]).upper()}: {item['msg']}" for item in error.errors()
        )
        raise InputError("; ".join(causes)) from None
