"""The request options and response bodies of the job routes."""

from dataclasses import fields
from datetime import datetime, timedelta
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model

from models.spl.settings import ReconstructionSettings
from service.settings import Settings
from workers.jobs.repository import Job

_OPTION_FIELDS: dict[str, Any] = {
    field.name: (field.type, Field(field.default, description=field.metadata["help"]))
    for field in fields(ReconstructionSettings)
}
_OPTION_FIELDS["webhook"] = (
    str | None,
    Field(None, description="A URL that receives a signed POST request when the job finishes."),
)
_OPTION_FIELDS["upload"] = (
    str | None,
    Field(None, description="The id of a complete resumable upload, which replaces the body."),
)
JobOptions = create_model(
    "JobOptions", __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **_OPTION_FIELDS
)


class JobResponse(BaseModel):
    """The state of a reconstruction job."""

    id: str
    status: Literal["queued", "running", "succeeded", "failed", "cancelled"]
    stage: str = Field(description="The current stage, or the stage at which the job stopped.")
    progress: float = Field(ge=0, le=1, description="The completed fraction. It never decreases.")
    step: int = Field(description="The current step of the fit.")
    steps: int = Field(description="The step count of the fit, or 0 before the fit starts.")
    seconds_left: float | None = Field(description="The estimated remaining time while running.")
    resumed_from_step: int | None = Field(description="Set if the job resumed from a checkpoint.")
    warnings: list[str] = Field(description="Includes every value that was assumed.")
    error: str | None = Field(description="The cause, if the job failed.")
    files: list[str] = Field(description="The filenames under `/reconstruct/{id}/files/`.")
    options: dict[str, Any] = Field(description="All options, including defaults.")
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    expires_at: datetime | None = Field(description="When the job and its files will be deleted.")


class JobListResponse(BaseModel):
    """One page of jobs."""

    jobs: list[JobResponse] = Field(description="The jobs, newest first.")
    next: str | None = Field(description="The `cursor` of the next page, or null on the last.")


def build_job_response(job: Job, settings: Settings) -> JobResponse:
    spec, attempt, outcome = job.spec, job.attempt, job.outcome
    is_running = not outcome and attempt.is_active(settings.lease_seconds)
    stage = attempt.stage if is_running or outcome else "queued"
    retention_time = timedelta(seconds=settings.job_ttl_seconds)
    return JobResponse(
        id=spec.id,
        status=outcome.status if outcome else "running" if is_running else "queued",
        stage="done" if outcome and outcome.status == "succeeded" else stage,
        progress=min(max(attempt.progress, 0), 1),
        step=attempt.step,
        steps=attempt.steps,
        seconds_left=attempt.seconds_left if is_running else None,
        resumed_from_step=attempt.resumed_from_step,
        # An attempt repeats the header check's warnings, except those that an option resolves.
        warnings=attempt.warnings or spec.warnings,
        error=outcome.error if outcome else None,
        files=outcome.files if outcome else [],
        options=spec.options,
        created_at=spec.created_at,
        started_at=attempt.started_at,
        finished_at=outcome.finished_at if outcome else None,
        expires_at=outcome.finished_at + retention_time if outcome else None,
    )
