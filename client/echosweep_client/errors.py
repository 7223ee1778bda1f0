"""The client's exceptions. A message is the server's `detail` whenever the server sent one."""

from echosweep_client.results import FolderReport, Job


class ClientError(Exception):
    """The base class of the client's errors.

    `status` is the HTTP status, `code` is the server's stable error code, and `request_id`
    identifies the request in the server's log. Each is None if no response provided it.
    """

    def __init__(
        self,
        message: str,
        status: int | None = None,
        request_id: str | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.request_id, self.code = status, request_id, code


class InputError(ClientError):
    """A file or an option is invalid, or exceeds a limit."""


class AuthError(ClientError):
    """The API key is missing or invalid."""


class NotFoundError(ClientError):
    """The model, job or result file does not exist."""


class UnavailableError(ClientError):
    """The server is unreachable, stayed overloaded, or exceeded its deadline."""


class WaitTimeout(ClientError, TimeoutError):
    """`Client.wait` timed out. The job keeps running."""


class JobError(ClientError):
    """The job failed or was cancelled."""

    job: Job


class FolderError(ClientError):
    """Some files of a directory failed. All other files were labelled."""

    report: FolderReport


class ServerWarning(UserWarning):
    """The request succeeded, but the server assumed a value or found the input unusual."""
