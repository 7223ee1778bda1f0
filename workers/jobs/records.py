"""The stored records of a job. Their field names are a file format and must not change."""

import json
from datetime import UTC, datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from models.errors import EchosweepError
from workers.errors import UnavailableError

RECORD_VERSION = 1
OUT_OF_MEMORY_HINT = "submit a smaller capture, or increase the workers' memory"


class NewerRecordError(UnavailableError):
    """A record has a newer version than this release reads, as during a rolling upgrade."""


class CorruptRecordError(EchosweepError):
    """A record cannot be parsed."""


def get_utc_now() -> datetime:
    return datetime.now(UTC)


class VersionedRecord(BaseModel):
    version: int = RECORD_VERSION

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            fields = json.loads(data)
            if fields["version"] > RECORD_VERSION:
                raise NewerRecordError(
                    f"a newer release wrote this job (record version {fields['version']}): "
                    "retry after the upgrade"
                )
            return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise CorruptRecordError("the job's record is corrupt: delete the job") from error


class JobSpec(VersionedRecord):
    """The request that created a job. It is written once."""

    id: str
    tenant: str
    created_at: datetime = Field(default_factory=get_utc_now)
    request_id: str | None = None
    options: dict[str, Any]
    sha256: str  # checksum of the capture
    key: str | None = None  # hash of the Idempotency-Key
    warnings: list[str] = []
    reserved_bytes: int = 0  # for checkpoints and results; absent from older records
    webhook: str | None = None  # a URL; absent from older records
    upload_id: str | None = None  # the resumable upload that held the capture
    trace_headers: dict[str, str] = {}  # the trace context of the request


class JobAttempt(VersionedRecord):
    """One worker's attempt at a job. Only that worker writes it."""

    number: int = 0
    worker: str = ""
    state: Literal["running", "released", "crashed"] = "released"
    heartbeat: datetime = Field(default_factory=get_utc_now)
    crashes: int = 0  # crashes of earlier attempts since the last checkpoint
    cause: str = f"its worker stopped responding; {OUT_OF_MEMORY_HINT}"  # reported after a crash
    started_at: datetime | None = None  # start of the first attempt
    stage: str = "queued"
    progress: float = 0
    step: int = 0
    steps: int = 0
    seconds_left: float | None = None
    resumed_from_step: int | None = None
    warnings: list[str] = []

    def is_active(self, lease_s: float) -> bool:
        """Return whether the attempt is running, with a heartbeat newer than `lease_s`."""
        heartbeat_age_s = (get_utc_now() - self.heartbeat).total_seconds()
        return self.state == "running" and heartbeat_age_s < lease_s


class JobOutcome(VersionedRecord):
    """The final state of a job. Only the first write succeeds."""

    status: Literal["succeeded", "failed", "cancelled"]
    finished_at: datetime = Field(default_factory=get_utc_now)
    error: str | None = None
    files: list[str] = []  # names under the results prefix of `run`
    run: JobAttempt  # the last attempt
