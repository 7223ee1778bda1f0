"""Errors of the service layer. Input, model and engine errors are in `models.errors`."""

from models.errors import EchosweepError, InputError


class InvalidOptionError(InputError):
    """A request option is invalid, so the request would fail with any input file."""


class NotFoundError(EchosweepError):
    """The requested model, job or file does not exist."""


class QueueFullError(EchosweepError):
    """A queue is at capacity, or a tenant has reached its quota."""

    def __init__(self, message: str, retry_after_s: int = 1) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class UnavailableError(EchosweepError):
    """A dependency is temporarily unavailable, so a retry may succeed."""


class WriteRejectedError(UnavailableError):
    """The store is reachable but rejects writes. S3 has no standard error for a full bucket."""


class DeadlineError(EchosweepError):
    """No result arrived before the deadline."""


class StorageFullError(EchosweepError):
    """The store or the temporary directory has no free space."""


class QuotaExceededError(EchosweepError):
    """A job would exceed its tenant's storage quota."""


class TooManyStreamsError(EchosweepError):
    """A tenant has the maximum number of open event streams and downloads."""


class OffsetConflictError(EchosweepError):
    """A write to a resumable upload does not start at its current offset."""
